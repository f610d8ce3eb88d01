"""Worker processes that report to their parent and never outlive it."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, cast

from scene4d.utils.errors import UserError

Report = Callable[[Any], None]


@contextmanager
def start_workers(function: Callable[..., None], arguments_by_worker: Sequence[tuple]) -> Iterator[Iterator[Any]]:
    """Call `function(report, *arguments)` in one spawned process per entry, and yield an iterator of their reports.

    The iterator ends when all workers have, and raises a worker's exception. Leaving the block ends all workers at
    once, so their writes must be atomic.
    """
    context = multiprocessing.get_context("spawn")
    workers: dict[Connection, BaseProcess] = {}
    try:
        for arguments in arguments_by_worker:
            receiver, sender = context.Pipe(duplex=False)
            with sender:
                worker: BaseProcess = context.Process(target=_run_worker, args=(sender, function, arguments))
                worker.start()
            workers[receiver] = worker
        yield _receive_reports(dict(workers))
    finally:
        for receiver, worker in workers.items():
            worker.terminate()
            worker.join()
            receiver.close()


def _receive_reports(running: dict[Connection, BaseProcess]) -> Iterator[Any]:
    while running:
        for receiver in cast("list[Connection]", wait(list(running))):
            try:
                report = receiver.recv()
            except EOFError:
                worker = running.pop(receiver)
                worker.join()
                if worker.exitcode:
                    raise UserError(
                        f"A worker process ended with exit code {worker.exitcode}; -9 usually means that the machine "
                        "ran out of memory. Files saved earlier are intact."
                    ) from None
                continue
            if isinstance(report, Exception):
                raise report
            yield report


def _run_worker(sender: Connection, function: Callable[..., None], arguments: tuple) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal signals every process, and the parent ends this one
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    lock = threading.Lock()

    def report(value: Any) -> None:
        with lock:
            sender.send(value)

    try:
        function(report, *arguments)
    except Exception as error:
        error.add_note(f"In a worker process:\n{traceback.format_exc()}")
        report(error)


def _exit_with_parent() -> None:
    """The parent holds the lock of the output directory, so a worker must not outlive it."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
