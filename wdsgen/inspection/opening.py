"""Opening a dataset for one of the inspection commands."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from wdsload.format.dataset import Dataset
from wdsload.storage import Access, Location, open_store


@contextlib.contextmanager
def opened(location: Location, storage_options: Mapping[str, Any] | None) -> Iterator[Dataset]:
    with contextlib.closing(open_store(location, Access(options=dict(storage_options or {})))) as store:
        yield Dataset(store)
