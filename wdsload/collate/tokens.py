"""Batches of windows and of documents."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from wdsload.arrays import Array
from wdsload.collate.boundaries import Boundaries
from wdsload.collate.padding import Gaps, Padding
from wdsload.collate.rows import PART, SOURCE_ID, Batch, Maker, Rows, Seats, Tally
from wdsload.collate.spans import Spans, close_rows, joined
from wdsload.collate.teacher import teacher_keys
from wdsload.collate.tensors import split, to_tensors, working_types
from wdsload.format.manifest import Content
from wdsload.format.tokenizer import IGNORE_INDEX
from wdsload.format.tokens import ABSENT, IDS_AT, LENGTH, TARGETS_AT
from wdsload.options import Options


class TokenBundle:
    """Cuts a [rows, width + 1] matrix of tokens. Inputs are its first columns, and targets its last."""

    def __init__(self, content: Content, options: Options, window_widths: Sequence[int], rows: Rows) -> None:
        """`window_widths` holds the width of `input_ids`, for each source or for all at once. Documents have none."""
        spans, facts, self._row_edges = rows
        if not isinstance(spans, Spans):
            spans = joined(spans, np.dtype(content.dtype).itemsize, max(window_widths, default=0), options)
        seats = Seats(rows.edges, options.least_rows)
        self._spans = spans = spans._replace(layout=seats.spread(spans.layout))
        self._padding = padding = Padding.from_options(options, content.pad_id)
        self._shift = shift = options.layout == "shifted"
        self._edges, self._teacher, self._narrow = seats.edges, content.teacher, options.device is not None
        self._types = working_types(spans.item_bytes, padding.pad_id, narrow=self._narrow)

        stored = spans.layout[:, LENGTH]
        self._firsts, self._kept = _crop(stored, seats.spread(facts[PART]), options)
        if window_widths:
            own_widths = np.array(window_widths).take(facts[SOURCE_ID], mode="clip")
            widths = seats.largest(seats.spread(own_widths, min(window_widths)))
        else:
            widths = padding.widths(seats.largest(self._kept) - shift)
        self._lengths = np.minimum(np.maximum(self._kept - shift, 0), widths.repeat(seats.sizes))
        self._gaps = gaps = Gaps(self._lengths, widths, seats, left=padding.left)
        self._origins = self._firsts - gaps.before
        """For each seat, the token of its sample that lies in the first column."""
        self._ids_at = spans.layout[:, IDS_AT] + self._origins * spans.item_bytes
        tokens_cut = stored - self._kept if options.max_length else np.zeros(len(stored), np.int64)
        self._closing_ids = spans.closing_ids(tokens_cut > 0, content.closing_ids)

        self._has_targets = bool((spans.layout[:, TARGETS_AT] != ABSENT).any())
        self._has_mask = not window_widths if shift else not options.separates_documents
        self._boundaries = None
        if options.separates_documents:
            self._boundaries = Boundaries(spans, self._firsts, self._lengths, gaps, seats, options)
        names = (*options.extra_keys, *(("sample_mask", "source_id") if shift else ()))
        self._row_keys = seats.row_keys(facts, names).items()
        self.tally = Tally(seats.edges, seats.spread(facts[SOURCE_ID], -1), self._lengths, gaps.seat_widths, tokens_cut)
        has_batch_keys = "cu_seq_lens" in options.extra_keys or (options.separates_documents and not shift)
        is_even = not (has_batch_keys or content.teacher or np.ptp(widths) or np.ptp(seats.sizes))
        self._at_once = seats.steps_per_sheet(widths) if is_even else 1
        self._squeeze = not options.batched

    def batches(self, make: Maker) -> Iterator[Batch]:
        return itertools.chain.from_iterable(self._sheets(make))

    def _sheets(self, make: Maker) -> Iterator[Iterable[Batch]]:
        num_steps = len(self._edges) - 1
        for first in range(0, num_steps, self._at_once):
            stop = min(first + self._at_once, num_steps)
            if self._edges[first] == self._edges[stop]:
                continue
            if self._at_once > 1 or self._squeeze:
                yield split(self._cut(first, stop), stop - first, make, squeeze=self._squeeze)
            else:
                yield [to_tensors(self._cut(first, stop), make)]

    def _cut(self, first: int, stop: int) -> Batch:
        """The batches of some steps of one shape, end to end."""
        gaps, types, rows = self._gaps, self._types, slice(self._edges[first], self._edges[stop])
        width = gaps.widths[first]
        tokens = self._spans.ids(self._ids_at[rows], width + self._shift)
        if self._closing_ids is not None:
            close_rows(tokens, self._closing_ids[rows])
        inputs, labels, longest_gap = tokens[:, :width], tokens[:, -width:], max(gaps.longest[first:stop])
        if not self._narrow or longest_gap:
            inputs = inputs.astype(types.ids)
        if not self._narrow or longest_gap or self._has_targets or self._boundaries:
            labels = labels.astype(types.ids)
        if longest_gap:
            gaps.fill(rows, longest_gap, (inputs, self._padding.pad_id), (labels, IGNORE_INDEX))
            if self._padding.left and not self._shift:  # The model would learn a row's first token from the padding.
                padded = np.flatnonzero(gaps.before[rows] % width)
                labels[padded, gaps.before[rows][padded]] = IGNORE_INDEX
        if self._has_targets:
            self._keep_targets(rows, labels)

        batch: Batch = {"input_ids": inputs}
        if self._has_mask:
            batch["attention_mask"] = gaps.mask(rows, width, types.mask)
        batch["targets" if self._shift else "labels"] = labels
        if self._boundaries:
            batch.update(self._boundaries.keys(first, stop, labels))
        if self._teacher:
            taught = self._spans.taught[self._row_edges[first] : self._row_edges[stop]]
            places = self._firsts[rows], np.minimum(self._kept[rows] - 1, width), gaps.before[rows]
            batch.update(teacher_keys(taught, *places, labels.shape, self._teacher, narrow=self._narrow))
        for name, values in self._row_keys:
            batch[name] = values[rows]
        return batch

    def _keep_targets(self, rows: slice, labels: Array) -> None:
        masks_at = self._spans.layout[rows, TARGETS_AT]
        is_target = self._spans.bits(masks_at, self._origins[rows] + self._shift, labels.shape[1])
        is_target[masks_at == ABSENT] = True
        np.copyto(labels, IGNORE_INDEX, where=~is_target)
        is_idle = (labels[:, not self._shift :] == IGNORE_INDEX).all(axis=1) & (masks_at != ABSENT)
        self.tally.without_targets += (np.flatnonzero(is_idle) + rows.start).tolist()


def _crop(stored: Array, parts: Array, options: Options) -> tuple[Array, Array]:
    """The first token that each row takes of its sample, and how many."""
    if seq_len := options.seq_len:
        firsts = parts % np.maximum(1, stored - seq_len) if options.random_offset else parts * seq_len
        return firsts, np.minimum(stored - firsts, seq_len + 1)
    most = options.max_length and options.max_length + (options.layout == "shifted")
    return np.zeros(len(stored), np.int64), np.minimum(stored, most) if most else stored
