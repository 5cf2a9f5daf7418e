"""Runs of tokens that still lie in a buffer, from which a whole matrix is cut at once.

A row of the matrix may reach past either end of its run, into arbitrary bytes, which the collator masks.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsload.arrays import Array, offsets
from wdsload.collate.rows import Listed
from wdsload.format.tokens import ABSENT, IDS_AT, LAYOUT_FIELDS, LENGTH, STARTS_AT, TARGETS_AT
from wdsload.options import Options

NO_ID = -1

Cutter = Callable[[Array, int, int], Array]
"""From byte offsets, a width and the bytes of an item to a [rows, width] copy of what lies there."""


def cutter(buffer: Array) -> Cutter:
    """For bytes with a margin at both ends."""
    return functools.partial(_rows, buffer)


class Spans(NamedTuple):
    cut: Cutter
    layout: Array
    """[runs, LAYOUT_FIELDS]"""
    item_bytes: int
    taught: Sequence[Any] = ()

    def ids(self, starts: Array, width: int) -> Array:
        """[rows, width]: a copy of the ids from each of these byte offsets on."""
        return self.cut(starts, width, self.item_bytes)

    def bits(self, starts: Array, firsts: Array, width: int) -> Array:
        """[rows, width] bool: the bits from `firsts` on, which may be negative, of the masks at these byte offsets."""
        wide = np.unpackbits(self.cut(starts + (firsts >> 3), width // 8 + 2, 1), axis=1)
        return _rows(wide.reshape(-1), np.arange(len(wide)) * wide.shape[1] + (firsts & 7), width, 1).view(bool)

    def set_bits(self, starts: Array, firsts: Array, width: int) -> tuple[Array, Array]:
        """`bits(...).nonzero()` for sparse masks, which may give a few more columns on either side."""
        packed = self.cut(starts + (firsts >> 3), width // 8 + 2, 1)
        filled = np.flatnonzero(packed != 0)
        found = np.flatnonzero(np.unpackbits(packed.take(filled)).view(bool))
        rows, places = np.divmod(filled[found >> 3], packed.shape[1])
        return rows, 8 * places + (found & 7) - (firsts[rows] & 7)

    def closing_ids(self, is_cut: Array, special_ids: Collection[int]) -> Array | None:
        """For each run that is cut, its last id if that is one of these, and else NO_ID. None if no run has one."""
        if not (special_ids and is_cut.any()):
            return None
        last = self.ids(self.layout[:, IDS_AT] + (self.layout[:, LENGTH] - 1) * self.item_bytes, 1)[:, 0]
        return np.where(is_cut & np.isin(last, list(special_ids)), last.astype(np.int64), NO_ID)


def close_rows(matrix: Array, closing_ids: Array) -> None:
    """A row that was cut keeps its closing special token. Such a row fills the matrix."""
    np.copyto(matrix[:, -1], closing_ids, "unsafe", closing_ids != NO_ID)


def margin_bytes(longest: int, item_bytes: int, options: Options) -> int:
    """How far a row can reach, where no sample or window is longer than `longest`."""
    return (max(longest, options.max_length or 0) + (options.pad_to_multiple_of or 0) + 8) * item_bytes


def with_margins(parts: Sequence[bytes], size_bytes: int) -> Cutter:
    margin = bytes(size_bytes)
    return cutter(np.frombuffer(b"".join([margin, *parts, margin]), np.uint8))


def joined(listed: Listed, item_bytes: int, widest: int, options: Options) -> Spans:
    """Decoded samples, laid end to end. `widest` is the width of windows."""
    rows, of_row = listed
    ids, starts, targets, taught = zip(*rows, strict=True) if rows else ((), (), (), ())
    parts = [member or b"" for member in (*ids, *starts, *targets)]
    sizes = np.fromiter(map(len, parts), np.int64, len(parts))
    layout = np.empty((len(rows), LAYOUT_FIELDS), np.int64)
    layout[:, LENGTH] = sizes[: len(rows)] // item_bytes
    margin = margin_bytes(layout[:, LENGTH].max(initial=widest), item_bytes, options)
    layout[:, [IDS_AT, STARTS_AT, TARGETS_AT]] = np.where(sizes, offsets(sizes)[:-1] + margin, ABSENT).reshape(3, -1).T
    return Spans(with_margins(parts, margin), layout[of_row], item_bytes, [taught[at] for at in of_row.tolist()])


_IDS = {size: np.dtype(f"<u{size}") for size in (1, 2, 4)}


def _rows(buffer: Array, starts: Array, width: int, item_bytes: int) -> Array:
    # Rows as single items of a void type would be copied with the GIL held.
    every_offset = np.ndarray(
        (len(buffer) - width * item_bytes + 1, width), _IDS[item_bytes], buffer, 0, (1, item_bytes)
    )
    rows: Array = every_offset[starts]
    return rows
