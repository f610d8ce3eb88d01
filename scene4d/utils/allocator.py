"""A setting of the C library's memory allocator."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1  # the parameter numbers of glibc's mallopt
_M_MMAP_THRESHOLD = -3
_MAX_RETAINED_BYTES = 256 * 2**20
_MAX_HEAP_BLOCK_BYTES = 32 * 2**20  # the largest value that glibc accepts, and where its own adaptation ends


def retain_freed_memory() -> None:
    """Make glibc keep freed memory for reuse. By default each step's tensors are unmapped and faulted in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_BLOCK_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _MAX_RETAINED_BYTES)
