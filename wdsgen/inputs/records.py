"""Records, the fields in them, and what becomes of a bad one."""

import functools
import itertools
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wdsgen.inputs.files import InputFile
from wdsgen.inputs.naming import tidy_label
from wdsgen.settings import is_name
from wdsload.errors import InputError

MAX_LISTED = 1000
BAD_RECORDS = "bad records skipped"
MISSING: Any = object()


class BadRecordError(Exception):
    """Says what is wrong with one record. Whoever catches it knows the place."""


@dataclass(frozen=True, slots=True)
class Piece:
    """The part of a file that one unit reads: the records that start in `start:stop`, in bytes or for tokens in ids."""

    file: InputFile
    start: int = 0
    stop: int | None = None


@dataclass
class Origin:
    """Names the places in a piece. Counting the lines before the piece waits until one is needed."""

    file: InputFile
    unit: str = "line"
    count_before: Callable[[], int] = int

    def place(self, number: int) -> str:
        return f"{self.file.name}, {self.unit} {self.count_before() + number}" if number else self.file.name


PlacedRecord = tuple[Origin, int, Any]
"""A record, after what names its place and its number there."""


def numbered(origin: Origin, records: Iterable[Any], first: int = 1) -> Iterator[PlacedRecord]:
    return zip(itertools.repeat(origin), itertools.count(first), records)


@dataclass
class Notes:
    """What the summary reports besides the samples."""

    skip_bad: bool = False
    counts: Counter[str] = field(default_factory=Counter)
    bad_records: list[str] = field(default_factory=list)
    num_records: int = 0

    def bad(self, place: str, problem: object) -> None:
        if not self.skip_bad:
            raise InputError(f"{place}: {problem} To leave out such records, pass --skip-bad.") from None
        self.counts[BAD_RECORDS] += 1
        if len(self.bad_records) < MAX_LISTED:
            self.bad_records.append(f"{place}: {problem}")

    def unreadable(self, place: str, problem: object) -> None:
        """A bad record that a reader does not yield. It still takes its number."""
        self.num_records += 1
        self.bad(place, problem)


@dataclass(frozen=True)
class Field:
    """A field that may go by several names. Letter case and spaces do not matter, and dots lead into nested records."""

    names: tuple[str, ...]
    flag: str
    required: bool = True

    @classmethod
    def named(cls, given: str | None, defaults: Sequence[str], flag: str, *, required: bool = True) -> "Field":
        return cls((given,) if given else tuple(defaults), flag, required or bool(given))

    def matches(self, column: str) -> bool:
        return any(plain(column) in (plain(name), plain(name.partition(".")[0])) for name in self.names)

    def find(self, record: Mapping[str, Any]) -> Any:
        """The value, which may be None, or MISSING."""
        if (value := record.get(self.names[0])) is not None:
            return value
        found = MISSING
        for key, inner in _keys_for(self.names, tuple(record)):
            value = record[key]
            if inner:
                value = Field((inner,), self.flag).find(value) if isinstance(value, Mapping) else MISSING
            if value is None:
                found = None
            elif value is not MISSING:
                return value
        return found

    def get(self, record: Any) -> Any:
        """The value. None only if the field is not required."""
        if type(record) is not dict and not isinstance(record, Mapping):
            raise BadRecordError(f"it is {describe(record)}, not a record with fields.")
        value = self.find(record)
        if value is not MISSING and value is not None:
            return value
        if not self.required:
            return None
        names, fields = " or ".join(map(repr, self.names)), [str(key)[:40] for key in record][:20]
        if value is None:
            raise BadRecordError(f"its field {names} is null (its fields are {fields}). Fill it in.")
        raise BadRecordError(f"it has no field {names}; its fields are {fields}. Name the right one with {self.flag}.")

    def text(self, record: Any) -> str:
        value = self.get(record)
        if not isinstance(value, str):
            raise BadRecordError(f"its field {self.names[0]!r} is {describe(value)}, not text. Check {self.flag}.")
        return value

    def label(self, record: Any) -> str | None:
        """A language or a split."""
        value = self.get(record)
        name = "" if value is None else tidy_label(str(value))
        if not name and not self.required:
            return None
        if not (isinstance(value, str | int) and is_name(name)):
            raise BadRecordError(
                f"its field {self.names[0]!r} is {describe(value)}, not a short name. Check {self.flag}."
            )
        return name


@functools.lru_cache(maxsize=1024)
def plain(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]+", "", name).lower()


def describe(value: Any) -> str:
    return f"the {type(value).__name__} {reprlib.repr(value)[:80]}"


@functools.lru_cache(maxsize=1024)
def _keys_for(names: tuple[str, ...], keys: tuple[Any, ...]) -> list[tuple[Any, str]]:
    """The keys that may hold one of `names`, best first, each with what is left of a dotted name."""
    found = []
    for name in names:
        outer, _, inner = name.partition(".")
        found += [(key, "") for key in sorted(keys, key=lambda key: key != name) if plain(str(key)) == plain(name)]
        found += [(key, inner) for key in keys if inner and plain(str(key)) == plain(outer)]
    return found
