"""A file of dense logits as a teacher. It is memory-mapped, and its rows are matched to samples by number."""

import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdsgen.teacher.samples import Run, Sample, Span
from wdsgen.teacher.tensor_files import map_logits
from wdsload.arrays import Array, offsets
from wdsload.errors import InputError
from wdsload.format.dataset import Dataset
from wdsload.format.manifest import Shard


class FileTeacher:
    """A row belongs to a window, or to an input record of a dataset of documents, which may have become several."""

    def __init__(self, logits: Any, dataset: Dataset, shards: Sequence[Shard], padding_side: str) -> None:
        is_file = isinstance(logits, str | os.PathLike)
        self.path = os.fspath(logits) if is_file else "the logits"
        self.name = os.path.basename(self.path)
        self._logits = map_logits(self.path) if is_file else logits
        self.identity = (os.stat(self.path).st_size, os.stat(self.path).st_mtime_ns) if is_file else os.urandom(8)
        if len(getattr(self._logits, "shape", ())) != 3 or "float" not in str(self._logits.dtype):
            raise InputError(f"{self.path} must hold floats of the shape [samples, positions, vocabulary]. Save it so.")
        num_rows, self._width, self.vocab_size = self._logits.shape
        self._first = dict(
            zip((shard.path for shard in shards), offsets([s.num_samples for s in shards]).tolist(), strict=False)
        )
        self.is_left_padded = padding_side == "left"
        is_windows = dataset.content.kind == "windows"
        self._rows, self._starts, lengths, self._totals = (_windows if is_windows else _documents)(
            dataset, shards, num_rows, self.path
        )
        needed = int((self._starts + lengths).max()) - 1
        most = (dataset.content.seq_len or 0) + 1 if is_windows else self._width
        if not needed <= self._width <= most:
            raise InputError(
                f"{self.path} has {self._width:,} positions in a row, and the {dataset.content.kind} need {needed:,}."
                " Compute the logits on the dataset's own ids, or write it with a matching --seq-len or --max-length."
            )
        self.saw_last_token = self._width != self._totals.max() - 1
        """Whether the teacher's input held each record's last token, which has no target. It moves left padding."""

    def logits_of(self, sample: Sample) -> Tensor:
        """[input positions, vocabulary]"""
        at = self._first[sample.shard.path] + sample.number
        padding = max(0, self._width - self._totals.item(at) + (not self.saw_last_token)) if self.is_left_padded else 0
        start = padding + self._starts.item(at)
        values = self._logits[self._rows.item(at), start : start + len(sample.ids) - 1]
        if isinstance(values, Tensor):
            return values.detach()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About a read-only array, which is never written to.
            return torch.from_numpy(np.ascontiguousarray(values, values.dtype.newbyteorder("=")))

    def spans(self, samples: Sequence[Sample]) -> Iterator[Span]:
        for at, sample in enumerate(samples):
            if len(logits := self.logits_of(sample)):
                yield Span([Run(at, 0, len(logits))], iter([logits]))


def _windows(dataset: Dataset, shards: Sequence[Shard], num_rows: int, path: str) -> tuple[Array, Array, Array, Array]:
    """For each sample: its row, its first position there, its length, and the length of what the row was made from."""
    lengths = np.concatenate([dataset.sample_lengths(shard) for shard in shards])
    if num_rows != len(lengths):
        raise InputError(
            f"{path} has {num_rows:,} rows, and the dataset has {len(lengths):,} windows."
            " Give a row for each window in stored order, or choose one split with --split."
        )
    return np.arange(num_rows), np.zeros(num_rows, np.int64), lengths, lengths


def _documents(
    dataset: Dataset, shards: Sequence[Shard], num_rows: int, path: str
) -> tuple[Array, Array, Array, Array]:
    records, starts, lengths, cut_off = (
        np.concatenate([dataset.column(s, name).astype(np.int64) + (name == "record") * s.first_record for s in shards])
        for name in ("record", "first_token", "length", "cut_off")
    )
    kept, places = np.unique(records, return_inverse=True)
    totals = np.zeros(len(kept), np.int64)
    np.maximum.at(totals, places, starts + lengths + cut_off)
    if num_rows not in (dataset.manifest.num_records, len(kept)):
        raise InputError(
            f"{path} has {num_rows:,} rows, and the dataset was written from {dataset.manifest.num_records:,} records,"
            f" of which {len(kept):,} gave these samples. Give a row for each, in the order of the input."
        )
    return records if num_rows == dataset.manifest.num_records else places, starts, lengths, totals[places]
