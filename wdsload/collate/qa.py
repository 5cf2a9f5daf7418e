"""Batches of question-answer pairs."""

import operator
from collections.abc import Sequence

import numpy as np

from wdsload.arrays import Array, among, groups
from wdsload.collate.padding import Padding, cut_ids
from wdsload.collate.rows import PART, SAMPLE_ID, SOURCE_ID, Batch, Rows, Tally, row_keys, with_fillers
from wdsload.format.manifest import Content
from wdsload.format.qa import NO_PAGE_ID
from wdsload.options import Options


class PairCollator:
    def __init__(self, content: Content, options: Options, repeated_ids: Sequence[Array] = ()) -> None:
        """`repeated_ids` holds, for each source or for all at once, the sorted page ids that are not unique."""
        self._content, self._repeated_ids = content, repeated_ids
        self._padding = Padding.from_options(options, content.pad_id)
        self._dtype = np.dtype(content.dtype).newbyteorder("<") if content.dtype else None
        self._row_keys = frozenset([*options.extra_keys, "sample_mask", "source_id"])
        self._least_rows = options.batch_size if options.last_batch == "pad" else 1
        self._batched = options.batched

    def __call__(self, rows: Rows) -> tuple[Batch, Tally]:
        pages, facts = rows
        if self._batched:
            pairs = list(map(operator.getitem, pages, facts[PART].tolist()))
        else:
            pairs, facts = pages[0], facts.repeat(len(pages[0]), axis=1)
        questions, answers, own_ids = zip(*pairs, strict=True) if pairs else ((), (), ())
        num_rows = max(len(pairs), self._least_rows or 1)
        batch: Batch = {}
        num_tokens, num_slots, cuts = np.zeros(num_rows, np.int64), 0, np.zeros(len(pairs), np.int64)
        for name, texts in (("question", questions), ("answer", answers)):
            if self._dtype is None:
                batch[name] = [*texts, *[""] * (num_rows - len(texts))]
                continue
            item_bytes, limit = self._dtype.itemsize, self._padding.max_length
            lengths = np.array([len(ids) // item_bytes for ids in texts], np.int64)
            longest = int(lengths.max(initial=0))
            if limit and longest > limit:
                closing = self._content.closing_ids
                texts = tuple(  # noqa: PLW2901
                    cut_ids(ids, limit, item_bytes, closing) if len(ids) > limit * item_bytes else ids for ids in texts
                )
                cuts += np.maximum(lengths - limit, 0)
                lengths, longest = np.minimum(lengths, limit), limit
            lengths = with_fillers(lengths, num_rows, 0)
            mask = self._padding.mask(lengths, self._padding.width(longest))
            batch[f"{name}_input_ids"] = self._padding.stack_ids(texts, self._dtype, mask)
            batch[f"{name}_attention_mask"] = mask
            num_tokens += lengths
            num_slots += mask.shape[1]
        batch["page_id"] = with_fillers(self._page_ids(np.array(own_ids, np.int64), facts), num_rows, NO_PAGE_ID)
        batch.update(row_keys(facts, num_rows, self._row_keys))
        tally = Tally(facts[SOURCE_ID], num_tokens[: len(pairs)], num_slots, num_rows - len(pairs))
        return batch, tally._replace(rows_cut=int(np.count_nonzero(cuts)), tokens_cut=int(cuts.sum()))

    def _page_ids(self, own_ids: Array, facts: Array) -> Array:
        """A page's own id where that is a unique int64, else one made from its place, far below any of those."""
        unusable: Array = own_ids == NO_PAGE_ID
        for source, at in groups(facts[SOURCE_ID]) if len(self._repeated_ids) > 1 else [(0, slice(None))]:
            if self._repeated_ids and len(repeated := self._repeated_ids[source]):
                unusable[at] |= among(own_ids[at], repeated)
        return np.where(unusable, facts[SAMPLE_ID] + (NO_PAGE_ID + 1), own_ids)
