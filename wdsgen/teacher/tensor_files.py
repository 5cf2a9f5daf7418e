"""The logits in a `.npy`, `.safetensors` or `.pt` file, memory-mapped.

safetensors and torch make private, writable maps, which Linux refuses beyond RAM plus swap. These are read-only.
"""

import errno
import json
import mmap
import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdsload.errors import InputError, NotFoundError, WdsError

_MAX_HEADER_BYTES = 100_000_000
_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


def map_logits(path: str) -> Any:
    """The file's only array, the one named "logits", or its only one of three dimensions. None if there is none."""
    if not os.path.isfile(path):
        raise NotFoundError(f"{path} does not exist. Check --logits.")
    try:
        if path.endswith(".npy"):
            return np.load(path, mmap_mode="r", allow_pickle=False)
        return _from_safetensors(path) if path.endswith(".safetensors") else _from_torch(path)
    except WdsError:
        raise
    except Exception as error:  # Three parsers, each with errors of its own.
        if isinstance(error, OSError) and error.errno in (errno.ENOMEM, errno.EACCES, errno.ENODEV):
            raise InputError(
                f"{path} cannot be memory-mapped: {error.strerror}. Check its permissions, its file system and"
                " ulimit -v."
            ) from None
        raise InputError(
            f"{path} cannot be read as plain tensors ({type(error).__name__}). If it is not cut, save one tensor with"
            " torch.save, numpy.save or safetensors."
        ) from None


def _from_safetensors(path: str) -> Tensor | None:
    """The file is the size of a JSON header, that header, and the values."""
    with open(path, "rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(header_bytes, _MAX_HEADER_BYTES)))
    header.pop("__metadata__", None)
    entry = header.get(_logits_name({name: entry["shape"] for name, entry in header.items()}))
    if entry is None or entry["dtype"] not in _SAFETENSORS_DTYPES:
        return None
    start, stop = entry["data_offsets"]
    return _mapped(path, 8 + header_bytes + start, stop - start, _SAFETENSORS_DTYPES[entry["dtype"]]).view(
        entry["shape"]
    )


def _from_torch(path: str) -> Any:
    try:
        return _logits_in(torch.load(path, map_location="cpu", mmap=True, weights_only=True))
    except RuntimeError as error:
        if os.strerror(errno.ENOMEM) not in str(error):
            raise
    layout = _logits_in(torch.load(path, map_location="meta", weights_only=True))
    if not isinstance(layout, Tensor):
        return None
    storage = layout.untyped_storage()
    if (offset_bytes := getattr(storage, "_checkpoint_offset", None)) is None:
        raise InputError(
            f"{path} is larger than RAM plus swap, which torch {torch.__version__} cannot map. Upgrade torch, or save"
            " the logits as .npy or .safetensors."
        )
    values = _mapped(path, offset_bytes, storage.nbytes(), layout.dtype)
    return values.as_strided(layout.shape, layout.stride(), layout.storage_offset())


def _logits_in(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    return saved.get(_logits_name({name: getattr(value, "shape", ()) for name, value in saved.items()}))


def _logits_name(shapes: Mapping[str, Any]) -> str:
    cubes = [name for name, shape in shapes.items() if len(shape) == 3]
    return cubes[0] if len(cubes) == 1 and "logits" not in shapes else "logits"


def _mapped(path: str, offset_bytes: int, size_bytes: int, dtype: torch.dtype) -> Tensor:
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About a read-only buffer, which is never written to.
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return torch.frombuffer(data, dtype=dtype, count=size_bytes // dtype.itemsize, offset=offset_bytes)
