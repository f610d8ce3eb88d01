"""Recognises disk-full and out-of-memory errors, whichever library raises them, without importing those libraries."""

import errno
import os
from collections.abc import Iterator

from scene4d.utils.errors import UserError

_DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_OUT_OF_MEMORY_MESSAGES = (
    "can't allocate memory",  # PyTorch's CPU allocator, as a RuntimeError
    "not enough memory",  # the same on Windows
    "std::bad_alloc",
    "Insufficient memory",  # OpenCV
    "out of memory",  # CUDA
    "CUBLAS_STATUS_ALLOC_FAILED",
    "is killed by signal: Killed",  # a data loader worker, by Linux's OOM killer
    "out of shared memory",  # which data loader workers use to transfer batches
    os.strerror(errno.ENOMEM),
)


def get_disk_error_code(error: BaseException) -> int | None:
    """Return the errno if `error` comes from a full disk, a quota or a file size limit, and None otherwise.

    `torch.save` chains the OSError to a RuntimeError, and safetensors reports it only in its message.
    """
    for cause in _iterate_causes(error):
        for code in _DISK_FULL_CODES:
            if getattr(cause, "errno", None) == code or f"{os.strerror(code)} (os error" in str(cause):
                return code
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or an exception chained to it, reports exhausted CPU, GPU or shared memory."""
    return any(
        isinstance(cause, MemoryError)
        or type(cause).__name__ == "OutOfMemoryError"
        or (not isinstance(cause, UserError) and any(message in str(cause) for message in _OUT_OF_MEMORY_MESSAGES))
        for cause in _iterate_causes(error)
    )


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
