"""The documents of a piece of input: text, ids, a prompt with its response, or a conversation."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from wdsgen.inputs.files import MAX_RECORD_BYTES, NotTextError, Opener, check_not_utf16, not_encoded, too_large
from wdsgen.inputs.lines import line_origin, read_lines
from wdsgen.inputs.records import BadRecordError, Field, Notes, Origin, Piece, describe
from wdsgen.inputs.tables import READERS
from wdsgen.inputs.token_files import check_width, read_tokens, token_layout
from wdsgen.tokenizing.encoder import CONTEXT_CHARS
from wdsload.arrays import Array
from wdsload.errors import InputError
from wdsload.format.tokenizer import IGNORE_INDEX

PIECE_CHARS = 1 << 18

_TEXT_FIELDS = ("text", "content")
_USUAL_TEXT = Field(_TEXT_FIELDS, "--text-field")
_ID_FIELDS = ("input_ids", "tokens", "token_ids", "ids")
_EMPTY = "empty documents skipped"
_NEEDS_TOKENIZER = "holds text. Give --tokenizer: a hub name such as gpt2, a path, bytes or chars."


class Ids(NamedTuple):
    ids: Array
    targets: Array | None = None
    has_bounds: bool = True


class Exchange(NamedTuple):
    prompt: str
    response: str


class Chat(NamedTuple):
    messages: Any


@dataclass(slots=True)
class Document:
    """A document, or a fragment of one that is too long to handle at once."""

    content: str | Ids | Exchange | Chat
    size: int
    origin: Origin
    number: int
    record: int
    language: str | None
    opens: bool = True
    closes: bool = True
    context: str = ""
    """The text just before a fragment, which may change how its start is tokenized."""


class DocumentReader:
    def __init__(self, opener: Opener, notes: Notes, find_cut: Callable[[str], int | None] | None) -> None:
        """`find_cut` is the tokenizer's, and None if there is no tokenizer."""
        self._opener, self._notes, self._find_cut = opener, notes, find_cut
        settings = self._settings = opener.settings
        prefers_ids = find_cut is None or settings.labels_field
        names = (*_ID_FIELDS, *_TEXT_FIELDS) if prefers_ids else (*_TEXT_FIELDS, *_ID_FIELDS)
        given = ("prompt", "response", "messages", "labels", "language")
        self._fields = {
            name: Field((chosen,), f"--{name}-field")
            for name in given
            if (chosen := getattr(settings, f"{name}_field"))
        }
        self._flags_given = [field.flag for field in self._fields.values()]
        if settings.text_field:
            self._flags_given.append("--text-field")
        if not (settings.prompt_field or settings.messages_field):
            self._fields["text"] = Field.named(settings.text_field, names, "--text-field")

    def read(self, piece: Piece) -> Iterator[Document]:
        file = piece.file
        if file.format in READERS:
            return self._records(piece)
        if self._flags_given:
            raise InputError(
                f"{file.name} has no fields, so {self._flags_given[0]} cannot apply. Leave it out, or check --format."
            )
        if file.format == "tokens":
            return self._token_file(piece)
        if self._find_cut is None:
            raise InputError(f"{file.name} {_NEEDS_TOKENIZER}")
        return self._lines(piece) if self._settings.lines else self._whole_text(piece, self._find_cut)

    def _next_record(self) -> int:
        self._notes.num_records += 1
        return self._notes.num_records - 1

    def _records(self, piece: Piece) -> Iterator[Document]:
        notes, language_field = self._notes, self._fields.get("language")
        for origin, number, record in READERS[piece.file.format](
            piece, self._opener, list(self._fields.values()), notes
        ):
            index = self._next_record()
            try:
                content, size = self._content(record, origin, number)
                language = language_field.label(record) if language_field else piece.file.language
            except BadRecordError as error:
                notes.bad(origin.place(number), error)
                continue
            if not size:
                notes.counts[_EMPTY] += 1
            elif size > PIECE_CHARS and isinstance(content, str) and self._find_cut:
                chunks = (content[start : start + PIECE_CHARS] for start in range(0, size, PIECE_CHARS))
                yield from _fragments(chunks, Document("", 0, origin, number, index, language), self._find_cut)
            else:
                yield Document(content, size, origin, number, index, language)

    def _content(self, record: Any, origin: Origin, number: int) -> tuple[str | Ids | Exchange | Chat, int]:
        fields = self._fields
        if "messages" in fields:
            messages = fields["messages"].get(record)
            return Chat(messages), len(str(messages)) if messages != [] else 0
        if "prompt" in fields:
            exchange = Exchange(fields["prompt"].text(record), fields["response"].text(record))
            return exchange, len(exchange.prompt) + len(exchange.response)
        has_fields = type(record) is dict or isinstance(record, Mapping)
        value = fields["text"].get(record) if has_fields else record
        if isinstance(value, str) and "labels" not in fields:
            if has_fields and not self._settings.text_field and not isinstance(_USUAL_TEXT.find(record), str):
                raise BadRecordError(
                    f"its token ids are {describe(value)}, not a list. Save them as JSON Lines or Parquet lists or,"
                    " if that is the text, name it with --text-field."
                )
            if self._find_cut is None:
                raise InputError(f"{origin.place(number)} {_NEEDS_TOKENIZER}")
            return value, len(value)
        ids = _integers(value, "neither text nor a list of token ids. Check --text-field")
        if "labels" not in fields:
            return Ids(ids), len(ids)
        labels = _integers(fields["labels"].get(record), "not a list of labels. Check --labels-field")
        targets = labels != IGNORE_INDEX
        if len(labels) != len(ids) or (labels[targets] != ids[targets]).any():
            raise BadRecordError(
                "its labels are not its ids with -100 on what is no target. Give labels that are not shifted."
            )
        return Ids(ids, targets), len(ids)

    def _lines(self, piece: Piece) -> Iterator[Document]:
        origin = line_origin(piece, self._opener)
        with self._opener.binary(piece.file) as stream:
            if not piece.start and self._settings.is_strict_utf8:
                check_not_utf16(stream.peek(2), piece.file)
            for number, line in read_lines(piece, self._opener, stream, origin):
                index = self._next_record()
                try:
                    text = line.rstrip(b"\r\n").decode()
                except UnicodeDecodeError:
                    self._notes.bad(origin.place(number), not_encoded("utf-8"))
                    continue
                if text and not text.isspace():
                    yield Document(text, len(text), origin, number, index, piece.file.language)
                else:
                    self._notes.counts[_EMPTY] += 1

    def _whole_text(self, piece: Piece, find_cut: Callable[[str], int | None]) -> Iterator[Document]:
        blank = Document("", 0, Origin(piece.file), 0, self._next_record(), piece.file.language)
        is_begun = False
        try:
            with self._opener.binary(piece.file) as stream, self._opener.text(piece.file, stream) as text:
                if self._settings.is_strict_utf8:
                    check_not_utf16(stream.peek(2), piece.file)
                for fragment in _fragments(iter(lambda: text.read(PIECE_CHARS), ""), blank, find_cut):
                    if is_begun := bool(fragment.size):
                        yield fragment
                    else:
                        self._notes.counts[_EMPTY] += 1
        except NotTextError:
            if is_begun or not self._settings.skip_bad:  # What was passed on cannot be taken back.
                raise
            self._notes.bad(piece.file.name, not_encoded(self._settings.encoding))

    def _token_file(self, piece: Piece) -> Iterator[Document]:
        file, origin = piece.file, Origin(piece.file, "id")
        layout = token_layout(file, self._opener)
        at, last = piece.start, layout.num_tokens if piece.stop is None else piece.stop
        bounds, record = layout.bounds(at, last) if layout.bounds else None, 0
        for ids in read_tokens(file, layout, self._opener, at, last, bounds):
            if at == piece.start and bounds is None and not layout.offset_bytes and file.source is None:
                check_width(ids, file, self._settings.vocab_size)
            end = at + len(ids)
            marks = (
                [] if bounds is None else bounds[bounds.searchsorted(at) : bounds.searchsorted(end, "right")].tolist()
            )
            edges, is_bound = sorted({at, *marks, end}), set(marks).__contains__
            for start, stop in itertools.pairwise(edges):
                record = self._next_record() if is_bound(start) else record
                content = Ids(ids[start - at : stop - at], None, bounds is not None)
                yield Document(
                    content, stop - start, origin, start + 1, record, file.language, is_bound(start), is_bound(stop)
                )
            at = end


def _integers(value: Any, otherwise: str) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.empty(())
    if array.ndim != 1 or (array.dtype.kind not in "iu" and len(array)):
        raise BadRecordError(f"it holds {describe(value)}, which is {otherwise}.")
    return array if len(array) else array.astype(np.int64)


def _fragments(chunks: Iterator[str], blank: Document, find_cut: Callable[[str], int | None]) -> Iterator[Document]:
    """One text in fragments that tokenize to the same ids as the whole."""

    def fragment(text: str, closes: bool) -> Document:
        return Document(
            text, len(text), blank.origin, blank.number, blank.record, blank.language, not context, closes, context
        )

    context, held, latest = "", list[str](), next(chunks, "")
    for chunk in chunks:
        if cut := find_cut(latest):
            text = "".join([*held, latest[:cut]])
            yield fragment(text, closes=False)
            context, held = text[-CONTEXT_CHARS:], [latest[cut:]]
        elif len(held) * PIECE_CHARS < MAX_RECORD_BYTES:
            held.append(latest)
        else:
            raise too_large(blank.origin.place(blank.number))
        latest = chunk
    yield fragment("".join([*held, latest]), closes=True)
