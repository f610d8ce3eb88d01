"""Atomic file writes, and reads whose errors name the file."""

import json
import math
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scene4d.utils.errors import UserError
from scene4d.utils.resource_errors import get_disk_error_code, is_out_of_memory
from scene4d.utils.secrets import redact_secrets

METRICS_VERSION = 1
_MAX_REASON_LENGTH = 100


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds.

    A full disk raises an OSError that names `path`, whichever library did the writing.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except Exception as error:
        if code := get_disk_error_code(error):
            raise OSError(code, os.strerror(code), str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8. Any secret that the config read from the environment is redacted."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(redact_secrets(text), encoding="utf-8")


@contextmanager
def wrap_read_errors(path: object, kind: str) -> Iterator[None]:
    """Convert any error of a library's decoder to a UserError that names `path` and `kind`, such as "a PNG image"."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        if isinstance(error, FileNotFoundError | PermissionError):
            raise UserError(f"Cannot read {error.filename or path}: {error.strerror or 'it is missing'}.") from error
        first_sentence = re.split(r"\.\s|\n", str(error))[0]
        reason = first_sentence[:_MAX_REASON_LENGTH].rstrip(".") or type(error).__name__
        raise UserError(f"{path} is truncated, damaged or not {kind} ({reason}).") from error


def read_json(path: Path) -> Any:
    """Parse a JSON file, or raise a UserError that names it."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error


def write_metrics(directory: Path, metrics: Mapping[str, float], protocol: Mapping[str, Any]) -> None:
    """Write `directory/metrics.json`. A metric that is not finite is omitted, since JSON has no such number."""
    finite_metrics = {name: float(value) for name, value in sorted(metrics.items()) if math.isfinite(value)}
    content = {"version": METRICS_VERSION, "metrics": finite_metrics, "protocol": protocol}
    write_text(directory / "metrics.json", json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def get_cache_directory() -> Path:
    """Return the directory for dataset indexes and other files that can be rebuilt."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "scene4d"
