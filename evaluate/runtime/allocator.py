"""Tunes glibc's malloc, in processes that parsearch owns."""

import ctypes
import os
import platform

# The parameter numbers of mallopt, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Otherwise glibc gives freed tensors back to the system, and each step pays page faults."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        library = ctypes.CDLL(None)
        library.mallopt(_MMAP_THRESHOLD, 2**25)  # the largest that it allows
        library.mallopt(_TRIM_THRESHOLD, 2**30)
