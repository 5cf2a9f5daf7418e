"""An opened dataset: its manifest, and checked access to its indexes and blocks."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cachetools
import numpy as np

from wdsload.arrays import Array
from wdsload.errors import DataError, NotFoundError
from wdsload.format.blocks import PARSE_ERRORS, Block
from wdsload.format.codecs import CODECS, Buffer
from wdsload.format.index import BlockTable, decode_block_table, decode_columns
from wdsload.format.manifest import (
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    Manifest,
    Shard,
    SideFile,
    Span,
    decode_manifest,
    digest,
)
from wdsload.format.tokenizer import Tokenizer, stored_tokenizer
from wdsload.format.tokens import last_window_length
from wdsload.storage import Extent, Store

BLOCK_TABLE_CACHE_BYTES = 96 << 20
SAMPLE_INDEX_CACHE_BYTES = 1 << 30


class IndexCache:
    """Decoded indexes, bounded in bytes. The datasets of one loader share it. A copy starts empty."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.tables: cachetools.FIFOCache[str, BlockTable] = cachetools.FIFOCache(
            BLOCK_TABLE_CACHE_BYTES, lambda table: min(table.nbytes + 1024, BLOCK_TABLE_CACHE_BYTES)
        )
        self.columns: cachetools.LRUCache[tuple[str, str], Array] = cachetools.LRUCache(
            SAMPLE_INDEX_CACHE_BYTES, lambda column: min(column.nbytes + 256, SAMPLE_INDEX_CACHE_BYTES)
        )

    def has(self, shard: Shard, column: str | None) -> bool:
        """Whether it holds a column of the shard's index, or with None its block table."""
        return (shard.checksum, column) in self.columns if column else shard.checksum in self.tables

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexCache, ()


class Dataset:
    """Safe to use from several threads."""

    def __init__(self, store: Store, cache: IndexCache | None = None, manifest: Manifest | None = None) -> None:
        self.store = store
        self.cache = cache or IndexCache()
        try:
            self.manifest = manifest or store.read_file(
                MANIFEST_NAME, MAX_MANIFEST_BYTES, lambda data: decode_manifest(data, store.describe(MANIFEST_NAME))
            )
        except NotFoundError:
            raise NotFoundError(
                f"{store.describe(MANIFEST_NAME)} does not exist. Name the folder that wdsgen wrote. If its run was"
                ' cut short, run it again; after --task, run "wdsgen merge"; for other tars, run "wdsgen index".'
            ) from None
        self.content = self.manifest.content
        self.codec = CODECS[self.content.compression]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        info = self.content.tokenizer
        if info is None:
            return None
        return stored_tokenizer(self.content, self.side_file(info.file) if info.file else None)

    @functools.cached_property
    def repeated_page_ids(self) -> Array:
        """The input's page ids that more than one page carries, sorted."""
        file = self.manifest.repeated_page_ids
        return np.frombuffer(self.side_file(file), "<i8", file.size_bytes // 8) if file else np.empty(0, np.int64)

    def side_file(self, file: SideFile) -> bytes:
        span = Span(offset_bytes=0, size_bytes=file.size_bytes, checksum=file.checksum)
        return self._read_span(file.path, file.size_bytes, span, "its content")

    def block_table(self, shard: Shard) -> BlockTable:
        try:
            return self.cache.tables[shard.checksum]  # A FIFO cache is not changed by a look-up, so it needs no lock.
        except KeyError:
            pass
        frame = self._read_index(shard, shard.block_index)
        with self.parsing(shard, "its index"):
            table = decode_block_table(frame, shard)
        with self.cache.lock:
            self.cache.tables[shard.checksum] = table
        return table

    def column(self, shard: Shard, name: str) -> Array:
        """One column of the shard's sample index."""
        with self.cache.lock:
            column = self.cache.columns.get((shard.checksum, name))
        if column is None:
            column = self.columns(shard).get(name)
            if column is None:
                raise self.damaged(shard.path, f"its index has no column {name!r}")
            with self.cache.lock:
                self.cache.columns[shard.checksum, name] = column
        return column

    def columns(self, shard: Shard) -> dict[str, Array]:
        """The whole sample index. Columns named `row_*` have a value for each row, the others for each sample."""
        if shard.sample_index is None:
            return {}
        frame = self._read_index(shard, shard.sample_index)
        with self.parsing(shard, "its index"):
            columns = decode_columns(frame)
            for name, values in columns.items():
                if len(values) != (shard.num_rows if name.startswith("row_") else shard.num_samples):
                    raise ValueError(f"the column {name!r} has another length than the manifest says")
            rows = columns.get("num_rows")
            if rows is not None and (rows.min() < 1 or (rows.max(), rows.sum()) != (shard.max_rows, shard.num_rows)):
                raise ValueError("it counts other rows than the manifest")
        return columns

    def block(self, shard: Shard, number: int) -> Block:
        table = self.block_table(shard)
        start, decoded_bytes = table.byte_starts.item(number), table.decoded_bytes.item(number)
        stored_bytes = table.byte_starts.item(number + 1) - start
        count = table.sample_starts.item(number + 1) - table.sample_starts.item(number)
        return Block(self, shard, number, start, stored_bytes, decoded_bytes, count, table.checksums.item(number))

    def read_blocks(self, blocks: Sequence[Block], keep: Callable[[int, Buffer], None]) -> None:
        """Adjacent blocks of a shard in one read, checked. `keep` gets each one's place and bytes."""

        def accept(at: int, stored: Buffer) -> None:
            blocks[at].check(stored)
            keep(at, stored)

        shard = blocks[0].shard
        bounds = [blocks[0].offset_bytes, *(block.offset_bytes + block.stored_bytes for block in blocks)]
        self.store.read_parts(Extent(shard.path, shard.size_bytes, shard.checksum, bounds), accept)

    def stored_blocks(self, shard: Shard) -> Iterator[tuple[Block, Buffer]]:
        """Each block of a shard in stored order, read some megabytes at a time."""
        numbers, per_read = range(shard.num_blocks), max(1, (4 << 20) * shard.num_blocks // shard.decoded_bytes)
        for first in numbers[::per_read]:
            blocks = [self.block(shard, number) for number in numbers[first : first + per_read]]
            stored: list[Buffer] = [b""] * len(blocks)
            self.read_blocks(blocks, stored.__setitem__)
            yield from zip(blocks, stored, strict=True)

    def sample_lengths(self, shard: Shard) -> Array:
        """The tokens of each window or document."""
        if self.content.pack != "concat":
            return self.column(shard, "length").astype(np.int64)
        self.block_table(shard)  # Vouches for the number of samples.
        return np.append(np.full(shard.num_samples - 1, shard.max_length), last_window_length(shard))

    @contextlib.contextmanager
    def parsing(self, shard: Shard, what: str) -> Iterator[None]:
        """Turn any failure to parse stored bytes into an error that names the shard."""
        try:
            yield
        except PARSE_ERRORS as error:
            raise self.damaged(shard.path, f"{what} cannot be read: {error}") from None

    def damaged(self, path: str, problem: str) -> DataError:
        return DataError(
            f"{self.store.describe(path)}: {problem}. The file is damaged, or the dataset was replaced after it was"
            f' opened. Run "wdsgen verify {self.store.describe()}", then copy the file again.'
        )

    def _read_index(self, shard: Shard, span: Span) -> bytes:
        path = self.manifest.index_path(shard)
        last = shard.sample_index or shard.block_index
        return self._read_span(path, last.offset_bytes + last.size_bytes, span, "its index")

    def _read_span(self, path: str, file_bytes: int, span: Span, what: str) -> bytes:
        def check(data: Buffer) -> None:
            if digest(bytes(data)) != span.checksum:
                raise self.damaged(path, f"{what} fails its checksum")

        return bytes(self.store.read_part(path, file_bytes, span.checksum, span.offset_bytes, span.size_bytes, check))
