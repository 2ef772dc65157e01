"""A setting of the C library's allocator, for processes that are parsearch's own."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Otherwise glibc returns a step's tensors to the system, and the next faults them in."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        library = ctypes.CDLL(None)
        library.mallopt(_MMAP_THRESHOLD, 2**25)  # the largest that it allows
        library.mallopt(_TRIM_THRESHOLD, 2**30)
