"""A stretch of a shard as the work of a job: its samples go through the teacher, and into new shards."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from wdsgen.inspection.totals import TEACHER_LOSS, TEACHER_TARGETS
from wdsgen.jobs import Bench, UnitResult
from wdsgen.teacher.samples import Sample, Teacher, read_samples
from wdsload.arrays import Array
from wdsload.errors import InputError
from wdsload.format import teacher as teacher_format
from wdsload.format.dataset import Dataset
from wdsload.format.manifest import Shard, TeacherInfo
from wdsload.format.samples import Samples
from wdsload.format.tokens import STARTS, TARGETS
from wdsload.order.permutation import derive

# A unit is what a restart keeps and what a task takes, so even a small dataset has a good many.
MIN_UNITS, MIN_UNIT_POSITIONS, MAX_UNIT_POSITIONS = 64, 1 << 13, 1 << 21
GROUP_VALUES = 1 << 24


def unit_ranges(shards: Sequence[Shard]) -> Iterator[tuple[Shard, int, int]]:
    total = sum(shard.num_tokens for shard in shards)
    positions = min(MAX_UNIT_POSITIONS, max(MIN_UNIT_POSITIONS, total // MIN_UNITS))
    for shard in shards:
        step = 8 * math.ceil(positions * shard.num_samples / shard.num_tokens / 8)
        yield from ((shard, start, min(start + step, shard.num_samples)) for start in range(0, shard.num_samples, step))


@dataclass(frozen=True)
class TeacherWork:
    number: int
    source: Dataset
    shard: Shard
    start: int
    stop: int
    teacher: Teacher
    info: TeacherInfo
    seed: int

    @property
    def size(self) -> int:
        return self.shard.num_tokens * (self.stop - self.start) // self.shard.num_samples

    def __call__(self, bench: Bench) -> UnitResult:
        shard, columns, loss, num_targets = self.shard, self.source.columns(self.shard), 0.0, 0
        samples = read_samples(self.source, shard, self.start, self.stop)
        at_once = min(256, max(1, GROUP_VALUES // (self.info.width * shard.max_length)))
        while group := list(itertools.islice(samples, at_once)):
            outputs = self._outputs(group, bench)
            encoded = bench.crew.map(teacher_format.encode, outputs, itertools.repeat(self.info))
            rows = [{**sample.members, **members} for sample, members in zip(group, encoded, strict=True)]
            lengths, numbers = np.array([len(sample.ids) for sample in group]), [sample.number for sample in group]
            bench.writers.stream(shard.split, shard.language, first_key=group[0].key).add(
                Samples(
                    {name: [row[name] for row in rows] for name in rows[0]},
                    lengths,
                    lengths,
                    {name: values[numbers] for name, values in columns.items()},
                )
            )
            for sample, output in zip(group, outputs, strict=True):
                losses = output["loss"][self._counted(sample)]
                loss, num_targets = loss + float(losses.clip(None, 100).sum(dtype=float)), num_targets + len(losses)
        # Whole numbers add up to the same total however the units are grouped into tasks.
        return UnitResult(counts={TEACHER_LOSS: round(1000 * loss), TEACHER_TARGETS: num_targets})

    def _counted(self, sample: Sample) -> Array:
        targets, starts = sample.flags(TARGETS), sample.flags(STARTS) if self.info.documents_alone else None
        counted = np.ones(len(sample.ids), bool) if targets is None else targets
        return (counted if starts is None else counted & ~starts)[1:]

    def _outputs(self, group: list[Sample], bench: Bench) -> list[dict[str, Array]]:
        import torch

        from wdsgen.teacher.reduction import reduce_logits

        info, parts = self.info, [dict[int, dict[str, Array]]() for _ in group]
        with torch.inference_mode():
            for span in self.teacher.spans(group):
                targets = [group[at].ids[start + 1 : stop + 1] for at, start, stop in span.runs]
                seeds = [derive(self.seed, group[at].key, start) for at, start, _ in span.runs]
                for run, part in zip(span.runs, reduce_logits(span.slices, targets, seeds, info), strict=True):
                    if len(broken := np.flatnonzero(~np.isfinite(part["normalizer"]))):
                        raise InputError(
                            f"{self.teacher.name} gives NaN or infinite logits for {group[run.sample].key} at position"
                            f" {run.start + broken[0]}. Compute them in a wider type, and check the padding side."
                        )
                    parts[run.sample][run.start] = part
                    bench.advance(run.stop - run.start)
        nothing = {
            "ids": (0, info.width),
            "logprobs": (0, info.width),
            "sums": (0, len(info.temperatures)),
            "loss": (0,),
        }
        return [
            {name: np.concatenate([found[start][name] for start in sorted(found)]) for name in found[0]}
            if found
            else {name: np.zeros(shape) for name, shape in nothing.items()}
            for found in parts
        ]
