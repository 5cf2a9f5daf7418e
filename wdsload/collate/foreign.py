"""Samples that another tool wrote, handed on as stock webdataset would."""

from collections.abc import Sequence

import numpy as np

from wdsload.collate.rows import SHARD, SOURCE_ID, Batch, Rows, Tally


class ForeignBundle:
    is_even = False

    def __init__(self, shard_names: Sequence[str], rows: Rows) -> None:
        self._rows, self._urls = rows, [shard_names[shard] for shard in rows.facts[SHARD].tolist()]
        self.tally = Tally(rows.edges, rows.facts[SOURCE_ID], *np.zeros((3, len(self._urls)), np.int64))

    def batch(self, first: int, stop: int) -> Batch:
        row = self._rows.edges[first]
        return {**self._rows.samples[row], "__url__": self._urls[row]}
