"""Tunes glibc's malloc, in processes that parsearch owns."""

import ctypes
import os
import platform

# The parameter numbers of mallopt, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Otherwise glibc gives freed tensors back to the system, and each step pays page faults."""
    _tune({_MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**30})  # The first is the most that it allows.


def return_freed_memory() -> None:
    """For FSDP2 on a CPU. Its short-lived buffers would leave a model's worth of holes."""
    _tune({_MMAP_THRESHOLD: 2**20})


def _tune(parameters: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        for number, value in parameters.items():
            ctypes.CDLL(None).mallopt(number, value)
