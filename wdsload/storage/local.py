"""Files on a local or mounted file system."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import BinaryIO

import cachetools

from wdsload.errors import NotFoundError, StorageError
from wdsload.storage.store import Access, Buffer, Check, Extent, Parsed, Store, split_parts

MAX_OPEN_FILES = 64


class _Descriptor:
    """Closes when the last reference goes, so that eviction cannot close it under a reading thread."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.number)


class LocalStore(Store):
    _per_connection = ("_files", "_lock")

    def __init__(self, location: str, access: Access) -> None:
        super().__init__(location, access)
        self._root = os.path.abspath(os.path.expanduser(location.removeprefix("file://")))

    def _connect(self) -> None:
        self._files: cachetools.FIFOCache[str, _Descriptor] = cachetools.FIFOCache(MAX_OPEN_FILES)
        self._lock = threading.RLock()  # The garbage collector may call `close` while it is held.

    def close(self) -> None:
        with self._lock:
            self._files.clear()

    def file_name(self, path: str = "") -> str:
        return os.path.join(self._root, path) if path else self._root

    def open(self, path: str = "") -> BinaryIO:
        try:
            return open(self.file_name(path), "rb")
        except OSError as error:
            raise self._explain(path, error) from None

    def read_file(self, path: str, limit_bytes: int, parse: Callable[[bytes], Parsed]) -> Parsed:
        with self.open(path) as file:
            size = os.fstat(file.fileno()).st_size
            self._check_limit(path, size, limit_bytes)
            return parse(file.read(size))

    def read_parts(self, extent: Extent, check: Check) -> list[Buffer]:
        path, file_bytes, _, bounds = extent
        (data,) = self.read_ranges(path, file_bytes, [(bounds[0], bounds[-1])])
        return split_parts(data, bounds, check)

    def read_ranges(self, path: str, file_bytes: int, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        """Unchecked `(start, stop)` ranges of one file."""
        try:
            file = self._descriptor(path, file_bytes)
            parts = [os.pread(file.number, stop - start, start) for start, stop in ranges]
        except OSError as error:
            raise self._explain(path, error) from None
        self.access.traffic.bytes_fetched += sum(map(len, parts))
        return parts

    def _descriptor(self, path: str, file_bytes: int) -> _Descriptor:
        try:
            return self._files[path]  # A FIFO cache is not changed by a look-up, so this needs no lock.
        except KeyError:
            file = _Descriptor(os.open(self.file_name(path), os.O_RDONLY | os.O_NONBLOCK))
            self._check_size(path, os.fstat(file.number).st_size, file_bytes)
            with self._lock:
                self._files[path] = file
            return file

    def _explain(self, path: str, error: OSError) -> StorageError:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return NotFoundError(f"{self.describe(path)} does not exist. Check the path, or copy the file again.")
        return StorageError(f"{self.describe(path)} cannot be read: {error.strerror}. Check the file and its disk.")
