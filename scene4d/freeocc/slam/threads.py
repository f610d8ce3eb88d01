"""Thread resources that a SLAM back end acquires on first use and releases in `close`."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, ClassVar

from threadpoolctl import threadpool_limits


class LazyThreadPool(Executor):
    """A thread pool that starts on the first `submit`, and starts again after `shutdown`."""

    def __init__(self, worker_count: int, thread_name_prefix: str) -> None:
        self._worker_count = worker_count
        self._thread_name_prefix = thread_name_prefix
        self._pool: ThreadPoolExecutor | None = None

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if self._pool is None:
            self._pool = ThreadPoolExecutor(self._worker_count, self._thread_name_prefix)
        return self._pool.submit(function, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait, cancel_futures=cancel_futures)
            self._pool = None


class BlasThreadLimit:
    """Limits BLAS to one thread while any instance is acquired.

    The limit is process-wide, so it is reference-counted: the original value returns after the last `release`.
    """

    _lock: ClassVar = threading.RLock()  # reentrant, because garbage collection can call `release`
    _holder_count: ClassVar[int] = 0
    _limiter: ClassVar[Any] = None

    def __init__(self) -> None:
        self._is_acquired = False

    def acquire(self) -> None:
        with BlasThreadLimit._lock:
            if self._is_acquired:
                return
            self._is_acquired = True
            BlasThreadLimit._holder_count += 1
            if BlasThreadLimit._holder_count == 1:
                BlasThreadLimit._limiter = threadpool_limits(1, "blas")

    def release(self) -> None:
        with BlasThreadLimit._lock:
            if not self._is_acquired:
                return
            self._is_acquired = False
            BlasThreadLimit._holder_count -= 1
            if BlasThreadLimit._holder_count == 0:
                BlasThreadLimit._limiter.restore_original_limits()
