"""Blocks to a shard file, with its index and its entry in the manifest."""

import contextlib
import os
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from wdsgen.output.destination import Destination
from wdsload.arrays import Array, offsets
from wdsload.format.codecs import CODECS, Buffer
from wdsload.format.index import block_checksum, encode_columns
from wdsload.format.manifest import Compression, Shard, Span, digest
from wdsload.format.tokens import ID_TYPE_AT, TOKENS

WRITE_BYTES = 256 << 10
WRITE_BACK_BYTES = 4 << 20


class Block(NamedTuple):
    data: Buffer
    facts: dict[str, Array]
    """The index columns of its samples, and their `num_tokens` and `max_lengths`."""
    first_key: str | None
    members: tuple[str, ...]


class Stored(NamedTuple):
    data: bytes
    content_hash: bytes


@dataclass
class BlockLog:
    """Builds a shard's index and its entry in the manifest, block by block."""

    size_bytes: int = 0
    num_samples: int = 0
    rows: list[list[int]] = field(default_factory=list)
    file_hash: xxhash.xxh3_64 = field(default_factory=xxhash.xxh3_64)
    content_hash: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)

    def add(self, stored: Buffer, decoded_bytes: int, num_samples: int, content_hash: bytes) -> None:
        self.rows.append([len(stored), decoded_bytes, num_samples, block_checksum(stored)])
        self.num_samples += num_samples
        self.content_hash.update(content_hash)
        self.extend(stored)

    def extend(self, data: Buffer) -> None:
        self.size_bytes += len(data)
        self.file_hash.update(data)

    def index(self, columns: dict[str, Array], offset_bytes: int) -> tuple[bytes, dict[str, Any]]:
        """The index, and the fields that place it at `offset_bytes`."""
        table = dict(
            zip(("stored_bytes", "decoded_bytes", "num_samples", "checksum"), np.array(self.rows).T, strict=True)
        )
        frames = [encode_columns(table), *([encode_columns(columns)] if columns else [])]
        starts = (offset_bytes + offsets(list(map(len, frames)))).tolist()
        spans = [
            Span(offset_bytes=at, size_bytes=len(f), checksum=digest(f)) for at, f in zip(starts, frames, strict=False)
        ]
        return b"".join(frames), dict(zip(("block_index", "sample_index"), spans, strict=False))

    def entry(self, **fields: Any) -> Shard:
        counts = {"num_rows": self.num_samples, "num_tokens": 0, "max_rows": 1, "max_length": 0}
        return Shard(
            num_samples=self.num_samples,
            num_blocks=len(self.rows),
            size_bytes=self.size_bytes,
            decoded_bytes=sum(row[1] for row in self.rows),
            checksum=self.file_hash.hexdigest(),
            fingerprint=self.content_hash.hexdigest(),
            **{**counts, **fields},
        )


class ShardFile:
    """It is opened for each write, since a unit may hold more languages than a process may have files."""

    def __init__(self, destination: Destination, path: str, compression: Compression, first: Block) -> None:
        self._destination, self._path, self._compression = destination, path, compression
        self._first_key, self._members = first.first_key, first.members
        self._scratch = destination.scratch_file()
        self._log, self._facts, self._crc = BlockLog(), list[dict[str, Array]](), 0
        self._unwritten: list[bytes] = []
        self._id_bytes: set[int] = set()
        self._last: tuple[bytes, int, int, bytes] | None = None
        """The last block waits, because its checksum also covers whatever closes the archive."""
        self.size_bytes = self.num_samples = self._decoded_bytes = self._written_bytes = self._written_back_bytes = 0

    def append(self, block: Block, stored: Stored) -> None:
        codec, count = CODECS[self._compression], len(block.facts["num_tokens"])
        data = stored.data if self._last else codec.opening + stored.data
        self._settle(b"")
        self._last = data, len(block.data), count, stored.content_hash
        self._facts.append({name: values.copy() for name, values in block.facts.items()})
        self.size_bytes, self.num_samples = self.size_bytes + len(data), self.num_samples + count
        self._decoded_bytes += len(block.data)
        if TOKENS in block.members:
            self._id_bytes.add(block.data[ID_TYPE_AT] - ord("0"))
        self._crc = zlib.crc32(block.data, self._crc) if codec.needs_crc else 0
        if self._log.size_bytes - self._written_bytes > WRITE_BYTES:
            self._write()

    def close(self, split: str, language: str | None) -> Shard:
        log = self._log
        self._settle(CODECS[self._compression].closing(self._crc, self._decoded_bytes))
        columns = {name: np.concatenate([facts[name] for facts in self._facts]) for name in self._facts[0]}
        fields = {
            "num_tokens": int(columns.pop("num_tokens").sum()),
            "max_length": int(columns.pop("max_lengths").max()),
        }
        if "num_rows" in columns:
            fields.update(num_rows=int(columns["num_rows"].sum()), max_rows=int(columns["num_rows"].max()))
        is_inside = self._compression == "zstd"
        index, spans = log.index(columns, log.size_bytes if is_inside else 0)
        if is_inside:
            log.extend(index)
            self._unwritten.append(index)
        else:
            self._destination.write(self._path + ".idx", index)
        self._write()
        self._destination.put(self._scratch, self._path)
        return log.entry(
            path=self._path,
            split=split,
            language=language,
            members=self._members,
            narrowest_id_bytes=min(self._id_bytes, default=0),
            first_key=self._first_key,
            **fields,
            **spans,
        )

    def _settle(self, closing: bytes) -> None:
        if self._last:
            self._unwritten.append(self._last[0] + closing)
            self._log.add(self._unwritten[-1], *self._last[1:])

    def _write(self) -> None:
        with open(self._scratch, "ab") as file:
            file.write(b"".join(self._unwritten))
            self._unwritten, self._written_bytes = [], self._log.size_bytes
            if self._written_bytes - self._written_back_bytes > WRITE_BACK_BYTES:
                _start_write_back(file.fileno(), self._written_back_bytes)
                self._written_back_bytes = self._written_bytes


def _start_write_back(descriptor: int, offset_bytes: int) -> None:
    """Linux sends these pages to the disk without waiting, which leaves little for the fsync that all threads await."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(descriptor, offset_bytes, 0, os.POSIX_FADV_DONTNEED)
