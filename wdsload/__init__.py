"""Exact, resumable WebDataset pipelines for text."""

import sys
from typing import TYPE_CHECKING

from wdsload.errors import (
    DataError,
    InputError,
    MissingExtraError,
    NoLengthError,
    NotFoundError,
    OptionError,
    StateError,
    StorageError,
    WdsError,
)
from wdsload.lazy import importer

if TYPE_CHECKING:
    from wdsload.loader import Loader, load
    from wdsload.loss import distillation_loss
    from wdsload.stages import decode, pad_collate, tarfile_to_samples
    from wdsload.streaming import stream

__version__ = "0.4.1"
__all__ = [
    "DataError",
    "InputError",
    "Loader",
    "MissingExtraError",
    "NoLengthError",
    "NotFoundError",
    "OptionError",
    "StateError",
    "StorageError",
    "WdsError",
    "decode",
    "distillation_loss",
    "load",
    "pad_collate",
    "stream",
    "tarfile_to_samples",
]

# Imported on first use: webdataset imports torch, which the writer should not wait for.
_MODULES = {
    "Loader": "loader",
    "load": "loader",
    "distillation_loss": "loss",
    "decode": "stages",
    "pad_collate": "stages",
    "tarfile_to_samples": "stages",
    "stream": "streaming",
}
__getattr__ = importer(__name__, _MODULES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if sys.modules.get("torch"):  # That wait is over, and the rest of the imports should not delay the first batch.
    __getattr__("load")
