"""An output in an object store."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from wdsgen.output.destination import Destination
from wdsgen.output.lease import leased
from wdsload.errors import NotFoundError
from wdsload.storage import Access
from wdsload.storage.filesystem import call, open_filesystem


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
        try:
            with leased(self):
                yield
        finally:
            shutil.rmtree(self.scratch_folder, ignore_errors=True)

    def _call(self, path: str, action: Callable[[Any, str], Any]) -> Any:
        files, root = open_filesystem(self.location, self.access)
        files.invalidate_cache()
        return call(f"{self.name}/{path}", self.access, lambda: action(files, f"{root}/{path}"))
