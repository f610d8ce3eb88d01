"""Stop signals: SIGTERM, SIGHUP and SIGINT end a job at once, unless it has deferred them to save its work."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

TIME_LIMIT_SIGNAL = getattr(signal, "SIGUSR2", signal.SIGTERM)  # submitit has Slurm send it before the time limit
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGINT") if hasattr(signal, name))

stop_requested = threading.Event()
_received_signals: list[int] = []


class RunStopped(BaseException):
    """The run ended before it was complete, and can be resumed. The optional argument is the reason, as a sentence."""


def request_stop(signal_number: int = signal.SIGTERM, frame: Any = None) -> None:
    """Signal handler that only records the request. A second SIGINT raises `KeyboardInterrupt`."""
    if signal_number == signal.SIGINT and signal.SIGINT in _received_signals:
        raise KeyboardInterrupt
    if signal_number == getattr(signal, "SIGHUP", None):
        _detach_from_terminal()
    _received_signals.append(signal_number)
    stop_requested.set()


def raise_stop(signal_number: int = signal.SIGTERM, frame: Any = None) -> None:
    """Signal handler that raises. Schedulers send several signals, and later ones must not interrupt the cleanup."""
    is_first_request = not stop_requested.is_set()
    request_stop(signal_number)
    if is_first_request:
        raise_if_stop_requested()


def raise_if_stop_requested() -> None:
    """Raise `KeyboardInterrupt` if the first stop signal was SIGINT, or `RunStopped` after any other request."""
    if stop_requested.is_set():
        raise KeyboardInterrupt if _received_signals[:1] == [signal.SIGINT] else RunStopped


def set_stop_handler(handler: Callable[[int, Any], None]) -> dict[int, Any]:
    """Install `handler` for every stop signal, and return the previous handlers.

    A signal that is ignored, such as SIGHUP under `nohup`, stays ignored. Outside the main thread nothing changes.
    """
    handled_signals = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    return _install_handlers(dict.fromkeys(handled_signals, handler))


@contextmanager
def handle_stop_signals() -> Iterator[None]:
    """Make stop signals raise within the block. It encloses a whole job or launcher."""
    _clear_request()
    previous_handlers = set_stop_handler(raise_stop)
    try:
        yield
    finally:
        _install_handlers(previous_handlers)
        _clear_request()


@contextmanager
def defer_stop() -> Iterator[threading.Event]:
    """Make stop signals only set the yielded event within the block.

    The caller polls the event, saves its work, and then calls `raise_if_stop_requested`.
    """
    previous_handlers = set_stop_handler(request_stop)
    try:
        yield stop_requested
    finally:
        _install_handlers(previous_handlers)


def ignore_signals_except_from_parent(worker_id: int) -> None:
    """A `worker_init_fn` that keeps a loader's worker alive until the checkpoint is saved.

    Slurm, `timeout` and the terminal signal every process of a job. Only a signal from the parent ends the worker.
    """
    if not hasattr(signal, "sigwaitinfo"):  # macOS and Windows
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return
    blocked_signals = {*STOP_SIGNALS, TIME_LIMIT_SIGNAL}

    def wait_for_parent_signal() -> None:
        while signal.sigwaitinfo(blocked_signals).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, blocked_signals)
    threading.Thread(target=wait_for_parent_signal, daemon=True).start()


def _install_handlers(handlers: Mapping[int, Any]) -> dict[int, Any]:
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, handler or signal.SIG_DFL) for number, handler in handlers.items()}


def _clear_request() -> None:
    stop_requested.clear()
    _received_signals.clear()


def _detach_from_terminal() -> None:
    """Redirect stdout and stderr to the null device if their terminal has closed, since each write would raise EIO."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            with suppress(OSError):
                null_descriptor = os.open(os.devnull, os.O_WRONLY)
                os.dup2(null_descriptor, descriptor)
                os.close(null_descriptor)
