"""The table of formats that hold records with fields."""

from collections.abc import Callable, Iterator, Sequence

from wdsgen.inputs.arrow_files import BATCH_ROWS, batch_rows, read_arrow
from wdsgen.inputs.csv_files import read_csv
from wdsgen.inputs.discovery import OBJECTS
from wdsgen.inputs.files import Opener
from wdsgen.inputs.json_files import read_json
from wdsgen.inputs.records import Field, Notes, Origin, Piece, PlacedRecord, numbered

Reader = Callable[[Piece, Opener, Sequence[Field], Notes], Iterator[PlacedRecord]]


def read_objects(piece: Piece, opener: Opener, fields: Sequence[Field], notes: Notes) -> Iterator[PlacedRecord]:
    records = source = piece.file.source
    if hasattr(source, "with_format") and hasattr(source, "num_rows"):  # A Hugging Face Dataset.
        tables = source.with_format("arrow").iter(BATCH_ROWS)
        records = batch_rows((batch for table in tables for batch in table.to_batches()), fields)
    elif hasattr(source, "to_batches"):  # An Arrow table.
        records = batch_rows(source.to_batches(), fields)
    elif hasattr(source, "itertuples"):  # A data frame, which iterates over its column names.
        records = (dict(zip(source.columns, row, strict=True)) for row in source.itertuples(index=False))
    return numbered(Origin(piece.file, "item"), records)


READERS: dict[str, Reader] = {
    "jsonl": read_json,
    "json": read_json,
    "csv": read_csv,
    "tsv": read_csv,
    "parquet": read_arrow,
    "arrow": read_arrow,
    OBJECTS: read_objects,
}
