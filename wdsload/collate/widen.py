"""The last step of a batch: from stored types to those that models take."""

from collections.abc import Callable
from typing import Any

import numpy as np

from wdsload.arrays import Array
from wdsload.collate.rows import Batch
from wdsload.extras import require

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
