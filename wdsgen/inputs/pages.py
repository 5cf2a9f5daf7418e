"""The QA pages of a file: nested records, flat rows with a page id, or SQuAD."""

import contextlib
import itertools
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from wdsgen.inputs.files import InputFile, Opener
from wdsgen.inputs.naming import SPLIT_WORDS
from wdsgen.inputs.records import MISSING, BadRecordError, Field, Notes, Piece, describe
from wdsgen.inputs.tables import READERS
from wdsload.errors import InputError
from wdsload.format.qa import Page

_QAS = Field(("qas",), "--format")


class PlacedPage(NamedTuple):
    page: Page
    split: str
    language: str | None


class PageReader:
    def __init__(self, opener: Opener, notes: Notes) -> None:
        self._opener, self._notes = opener, notes
        settings = self._settings = opener.settings
        self._question = Field.named(settings.question_field, ["question"], "--question-field")
        self._answer = Field.named(
            settings.answer_field or settings.text_field, ["answer", "answers"], "--answer-field"
        )
        self._row_id = Field.named(settings.page_id_field, ["page_id", "page", "context", "id"], "--page-id-field")
        self._page_id = Field.named(settings.page_id_field, ["id", "page_id"], "--page-id-field", required=False)
        self._domain = Field.named(settings.domain_field, ["domain"], "--domain-field", required=False)
        self._language = Field.named(settings.language_field, ["language", "lang"], "--language-field", required=False)
        self._split = Field(("split",), "--split", required=False)
        self._pairs = Field(("qa_pairs",), "--format", required=False)

    def read(self, piece: Piece) -> Iterator[PlacedPage]:
        file = piece.file
        if file.format not in READERS:
            raise InputError(
                f"{file.name} holds no records. Give JSON, CSV or Parquet, or name the format with --format."
            )
        fields = [self._question, self._answer, self._row_id, self._domain, self._language, self._split, self._pairs]
        with contextlib.closing(_Rows()) as rows:
            for origin, number, record in READERS[file.format](piece, self._opener, fields, self._notes):
                self._notes.num_records += 1
                try:
                    if (pairs := self._pairs.get(record)) is not None:
                        pages = [self._page(file, record, self._page_id.get(record), pairs)]
                    elif isinstance(articles := record.get("data", [record] if "paragraphs" in record else None), list):
                        pages = list(self._squad(file, articles, origin.place(number)))
                    else:
                        rows.add(self._page(file, record, self._row_id.get(record), [record]))
                        continue
                except BadRecordError as error:
                    self._notes.bad(origin.place(number), error)
                    continue
                yield from self._filled(pages)
            yield from self._filled(rows.pages())

    def _filled(self, pages: Iterable[PlacedPage]) -> Iterator[PlacedPage]:
        for placed in pages:
            if placed.page.questions:
                yield placed
            else:
                self._notes.counts["empty pages skipped"] += 1

    def _page(self, file: InputFile, record: Mapping[str, Any], page_id: Any, pairs: Any) -> PlacedPage:
        if isinstance(pairs, Mapping):
            pairs = _transposed(pairs)
        if not isinstance(pairs, list | tuple | np.ndarray):
            raise BadRecordError(f"its pairs are {describe(pairs)}, not a list. Fix the record.")
        texts = [(_text(self._question, pair), _text(self._answer, pair)) for pair in pairs]
        kept = [(question, answer) for question, answer in texts if question.strip() and answer.strip()]
        domain = self._domain.get(record)  # A data frame has NaN for none.
        domain = None if domain is None or domain != domain else str(domain).strip() or None
        page = Page(_page_id(page_id, file), domain, [pair[0] for pair in kept], [pair[1] for pair in kept])
        split = self._settings.split or self._split.label(record) or file.split
        language = self._settings.language or self._language.label(record) or file.language
        if len(kept) < len(texts):
            self._notes.counts["pairs with an empty side skipped"] += len(texts) - len(kept)
        return PlacedPage(page, self._settings.split or SPLIT_WORDS.get(split.lower(), split), language)

    def _squad(self, file: InputFile, articles: list[Any], place: str) -> Iterator[PlacedPage]:
        """A paragraph is a page, and its article's title is the domain. A bad one does not take the file with it."""
        for number, article in enumerate(articles, 1):
            paragraphs = article.get("paragraphs") if isinstance(article, Mapping) else None
            if not isinstance(paragraphs, list):
                self._notes.bad(f"{place}, article {number}", "it has no list of 'paragraphs'. Fix the record.")
                continue
            title = article.get("title")
            for at, paragraph in enumerate(paragraphs):
                try:
                    yield self._page(file, {"domain": title, **article}, f"{title or number}/{at}", _QAS.get(paragraph))
                except BadRecordError as error:
                    self._notes.bad(f"{place}, article {number}, paragraph {at + 1}", error)


def _transposed(columns: Mapping[str, Any]) -> Any:
    """Hugging Face datasets stores a sequence of records as one list for each field."""
    lists = columns.values()
    if not all(isinstance(values, list | np.ndarray) for values in lists) or len(set(map(len, lists))) != 1:
        return columns
    return [dict(zip(columns, pair, strict=True)) for pair in zip(*lists, strict=True)]


def _text(field: Field, pair: Any) -> str:
    """Text, a number, or the first of SQuAD's answers."""
    if type(value := field.get(pair)) is str:
        return value
    if isinstance(value, Mapping) and "text" in value:
        value = value["text"]
    if isinstance(value, list):
        value = value[0] if value else ""
        value = value.get("text", MISSING) if isinstance(value, Mapping) else value
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    return value if isinstance(value, str) else field.text(pair)


def _page_id(value: Any, file: InputFile) -> int | str | None:
    """A whole number stays one, however a spreadsheet or a data frame wrote it down."""
    if isinstance(value, str) and file.format in ("csv", "tsv"):
        value = value.strip()
        if not value:
            raise BadRecordError("its page id is empty, as under merged cells. Fill it in on every row.")
        if re.fullmatch(r"\d(\.\d+)?E\+\d+", value):
            raise BadRecordError(f"its page id is {value}, rounded by a spreadsheet. Save that column as text.")
        return int(match[1]) if (match := re.fullmatch(r"(0|-?[1-9]\d{0,99})(\.0)?", value)) else value
    if isinstance(value, float):
        if not value.is_integer() or abs(value) > 2**53:
            raise BadRecordError(f"its page id is {value}, which is not exact. Save ids as integers or as text.")
        return int(value)
    if isinstance(value, list | Mapping):
        raise BadRecordError(f"its page id is {describe(value)}. Name another field with --page-id-field.")
    if isinstance(value, np.integer):
        return int(value)
    return value if value is None or type(value) is int else str(value)


class _Rows:
    """Flat rows, gathered into pages on disk, since the rows of a page need not be adjacent."""

    def __init__(self) -> None:
        self._database: sqlite3.Connection | None = None

    def add(self, row: PlacedPage) -> None:
        if self._database is None:
            self._database = sqlite3.connect("")
            self._database.execute("CREATE TABLE rows (page, domain, question, answer)")
        page = row.page
        key = json.dumps([row.split, row.language, page.id])
        values = (key, page.domain, "".join(page.questions), "".join(page.answers))
        self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?)", values)

    def pages(self) -> Iterator[PlacedPage]:
        if self._database is None:
            return
        ordered = self._database.execute(
            "SELECT rows.* FROM rows JOIN (SELECT rowid AS id, min(rowid) OVER (PARTITION BY page) AS first FROM rows"
            " ORDER BY first, id) AS places ON rows.rowid = places.id ORDER BY places.first, places.id"
        )
        for key, group in itertools.groupby(ordered, lambda row: row[0]):
            split, language, page_id = json.loads(key)
            _, domains, questions, answers = zip(*group, strict=True)
            page = Page(
                page_id, next(filter(None, domains), None), [*filter(None, questions)], [*filter(None, answers)]
            )
            yield PlacedPage(page, split, language)

    def close(self) -> None:
        if self._database:
            self._database.close()
