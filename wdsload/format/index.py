"""A shard's index: a table of its blocks, and columns with a value for each sample or row."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np
import xxhash
import zstandard

from wdsload.arrays import Array, offsets
from wdsload.format.codecs import BLOCK_BYTES, MAX_BLOCK_BYTES, Buffer
from wdsload.format.manifest import MAX_INDEX_BYTES, Shard
from wdsload.format.tar import RECORD_BYTES

_SKIPPABLE_FRAME = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A57
_DTYPES = ("|u1", "<u2", "<u4", "<u8", "<i8")


def block_checksum(stored: Buffer) -> int:
    return xxhash.xxh3_64_intdigest(stored) & 0xFFFFFFFF


def encode_columns(columns: Mapping[str, Array]) -> bytes:
    """Integer columns, each in its narrowest type, in a frame that zstd readers skip."""
    narrow = {
        name: values.astype("<i8" if values.min(initial=0) < 0 else np.min_scalar_type(values.max(initial=0)))
        for name, values in columns.items()
    }
    packed = msgspec.msgpack.encode({name: (values.dtype.str, values.tobytes()) for name, values in narrow.items()})
    payload = zstandard.ZstdCompressor(level=3, write_checksum=True).compress(packed)
    return _SKIPPABLE_FRAME.pack(_SKIPPABLE_MAGIC, len(payload)) + payload


def is_index(data: bytes) -> bool:
    return data.startswith(_SKIPPABLE_MAGIC.to_bytes(4, "little"))


def decode_columns(frame: bytes) -> dict[str, Array]:
    payload = frame[_SKIPPABLE_FRAME.size :]
    if not 0 < zstandard.frame_content_size(payload) <= MAX_INDEX_BYTES:
        raise ValueError(f"it does not state a size of at most {MAX_INDEX_BYTES:,} bytes")
    columns = msgspec.msgpack.decode(zstandard.decompress(payload), type=dict[str, tuple[str, bytes]])
    if any(dtype not in _DTYPES for dtype, _ in columns.values()):
        raise ValueError("a column does not hold integers")
    return {name: np.frombuffer(data, dtype) for name, (dtype, data) in columns.items()}


@dataclass(frozen=True)
class BlockTable:
    """Block `i` lies at `byte_starts[i:i + 2]` and holds the samples `sample_starts[i:i + 2]`."""

    byte_starts: Array
    sample_starts: Array
    decoded_bytes: Array
    checksums: Array

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in vars(self).values())


def decode_block_table(frame: bytes, shard: Shard) -> BlockTable:
    """Decode the table and hold it against the manifest and the format's limits."""
    columns = decode_columns(frame)
    stored, decoded, samples, checksums = (
        columns[name] for name in ("stored_bytes", "decoded_bytes", "num_samples", "checksum")
    )
    if any(len(column) != shard.num_blocks for column in (stored, decoded, samples, checksums)):
        raise ValueError("it counts other blocks than the manifest")
    if min(stored.min(), samples.min()) < 1 or (decoded // np.int32(RECORD_BYTES) < samples).any():
        raise ValueError("a block is empty, or too small for its samples")
    limits = np.where(samples > 1, BLOCK_BYTES, MAX_BLOCK_BYTES)
    if (decoded > limits).any() or (stored > limits + limits // 4).any():
        raise ValueError("a block is larger than the format allows")
    byte_starts, sample_starts = offsets(stored), offsets(samples)
    if (sample_starts[-1], decoded.sum()) != (shard.num_samples, shard.decoded_bytes):
        raise ValueError("it counts other samples than the manifest")
    if byte_starts[-1] > shard.size_bytes:
        raise ValueError("a block lies past the end of the shard")
    byte_starts, sample_starts = (x.astype(np.min_scalar_type(x[-1])) for x in (byte_starts, sample_starts))
    return BlockTable(byte_starts, sample_starts, decoded, checksums)
