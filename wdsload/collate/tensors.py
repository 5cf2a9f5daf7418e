"""The last step of a batch: its types, and from arrays to tensors."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from wdsload.collate.rows import Batch, Maker
from wdsload.extras import require

_KEPT = {"sample_mask": "bool", "cu_seq_lens": "int32", "cu_seq_lens_q": "int32", "cu_seq_lens_k": "int32"}


class Types(NamedTuple):
    ids: np.dtype[Any]
    """It holds any id, the pad id, and -100."""
    mask: np.dtype[Any]


def working_types(item_bytes: int, pad_id: int, *, narrow: bool) -> Types:
    """What goes to a device stays narrow until it is there. All else is made in its final type."""
    fits = item_bytes == 2 and abs(pad_id) < 1 << 31
    return Types(np.dtype(np.int32 if narrow and fits else np.int64), np.dtype(bool if narrow else np.int64))


def final_dtype(key: str, stored: np.dtype[Any]) -> str:
    return _KEPT.get(key) or ("float32" if stored.kind == "f" else "int64")


def tensor_maker(tensors: str) -> Maker:
    if tensors == "numpy":
        return np.asarray
    make: Maker = require("torch", "torch", 'tensors="torch" (the default; "numpy" does not)').from_numpy
    return make


def to_tensors(batch: Batch, make: Maker) -> Batch:
    for key, value in batch.items():
        if type(value) is np.ndarray:
            batch[key] = make(value)
    return batch


def split(batch: Batch, count: int, make: Maker, *, squeeze: bool) -> Iterator[Batch]:
    """`count` equal parts of a batch, as tensors. With `squeeze`, each is one row without its first dimension."""
    columns: dict[str, Iterable[Any]] = {}
    for key, array in batch.items():
        parts: Iterable[Any] = array if squeeze else array.reshape(count, -1, *array.shape[1:])
        if squeeze and array.ndim == 1:  # Plain iteration would give scalars.
            parts = np.nditer(array, op_flags=[["readwrite"]])
        columns[key] = map(make, parts)
    return as_dicts(columns)


def as_dicts(columns: Mapping[str, Iterable[Any]]) -> Iterator[Batch]:
    """A batch of the first value of each column, then one of the second, and so on."""
    return map(dict, map(zip, itertools.repeat(tuple(columns)), zip(*columns.values(), strict=True)))
