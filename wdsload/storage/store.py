"""What every store can do."""

import copy
import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple, TypeVar

from wdsload.errors import DataError

Parsed = TypeVar("Parsed")
Same = TypeVar("Same", bound="Store")
Buffer = bytes | memoryview
Accept = Callable[[int, Buffer], None]
"""Takes a part's number and its bytes, or raises DataError if they are not the right ones. A part may come twice."""

DEFAULT_TIMEOUT_S = 60.0

# The first form takes a password with an unescaped "/", "?" or "#": what follows its colon is no port.
_LOGIN = re.compile(r"^([^:]*://)(?:[^/?#:@\[]*:(?!\d*(?:[/?#]|$))[^@]*@(?:[^/?#]*@)?|[^/?#]*@)")
_AZURE_CONTAINER = re.compile(r"abfss?://[a-z0-9-]+@[^@/?#]*(/|$)")


@dataclass
class Traffic:
    bytes_fetched: int = 0
    requests: int = 0
    retries: int = 0


@dataclass(frozen=True)
class Access:
    """How data is reached."""

    timeout_s: float = DEFAULT_TIMEOUT_S
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    cache_dir: str | None = None
    cache_bytes: int | None = None
    traffic: Traffic = field(default_factory=Traffic)
    max_open_files: int = 64


class Extent(NamedTuple):
    """Adjacent parts of one file: part `i` is `bounds[i]:bounds[i + 1]`. `identity` changes with the content."""

    path: str
    file_bytes: int
    identity: str
    bounds: list[int]


def is_url(location: str) -> bool:
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", location))


def plain_location(location: str) -> str:
    """A file:// URL as its path, with "~" spelled out. Any other URL stays as it is."""
    return os.path.expanduser(location.removeprefix("file://"))


def redact(location: str) -> str:
    """A location without the parts of a URL that can hold a secret: the user, the password and the query."""
    if not is_url(location):
        return location
    shown = location if _AZURE_CONTAINER.match(location) else _LOGIN.sub(r"\1", location, count=1)
    return re.split(r"[?#]", shown, maxsplit=1)[0]


class Store(ABC):
    """The files below one location. Safe to use from several threads, in the process that connected it."""

    remote = False
    _per_connection: tuple[str, ...] = ()

    def __init__(self, location: str, access: Access) -> None:
        self.location = location
        self.access = access
        self._connect()

    def describe(self, path: str = "") -> str:
        """The name of a file, fit for an error or a log."""
        base = redact(self.location)
        return f"{base.rstrip('/')}/{path}" if path else base

    def reconnect(self: Same) -> Same:
        """The same store with connections and open files of its own, to be closed on their own."""
        return copy.copy(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._per_connection}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect()

    @abstractmethod
    def _connect(self) -> None:
        """Set the attributes that `_per_connection` names. It must not open anything yet."""

    @abstractmethod
    def close(self) -> None:
        """Release files and connections. Reads that are under way in other threads end with an error."""

    @abstractmethod
    def open(self, path: str = "") -> BinaryIO:
        """A seekable file, made for reading front to back."""

    @abstractmethod
    def read_file(self, path: str, limit_bytes: int, parse: Callable[[bytes], Parsed]) -> Parsed:
        """A whole file of unknown size and checksum, parsed. A remote store reads it until two copies agree."""

    @abstractmethod
    def read_parts(self, extent: Extent, accept: Accept) -> None:
        """Hand each part of an extent to `accept`."""

    def read_part(
        self, path: str, file_bytes: int, identity: str, start: int, size: int, check: Callable[[Buffer], None]
    ) -> Buffer:
        """An extent of one part, checked."""
        found = []

        def accept(_: int, part: Buffer) -> None:
            check(part)
            found.append(part)

        self.read_parts(Extent(path, file_bytes, identity, [start, start + size]), accept)
        return found[-1]

    def read_into(
        self, path: str, file_bytes: int, identity: str, start: int, room: memoryview, check: Callable[[Buffer], None]
    ) -> None:
        """The same, into a buffer of the part's size."""
        room[:] = self.read_part(path, file_bytes, identity, start, len(room), check)

    def announce(self, path: str, file_bytes: int, start: int, stop: int) -> None:  # noqa: B027
        """Say that these bytes are about to be read, to a store that can use the hint."""

    def _check_size(self, path: str, found_bytes: int, expected_bytes: int) -> None:
        if found_bytes != expected_bytes:
            raise DataError(
                f"{self.describe(path)} has {found_bytes:,} bytes, and the manifest says {expected_bytes:,}."
                " It is cut, or the dataset was replaced after it was opened. Copy it again, or start again."
            )

    def _check_limit(self, path: str, found_bytes: int, limit_bytes: int) -> None:
        if found_bytes > limit_bytes:
            raise DataError(f"{self.describe(path)} is over the limit of {limit_bytes:,} bytes. Split the dataset.")


def split_parts(data: Buffer, bounds: list[int], accept: Accept, first: int = 0) -> None:
    """`data` holds the parts between `bounds`, which are numbered from `first` on."""
    view, base = memoryview(data), bounds[0]
    for at, (start, stop) in enumerate(itertools.pairwise(bounds), first):
        accept(at, view[start - base : stop - base])
