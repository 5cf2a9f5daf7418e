"""Samples that another tool wrote, handed on as stock webdataset would."""

from collections.abc import Iterator, Sequence

import numpy as np

from wdsload.collate.rows import SHARD, SOURCE_ID, Batch, Maker, Rows, Tally


class ForeignBundle:
    def __init__(self, shard_names: Sequence[str], rows: Rows) -> None:
        self._shard_names, self._rows = shard_names, rows
        self.tally = Tally(rows.edges, rows.facts[SOURCE_ID], *np.zeros((3, rows.edges[-1]), np.int64))

    def batches(self, make: Maker) -> Iterator[Batch]:
        samples, of_row = self._rows.samples
        for at, shard in zip(of_row.tolist(), self._rows.facts[SHARD].tolist(), strict=True):
            yield {**samples[at], "__url__": self._shard_names[shard]}
