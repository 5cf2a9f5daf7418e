"""Memory for bulk data: mappings of our own, and two hints to glibc's allocator that do nothing elsewhere."""

import contextlib
import ctypes
import functools
import mmap
from collections import defaultdict

_GRAIN_BYTES = 4096
_MOST_POOLED_BYTES = 256 << 10
"""Larger sizes are spread so widely that a free buffer would seldom fit."""


def mapped(size_bytes: int, *, huge_pages: bool = False) -> memoryview:
    """Only the part that gets used takes memory, and the system has it all back with the last reference."""
    memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def reused_or_mapped(size_bytes: int) -> memoryview:
    """Fresh pages take about as long to fault in as to decode into, unless there are enough for huge ones."""
    return memoryview(bytearray(size_bytes)) if size_bytes < 4 << 20 else mapped(size_bytes, huge_pages=True)


class BufferPool:
    """Buffers of similar sizes from one mapping. glibc would spread them over its threads' heaps, which only grow."""

    def __init__(self, size_bytes: int) -> None:
        self._unused = mapped(size_bytes)
        self._free: defaultdict[int, list[memoryview]] = defaultdict(list)

    def take(self, size_bytes: int) -> memoryview:
        """A buffer of at least this size."""
        size_bytes += -size_bytes % _GRAIN_BYTES
        for size in range(size_bytes, min(2 * size_bytes, size_bytes + 16 * _GRAIN_BYTES), _GRAIN_BYTES):
            if free := self._free.get(size):
                return free.pop()
        if size_bytes > min(len(self._unused), _MOST_POOLED_BYTES):
            return mapped(size_bytes, huge_pages=True)
        buffer, self._unused = self._unused[:size_bytes], self._unused[size_bytes:]
        return buffer

    def give_back(self, buffer: memoryview) -> None:
        if buffer.obj is self._unused.obj:
            self._free[len(buffer)].append(buffer)


@functools.cache
def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and faulting them in again costs more than filling a batch.

    It stops doing so up to the size of the largest block that it has seen freed, so this frees one, untouched.
    """
    bytes(31 << 20)


def return_freed_memory() -> None:
    """After many threads have ended. Each had a heap of its own, which would keep the most that it ever held.

    The top of each heap stays even so. But a new thread inherits the heap of the last one to end, so the threads that
    allocate much keep to the same heaps from loop to loop if they start first and end last.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
