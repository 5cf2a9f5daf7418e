"""Opening a dataset for one of the inspection commands."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from wdsgen.settings import RunSettings
from wdsload.format.dataset import Dataset
from wdsload.storage import Location, open_store


@contextlib.contextmanager
def opened(location: Location, storage_options: Mapping[str, Any] | None, timeout: float | None) -> Iterator[Dataset]:
    access = RunSettings(storage_options=storage_options, timeout=timeout).access()
    with contextlib.closing(open_store(location, access)) as store:
        yield Dataset(store)
