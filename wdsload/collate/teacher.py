"""The teacher's keys of a batch. Row `t` lines up with the student's `logits[:, t]`, and padding is all zeros."""

from collections.abc import Sequence

import numpy as np

from wdsload.arrays import Array
from wdsload.collate.rows import Batch
from wdsload.format.manifest import TeacherInfo
from wdsload.format.teacher import Taught, id_dtype, levels


def teacher_keys(
    taught: Sequence[Taught],
    firsts: Array,
    counts: Array,
    columns: Array,
    shape: tuple[int, ...],
    info: TeacherInfo,
    *,
    narrow: bool,
) -> Batch:
    """Each row takes `counts` positions of its sample from `firsts` on, and puts them from `columns` on.

    With `narrow`, ids and dense values keep their stored type.
    """
    places = list(zip(taught, firsts.tolist(), counts.tolist(), columns.tolist(), strict=False))  # Fillers have none.

    def gather(name: str, depth: int, dtype: type | str, scale: float | None = None) -> Array:
        result = np.empty((*shape, depth), dtype)
        result[len(places) :] = 0
        for row, (sample, first, count, column) in zip(result, places, strict=False):
            values, stop = sample[name][first : first + count], column + count
            if count < len(row):
                row[:column] = row[stop:] = 0
            if scale:
                np.multiply(levels(values), np.float32(scale), out=row[column:stop])
            else:
                row[column:stop] = values
        return result

    if info.form == "dense":
        return {"teacher_logits": gather("logits", info.width, np.float16 if narrow else np.float32)}
    sums = "teacher_tails" if info.form == "top_k" else "teacher_logsumexps"
    return {
        "teacher_ids": gather("ids", info.width, id_dtype(info) if narrow else np.int64),
        "teacher_logprobs": gather("steps", info.width, np.float32, -1 / info.steps_per_nat),
        sums: gather("sums", len(info.temperatures), np.float32),
        "teacher_temperatures": np.tile(np.array(info.temperatures, np.float32), (shape[0], 1)),
    }
