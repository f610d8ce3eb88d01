"""What a process writes to stderr: log records, and a one-line message for each error that the user can fix."""

import logging
import os
import re
import sys
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from scene4d.experiments.specs.base import get_config_class
from scene4d.training.distributed import is_global_zero
from scene4d.utils.errors import UserError, make_unknown_choice_error
from scene4d.utils.resource_errors import get_disk_error_code, is_out_of_memory
from scene4d.utils.secrets import redact_secrets

LOG_LEVELS = ("debug", "info", "warning", "error")
# Environment variables, so that jobs and ranks inherit them.
LOG_LEVEL_VARIABLE = "SCENE4D_LOG_LEVEL"
TRACEBACK_VARIABLE = "SCENE4D_TRACEBACK"

_INTERRUPTED_EXIT_STATUS = 130  # 128 + SIGINT
_ADVICE_BY_INSTALLATION_ERROR = {
    r"Failed to find C compiler|(cuda_utils|__triton_launcher)\.cpython.*non-zero exit status": (
        "Triton cannot build its GPU launcher, which needs gcc or clang, Python's headers and libcuda. "
        "On Debian, apt install gcc python3-dev. Or pip uninstall triton, and the reference implementations run."
    ),
    r"operator torchvision::\w+ does not exist": (
        "torch and torchvision come from different builds, such as one for the CPU and one for CUDA. "
        "Install both from the same index."
    ),
}


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, above any tqdm progress bar, with secrets redacted."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            prefix = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
            text = redact_secrets(prefix + self.format(record))
            if tqdm_module := sys.modules.get("tqdm"):
                tqdm_module.tqdm.write(text, file=sys.stderr)
            else:
                print(text, file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def configure_logging() -> None:
    """Send the package's log records to stderr, at the level in `SCENE4D_LOG_LEVEL`.

    At the default level, only the global rank 0 logs progress.
    """
    level = os.environ.get(LOG_LEVEL_VARIABLE, "").lower() or "info"
    if level not in LOG_LEVELS:
        raise make_unknown_choice_error(LOG_LEVEL_VARIABLE, level, LOG_LEVELS)
    if level == "info" and not is_global_zero():
        level = "warning"
    package_logger = logging.getLogger("scene4d")
    package_logger.setLevel(level.upper())
    if not any(isinstance(handler, _StderrHandler) for handler in package_logger.handlers):
        package_logger.addHandler(_StderrHandler())


@contextmanager
def handle_user_errors(command: str = "") -> Iterator[None]:
    """Exit with a one-line message and a non-zero status on an error that the user can fix. Others propagate."""
    try:
        yield
    except BrokenPipeError:
        sys.exit(1)
    except Exception as error:
        message = _describe_error(error, command)
        if message is None:
            raise
        _print_traceback_if_enabled()
        sys.exit(redact_secrets(f"error: {message}"))
    except KeyboardInterrupt:
        _print_traceback_if_enabled()
        sys.exit(_INTERRUPTED_EXIT_STATUS)


def _describe_error(error: Exception, command: str) -> str | None:
    """Return the message for `error`, or None if it is a bug."""
    if get_disk_error_code(error):
        file_name = getattr(error, "filename", None)
        location = f" for {file_name}" if file_name else ""
        return (
            f"There is no space on the disk{location} ({_summarise_cause(error)}). Files saved earlier are intact. "
            "Free some space and run the same command, or choose another out=."
        )
    if is_out_of_memory(error):
        advice = get_config_class(command).OUT_OF_MEMORY_ADVICE.strip() if command else ""
        return f"Out of memory ({_summarise_cause(error)}). Files saved earlier are intact. {advice}".rstrip()
    for pattern, advice in _ADVICE_BY_INSTALLATION_ERROR.items():
        if re.search(pattern, str(error)):
            return advice
    if isinstance(error, UserError | OSError):
        # An error from a DataLoader worker is re-raised with that worker's traceback before its message.
        return str(error).rpartition("UserError: ")[2].strip()
    return None


def _summarise_cause(error: BaseException) -> str:
    text = getattr(error, "strerror", None) or str(error).strip().rpartition("Error: ")[2] or type(error).__name__
    text = re.sub(r"^\[enforce fail.*?\. (?=[A-Z])", "", text)  # torch's allocator prepends a source location
    return textwrap.shorten(text, 160, placeholder=" ...").rstrip(".")


def _print_traceback_if_enabled() -> None:
    if any(os.environ.get(name, "0") not in ("", "0") for name in (TRACEBACK_VARIABLE, "HYDRA_FULL_ERROR")):
        print(redact_secrets(traceback.format_exc()), end="", file=sys.stderr)
