"""Tensors on their way between our own processes, in their narrowest types and all in one piece."""

import io
import pickle
import sys
from typing import Any

import numpy as np

from wdsload.arrays import Array

_FEW_ITEMS = 2048


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=4).dump(value)
    return file.getvalue()


class Parcel(dict[str, Any]):
    """A batch in a worker of a `DataLoader`, which would send each tensor through a shared-memory file of its own.

    Its tensors share one such file, and it arrives as a plain dict. The pipe would be quicker still, but a worker that
    is killed halfway through a long message hangs the reader.
    """

    def __copy__(self) -> "Parcel":
        return Parcel(self)

    def __reduce__(self) -> tuple[Any, ...]:
        tensors = {key: value for key, value in self.items() if _is_plain_tensor(value)}
        if not tensors:
            return dict, (dict(self),)
        torch = sys.modules["torch"]
        packed = torch.frombuffer(bytearray(dumps(tensors)), dtype=torch.uint8)
        return _unpack, ({**self, **dict.fromkeys(tensors)}, packed)


def _unpack(rest: dict[str, Any], packed: Any) -> dict[str, Any]:
    return {**rest, **pickle.loads(packed.numpy())}


def _is_plain_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and type(value) is torch.Tensor and value.is_cpu and not value.requires_grad)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _reduce_tensor(value) or NotImplemented


def _reduce_tensor(value: Any) -> tuple[Any, ...] | None:
    """Ids go in the narrowest type that holds them."""
    if not _is_plain_tensor(value):
        return None
    try:
        array = value.numpy()
    except (TypeError, RuntimeError):  # A type or layout that NumPy lacks.
        return None
    narrow = array
    if array.dtype == np.int64 and array.size > _FEW_ITEMS:
        low, high = int(array.min()), int(array.max())
        narrow = array.astype(np.min_scalar_type(min(low, -high - 1) if low < 0 else high))
    return _tensor, (narrow, array.dtype.str)


def _tensor(array: Array, dtype: str) -> Any:
    import torch

    return torch.from_numpy(array.astype(dtype, copy=False))
