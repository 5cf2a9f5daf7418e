"""Batches of question-answer pairs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from wdsload.arrays import Array, among, groups, offsets, ramps
from wdsload.collate.padding import Gaps, Padding
from wdsload.collate.rows import PART, SAMPLE_ID, SOURCE_ID, Batch, Listed, Maker, Rows, Seats, Tally
from wdsload.collate.spans import Spans, close_rows, margin_bytes, with_margins
from wdsload.collate.tensors import as_dicts, working_types
from wdsload.format.manifest import Content
from wdsload.format.qa import NO_PAGE_ID, StoredPage, usable_ids
from wdsload.format.tokens import IDS_AT, LAYOUT_FIELDS, LENGTH
from wdsload.options import Options

SIDES = ("question", "answer")

OwnIds = Callable[[Listed, Array], Array]
"""Given the pages and the source of some rows, their `page_id`, or NO_PAGE_ID for one made from the page's place."""


class PairBundle:
    def __init__(self, content: Content, options: Options, own_ids: OwnIds, rows: Rows) -> None:
        (pages, page_of_row), facts, edges = rows if options.batched else _every_pair(rows)
        seats = Seats(edges, options.least_rows)
        self._edges = seats.edges
        self._sides: list[_Side] = []
        self._texts: dict[str, list[str]] = {}
        if content.dtype is None:
            pairs = list(zip(page_of_row.tolist(), facts[PART].tolist(), strict=True))
            for side in SIDES:
                texts = np.array([getattr(pages[page], f"{side}s")[part] for page, part in pairs], object)
                self._texts[side] = seats.spread(texts, "").tolist()
        else:
            spans, page_starts = _spans(pages, np.dtype(content.dtype).itemsize, options)
            questions = page_starts[page_of_row] + 2 * facts[PART]
            for at in range(len(SIDES)):
                layout = seats.spread(spans.layout.take(questions + at, 0))
                self._sides.append(_Side(spans._replace(layout=layout), seats, content, options))
        ids = own_ids(Listed(pages, page_of_row), facts[SOURCE_ID])
        ids = np.where(ids == NO_PAGE_ID, facts[SAMPLE_ID] + (NO_PAGE_ID + 1), ids)  # Far below any page's own.
        self._row_keys = {
            "page_id": seats.spread(ids, NO_PAGE_ID),
            **seats.row_keys(facts, (*options.extra_keys, "sample_mask", "source_id")),
        }
        counts = sum((side.counts for side in self._sides), np.zeros((3, seats.edges[-1]), np.int64))
        self.tally = Tally(seats.edges, seats.spread(facts[SOURCE_ID], -1), *counts)

    def batches(self, make: Maker) -> Iterator[Batch]:
        steps = list(itertools.starmap(slice, itertools.pairwise(self._edges)))
        columns: dict[str, Iterator[Any]] = {name: map(texts.__getitem__, steps) for name, texts in self._texts.items()}
        for name, side in zip(SIDES, self._sides, strict=False):
            # Both keys draw from one iterator, in turn.
            columns[f"{name}_input_ids"] = columns[f"{name}_attention_mask"] = map(make, side.ids_and_masks())
        for name, values in self._row_keys.items():
            columns[name] = map(make, map(values.__getitem__, steps))
        return itertools.compress(as_dicts(columns), [step.start < step.stop for step in steps])


class _Side:
    """A bundle's questions, or its answers. Several steps are padded as one narrow sheet, and then cut out of it."""

    def __init__(self, spans: Spans, seats: Seats, content: Content, options: Options) -> None:
        padding, stored = Padding.from_options(options, content.pad_id), spans.layout[:, LENGTH]
        lengths = stored.clip(0, padding.max_length)
        widths = padding.widths(seats.largest(lengths))
        self._at_once = seats.steps_per_sheet(widths)
        sheet_widths = np.maximum.reduceat(widths, np.arange(0, len(widths), self._at_once)).repeat(self._at_once)
        self._gaps = Gaps(lengths, sheet_widths[: len(widths)], seats, left=padding.left)
        self._spans, self._edges, self._pad_id = spans, seats.edges, padding.pad_id
        self._columns = [slice(-width, None) if padding.left else slice(width) for width in widths.tolist()]
        self._narrow = options.device is not None
        self._types = working_types(spans.item_bytes, padding.pad_id, narrow=self._narrow)
        self._ids_at = spans.layout[:, IDS_AT] - self._gaps.before * spans.item_bytes
        self._closing_ids = spans.closing_ids(lengths < stored, content.closing_ids)
        self.counts = np.stack([lengths, widths.repeat(seats.sizes), stored - lengths])
        """For the tally: real, padded and cut tokens."""

    def ids_and_masks(self) -> Iterator[Array]:
        """The first step's ids, its mask, the second step's ids, and so on."""
        edges, every = self._edges, range(len(self._columns))
        for first in every[:: self._at_once]:
            steps, top = every[first : first + self._at_once], edges[first]
            ids, mask = self._sheet(slice(top, edges[steps.stop]), self._gaps.widths[first])
            id_type = ids.dtype if self._narrow else self._types.ids
            for at in steps:
                part = slice(edges[at] - top, edges[at + 1] - top), self._columns[at]
                yield ids[part].astype(id_type)
                yield mask[part].astype(self._types.mask)

    def _sheet(self, rows: slice, width: int) -> tuple[Array, Array]:
        ids = self._spans.ids(self._ids_at[rows], width)
        if self._closing_ids is not None:
            close_rows(ids, self._closing_ids[rows])
        if not 0 <= self._pad_id < 1 << 8 * ids.itemsize:
            ids = ids.astype(self._types.ids)
        mask = self._gaps.mask(rows, width, ids.dtype)
        # On short, narrow rows, three passes over everything are quicker than one that picks out the padding.
        ids ^= self._pad_id
        ids *= mask
        ids ^= self._pad_id
        return ids, mask


def _every_pair(rows: Rows) -> Rows:
    """From rows that are pages to rows that are their pairs."""
    pages, of_row = rows.samples
    counts = np.array([page.num_pairs for page in pages], np.int64)[of_row]
    facts = rows.facts.repeat(counts, axis=1)
    facts[PART] = ramps(counts)
    return Rows(Listed(pages, of_row.repeat(counts)), facts, offsets(counts)[rows.edges].tolist())


def _spans(pages: Sequence[StoredPage], item_bytes: int, options: Options) -> tuple[Spans, Array]:
    """Every text of the pages, and the number of each page's first."""
    nested = [page.lengths for page in pages]
    lengths = np.fromiter(itertools.chain.from_iterable(nested), np.int64)
    margin = margin_bytes(lengths.max(initial=0), item_bytes, options)
    layout = np.zeros((len(lengths), LAYOUT_FIELDS), np.int64)
    layout[:, LENGTH], layout[:, IDS_AT] = lengths, offsets(lengths)[:-1] * item_bytes + margin
    cut = with_margins([page.ids for page in pages], margin)
    return Spans(cut, layout, item_bytes), offsets(list(map(len, nested)))


def unique_ids(repeated_ids: Sequence[Array], pages: Listed, source_ids: Array) -> Array:
    """The ids that are unique int64. `repeated_ids` holds the others, sorted, for each source or for all at once."""
    ids: Array = usable_ids([page.id for page in pages.samples])[pages.of_row]
    for source, at in groups(source_ids) if len(repeated_ids) > 1 else [(0, slice(None))]:
        if len(repeated := repeated_ids[source]):
            ids[at] = np.where(among(ids[at], repeated), NO_PAGE_ID, ids[at])
    return ids
