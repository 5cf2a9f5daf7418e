"""The folder that a dataset is written to, on disk or in an object store."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import socket
import tempfile
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from wdsgen.locations import absolute, is_read_only, plain_location
from wdsload.errors import NotFoundError, OptionError, StorageError
from wdsload.storage import Access, Location, Store, is_url, open_store, redact
from wdsload.storage.filesystem import call, open_filesystem
from wdsload.storage.local import LocalStore

WORK = ".wdsgen"
"""The folder, inside the output, that holds a run's files until they are published."""

LEASE_S = 120


class Destination(ABC):
    """Paths are relative to the output. A file appears whole or not at all."""

    def __init__(self, location: str, access: Access) -> None:
        self.location, self.access, self.name = location.rstrip("/") or "/", access, redact(location)

    def store(self) -> Store:
        return open_store(self.location, self.access)

    def read(self, path: str) -> bytes | None:
        with contextlib.suppress(NotFoundError), contextlib.closing(self.store()) as store:
            return store.read_file(path, 1 << 40, bytes)
        return None

    def write(self, path: str, data: bytes) -> None:
        scratch = self.scratch_file()
        with open(scratch, "wb") as file:
            file.write(data)
        self.put(scratch, path)

    def scratch_file(self) -> str:
        """A new local file name. Two processes that do the same work never share one."""
        os.makedirs(self.scratch_folder, exist_ok=True)
        return os.path.join(self.scratch_folder, uuid.uuid4().hex)

    def take(self, source: Store, source_path: str, path: str) -> None:
        """Copy in a file of another dataset."""
        scratch = self.scratch_file()
        if isinstance(source, LocalStore):
            source.open(source_path).close()
            _link_or_copy(source.file_name(source_path), scratch)
        else:
            with source.open(source_path) as remote, open(scratch, "wb") as file:
                shutil.copyfileobj(remote, file)
        self.put(scratch, path)

    scratch_folder: str

    @abstractmethod
    def put(self, scratch: str, path: str) -> None:
        """Move a finished scratch file into place."""

    @abstractmethod
    def copy(self, source: str, path: str) -> None: ...

    @abstractmethod
    def sizes(self, folder: str = "") -> dict[str, int]:
        """The names in a folder, with their sizes. It is empty if the folder does not exist."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Remove a file or a whole folder, if it exists."""

    @abstractmethod
    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Keep other runs out. A lock never outlives its run for long."""

    def _busy(self) -> StorageError:
        return StorageError(f"Another wdsgen is writing to {self.name}. Wait for it to end, or choose another output.")


def open_destination(location: Location, access: Access) -> Destination:
    text = plain_location(os.fspath(location))
    if is_read_only(text) or not text:
        raise OptionError(f"{redact(text)!r} cannot be written to. Give a folder or an object store such as s3://.")
    return RemoteDestination(text, access) if is_url(text) else LocalDestination(text, access)


class LocalDestination(Destination):
    def __init__(self, location: str, access: Access) -> None:
        super().__init__(location, access)
        self.location = absolute(location)
        self.scratch_folder = self._full(f"{WORK}/scratch")

    def put(self, scratch: str, path: str) -> None:
        os.makedirs(os.path.dirname(self._full(path)), exist_ok=True)
        with open(scratch, "rb") as file:
            os.fsync(file.fileno())
        os.replace(scratch, self._full(path))

    def copy(self, source: str, path: str) -> None:
        _link_or_copy(self._full(source), scratch := self.scratch_file())
        self.put(scratch, path)

    def sizes(self, folder: str = "") -> dict[str, int]:
        try:
            with os.scandir(self._full(folder)) as entries:
                return {entry.name: entry.stat(follow_symlinks=False).st_size for entry in entries}
        except FileNotFoundError:
            return {}

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.path.isdir(self._full(path)) and not os.path.islink(self._full(path)):
                shutil.rmtree(self._full(path), ignore_errors=True)
            else:
                os.unlink(self._full(path))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        is_new, name = not os.path.exists(self.location), self._full(f"{WORK}/lock")
        os.makedirs(self._full(WORK), exist_ok=True)
        with open(name, "wb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.stat(name), os.fstat(lock.fileno())):
                    raise self._busy()
            except (BlockingIOError, FileNotFoundError):  # A run that ends removes the file.
                raise self._busy() from None
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # As on Lustre without flock.
                    raise
            try:
                self.remove(f"{WORK}/scratch")
                yield
            finally:
                self.remove(f"{WORK}/scratch")
                self.remove(f"{WORK}/lock")
                with contextlib.suppress(OSError):
                    os.rmdir(self._full(WORK))
                    if is_new:
                        os.rmdir(self.location)

    def _full(self, path: str) -> str:
        return os.path.join(self.location, path)


class RemoteDestination(Destination):
    """Each shard is uploaded as soon as it is finished, so the local disk holds only those being written."""

    def __init__(self, location: str, access: Access) -> None:
        super().__init__(location, access)
        self.scratch_folder = os.path.join(tempfile.gettempdir(), f"wdsgen-{uuid.uuid4().hex}")

    def read(self, path: str) -> bytes | None:
        # Listed first, since S3 answers 403 or 404 for a missing file, as the account's rights have it.
        folder, _, name = path.rpartition("/")
        return super().read(path) if name in self.sizes(folder) else None

    def put(self, scratch: str, path: str) -> None:
        try:
            self._call(path, lambda files, name: files.put_file(scratch, name))
        except NotFoundError:
            raise NotFoundError(f"{self.name} cannot be written to: its bucket does not exist. Create it.") from None
        finally:
            os.unlink(scratch)

    def copy(self, source: str, path: str) -> None:
        self._call(path, lambda files, name: files.cp_file(name.removesuffix(path) + source, name))

    def sizes(self, folder: str = "") -> dict[str, int]:
        try:
            entries = self._call(folder, lambda files, name: files.ls(name.rstrip("/"), detail=True))
        except NotFoundError:
            return {}
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] or 0 for entry in entries}

    def remove(self, path: str) -> None:
        def remove(files: Any, name: str) -> None:
            for each in files.find(name):
                files.rm_file(each)

        with contextlib.suppress(NotFoundError):
            self._call(path, remove)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A lease: each run writes a file of its own and then looks for others, so two cannot both go ahead."""
        mine, stop = f"lease-{uuid.uuid4().hex}", threading.Event()

        def renew() -> None:
            holder = {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
            self.write(f"{WORK}/{mine}", json.dumps(holder).encode())

        def keep() -> None:
            while not stop.wait(LEASE_S / 6):
                with contextlib.suppress(OSError):
                    renew()

        def release() -> None:
            with contextlib.suppress(OSError):  # The lease runs out anyway, and the run's own error matters more.
                self.remove(f"{WORK}/{mine}")

        keeper = threading.Thread(target=keep, daemon=True)
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self.scratch_folder, ignore_errors=True)
            renew()
            stack.callback(release)
            for name in self.sizes(WORK):
                if name.startswith("lease-") and name != mine:
                    if _is_alive(self.read(f"{WORK}/{name}")):
                        raise self._busy()
                    self.remove(f"{WORK}/{name}")
            keeper.start()
            stack.callback(keeper.join)
            stack.callback(stop.set)
            yield

    def _call(self, path: str, action: Callable[[Any, str], Any]) -> Any:
        files, root = open_filesystem(self.location, self.access)
        files.invalidate_cache()
        return call(f"{self.name}/{path}", self.access, lambda: action(files, f"{root}/{path}"))


def _is_alive(lease: bytes | None) -> bool:
    holder = json.loads(lease or b"null")
    if not holder or time.time() - holder["time"] > LEASE_S:
        return False
    try:
        if holder["host"] == socket.gethostname():
            os.kill(holder["pid"], 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copyfile(source, target)
