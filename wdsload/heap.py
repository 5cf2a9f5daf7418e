"""Two hints to glibc's allocator. Elsewhere they do nothing."""

import ctypes
import functools


@functools.cache
def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and faulting them in again costs more than filling a batch.

    It stops doing so up to the size of the largest block that it has seen freed, so this frees one, untouched.
    """
    bytes(31 << 20)


def return_freed_memory() -> None:
    """After many threads have ended. Each had a heap of its own, which would keep the most that it ever held."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
