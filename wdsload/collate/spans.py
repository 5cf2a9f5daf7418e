"""Samples of tokens that still lie in a buffer, from which a whole matrix is cut at once.

A row of the matrix may reach past either end of its sample, into arbitrary bytes, which the collator masks.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wdsload.arrays import Array, offsets
from wdsload.format.tokens import ABSENT, IDS_AT, LENGTH, STARTS_AT, TARGETS_AT, Row


class Spans(ABC):
    lengths: Array
    item_bytes: int
    taught: Sequence[Any] = ()

    @abstractmethod
    def _locate(self, field: int, margin_bytes: int) -> tuple[Array, Array]:
        """A buffer with so many bytes to spare at both ends, and where each sample's member starts in it."""

    @abstractmethod
    def has(self, field: int) -> Array:
        """Which samples have the member STARTS_AT or TARGETS_AT."""

    def ids(self, first: Array | None, width: int) -> Array:
        """[samples, width]: each sample's ids from `first` on, which may be negative."""
        buffer, starts = self._locate(IDS_AT, width * self.item_bytes)
        starts = starts if first is None else starts + first * self.item_bytes
        return _rows(buffer, starts, width, f"<u{self.item_bytes}")

    def flags(self, field: int, first: Array | None, width: int, default: bool) -> Array:
        """The same for a bit mask. Samples without it get `default`."""
        buffer, starts = self._locate(field, width // 8 + 2)
        if first is None or not len(first):
            bits = np.unpackbits(_rows(buffer, starts, width // 8 + 1, "u1"), axis=1, count=width)
        else:
            wide = np.unpackbits(_rows(buffer, starts + (first >> 3), width // 8 + 2, "u1"), axis=1)
            bits = _rows(wide.reshape(-1), np.arange(len(wide)) * wide.shape[1] + (first & 7), width, "u1")
        bits[~self.has(field)] = default
        return bits.view(bool)


class ArenaSpans(Spans):
    def __init__(self, buffer: Array, bases: Array, layouts: Array, item_bytes: int) -> None:
        self._buffer, self._bases, self._layouts, self.item_bytes = buffer, bases, layouts, item_bytes
        self.lengths = layouts[:, LENGTH]

    def ids_in_parts(self, width: int, num_rows: int) -> Iterator[Array]:
        """`ids(None, width)`, so many rows at a time."""
        view, starts = _every_offset(self._buffer, width, f"<u{self.item_bytes}"), self._locate(IDS_AT, 0)[1]
        return (view[starts[first : first + num_rows]] for first in range(0, len(starts), num_rows))

    def _locate(self, field: int, margin_bytes: int) -> tuple[Array, Array]:
        return self._buffer, self._bases + self._layouts[:, field]

    def has(self, field: int) -> Array:
        present: Array = self._layouts[:, field] != ABSENT
        return present


class ListSpans(Spans):
    def __init__(self, rows: Sequence[Row], item_bytes: int) -> None:
        ids, starts, targets, self.taught = zip(*rows, strict=True) if rows else ((), (), (), ())
        self._columns, self.item_bytes = {IDS_AT: ids, STARTS_AT: starts, TARGETS_AT: targets}, item_bytes
        self.lengths = np.fromiter(map(len, ids), np.int64, len(ids)) // item_bytes

    def _locate(self, field: int, margin_bytes: int) -> tuple[Array, Array]:
        members = self._columns[field]
        if None in members:
            # A blank as long as the ids keeps a row that starts far into its sample inside the buffer.
            members = tuple(member or ids for member, ids in zip(members, self._columns[IDS_AT], strict=True))
        margin = bytes(margin_bytes)
        starts = offsets(list(map(len, members)))[:-1] + margin_bytes
        return np.frombuffer(b"".join([margin, *members, margin]), np.uint8), starts

    def has(self, field: int) -> Array:
        return np.array([member is not None for member in self._columns[field]], bool)


def _rows(buffer: Array, starts: Array, width: int, dtype: str) -> Array:
    """A copy of `width` items from each of the byte offsets `starts`."""
    rows: Array = _every_offset(buffer, width, dtype)[starts]
    return rows


def _every_offset(buffer: Array, width: int, dtype: str) -> Array:
    item_bytes = int(dtype[-1])
    return np.ndarray((len(buffer) - width * item_bytes + 1, width), dtype, buffer, 0, (1, item_bytes))
