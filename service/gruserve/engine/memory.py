"""Keeps freed memory for the next batch, and returns it to the system after unusual work."""

import ctypes
import sys

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
# The most that glibc allows.
MAX_HEAP_BLOCK_BYTES = 2**25
KEPT_FREE_BYTES = 2 * MAX_HEAP_BLOCK_BYTES

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_malloc_trim, _mallopt = getattr(_libc, "malloc_trim", None), getattr(_libc, "mallopt", None)


def keep_working_memory() -> None:
    """Otherwise glibc returns a batch's memory after each run, and the next one pays a fault for every page."""
    if _mallopt is not None:
        _mallopt(M_MMAP_THRESHOLD, MAX_HEAP_BLOCK_BYTES)
        _mallopt(M_TRIM_THRESHOLD, KEPT_FREE_BYTES)


def give_back() -> None:
    """glibc keeps the heap of a huge request or an unloaded model for itself, until it is asked."""
    if _malloc_trim is not None:
        _malloc_trim(0)
