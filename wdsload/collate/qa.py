"""Batches of question-answer pairs."""

import itertools
from collections.abc import Sequence

import numpy as np

from wdsload.arrays import Array, among, groups, offsets, ramps
from wdsload.collate.padding import Gaps, Padding
from wdsload.collate.rows import PART, SAMPLE_ID, SOURCE_ID, Batch, Rows, Seats, Tally
from wdsload.collate.spans import Spans, close_rows, margin_bytes, with_margins
from wdsload.collate.tensors import working_types
from wdsload.format.manifest import Content
from wdsload.format.qa import NO_PAGE_ID, StoredPage, usable_id
from wdsload.format.tokens import IDS_AT, LAYOUT_FIELDS, LENGTH
from wdsload.options import Options

SIDES = ("question", "answer")


class PairBundle:
    is_even = False

    def __init__(self, content: Content, options: Options, repeated_ids: Sequence[Array], rows: Rows) -> None:
        """`repeated_ids` holds, for each source or for all at once, the sorted page ids that are not unique."""
        pages, page_of_row, facts, edges = _distinct_pages(rows) if options.batched else _every_pair(rows)
        seats = Seats(edges, options.least_rows)
        own_ids = np.array([usable_id(page.id) for page in pages], np.int64)[page_of_row]
        self._edges = seats.edges
        self._sides: list[_Side] = []
        self._columns: dict[str, Array | list[str]] = {}
        if content.dtype is None:
            pairs = list(zip(page_of_row.tolist(), facts[PART].tolist(), strict=True))
            for side in SIDES:
                texts = np.array([getattr(pages[page], f"{side}s")[part] for page, part in pairs], object)
                self._columns[side] = seats.spread(texts, "").tolist()
        else:
            spans, page_starts = _spans(pages, np.dtype(content.dtype).itemsize, options)
            questions = page_starts[page_of_row] + 2 * facts[PART]
            for at, side in enumerate(SIDES):
                layout = seats.spread(spans.layout.take(questions + at, 0))
                self._sides.append(_Side(side, spans._replace(layout=layout), seats, content, options))
        self._columns["page_id"] = seats.spread(_page_ids(own_ids, facts, repeated_ids), NO_PAGE_ID)
        self._columns.update(seats.row_keys(facts, (*options.extra_keys, "sample_mask", "source_id")))
        counts = sum((side.counts for side in self._sides), np.zeros((3, seats.edges[-1]), np.int64))
        self.tally = Tally(seats.edges, seats.spread(facts[SOURCE_ID], -1), *counts)

    def batch(self, first: int, stop: int) -> Batch:
        rows = slice(self._edges[first], self._edges[stop])
        batch: Batch = {}
        for side in self._sides:
            side.add_to(batch, first, rows)
        for name, values in self._columns.items():
            batch[name] = values[rows]
        return batch


class _Side:
    """The ids of a bundle's questions, or of its answers."""

    def __init__(self, name: str, spans: Spans, seats: Seats, content: Content, options: Options) -> None:
        padding, stored = Padding.from_options(options, content.pad_id), spans.layout[:, LENGTH]
        lengths = stored.clip(0, padding.max_length)
        self._gaps = Gaps(lengths, padding.widths(seats.largest(lengths)), seats, left=padding.left)
        self._spans, self._pad_id, self._keys = spans, padding.pad_id, (f"{name}_input_ids", f"{name}_attention_mask")
        self._types = working_types(spans.item_bytes, narrow=options.device is not None)
        self._ids_at = spans.layout[:, IDS_AT] - self._gaps.before * spans.item_bytes
        self._closing_ids = spans.closing_ids(lengths < stored, content.closing_ids)
        self.counts = np.stack([lengths, self._gaps.seat_widths, stored - lengths])
        """For the tally: real, padded and cut tokens."""

    def add_to(self, batch: Batch, step: int, rows: slice) -> None:
        gaps = self._gaps
        width = gaps.widths[step]
        batch[self._keys[0]] = ids = self._spans.ids(self._ids_at[rows], width).astype(self._types.ids)
        batch[self._keys[1]] = gaps.mask(rows, width, self._types.mask)
        if self._closing_ids is not None:
            close_rows(ids, self._closing_ids[rows])
        gaps.fill(rows, gaps.longest[step], (ids, self._pad_id))


_Pairs = tuple[list[StoredPage], Array, Array, list[int]]
"""Pages, and for their pairs: each one's page, their facts, and the edges of the steps."""


def _distinct_pages(rows: Rows) -> _Pairs:
    """Each row is a pair, and comes with its whole page."""
    identities = np.fromiter(map(id, rows.samples), np.int64, len(rows.samples))
    _, firsts, page_of_row = np.unique(identities, return_index=True, return_inverse=True)
    return list(map(rows.samples.__getitem__, firsts.tolist())), page_of_row, rows.facts, rows.edges


def _every_pair(rows: Rows) -> _Pairs:
    """Each row is a page."""
    counts = np.array([page.num_pairs for page in rows.samples], np.int64)
    facts = rows.facts.repeat(counts, axis=1)
    facts[PART] = ramps(counts)
    return rows.samples, np.arange(len(counts)).repeat(counts), facts, offsets(counts)[rows.edges].tolist()


def _spans(pages: Sequence[StoredPage], item_bytes: int, options: Options) -> tuple[Spans, Array]:
    """Every text of the pages, and the number of each page's first."""
    nested = [page.lengths for page in pages]
    lengths = np.fromiter(itertools.chain.from_iterable(nested), np.int64)
    margin = margin_bytes(lengths.max(initial=0), item_bytes, options)
    layout = np.zeros((len(lengths), LAYOUT_FIELDS), np.int64)
    layout[:, LENGTH], layout[:, IDS_AT] = lengths, offsets(lengths)[:-1] * item_bytes + margin
    buffer = with_margins([page.ids for page in pages], margin)
    return Spans(buffer, layout, item_bytes), offsets(list(map(len, nested)))


def _page_ids(own_ids: Array, facts: Array, repeated_ids: Sequence[Array]) -> Array:
    """A page's own id where that is a unique int64, else one made from its place, far below any of those."""
    unusable: Array = own_ids == NO_PAGE_ID
    for source, at in groups(facts[SOURCE_ID]) if len(repeated_ids) > 1 else [(0, slice(None))]:
        if repeated_ids and len(repeated := repeated_ids[source]):
            unusable[at] |= among(own_ids[at], repeated)
    return np.where(unusable, facts[SAMPLE_ID] + (NO_PAGE_ID + 1), own_ids)
