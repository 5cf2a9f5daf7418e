"""Documents to samples: windows over their concatenation, best-fit rows, or a sample each.

What a packer gives depends on its documents alone, never on the batches in which they arrive.
"""

import bisect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from wdsgen.runs import Fragments, join_runs, take_runs
from wdsload.arrays import Array, offsets, ramps
from wdsload.errors import InputError
from wdsload.format.manifest import MAX_SEQ_LEN
from wdsload.format.samples import Samples
from wdsload.format.tokens import Runs, encode_runs, encode_windows

GATHER_TOKENS = 1 << 15
"""Fewer tokens than this wait for more, so that a hundred small languages do not cost a hundred calls a batch."""
EMIT_TOKENS = 1 << 20
BEST_FIT_TOKENS = 1 << 23

NO_TARGET = "samples with no target skipped"


class Packer(Protocol):
    def add(self, fragments: Fragments) -> Iterator[Samples]: ...

    def finish(self) -> Iterator[Samples]: ...


class WindowPacker:
    """A window holds `seq_len + 1` tokens, and the next starts `stride` later."""

    def __init__(self, seq_len: int, stride: int, opener: int | None) -> None:
        self._length, self._stride, self._opener = seq_len + 1, stride, opener
        self._held: list[Runs] = []
        self._num_held = 0
        self._num_covered = 1
        """Held tokens that need not be a target again."""

    def add(self, fragments: Fragments) -> Iterator[Samples]:
        ids, starts = fragments.runs.ids, None
        if fragments.has_bounds:
            starts = np.zeros(len(ids) + 1, bool)
            starts[offsets(fragments.runs.lengths)[:-1][fragments.opens]] = True
        if self._opener is not None:
            opener = np.array([self._opener], np.promote_types(ids.dtype, np.min_scalar_type(self._opener)))
            self._hold(opener, None if starts is None else np.zeros(1, bool))
            self._opener = None
        self._hold(ids, None if starts is None else starts[:-1])
        if self._num_held >= max(self._length, GATHER_TOKENS):
            yield from self._full_windows()

    def finish(self) -> Iterator[Samples]:
        yield from self._full_windows()
        if self._num_held > self._num_covered:
            (rest,) = self._held
            yield encode_windows(rest.ids[None], {name: bits[None] for name, bits in rest.flags().items()})

    def _hold(self, ids: Array, starts: Array | None) -> None:
        self._held.append(Runs(ids, np.array([len(ids)]), starts))
        self._num_held += len(ids)

    def _full_windows(self) -> Iterator[Samples]:
        held = join_runs(self._held)
        count = max(0, (self._num_held - self._length) // self._stride + 1)
        at_once = max(1, 2 * EMIT_TOKENS // self._length)  # Or the few rows over a full batch would cost a call.
        for first in range(0, count, at_once):
            rows = slice(first * self._stride, min(count, first + at_once) * self._stride, self._stride)
            flags = {name: sliding_window_view(bits, self._length)[rows] for name, bits in held.flags().items()}
            yield encode_windows(sliding_window_view(held.ids, self._length)[rows], flags)
            self._num_covered = self._length - self._stride
        self._held, self._num_held, rest = [], 0, slice(count * self._stride, None)
        self._hold(held.ids[rest].copy(), None if held.starts is None else held.starts[rest].copy())


@dataclass(frozen=True)
class _Pieces:
    runs: Runs
    records: Array
    firsts: Array
    """Where each piece starts in its document."""
    cut_off: Array
    """The tokens that truncation took from its end."""


class _Splitter:
    """Joins fragments to documents, and cuts those over `whole_length` into pieces of `piece_length`."""

    def __init__(
        self, piece_length: int, whole_length: int, counts: Counter[str], closing_ids: tuple[int, ...] | None = None
    ) -> None:
        """With `closing_ids` it truncates instead, and keeps such a last token."""
        self._piece, self._whole, self._counts, self._closing_ids = piece_length, whole_length, counts, closing_ids
        self._open: list[Runs] = []
        self._num_open = self._num_gone = 0
        """Of the document that is still arriving: the tokens held, and those already passed on or cut off."""

    def add(self, fragments: Fragments) -> _Pieces:
        runs, ends = fragments.runs, np.flatnonzero(fragments.closes)
        if not len(ends) and self._num_open + len(runs.ids) <= 2 * self._whole:
            self._open.append(runs)
            self._num_open += len(runs.ids)
            return _Pieces(take_runs(runs, ends, ends), ends, ends, ends)
        joined = join_runs([*self._open, runs])
        edges = np.append(0, self._num_open + offsets(runs.lengths)[ends + 1])
        starts, lengths, records = edges[:-1], np.diff(edges), fragments.records[ends]
        gone = np.zeros(len(ends), np.int64)
        gone[:1] = self._num_gone
        rest, rest_gone = int(edges[-1]), 0 if len(ends) else self._num_gone
        surplus = max(0, (len(joined.ids) - rest - self._whole - 2) // self._piece) * self._piece

        if self._closing_ids is not None:
            pieces = self._truncate(joined, starts, lengths, gone, records)
            kept = [(rest, self._piece), (len(joined.ids) - 1, 1)] if surplus else [(rest, len(joined.ids) - rest)]
        else:
            self._counts["documents split"] += int((lengths + gone > self._whole).sum())
            if surplus:
                lengths, gone = np.append(lengths, surplus), np.append(gone, rest_gone)
                records = np.append(records, fragments.records[-1])
            pieces = self._split(joined, lengths, gone, records)
            kept = [(rest + surplus, len(joined.ids) - rest - surplus)]
        still_open = take_runs(joined, *np.array(kept).T)
        self._open, self._num_open = [still_open], len(still_open.ids)
        self._num_gone = rest_gone + len(joined.ids) - rest - self._num_open
        return self._with_targets(pieces)

    def _split(self, joined: Runs, lengths: Array, gone: Array, records: Array) -> _Pieces:
        counts = np.where(lengths + gone > self._whole, -(-lengths // self._piece), 1)
        firsts, is_last = ramps(counts) * self._piece, np.zeros(counts.sum(), bool)
        is_last[offsets(counts)[1:] - 1] = True
        # A last piece of one token would hold no target, so it takes one from the piece before.
        firsts -= is_last & (firsts > 0) & (firsts == np.repeat(lengths, counts) - 1) & (self._piece > 2)
        sizes = np.where(is_last, np.repeat(lengths, counts), np.roll(firsts, -1)) - firsts
        total = int(sizes.sum())
        runs = Runs(joined.ids[:total], sizes, None, None if joined.targets is None else joined.targets[:total])
        return _Pieces(runs, np.repeat(records, counts), firsts + np.repeat(gone, counts), np.zeros_like(firsts))

    def _truncate(self, joined: Runs, starts: Array, lengths: Array, gone: Array, records: Array) -> _Pieces:
        runs = take_runs(joined, starts, np.minimum(lengths, self._piece))
        last_ids, is_cut = joined.ids[starts + lengths - 1], lengths > self._piece
        closes = is_cut & np.isin(last_ids, self._closing_ids or ())
        runs.ids[offsets(runs.lengths)[1:][closes] - 1] = last_ids[closes]
        self._counts["documents truncated"] += int(is_cut.sum())
        cut_off = lengths + gone - runs.lengths
        self._counts["tokens cut off"] += int(cut_off.sum())
        return _Pieces(runs, records, np.zeros_like(records), cut_off)

    def _with_targets(self, pieces: _Pieces) -> _Pieces:
        """A piece's first token is never a target, since nothing comes before it."""
        runs = pieces.runs
        if runs.targets is None:
            return pieces
        edges, sums = offsets(runs.lengths), offsets(runs.targets)
        useful = np.flatnonzero(sums[edges[1:]] > sums[edges[:-1] + 1])
        self._counts[NO_TARGET] += len(runs.lengths) - len(useful)
        kept = take_runs(runs, edges[useful], runs.lengths[useful])
        return _Pieces(kept, pieces.records[useful], pieces.firsts[useful], pieces.cut_off[useful])


class DocumentPacker:
    def __init__(self, max_length: int | None, closing_ids: tuple[int, ...] | None, counts: Counter[str]) -> None:
        self._is_limited, self._counts = max_length is not None, counts
        self._splitter = _Splitter(max_length or MAX_SEQ_LEN, max_length or MAX_SEQ_LEN, counts, closing_ids)

    def add(self, fragments: Fragments) -> Iterator[Samples]:
        pieces = self._splitter.add(fragments)
        if not self._is_limited and pieces.runs.lengths.max(initial=0) == MAX_SEQ_LEN:
            raise InputError(f"A document has {MAX_SEQ_LEN:,} tokens or more. Split it with --max-length or --lines.")
        if len(pieces.records):
            self._counts["samples of one token, which hold no target"] += int((pieces.runs.lengths == 1).sum())
            yield encode_runs(
                pieces.runs, {"record": pieces.records, "first_token": pieces.firsts, "cut_off": pieces.cut_off}
            )

    def finish(self) -> Iterator[Samples]:
        return iter(())


class BestFitPacker:
    """Best-fit decreasing over BEST_FIT_TOKENS at a time.

    Rows are filled to `seq_len` tokens, which both layouts deliver whole. Only a document of exactly `seq_len + 1`
    takes a window's last place.
    """

    def __init__(self, seq_len: int, counts: Counter[str]) -> None:
        self._seq_len, self._splitter = seq_len, _Splitter(seq_len, seq_len + 1, counts)
        self._held: list[Runs] = []
        self._num_held = 0

    def add(self, fragments: Fragments) -> Iterator[Samples]:
        runs = self._splitter.add(fragments).runs
        self._held.append(runs)
        self._num_held += len(runs.ids)
        while self._num_held >= BEST_FIT_TOKENS:
            held = join_runs(self._held)
            edges = offsets(held.lengths)
            count = int(edges.searchsorted(BEST_FIT_TOKENS))
            yield from self._pack(held, edges[:count], held.lengths[:count])
            self._held = [take_runs(held, edges[count:-1], held.lengths[count:])]
            self._num_held = len(self._held[0].ids)

    def finish(self) -> Iterator[Samples]:
        if self._num_held:
            held = join_runs(self._held)
            yield from self._pack(held, offsets(held.lengths)[:-1], held.lengths)

    def _pack(self, held: Runs, starts: Array, lengths: Array) -> Iterator[Samples]:
        rows = sorted(sorted(row) for row in best_fit(lengths, self._seq_len))
        at_once = max(1, EMIT_TOKENS // self._seq_len)
        for first in range(0, len(rows), at_once):
            some = rows[first : first + at_once]
            pieces = [piece for row in some for piece in row]
            runs = take_runs(held, starts[pieces], lengths[pieces])
            edges, opens = offsets(runs.lengths), np.zeros(len(runs.ids), bool)
            opens[edges[:-1]] = True
            targets = None if runs.targets is None else runs.targets & ~opens
            yield encode_runs(Runs(runs.ids, np.diff(edges[offsets(list(map(len, some)))]), opens, targets), {})


def best_fit(lengths: Array, capacity: int) -> list[list[int]]:
    """Longest first, each item goes to the row that it leaves the least room in."""
    rows: list[list[int]] = []
    rooms: list[int] = []
    with_room: dict[int, list[list[int]]] = {}
    order = np.argsort(-lengths, kind="stable")
    for item, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect.bisect_left(rooms, length)
        if at == len(rooms):
            room = capacity
            rows.append(row := [])
        else:
            room = rooms[at]
            row = with_room[room].pop()
            if not with_room[room]:
                del with_room[room], rooms[at]
        row.append(item)
        if (room := room - length) > 0:
            if room not in with_room:
                bisect.insort(rooms, room)
            with_room.setdefault(room, []).append(row)
    return rows
