"""Evidence that imported logits are shifted, or belong to other samples. A merely poor teacher passes."""

import copy
import itertools
from collections.abc import Sequence

import numpy as np

from wdsgen.teacher.logit_files import FileTeacher
from wdsgen.teacher.samples import Sample, read_samples
from wdsload.arrays import Array
from wdsload.errors import InputError
from wdsload.format.dataset import Dataset
from wdsload.format.manifest import Shard

PROBES = 32
POSITIONS = 64
MAX_CANDIDATES = 50_000
PLAIN_GAIN_NATS = 1.0
PLAIN_SIGMAS = 6.0
LEAST_SPREAD_NATS = 1.0
"""A few positions can agree by chance, so their own spread proves nothing."""
_LOWEST = -30.0


def check_alignment(teacher: FileTeacher, dataset: Dataset, shards: Sequence[Shard]) -> None:
    every = itertools.chain.from_iterable(read_samples(dataset, shard, 0, shard.num_samples) for shard in shards)
    total = sum(shard.num_samples for shard in shards)
    probes, heads = [], []
    for at, sample in enumerate(itertools.islice(every, MAX_CANDIDATES)):
        heads.append(np.pad(sample.ids[1 : POSITIONS + 1], (0, POSITIONS), constant_values=-1)[:POSITIONS])
        if at % max(1, min(total, MAX_CANDIDATES) // PROBES) == 0 and len(sample.ids) > 3:
            probes.append(sample)
    if not probes:
        return
    _check_padding_side(teacher, probes)
    _check_shift(teacher, probes)
    _check_order(teacher, probes, np.array(heads), sees_all=total <= MAX_CANDIDATES)


def _logprobs(teacher: FileTeacher, sample: Sample) -> Array:
    logits = teacher.logits_of(sample)[:POSITIONS].float()
    result: Array = logits.log_softmax(-1).nan_to_num(_LOWEST).clamp(min=_LOWEST).cpu().numpy()
    return result


def _shift_scores(teacher: FileTeacher, probes: Sequence[Sample]) -> dict[int, Array]:
    """The log-probabilities that row t gives to token t + 1 + shift."""
    scores: dict[int, list[Array]] = {-1: [], 0: [], 1: []}
    for sample in probes:
        logprobs = _logprobs(teacher, sample)
        rows = np.arange(len(logprobs) - 1)
        for shift, found in scores.items():
            found.append(logprobs[rows, sample.ids[rows + 1 + shift]])
    return {shift: np.concatenate(found) for shift, found in scores.items()}


def _is_plainly_better(other: Array, own: Array) -> bool:
    gains = other - own
    spread = max(gains.std(), LEAST_SPREAD_NATS)
    return bool(gains.mean() > max(PLAIN_GAIN_NATS, PLAIN_SIGMAS * spread / np.sqrt(len(gains))))


def _check_padding_side(teacher: FileTeacher, probes: Sequence[Sample]) -> None:
    other = copy.copy(teacher)
    other.is_left_padded = not teacher.is_left_padded
    own, others = (max(_shift_scores(each, probes).values(), key=lambda x: x.mean()) for each in (teacher, other))
    if _is_plainly_better(others, own) and others.mean() > PLAIN_GAIN_NATS - np.log(teacher.vocab_size):
        side = "left" if other.is_left_padded else "right"
        raise InputError(f"The rows of {teacher.path} are padded on the {side}. Pass --logits-padding-side {side}.")


def _check_shift(teacher: FileTeacher, probes: Sequence[Sample]) -> None:
    scores = _shift_scores(teacher, probes)
    # Under left padding, a shift of one is all that shows whether the teacher was given the end token.
    if teacher.is_left_padded and _is_plainly_better(scores[-1 if teacher.saw_last_token else 1], scores[0]):
        teacher.saw_last_token = not teacher.saw_last_token
        scores = _shift_scores(teacher, probes)
    for shift, about in ((-1, "t"), (1, "t + 2")):
        if _is_plainly_better(scores[shift], scores[0]):
            raise InputError(
                f"The logits in {teacher.path} are shifted: row t predicts token {about} (loss"
                f" {-scores[shift].mean():.2f}),"
                f" not token t + 1 (loss {-scores[0].mean():.2f}). Save them as the model gave them, for the same ids."
            )


def _check_order(teacher: FileTeacher, probes: Sequence[Sample], heads: Array, *, sees_all: bool) -> None:
    """Look for a sample that fits a row far better than its own."""
    strays, surprise = [], []
    for sample in probes:
        logprobs = _logprobs(teacher, sample)
        rows = np.arange(len(logprobs))
        own, others = logprobs[rows, sample.ids[rows + 1]], heads[:, : len(rows)]
        gains = np.where(others >= 0, logprobs[rows, others] - own, 0)
        counts = (others >= 0).sum(axis=1)
        best = int((gains.sum(axis=1) / np.sqrt(counts.clip(1))).argmax())
        if counts[best] >= 8 and _is_plainly_better(gains[best, : counts[best]], np.zeros(1)):
            strays.append((sample, best))
        surprise.append((np.exp(logprobs) * logprobs).sum(axis=1).mean() - own.mean())
    if len(strays) >= max(1, len(probes) // 8):
        raise InputError(
            f"The rows of {teacher.path} are in another order: the one for {strays[0][0].key} fits sample"
            f" {strays[0][1]} far better. Save the rows in the order of the input, unshuffled."
        )
    if not sees_all and np.median(surprise) > 4:
        raise InputError(f"The rows of {teacher.path} are sure of other tokens than the data's. Check their order.")
