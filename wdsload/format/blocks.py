"""One block of a shard: from its stored bytes to its samples, with each step held against the index."""

import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import zstandard
from isal import isal_zlib

from wdsload.errors import DataError
from wdsload.format.codecs import Buffer
from wdsload.format.index import block_checksum
from wdsload.format.kinds import DECODERS
from wdsload.format.manifest import Shard
from wdsload.format.samples import Wanted

if TYPE_CHECKING:
    from wdsload.format.dataset import Dataset

PARSE_ERRORS: tuple[type[Exception], ...] = (
    ValueError,
    LookupError,
    TypeError,
    zstandard.ZstdError,
    isal_zlib.error,  # type: ignore[assignment]  # Its stub calls the class an instance.
    struct.error,
    msgspec.DecodeError,
)


class Block(msgspec.Struct, gc=False):
    dataset: "Dataset"
    shard: Shard
    number: int
    offset_bytes: int
    stored_bytes: int
    decoded_bytes: int
    num_samples: int
    checksum: int

    def check(self, stored: Buffer) -> None:
        if block_checksum(stored) != self.checksum:
            raise self.dataset.damaged(self.shard.path, f"block {self.number} fails its checksum")

    def read_into(self, room: memoryview) -> memoryview:
        """Its stored bytes, checked, in the start of a buffer."""
        shard, stored = self.shard, room[: self.stored_bytes]
        self.dataset.store.read_into(
            shard.path, shard.size_bytes, shard.checksum, self.offset_bytes, stored, self.check
        )
        return stored

    def decompress(self, stored: Buffer) -> bytes:
        """The tar bytes, from stored bytes that have been checked. Writable ones get used up."""
        try:
            data = self.dataset.codec.decompress(stored, self.decoded_bytes)
        except PARSE_ERRORS as error:
            raise self.unreadable(error) from None
        if len(data) != self.decoded_bytes:
            raise self.unreadable("it has another size than the index says")
        return data

    def decompress_into(self, room: memoryview, stored: memoryview | None, scratch: memoryview) -> None:
        """The same, into a buffer of that size. Given no stored bytes, it reads them."""
        codec = self.dataset.codec
        if stored is None:
            if codec.stores_as_is and self.stored_bytes == len(room):
                self.read_into(room)
                return
            stored = self.read_into(scratch)
        try:
            codec.decompress_into(stored, room)
        except PARSE_ERRORS as error:
            raise self.unreadable(error) from None

    def samples(self, data: bytes, wanted: Wanted) -> list[Any]:
        """The decoded samples, from the tar bytes."""
        content = self.dataset.content
        try:
            samples = DECODERS[content.kind](data, self.shard, content, wanted)
        except PARSE_ERRORS as error:
            raise self.unreadable(error) from None
        if len(samples) != self.num_samples:
            raise self.unreadable("it holds other samples than the index says")
        return samples

    def unreadable(self, cause: object) -> DataError:
        return self.dataset.damaged(self.shard.path, f"block {self.number} cannot be read: {cause}")


def scratch_for(blocks: Iterable[Block]) -> memoryview:
    """Room for the stored bytes of any one of them. It takes memory only once it is used."""
    return np.empty(max([block.stored_bytes for block in blocks]), np.uint8).data
