import os
import pty
import signal
import subprocess
import sys

import pytest

from scene4d.utils import signals


@pytest.fixture(autouse=True)
def default_handlers():
    """The test runner may have been started with a signal ignored."""
    previous_handlers = {number: signal.signal(number, signal.default_int_handler) for number in signals.STOP_SIGNALS}
    yield
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize(
    ("signal_number", "expected"),
    [(signal.SIGTERM, signals.RunStopped), (signal.SIGHUP, signals.RunStopped), (signal.SIGINT, KeyboardInterrupt)],
)
def test_deferred_signal_is_raised_after_saving(signal_number, expected):
    with signals.handle_stop_signals():
        with signals.defer_stop() as stop_requested:
            signal.raise_signal(signal_number)
            assert stop_requested.is_set()
        signal.raise_signal(signal.SIGTERM)  # a scheduler's repeated signal does not interrupt the cleanup
        with pytest.raises(expected):
            signals.raise_if_stop_requested()
    assert not signals.stop_requested.is_set()
    assert signal.getsignal(signal_number) is signal.default_int_handler


def test_second_ctrl_c_is_not_deferred():
    with signals.handle_stop_signals(), signals.defer_stop():
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_sighup_stays_ignored_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with signals.handle_stop_signals():
        signal.raise_signal(signal.SIGHUP)
        assert not signals.stop_requested.is_set()


def test_process_can_print_and_save_after_its_terminal_closed(tmp_path):
    script = """
import pathlib, signal, sys, time
from scene4d.utils import signals
with signals.defer_stop() as stop_requested:
    print("ready", flush=True)
    while not stop_requested.is_set():
        time.sleep(0.01)
    print("saving", flush=True)
    pathlib.Path(sys.argv[1]).touch()
"""
    controller, terminal = pty.openpty()
    process = subprocess.Popen([sys.executable, "-c", script, tmp_path / "saved"], stdout=terminal, stderr=terminal)
    os.close(terminal)
    output = b""
    while b"\n" not in output:
        output += os.read(controller, 100)
    os.close(controller)
    process.send_signal(signal.SIGHUP)

    assert process.wait(timeout=60) == 0
    assert (tmp_path / "saved").exists()
