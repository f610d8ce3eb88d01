"""Thread counts, a parallel map, and background work for code that releases the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from scene4d.utils.errors import UserError

Item = TypeVar("Item")
Result = TypeVar("Result")
CORE_COUNT_VARIABLE = "SCENE4D_CORES"  # the local launcher sets it for jobs that run concurrently
_PREFETCH_PER_WORKER = 4


def get_core_count() -> int:
    """Return the number of cores that this process may use: `SCENE4D_CORES` if it is set, else the CPU affinity."""
    value = os.environ.get(CORE_COUNT_VARIABLE, "").strip()
    if not value:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not value.isdecimal() or int(value) < 1:
        raise UserError(f"The environment variable {CORE_COUNT_VARIABLE} must be an integer >= 1, got {value!r}.")
    return int(value)


CORE_COUNT = get_core_count()
WORKER_COUNT = min(CORE_COUNT, 12)  # more threads would only contend for the GIL
HAS_SPARE_CORES = CORE_COUNT >= 8  # with fewer, a pipeline's stages use every core, and splitting one adds only waits
READER_COUNT = min(max(CORE_COUNT // 2, 1), 6)  # threads that produce frames while other threads consume them


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int = WORKER_COUNT
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order. Prefetching is bounded, so that results do not accumulate."""
    pool = ThreadPoolExecutor(worker_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _PREFETCH_PER_WORKER * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_in_thread(items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, none of which is None, while a thread produces the next one."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(next, items, None)
        while (item := future.result()) is not None:
            future = pool.submit(next, items, None)
            handover = [item]  # so that this frame does not keep the item alive
            del item
            yield handover.pop()


class TaskQueue:
    """Runs tasks in order on one thread. After one fails no later one runs, and `submit` or `wait` raises its error.

    Leaving the `with` block waits for the submitted tasks, also if the block raised, so that their work is not lost.
    """

    def __init__(self, max_pending_count: int) -> None:
        """`submit` blocks while `max_pending_count` tasks are running or waiting."""
        self._max_pending_count = max_pending_count
        self._pool = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()
        self._error: BaseException | None = None

    def submit(self, task: Callable[..., object], *arguments: Any) -> Future[None]:
        """Queue the call `task(*arguments)`."""
        self.wait(self._max_pending_count - 1)
        self._pending.append(self._pool.submit(self._run_task, task, arguments))
        return self._pending[-1]

    def wait(self, max_pending_count: int = 0) -> None:
        """Block until at most `max_pending_count` tasks are unfinished."""
        while len(self._pending) > max_pending_count:
            self._pending.popleft().result()
        if self._error is not None:
            raise self._error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._pool.shutdown()
        if error_type is None:
            self.wait()

    def _run_task(self, task: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        if self._error is None:
            try:
                task(*arguments)
            except BaseException as error:
                self._error = error
