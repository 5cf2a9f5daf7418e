"""Rows of unequal length in a matrix. Padding is known from lengths, never from the pad id."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsload.arrays import Array, offsets, ranges
from wdsload.collate.rows import Seats
from wdsload.options import Options

_SHORT_GAP, _LONG_GAP = 8, 192
_BOOL = np.dtype(bool)


@dataclass(frozen=True)
class Padding:
    pad_id: int
    left: bool
    multiple: int
    max_length: int | None
    fixed: bool

    @classmethod
    def from_options(cls, options: Options, pad_id: int | None) -> "Padding":
        return cls(
            (pad_id or 0) if options.pad_id is None else options.pad_id,
            options.padding_side == "left",
            options.pad_to_multiple_of or 1,
            options.max_length,
            options.padding == "max_length",
        )

    def widths(self, lengths: Array) -> Array:
        """The width of a batch whose longest row has each of these lengths."""
        if self.fixed:
            return np.full_like(lengths, self.max_length)
        widths: Array = -(-lengths.clip(1, self.max_length) // self.multiple) * self.multiple
        return widths


class Gaps:
    """Where the padding lies in the batches of a bundle, given each seat's length and each step's width."""

    def __init__(self, lengths: Array, widths: Array, seats: Seats, *, left: bool) -> None:
        self.widths: list[int] = widths.tolist()
        self.seat_widths = widths.repeat(seats.sizes)
        gaps = self.seat_widths - lengths
        self.before = gaps if left else np.zeros(len(gaps), np.int64)
        """Each seat's first real column."""
        self.longest: list[int] = seats.largest(gaps).tolist()
        self._left, self._size = left, 1 << max(self.widths).bit_length()
        self._turns = gaps if left else lengths
        self._shifts = self._size - self._turns
        self.row_starts, self._gap_starts = offsets(self.seat_widths), offsets(gaps)
        self._places = None
        if 0 < self._gap_starts[-1] < _SHORT_GAP * len(gaps):
            self._places = ranges(self.row_starts[:-1] + (0 if left else lengths), gaps)

    def mask(self, rows: slice, width: int, dtype: np.dtype[Any]) -> Array:
        """[rows, width]: 1 on real tokens."""
        mask: Array = _steps(self._size, not self._left, dtype)[self._shifts[rows], :width]
        return mask

    def fill(self, rows: slice, longest: int, *filled: tuple[Array, int]) -> None:
        """Write a value on the padding of each matrix, in the way that is quickest for so much padding."""
        width = filled[0][0].shape[1]
        if self._places is not None:
            own = slice(self._gap_starts[rows.start], self._gap_starts[rows.stop])
            places = self._places[own] - self.row_starts[rows.start]
            for matrix, value in filled:
                matrix.put(places, value)
        elif longest < _LONG_GAP:
            columns = slice(longest) if self._left else slice(width - longest, width)
            is_padding = _steps(self._size, self._left, _BOOL)[self._shifts[rows], columns]
            for matrix, value in filled:
                np.copyto(matrix[:, columns], value, where=is_padding)
        else:
            starts = zip(range(0, filled[0][0].size, width), self._turns[rows].tolist(), strict=True)
            spans = [(at, at + turn) if self._left else (at + turn, at + width) for at, turn in starts]
            gaps = [(start, stop) for start, stop in spans if start < stop]
            for matrix, value in filled:
                flat, blank = matrix.reshape(-1).data, _blank(self._size, value, matrix.dtype)
                for start, stop in gaps:
                    flat[start:stop] = blank[: stop - start]


@functools.lru_cache(maxsize=64)
def _steps(size: int, first: bool, dtype: np.dtype[Any]) -> Array:
    """Overlapping views of one step from `first` to its opposite. Row `size - n` turns at column `n`."""
    step = np.repeat(np.array([first, not first], dtype), size)
    return np.ndarray((size + 1, size), dtype, step, 0, (dtype.itemsize, dtype.itemsize))


@functools.lru_cache(maxsize=64)
def _blank(size: int, value: int, dtype: np.dtype[Any]) -> memoryview:
    return np.full(size, value, dtype).data
