"""`wdsgen teacher`: the same samples, with a teacher's output in them."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from wdsgen.inspection.totals import TEACHER_LOSS, TEACHER_TARGETS
from wdsgen.jobs import Bench, Job, UnitResult, job_id, open_output, run_job, task_of, unit_number_of
from wdsgen.output.publication import stored_definition
from wdsgen.settings import ShardSettings, refuse, split_settings
from wdsgen.summary import Summary
from wdsgen.teacher.samples import Sample, Teacher, check_vocabulary, read_samples
from wdsload.arrays import Array
from wdsload.errors import InputError
from wdsload.extras import require
from wdsload.format import teacher as teacher_format
from wdsload.format.codecs import MAX_BLOCK_BYTES
from wdsload.format.dataset import Dataset
from wdsload.format.manifest import Shard, TeacherInfo
from wdsload.format.samples import Samples
from wdsload.format.tokens import STARTS, TARGETS
from wdsload.order.permutation import derive
from wdsload.storage import Location, open_store

DEFAULT_TOP_K = 64
DEFAULT_TEMPERATURES = (1.0, 2.0, 4.0)
STEPS_PER_NAT = 32
FINE_STEPS_PER_NAT = 1024
"""For a k of the whole vocabulary, which is asked for to be exact."""

# A unit is what a restart keeps and what a task takes, so even a small dataset has a good many.
MIN_UNITS, MIN_UNIT_POSITIONS, MAX_UNIT_POSITIONS = 64, 1 << 13, 1 << 21
GROUP_VALUES = 1 << 24


@dataclass(frozen=True, kw_only=True)
class TeacherSettings(ShardSettings):
    top_k: int | None = None
    draws: int | None = None
    dense: bool = False
    temperature: Sequence[float] | float = ()
    split: str | None = None
    batch_size: int | None = None
    device: Any = None
    documents_alone: bool = False
    logits_padding_side: str | None = None
    seed: int = 0

    @property
    def temperatures(self) -> tuple[float, ...]:
        given = [self.temperature] if isinstance(self.temperature, int | float) else list(self.temperature)
        refuse(
            not all(0.01 <= value <= 100 for value in given) or len(given) > 32,
            "--temperature must be from 0.01 to 100.",
        )
        refuse(given and self.dense, "--dense serves every temperature. Leave out --temperature.")
        return () if self.dense else tuple(sorted({*DEFAULT_TEMPERATURES, *map(float, given)}))


def write_teacher(
    dataset: Location, output: Location, *, model: Any = None, logits: Any = None, **options: Any
) -> Summary:
    """Copy windows or documents, adding the output of `model` or the rows of `logits`.

    `model` is a hub name, a path, a Transformers model, or any callable from [batch, positions] ids to logits.
    `logits` is a file or an array. `options` are the flags of `wdsgen teacher`, with underscores.
    """
    started = time.monotonic()
    settings, run = split_settings(TeacherSettings, options)
    refuse((model is None) == (logits is None), "Give either --model or --logits.")
    refuse(
        sum(map(bool, (settings.top_k, settings.draws, settings.dense))) > 1,
        "Give one of --top-k, --draws and --dense.",
    )
    refuse(
        run.executor or run.scheduler or run.append, "A teacher runs in this process. Split it with --task, then merge."
    )
    refuse(
        model is None and (settings.documents_alone or settings.batch_size or settings.device),
        "--documents-alone, --batch-size and --device need --model.",
    )
    refuse(logits is None and settings.logits_padding_side, "--logits-padding-side needs --logits.")
    require("torch", "teacher", "wdsgen teacher")
    with contextlib.closing(open_store(dataset, run.access())) as store:
        source = Dataset(store)
        shards = _shards(source, settings)
        with open_output(output, run) as publication:
            teacher = _teacher(model, logits, source, shards, settings)
            info = _info(teacher, settings, max(shard.max_length for shard in shards))
            content = replace(
                source.content, teacher=info, compression=settings.compression or source.content.compression
            )
            shared = job_id(source.manifest.fingerprint, content, settings.split, settings.seed, settings.shard_size)
            job_name = job_id(shared, teacher.identity, settings.logits_padding_side, run.task)
            manifest, num_kept = publication.begin(job_name), 0
            if manifest is None:
                units = [
                    _Work(at, source, *span, teacher, info, settings.seed) for at, span in enumerate(_spans(shards))
                ]
                job = Job(units, content.compression, settings.shard_size, " positions", stays_here=True)
                result, num_kept = run_job(job, publication, run)
                # Merging adds these up, so one task alone carries over each of the source's figures.
                index, count = run.task or (0, 1)
                counts = source.manifest.counts if index == 0 and not settings.split else {}
                manifest = publication.publish(
                    content,
                    [replace(s, first_record=units[unit_number_of(s)].shard.first_record) for s in result.shards],
                    num_records=source.manifest.num_records if index == count - 1 else 0,
                    counts={**counts, **result.counts},
                    definition=stored_definition(source),
                    task=task_of(shared, run),
                )
    return Summary(publication.destination.name, manifest, time.monotonic() - started, units_kept=num_kept)


def _shards(source: Dataset, settings: TeacherSettings) -> list[Shard]:
    where, kind = source.store.describe(), source.content.kind
    refuse(kind not in ("windows", "documents"), f"A teacher needs windows or documents, and {where} holds {kind}.")
    shards = [shard for shard in source.manifest.shards if settings.split in (None, shard.split)]
    refuse(not shards, f"{where} has no split {settings.split!r}. Check --split.")
    refuse(
        settings.documents_alone and kind == "windows" and any(STARTS not in shard.members for shard in shards),
        f"--documents-alone needs document starts, and {where} was written from input that has none.",
    )
    return shards


def _teacher(model: Any, logits: Any, source: Dataset, shards: list[Shard], settings: TeacherSettings) -> Teacher:
    from wdsgen.teacher.alignment import check_alignment
    from wdsgen.teacher.logit_files import FileTeacher
    from wdsgen.teacher.models import ModelTeacher

    if model is None:
        from_file = FileTeacher(logits, source, shards, settings.logits_padding_side or "right")
        check_vocabulary(from_file, source.content)
        check_alignment(from_file, source, shards)
        return from_file
    teacher = ModelTeacher(
        model,
        source.content,
        device=settings.device,
        batch_size=settings.batch_size or 8,
        documents_alone=settings.documents_alone,
        longest=max(shard.max_length for shard in shards),
    )
    ids = next(read_samples(source, shards[0], 0, 1)).ids
    teacher.probe(ids[: max(1, min(16, len(ids) - 1))])
    check_vocabulary(teacher, source.content)
    return teacher


def _info(teacher: Teacher, settings: TeacherSettings, longest: int) -> TeacherInfo:
    size = teacher.vocab_size
    width = size if settings.dense else settings.draws or min(size, settings.top_k or DEFAULT_TOP_K)
    refuse(
        longest * width * (2 if settings.dense else 6) > MAX_BLOCK_BYTES * 0.99,
        f"{width:,} values for each of {longest:,} positions are over the limit of 1 GiB a sample."
        " Use a smaller --top-k.",
    )
    return TeacherInfo(
        name=teacher.name,
        form="dense" if settings.dense else "draws" if settings.draws else "top_k",
        width=width,
        vocab_size=size,
        temperatures=settings.temperatures,
        steps_per_nat=FINE_STEPS_PER_NAT if width == size and not settings.draws else STEPS_PER_NAT,
        documents_alone=settings.documents_alone,
    )


def _spans(shards: Sequence[Shard]) -> Iterator[tuple[Shard, int, int]]:
    total = sum(shard.num_tokens for shard in shards)
    positions = min(MAX_UNIT_POSITIONS, max(MIN_UNIT_POSITIONS, total // MIN_UNITS))
    for shard in shards:
        step = 8 * math.ceil(positions * shard.num_samples / shard.num_tokens / 8)
        yield from ((shard, start, min(start + step, shard.num_samples)) for start in range(0, shard.num_samples, step))


@dataclass(frozen=True)
class _Work:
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
            rows = [{**s.members, **teacher_format.encode(o, self.info)} for s, o in zip(group, outputs, strict=True)]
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
                sample = group[span.sample]
                targets = torch.from_numpy(sample.ids[span.start + 1 : span.stop + 1])
                part = reduce_logits(span.slices, targets, info, derive(self.seed, sample.key, span.start))
                if len(broken := np.flatnonzero(~np.isfinite(part["normalizer"]))):
                    raise InputError(
                        f"{self.teacher.name} gives NaN or infinite logits for {sample.key} at position"
                        f" {span.start + broken[0]}. Compute them in a wider type, and check the padding side."
                    )
                parts[span.sample][span.start] = part
                bench.advance(span.stop - span.start)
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
