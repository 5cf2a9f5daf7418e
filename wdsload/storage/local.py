"""Files on a local or mounted file system."""

import contextlib
import os
import resource
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from wdsload.errors import NotFoundError, StorageError
from wdsload.storage.store import Accept, Access, Buffer, Extent, Parsed, Store, plain_location, split_parts

MAX_OPEN_FILES = 800
_HINT_BYTES = 1 << 20
"""Linux cuts a hint down to the size of one request to the disk."""


def open_files_allowed() -> int:
    """Enough for a file in each lane where the process's limit allows, which leaves most of that to the caller."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MAX_OPEN_FILES if limit == resource.RLIM_INFINITY else min(MAX_OPEN_FILES, limit // 4)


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
        self._root = os.path.abspath(plain_location(location))

    def _connect(self) -> None:
        self._files: OrderedDict[str, _Descriptor] = OrderedDict()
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

    def read_parts(self, extent: Extent, accept: Accept) -> None:
        path, file_bytes, identity, bounds = extent
        self._file(path, file_bytes)  # Its size vouches for the extent's.
        room = np.empty(bounds[-1] - bounds[0], np.uint8).data
        self.read_into(path, file_bytes, identity, bounds[0], room, lambda data: split_parts(data, bounds, accept))

    def read_into(
        self, path: str, file_bytes: int, identity: str, start: int, room: memoryview, check: Callable[[Buffer], None]
    ) -> None:
        file = self._files.get(path) or self._file(path, file_bytes)
        try:
            count = os.preadv(file.number, (room,), start)
        except OSError as error:
            raise self._explain(path, error) from None
        self.access.traffic.bytes_fetched += count
        if count < len(room):
            self._check_size(path, os.fstat(file.number).st_size, file_bytes)
            room = room[:count]
        check(room)

    def announce(self, path: str, file_bytes: int, start: int, stop: int) -> None:
        file = self._file(path, file_bytes)
        with contextlib.suppress(AttributeError, OSError):  # Not every system takes it.
            for at in range(start, stop, _HINT_BYTES):
                os.posix_fadvise(file.number, at, min(_HINT_BYTES, stop - at), os.POSIX_FADV_WILLNEED)

    def _file(self, path: str, file_bytes: int) -> _Descriptor:
        if file := self._files.get(path):
            return file
        try:
            file = _Descriptor(os.open(self.file_name(path), os.O_RDONLY | os.O_NONBLOCK))
        except OSError as error:
            raise self._explain(path, error) from None
        self._check_size(path, os.fstat(file.number).st_size, file_bytes)
        with self._lock:
            self._files[path] = file
            if len(self._files) > self.access.max_open_files:
                self._files.popitem(last=False)
        return file

    def _explain(self, path: str, error: OSError) -> StorageError:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return NotFoundError(f"{self.describe(path)} does not exist. Check the path, or copy the file again.")
        return StorageError(f"{self.describe(path)} cannot be read: {error.strerror}. Check the file and its disk.")
