"""Rows of unequal length to a matrix. Padding is known from lengths, never from the pad id."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsload.arrays import Array, ramps
from wdsload.options import Options

_SHORT_GAP, _LONG_ROW = 16, 512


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

    def width(self, longest: int) -> int:
        """The width of a batch whose longest row, after any cut, is `longest`."""
        return (self.max_length or 1) if self.fixed else -(-max(longest, 1) // self.multiple) * self.multiple

    def widths(self, lengths: Array) -> Array:
        """The width that each row would need alone."""
        widths: Array = -(-lengths.clip(1, self.max_length) // self.multiple) * self.multiple
        return widths

    def mask(self, lengths: Array, width: int) -> Array:
        """[rows, width] bool: true on real tokens."""
        mask: Array = _steps(width, self.left)[lengths if self.left else width - lengths]
        return mask

    def fill(self, matrix: Array, lengths: Array, value: int) -> None:
        """Write `value` on the padding of each row, in the way that is quickest for so much padding."""
        width = matrix.shape[1]
        gaps = width - lengths
        if gaps.sum() < _SHORT_GAP * len(gaps):
            firsts = np.arange(0, matrix.size, width) + (0 if self.left else lengths)
            matrix.put(np.repeat(firsts, gaps) + ramps(gaps), value)
        elif width < _LONG_ROW:
            np.copyto(matrix, value, where=~self.mask(lengths, width))
        else:
            for row, length in enumerate(lengths.tolist()):
                matrix[row, slice(width - length) if self.left else slice(length, None)] = value

    def stack(self, rows: Sequence[bytes], dtype: Any, shape: tuple[int, int], fill: int = 0) -> Array:
        """The rows' bytes as a read-only matrix, with `fill` in the gaps and in any further rows."""
        blank = _blank(dtype, fill, shape[1])
        parts = [blank] * (len(rows) + shape[0])
        parts[self.left : 2 * len(rows) : 2] = rows
        parts[not self.left : 2 * len(rows) : 2] = [blank[size:] for size in map(len, rows)]
        return np.frombuffer(b"".join(parts), dtype).reshape(shape)

    def stack_ids(self, rows: Sequence[bytes], dtype: Any, mask: Array) -> Array:
        """Token ids, padded with the pad id, which need not fit their type."""
        if 0 <= self.pad_id < 1 << 8 * dtype.itemsize:
            return self.stack(rows, dtype, mask.shape, self.pad_id)
        return np.where(mask, self.stack(rows, dtype, mask.shape).astype(np.int64), self.pad_id)


def cut_ids(ids: bytes, length: int, item_bytes: int, closing_ids: Collection[int]) -> bytes:
    """The first `length` ids, the last of them replaced by the row's closing special token if it has one."""
    last = ids[-item_bytes:]
    if int.from_bytes(last, "little") in closing_ids:
        return ids[: (length - 1) * item_bytes] + last
    return ids[: length * item_bytes]


@functools.lru_cache(maxsize=512)
def _steps(width: int, rising: bool) -> Array:
    """Every mask of this width, as overlapping views of one step from true to false, or the reverse."""
    return np.ndarray((width + 1, width), bool, bytes([not rising]) * width + bytes([rising]) * width, 0, (1, 1))


@functools.lru_cache(maxsize=512)
def _blank(dtype: Any, fill: int, width: int) -> bytes:
    return np.full(width, fill, dtype).tobytes()
