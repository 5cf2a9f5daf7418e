"""Where the documents of a token file start. An index may take gigabytes, so only the part that is needed is read."""

import bisect
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

import numpy as np

from wdsload.arrays import Array

PARSE_ERRORS = (ValueError, LookupError, OverflowError, struct.error)

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}


class TokenIndex(Protocol):
    dtype: np.dtype[Any]
    num_tokens: int
    num_entries: int

    def entries(self, first: int, stop: int) -> Array:
        """Rising places in the ids, at each of which one document ends or the next starts."""


def bounds_in(index: TokenIndex, start: int, stop: int) -> Array:
    """The edges of documents, from the first at or after `start` to the first at or after `stop`."""

    def first_at(place: int) -> int:
        return bisect.bisect_left(range(index.num_entries), place, key=lambda at: int(index.entries(at, at + 1)[0]))

    first = first_at(start) if start else 0
    last = index.num_entries if stop >= index.num_tokens else min(first_at(stop) + 1, index.num_entries)
    found = index.entries(first, last) if first < last else np.empty(0, np.int64)
    edges = np.concatenate([[start], found, [index.num_tokens]])
    if (np.diff(edges) < 0).any():
        raise ValueError("its documents are out of order")
    edges = np.unique(edges[1:] if start else edges)
    return edges[: edges.searchsorted(stop) + 1]


@dataclass(frozen=True)
class _Column:
    file: BinaryIO
    dtype: str
    offset_bytes: int
    length: int

    def read(self, first: int, stop: int) -> Array:
        if not 0 <= first <= stop <= self.length:
            raise ValueError("an entry points outside it")
        item_bytes = np.dtype(self.dtype).itemsize
        self.file.seek(self.offset_bytes + first * item_bytes)
        return np.frombuffer(self.file.read((stop - first) * item_bytes), self.dtype, stop - first).astype(np.int64)


class MegatronIndex:
    """A document is a run of sequences."""

    def __init__(self, file: BinaryIO, data_bytes: int) -> None:
        magic, version, code, count, num_documents = _MEGATRON_HEADER.unpack(file.read(at := _MEGATRON_HEADER.size))
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
            raise ValueError("it has another header than Megatron's")
        if file.seek(0, 2) < at + 12 * count + 8 * num_documents:
            raise ValueError("it is cut")
        self.dtype: np.dtype[Any] = np.dtype(_MEGATRON_DTYPES[code])
        self.num_entries: int = num_documents
        self._lengths = _Column(file, "<i4", at, count)
        self._pointers = _Column(file, "<i8", at + 4 * count, count)
        self._firsts = _Column(file, "<i8", at + 12 * count, num_documents)
        self.num_tokens = int(self._sequence_starts(count, count)[0])

    def entries(self, first: int, stop: int) -> Array:
        sequences = self._firsts.read(first, stop)
        lowest = int(sequences.min())
        found: Array = self._sequence_starts(lowest, int(sequences.max()))[sequences - lowest]
        return found

    def _sequence_starts(self, first: int, last: int) -> Array:
        """`last` is included, and may be one past the last sequence. Each starts where the one before it ends."""
        before = first - 1 if first else 0
        pointers, lengths = self._pointers.read(before, last), self._lengths.read(before, last)
        ends = pointers + lengths * self.dtype.itemsize
        if (lengths < 0).any() or (pointers[1:] != ends[:-1]).any() or (not first and pointers[:1].any()):
            raise ValueError("its sequences do not lie end to end")
        starts: Array = ends if first else np.append(0, ends)
        return starts // self.dtype.itemsize


class DatatroveIndex:
    """The end of each document. The size of the data tells the type."""

    def __init__(self, file: BinaryIO, data_bytes: int) -> None:
        self.num_entries, rest = divmod(file.seek(0, 2), 8)
        if rest:
            raise ValueError("it is cut")
        self._ends = _Column(file, "<i8", 0, self.num_entries)
        self.num_tokens = int(self.entries(max(0, self.num_entries - 1), self.num_entries).sum())
        self.dtype: np.dtype[Any] = np.dtype("<u4" if data_bytes and data_bytes == 4 * self.num_tokens else "<u2")

    def entries(self, first: int, stop: int) -> Array:
        return self._ends.read(first, stop)


OpenIndex = Callable[[BinaryIO, int], TokenIndex]

INDEX_BY_SUFFIX: dict[str, tuple[str, OpenIndex]] = {
    ".bin": (".idx", MegatronIndex),
    ".ds": (".ds.index", DatatroveIndex),
}
