"""A teacher's output for each input position of a sample, as members beside its tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wdsload.arrays import Array
from wdsload.format import npy, tar
from wdsload.format.codecs import Buffer
from wdsload.format.manifest import TeacherInfo

IDS = "teacher_ids.npy"
STEPS = "teacher_steps.npy"
SUMS = "teacher_sums.npy"
DENSE = "teacher_logits.npy"

LOWEST_LOGPROB = -1e4
"""Stands in for minus infinity, which would make gradients NaN."""

Taught = dict[str, Array]
"""A decoded sample's teacher data: arrays with a row for each input position."""


def id_dtype(info: TeacherInfo) -> str:
    return "<u2" if info.vocab_size <= 1 << 16 else "<u4"


def draw_shares(temperatures: Sequence[float]) -> list[float]:
    """Draws come from a mixture of the teacher at all temperatures, half at 1, so no draw's weight is large at any."""
    others = len(temperatures) - 1
    return [1.0 if not others else 0.5 if temperature == 1 else 0.5 / others for temperature in temperatures]


def encode(output: Mapping[str, Array], info: TeacherInfo) -> dict[str, bytes]:
    """The members for one sample. `logprobs` must fall from left to right."""
    if info.form == "dense":
        return {DENSE: npy.encode(output["logprobs"].clip(LOWEST_LOGPROB, None).astype("<f2"))}
    levels = np.rint(output["logprobs"] * -info.steps_per_nat).clip(0, 0xFFFF).astype(np.uint16)
    steps = np.diff(levels, axis=1, prepend=np.uint16(0))
    return {
        IDS: npy.encode(output["ids"].astype(id_dtype(info))),
        STEPS: npy.encode(np.stack([steps, steps >> 8]).astype(np.uint8)),  # [2, positions, width]: low, high
        SUMS: npy.encode(output["sums"].clip(LOWEST_LOGPROB, None).astype("<f2")),
    }


def sections(block: Buffer, members: Sequence[str]) -> list[int]:
    """Where a block's numbers change their statistics: at the ids, at the low steps and at the high steps."""
    if STEPS not in members:
        return [tar.RECORD_BYTES] if DENSE in members else []
    starts, stops = tar.payload_spans(bytes(block))
    cuts = []
    for at in range(members.index(STEPS), len(starts), len(members)):
        cuts += [starts[at - 1], starts[at], (starts[at] + npy.HEADER_BYTES + stops[at]) // 2]
    return cuts


def decode(columns: Mapping[str, Sequence[bytes]], positions: Sequence[int], info: TeacherInfo) -> list[Any]:
    if info.form == "dense":
        return [
            {"logits": np.frombuffer(payload, "<f2").reshape(count, info.width)}
            for payload, count in zip(columns[DENSE], positions, strict=True)
        ]
    return [
        {
            "ids": np.frombuffer(ids, id_dtype(info)).reshape(count, info.width),
            "steps": np.frombuffer(steps, np.uint8).reshape(2, count, info.width).swapaxes(0, 1),
            "sums": np.frombuffer(sums, "<f2").reshape(count, len(info.temperatures)),
        }
        for ids, steps, sums, count in zip(columns[IDS], columns[STEPS], columns[SUMS], positions, strict=True)
    ]


def levels(stored: Array) -> Array:
    """From a sample's "steps" to [positions, width] uint16: minus the log-probabilities, in steps."""
    steps: Array = stored[:, 0].astype(np.uint16)
    large = np.flatnonzero(stored[:, 1] != 0)
    steps.put(large, steps.take(large) | stored[:, 1].take(large).astype(np.uint16) << 8)
    if steps.shape[1] % 4:
        return np.cumsum(steps, axis=1, dtype=np.uint16)
    # Four sums at once in each 64-bit word, which is three times as fast as cumsum.
    every_quarter = np.uint64(0x0001_0001_0001_0001)
    words = steps.view("<u8")
    words *= every_quarter
    totals = words >> np.uint64(48)
    carried = totals.cumsum(axis=1)
    carried -= totals
    carried *= every_quarter
    words += carried
    return steps
