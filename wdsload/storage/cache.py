"""A folder of downloaded bytes with a size limit, shared by any number of processes.

Callers check whatever they read from it, so a killed writer or a stale entry costs only a download.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import xxhash

from wdsload.errors import StorageError
from wdsload.storage.store import Access, Buffer

# Entries are spread over buckets, so that making room scans a small part of a large cache.
_BUCKETS = 64
_LEDGER_BYTES = 8 * _BUCKETS


class DiskCache:
    """With no limit given, it grows to half of the space that it could have."""

    def __init__(self, folder: str, limit_bytes: int | None) -> None:
        self._root = os.path.join(os.path.expanduser(folder), "wdsload-cache")
        self._limit_bytes = limit_bytes

    def read(self, key: str, offset: int, size: int) -> bytes | None:
        try:
            with open(self._name(key), "rb", buffering=0) as file:
                with contextlib.suppress(PermissionError):
                    os.utime(file.fileno())
                return os.pread(file.fileno(), size, offset)
        except OSError:
            return None

    def put(self, key: str, data: Buffer) -> None:
        if self._limit_bytes is None or len(data) + _LEDGER_BYTES <= self._limit_bytes:
            with self.writing(key, len(data), "A block") as file:
                file.write(data)

    @contextlib.contextmanager
    def writing(self, key: str, size: int, what: str) -> Iterator[BinaryIO]:
        """A file of `size` bytes, which counts against the limit at once and becomes the entry when it is closed."""
        name = self._name(key)
        with self._explained():
            with self._reserve(name + ".part", size, what) as file:
                yield file
            with contextlib.suppress(FileNotFoundError):  # Another process evicted it, or wrote the same entry.
                os.replace(name + ".part", name)

    @contextlib.contextmanager
    def turn(self, key: str, closed: threading.Event) -> Iterator[None]:
        """Wait until no other thread or process is fetching `key`."""
        with self._explained(), self._open(os.path.join(self._root, f"turn-{self._name(key)[-2:]}")) as file:
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if closed.wait(0.01):
                    raise StorageError("The store was closed.")
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # A fork may hold a copy of the descriptor.

    def _name(self, key: str) -> str:
        hashed = xxhash.xxh3_128_intdigest(key.encode())
        return os.path.join(self._root, str(hashed % _BUCKETS), f"{hashed:032x}")

    def _open(self, name: str) -> BinaryIO:
        os.makedirs(os.path.dirname(name), exist_ok=True)
        return open(os.open(name, os.O_RDWR | os.O_CREAT, 0o666), "r+b")

    def _reserve(self, name: str, size: int, what: str) -> BinaryIO:
        """Make room and create the file, under the lock of the ledger, which holds each bucket's bytes."""
        with self._open(os.path.join(self._root, "ledger")) as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            try:
                used = np.frombuffer(ledger.read(_LEDGER_BYTES), "<i8").copy()
                if len(used) != _BUCKETS:
                    used = np.array([self._evict(bucket, 0) for bucket in range(_BUCKETS)], "<i8")
                limit = self._limit_bytes or (shutil.disk_usage(self._root).free + int(used.sum())) // 2
                if size + _LEDGER_BYTES > limit:
                    raise StorageError(
                        f"{what} takes {size:,} bytes, and the cache in {self._root} may hold {limit:,}."
                        " Give a larger cache_dir and cache_size, or use a server that honours Range requests."
                    )
                while (excess := int(used.sum()) + size + _LEDGER_BYTES - limit) > 0:
                    bucket = int(used.argmax())
                    used[bucket] = self._evict(bucket, max(excess, int(used[bucket]) // 8))
                used[int(os.path.basename(os.path.dirname(name)))] += size
                os.pwrite(ledger.fileno(), used.tobytes(), 0)
                file = self._open(name)
                file.truncate(size)
                return file
            finally:
                fcntl.flock(ledger, fcntl.LOCK_UN)

    def _evict(self, bucket: int, wanted_bytes: int) -> int:
        """Remove the bucket's least recently used entries, and return the bytes that remain."""
        folder = os.path.join(self._root, str(bucket))
        while True:
            try:
                names = [os.path.join(folder, name) for name in os.listdir(folder)] if os.path.isdir(folder) else []
                entries = sorted((stat.st_mtime, stat.st_size, name) for name in names for stat in [os.stat(name)])
                remaining = sum(size for _, size, _ in entries)
                for _, size, name in entries:
                    if wanted_bytes <= 0:
                        break
                    os.unlink(name)
                    wanted_bytes -= size
                    remaining -= size
                return remaining
            except FileNotFoundError:
                continue  # A writer renamed its file under us, and that file must still be counted.

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"The cache in {self._root} cannot be written: {error.strerror}."
                " Choose another cache_dir, or a smaller cache_size."
            ) from None


def spill_cache(access: Access) -> DiskCache:
    """Where whole files go: the user's cache, else a private folder among the temporary files."""
    if access.cache_dir is not None:
        return DiskCache(access.cache_dir, access.cache_bytes)
    folder = os.path.join(tempfile.gettempdir(), f"wdsload-{os.getuid()}")
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if os.lstat(folder).st_uid != os.getuid():
        raise StorageError(f"{folder} belongs to another user. Pass cache_dir, or set TMPDIR.")
    return DiskCache(folder, None)
