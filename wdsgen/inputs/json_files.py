"""JSON Lines, JSON arrays and indented JSON. Either suffix may hold any of them."""

import json
import re
from collections.abc import Iterator, Sequence
from io import BufferedReader
from typing import Any, TextIO

import msgspec

from wdsgen.inputs.files import MAX_RECORD_BYTES, InputFile, Opener, check_not_utf16, not_encoded, too_large
from wdsgen.inputs.lines import line_origin, read_lines
from wdsgen.inputs.records import BadRecordError, Field, Notes, Origin, Piece, PlacedRecord
from wdsload.errors import InputError

_CHUNK_CHARS = 1 << 20
_SPACE = re.compile(r"\s*")
_NOT_LINES = re.compile(r'[\s\ufeff]*(\[\s*([{"\[\]]|$)|\{[ \t]*[\r\n])')
_LINE_GOES_ON = re.compile(r"[\s\ufeff]*[{[][^\r\n]*[{[,:][ \t]*[\r\n]")
_TOO_DEEP = "it is nested too deeply for a JSON parser. Flatten it."
_decode = msgspec.json.Decoder().decode


def has_lines(stream: BufferedReader, file: InputFile, opener: Opener) -> bool:
    """Whether the file has a value on each line, by its first bytes, which stay unread."""
    head = stream.peek(4096)[:4096].decode(opener.settings.encoding, "ignore")
    return not (_NOT_LINES.match(head) or (file.format == "json" and _LINE_GOES_ON.match(head)))


def read_json(piece: Piece, opener: Opener, fields: Sequence[Field], notes: Notes) -> Iterator[PlacedRecord]:
    origin = line_origin(piece, opener)
    with opener.binary(piece.file) as stream:
        if not piece.start and opener.settings.is_strict_utf8:
            check_not_utf16(stream.peek(2), piece.file)
        if piece.start or has_lines(stream, piece.file, opener):
            for number, line in read_lines(piece, opener, stream, origin):
                try:
                    yield origin, number, _decode(line)
                except (msgspec.DecodeError, UnicodeError, RecursionError):
                    yield from _second_look(line, origin, number, notes)
        else:
            with opener.text(piece.file, stream) as text:
                yield from _Values(text, origin, notes)


def _second_look(line: bytes, origin: Origin, number: int, notes: Notes) -> Iterator[PlacedRecord]:
    """A line that is not strict JSON: blank, broken, or holding the NaN that Python's json module writes."""
    try:
        if text := line.decode().strip("\ufeff\x1a \t\xa0\r\n"):
            yield origin, number, _checked(json.loads(text))
        return
    except UnicodeDecodeError:
        problem = not_encoded("utf-8")
    except json.JSONDecodeError as error:
        problem = f"it is not valid JSON ({error.msg}, at column {error.colno}). Fix the line."
    except RecursionError:
        problem = _TOO_DEEP
    except (BadRecordError, ValueError) as error:
        problem = str(error)
    notes.unreadable(origin.place(number), problem)


def _checked(value: Any) -> Any:
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        raise BadRecordError(
            "it holds half of a surrogate pair, which is not text. Remove the \\ud... escape."
        ) from None
    except RecursionError:
        raise BadRecordError(_TOO_DEEP) from None
    return value


class _Values:
    """The values of a file, or the items of those that are arrays, with only one of them in memory."""

    def __init__(self, text: TextIO, origin: Origin, notes: Notes) -> None:
        self._text, self._origin, self._notes = text, origin, notes
        self._buffer, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder()

    def __iter__(self) -> Iterator[PlacedRecord]:
        while first := self._next_character():
            if first != "[":
                yield from self._value()
                continue
            self._at += 1
            while (following := self._next_character()) != "]":
                yield from self._value()
                if (following := self._next_character()) == ",":
                    self._at += 1
                elif following != "]":
                    raise self._broken("Expecting ',' or ']'" if following else "The array is not closed", self._line)
            self._at += 1

    def _read_more(self) -> bool:
        self._buffer, self._at = self._buffer[self._at :], 0
        if len(self._buffer) > MAX_RECORD_BYTES:
            raise too_large(self._origin.place(self._line))
        more = self._text.read(max(_CHUNK_CHARS, len(self._buffer)))
        self._buffer += more
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _next_character(self) -> str:
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> Iterator[PlacedRecord]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._at, error.pos)
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not (may_be_cut and self._read_more()):
                    raise self._broken(error.msg, line) from None
            except (RecursionError, ValueError):
                raise InputError(f"{self._origin.place(self._line)}: {_TOO_DEEP}") from None
        line = self._line
        self._advance(end)
        try:
            yield self._origin, line, _checked(value)
        except BadRecordError as error:
            self._notes.unreadable(self._origin.place(line), error)

    def _broken(self, problem: str, line: int) -> InputError:
        return InputError(
            f"{self._origin.place(line)}: it is not valid JSON ({problem}). Fix the file, or fetch it again."
        )
