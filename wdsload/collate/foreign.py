"""Samples that another tool wrote, handed on as stock webdataset would."""

from collections.abc import Sequence

from wdsload.collate.rows import SHARD, SOURCE_ID, Batch, Rows, Tally


class ForeignCollator:
    def __init__(self, shard_names: Sequence[str]) -> None:
        self._shard_names = shard_names

    def __call__(self, rows: Rows) -> tuple[Batch, Tally]:
        sample = {**rows.samples[0], "__url__": self._shard_names[rows.facts[SHARD, 0]]}
        return sample, Tally(rows.facts[SOURCE_ID], 0, 0)
