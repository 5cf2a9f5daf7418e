"""CSV and TSV as spreadsheets save them. The header is the first row that names the wanted fields."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

from wdsgen.inputs.files import MAX_RECORD_BYTES, Opener, not_encoded, too_large
from wdsgen.inputs.records import Field, Notes, Origin, Piece, PlacedRecord, plain
from wdsload.errors import InputError

MAX_LINES_ABOVE_HEADER = 50
_SEPARATORS = ",;\t|"


def read_csv(piece: Piece, opener: Opener, fields: Sequence[Field], notes: Notes) -> Iterator[PlacedRecord]:
    origin = Origin(piece.file)
    csv.field_size_limit(MAX_RECORD_BYTES)
    quoting: Literal[0, 3] = csv.QUOTE_NONE if opener.settings.no_quotes else csv.QUOTE_MINIMAL
    with opener.binary(piece.file) as stream, opener.text(piece.file, stream) as text:
        lines = _limited(iter(lambda: text.readline(MAX_RECORD_BYTES), ""), origin)
        top = list(itertools.islice(lines, MAX_LINES_ABOVE_HEADER))
        if not "".join(top).strip():
            return
        above, separator, header = _find_header(top, fields, origin)
        notes.counts["lines above a header skipped"] += sum(
            bool(line.strip(_SEPARATORS + " \n")) for line in top[:above]
        )
        # A file that puts a space after each separator shows that in its header.
        spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:] if name)
        reader = csv.reader(
            itertools.chain(top[above + 1 :], lines),
            delimiter=separator,
            quoting=quoting,
            strict=True,
            skipinitialspace=spaced,
        )
        names = [name.strip().strip('"') for name in header]
        plain_names, first = list(map(plain, names)), above + 2
        needed = [next(at for at, name in enumerate(names) if f.matches(name)) for f in fields if f.required]
        fewest_cells = max(needed, default=0) + 1
        while True:
            number = first + reader.line_num
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if "limit" in str(error):
                    raise too_large(origin.place(number)) from None
                raise InputError(
                    f"{origin.place(number)}: its quotes do not pair up ({error}). Fix the row or, if the file"
                    " uses quotes as plain text, pass --no-quotes."
                ) from None
            if cells is None:
                return
            if not "".join(cells).strip("\x1a \t\xa0") or _repeats_header(cells, plain_names):
                continue
            if len(cells) < fewest_cells or any(cell.strip() for cell in cells[len(names) :]):
                remedy = "Complete the row." if len(cells) < len(names) else f"Quote cells that hold {separator!r}."
                problem = f"it has {len(cells)} cells under a header of {len(names)}. {remedy}"
                notes.unreadable(origin.place(number), problem)
            else:
                yield origin, number, dict(zip(names, cells, strict=False))


def _limited(lines: Iterator[str], origin: Origin) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if len(line) == MAX_RECORD_BYTES:
            raise too_large(origin.place(number))
        if "\0" in line:
            # UTF-16 shows in the header already.
            remedy = f": {not_encoded('utf-8')}" if number == 1 else ". Remove it, or save the file as JSON Lines."
            raise InputError(f"{origin.place(number)} holds a NUL{remedy}")
        yield line


def _repeats_header(cells: list[str], plain_names: list[str]) -> bool:
    """As where files were joined end to end. With one column, such a row could be a text."""
    return (
        len(plain_names) > 1
        and len(cells[0]) < 100
        and plain(cells[0]) == plain_names[0]
        and list(map(plain, cells)) == plain_names
    )


def _is_in_table(lines_above: list[str], separator: str, cells: list[str]) -> bool:
    """Whether a row that looks like the header goes on from a full table, so that its "text" is only a value."""
    rows = list(csv.reader([line[:100_000] for line in lines_above], delimiter=separator))
    is_full = bool(rows) and len(cells) > 1 and all(map(str.strip, rows[0]))
    return is_full and all(len(row) == len(cells) and "".join(row).strip() for row in rows)


def _find_header(top: list[str], fields: Sequence[Field], origin: Origin) -> tuple[int, str, list[str]]:
    """The number of lines above the header, its separator, and its cells."""
    usual = "\t" if origin.file.format == "tsv" else ","
    required = [field for field in fields if field.required]
    rows = [
        (above, separator, next(csv.reader([line[:100_000]], delimiter=separator), []))
        for above, line in enumerate(top)
        for separator in dict.fromkeys(usual + _SEPARATORS)
    ]
    for above, separator, cells in rows:
        names = [cell.strip().strip('"') for cell in cells]
        if all(any(map(field.matches, names)) for field in required) and not _is_in_table(
            top[:above], separator, cells
        ):
            used = [plain(name) for name in names if any(field.matches(name) for field in fields)]
            if twice := [name for name in used if used.count(name) > 1]:
                raise InputError(f"{origin.place(above + 1)}: two columns are named {twice[0]!r}. Rename one.")
            return above, separator, cells
    above, _, cells = max(rows[: 5 * len(_SEPARATORS)], key=lambda row: sum(0 < len(cell) < 40 for cell in row[2]))
    lacking = next((field for field in required if not any(map(field.matches, cells))), required[0])
    raise InputError(
        f"{origin.place(above + 1)}: no column is named {' or '.join(map(repr, lacking.names))}; the columns are"
        f" {[cell[:40] for cell in cells[:20]]}. Name the right one with {lacking.flag}, or add a header row."
    )
