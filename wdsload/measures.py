"""The rows and padded widths of samples, from the index alone, so that any rank can plan any other's batches."""

import numpy as np

from wdsload.arrays import Array, groups, offsets, ramps
from wdsload.catalog import Catalog
from wdsload.collate.padding import Padding
from wdsload.errors import OptionError
from wdsload.order.sources import Locator
from wdsload.order.track import Sizes


class Measures:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._options = catalog, catalog.options
        self._is_qa = catalog.content.kind == "qa"
        self._padding = Padding.from_options(catalog.options, catalog.content.pad_id)

    def of_draws(self, locator: Locator, source: Array, draw: Array) -> Sizes:
        places = locator.locate(source, draw)
        by_shard = list(groups(places.shard))
        self._catalog.prepare([shard for shard, _ in by_shard], "num_rows" if self._is_qa else "length")
        num_rows = np.ones(len(draw), np.int64)
        for shard, at in by_shard if self._is_qa else ():
            num_rows[at] = self._catalog.column(shard, "num_rows")[places.position[at]]
        widths = None
        if self._options.uses_lengths:
            starts = offsets(num_rows)
            widths = np.zeros((starts[-1], 2), np.int64)
            for shard, at in by_shard:
                rows = np.repeat(starts[:-1][at], num_rows[at]) + ramps(num_rows[at])
                widths[rows] = self._widths(shard, places.position[at])
        return Sizes(num_rows if self._is_qa else None, widths)

    def check_fit(self, *, whole_pages: bool) -> None:
        """Refuse a batch size that some row or whole page exceeds, now and not hours into the run."""
        catalog, batch_size, max_tokens = self._catalog, self._options.batch_size, self._options.max_tokens
        most_rows = catalog.counts("max_rows") if whole_pages else np.ones(len(catalog.shards), np.int64)
        if batch_size and most_rows.max() > batch_size:
            raise OptionError(
                f"{catalog.shards[most_rows.argmax()].path} has a page of {most_rows.max()} pairs,"
                " and whole_pages keeps"
                f" a page in one batch. Use batch_size={most_rows.max()} or more, or whole_pages=False."
            )
        if max_tokens:
            bounds = most_rows * (1 + self._is_qa) * self._padding.widths(catalog.counts("max_length"))
            needed = max(
                (self._most_tokens(s, whole_pages) for s in np.flatnonzero(bounds > max_tokens).tolist()), default=0
            )
            if needed > max_tokens:
                raise OptionError(
                    f"The largest {'page' if whole_pages else 'row'} takes {needed} tokens with its padding."
                    f" Use max_tokens={needed} or more, or cut rows with max_length."
                )

    def _most_tokens(self, shard: int, whole_pages: bool) -> int:
        widths = self._widths(shard, np.arange(self._catalog.shards[shard].num_samples))
        if not whole_pages:
            return int(widths.sum(axis=1).max())
        num_rows = self._catalog.column(shard, "num_rows")
        return int((np.maximum.reduceat(widths, offsets(num_rows)[:-1]).sum(axis=1) * num_rows).max())

    def _widths(self, shard: int, samples: Array) -> Array:
        """[rows, 2]: the widths of question and answer, or a document's and 0."""
        column = self._catalog.column
        if not self._is_qa:
            lengths = column(shard, "length")[samples].astype(np.int64) - (self._options.layout == "shifted")
            return np.stack([self._padding.widths(lengths), np.zeros_like(lengths)], axis=1)
        num_rows = column(shard, "num_rows")
        rows = np.repeat(offsets(num_rows)[samples], num_rows[samples]) + ramps(num_rows[samples])
        sides = [column(shard, f"row_{side}_length")[rows].astype(np.int64) for side in ("question", "answer")]
        return self._padding.widths(np.stack(sides, axis=1))
