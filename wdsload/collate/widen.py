"""The last step of a batch: from stored types to those that models take."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from wdsload.arrays import Array
from wdsload.collate.rows import Batch
from wdsload.extras import require

WIDEN_ITEMS = 1 << 17
_KEPT = {"sample_mask": "bool", "cu_seq_lens": "int32", "cu_seq_lens_q": "int32", "cu_seq_lens_k": "int32"}


def final_dtype(key: str, array: Array) -> str:
    return _KEPT.get(key) or ("float32" if array.dtype.kind == "f" else "int64")


def widen(batch: Batch) -> Batch:
    """Contiguous arrays of their final types."""
    return {
        key: value.astype(final_dtype(key, value), order="C", copy=False) if type(value) is np.ndarray else value
        for key, value in batch.items()
    }


def tensor_maker(tensors: str) -> Callable[[Array], Any]:
    if tensors == "numpy":
        return np.asarray
    make: Callable[[Array], Any] = require(
        "torch", "torch", 'tensors="torch" (the default; "numpy" does not)'
    ).from_numpy
    return make


def to_tensors(batch: Batch, make: Callable[[Array], Any]) -> Batch:
    return {key: make(value) if type(value) is np.ndarray else value for key, value in batch.items()}


def split(batch: Batch, count: int, make: Callable[[Array], Any], *, squeeze: bool) -> Iterator[Batch]:
    """`count` equal parts of a batch, as tensors. With `squeeze`, each is one row without its first dimension."""
    if count == 1 and not squeeze:
        return iter([to_tensors(widen(batch), make)])
    columns = [map(make, _parts(key, array, count, squeeze)) for key, array in batch.items()]
    return map(dict, map(zip, itertools.repeat(tuple(batch)), zip(*columns, strict=True)))


def _parts(key: str, array: Array, count: int, squeeze: bool) -> Iterator[Array]:
    """Widened just before their use, and few enough at a time to stay in the processor's cache."""
    parts, dtype = array if squeeze else array.reshape(count, -1, *array.shape[1:]), final_dtype(key, array)
    at_once = max(1, WIDEN_ITEMS * count // array.size)
    for first in range(0, count, at_once):
        wide = parts[first : first + at_once].astype(dtype, order="C", copy=False)
        yield from wide if wide.ndim > 1 else map(np.asarray, wide)
