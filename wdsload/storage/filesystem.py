"""Any other URL scheme, through fsspec: `gs://`, `az://` and the rest."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from wdsload.errors import MissingExtraError, NotFoundError, OptionError, StorageError, WdsError
from wdsload.storage.remote import Body, RemoteStore
from wdsload.storage.retry import Result, TransientError, persist
from wdsload.storage.store import Access, redact

_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
_READ_AHEAD_BYTES = 8 << 20


def open_filesystem(location: str, access: Access) -> tuple[Any, str]:
    """fsspec's file system for a URL, and the URL's path in it. fsspec keeps one instance for each process."""
    import fsspec

    scheme = location.partition("://")[0]
    try:
        filesystem, path = fsspec.core.url_to_fs(location, **access.options)
    except ImportError as error:
        remedy = f'run pip install ".[{_EXTRAS[scheme]}]" in your wdskit clone' if scheme in _EXTRAS else error
        raise MissingExtraError(f"{scheme}:// needs another package: {remedy}.") from None
    except (ValueError, TypeError) as error:
        raise OptionError(
            f"{redact(location)} cannot be opened ({type(error).__name__}). Check its scheme and storage_options."
        ) from None
    return filesystem, path.rstrip("/")


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Sort a file system's faults into lasting and passing ones. Their own text may hold a secret."""
    try:
        yield
    except (WdsError, TransientError):
        raise
    except FileNotFoundError:
        raise NotFoundError(f"{name} does not exist. Check the URL, or upload the file again.") from None
    except Exception as error:
        status = getattr(error, "status_code", None) or getattr(error, "code", None)
        if isinstance(error, PermissionError) or status in (401, 403) or str(error).startswith("Forbidden"):
            raise StorageError(f"{name} was refused. Check the credentials and storage_options.") from None
        if type(error).__name__.endswith("CredentialsError"):
            raise StorageError(f"No credentials were found for {name}. Set them, or pass storage_options.") from None
        raise TransientError(type(error).__name__) from None


def call(name: str, access: Access, action: Callable[[], Result]) -> Result:
    """One action on a file system, tried again through passing faults."""

    def attempt(_: float) -> Result:
        with explained(name):
            return action()

    return persist(attempt, name, access, threading.Event())


class FsspecStore(RemoteStore):
    def _request(self, path: str, start: int, stop: int | None, stall_s: float) -> Body:
        filesystem, root = open_filesystem(self.location, self.access)
        name = f"{root}/{path}" if path else root
        # Only asynchronous file systems can be stopped, and the limit is on the whole call.
        limit = {"timeout": self.access.timeout_s / 2} if filesystem.async_impl else {}
        with explained(self.describe(path)):
            file_bytes = filesystem.size(name, **limit) if stop is None else None
        end, position, held = stop if file_bytes is None else file_bytes, start, memoryview(b"")

        def read(size: int) -> bytes:
            nonlocal position, held
            if len(held) < size and end is not None and position < end:
                with explained(self.describe(path)):
                    data = filesystem.cat_file(name, position, min(end, position + size + _READ_AHEAD_BYTES), **limit)
                position, held = position + len(data), memoryview(bytes(held) + data)
            result, held = bytes(held[:size]), held[size:]
            return result

        return Body(read, lambda: None, True, file_bytes, None)
