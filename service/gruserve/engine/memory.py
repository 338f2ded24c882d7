"""Returns freed memory to the system."""

import ctypes
import sys

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def give_back() -> None:
    """glibc keeps the heap of a huge request or an unloaded model for itself, until it is asked."""
    if _malloc_trim is not None:
        _malloc_trim(0)
