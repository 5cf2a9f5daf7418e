"""A guard against frameworks that split an iterable dataset over ranks a second time, and so drop most of it."""

import sys
from types import FrameType

from wdsload.errors import OptionError

_SPLITTERS = ("IterableDatasetShard", "DataLoaderDispatcher")
_PACKAGES = ("accelerate", "transformers")


def refuse_second_split(world_size: int) -> None:
    """These wrappers leave no mark on the dataset, so the only sign of them is on the call stack."""
    if world_size == 1 or "accelerate" not in sys.modules:
        return
    frame: FrameType | None = sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).startswith(_PACKAGES):
            classes = type(frame.f_locals.get("self")).__mro__
            if name := next((cls.__name__ for cls in classes if cls.__name__ in _SPLITTERS), None):
                raise OptionError(
                    f"This loader gives each rank its own part already, and {name} would split it again and drop data."
                    " Use wdsload.integrations.transformers.Trainer, or keep the loader out of accelerator.prepare."
                )
        frame = frame.f_back
