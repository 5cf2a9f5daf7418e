"""Tensors on their way between our own processes. A pipe is quicker than shared memory, and leaves nothing behind."""

import io
import pickle
import sys
from typing import Any

import numpy as np

from wdsload.arrays import Array

MAX_PIPED_BYTES = 16 << 20
_FEW_ITEMS = 2048


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=4).dump(value)
    return file.getvalue()


class Parcel(dict[str, Any]):
    """A batch in a worker of a `DataLoader`, which would send each tensor through a shared-memory file of its own.

    It arrives as a plain dict.
    """

    def __copy__(self) -> "Parcel":
        return Parcel(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ([(key, _Piped.of(value)) for key, value in self.items()],)


class _Piped:
    def __init__(self, reduced: tuple[Any, ...]) -> None:
        self._reduced = reduced

    @classmethod
    def of(cls, value: Any) -> Any:
        reduced = _reduce_tensor(value) if getattr(value, "nbytes", 0) <= MAX_PIPED_BYTES else None
        return cls(reduced) if reduced else value

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _reduce_tensor(value) or NotImplemented


def _reduce_tensor(value: Any) -> tuple[Any, ...] | None:
    """Ids go in the narrowest type that holds them."""
    torch = sys.modules.get("torch")
    if not torch or type(value) is not torch.Tensor or value.requires_grad:
        return None
    try:
        array = value.numpy()
    except (TypeError, RuntimeError):  # A type, layout or device that NumPy lacks.
        return None
    narrow = array
    if array.dtype == np.int64 and array.size > _FEW_ITEMS:
        low, high = int(array.min()), int(array.max())
        narrow = array.astype(np.min_scalar_type(min(low, -high - 1) if low < 0 else high))
    return _tensor, (narrow, array.dtype.str)


def _tensor(array: Array, dtype: str) -> Any:
    import torch

    return torch.from_numpy(array.astype(dtype, copy=False))
