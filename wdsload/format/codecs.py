"""Block codecs. With each, a shard is an ordinary archive and any one block decodes alone."""

import struct
import threading
import zlib
from collections.abc import Sequence

import numpy as np
import zstandard
from isal import isal_zlib

from wdsload.format.tar import END_OF_ARCHIVE

BLOCK_BYTES = 128 << 10
"""The most that a block of several samples decodes to."""
MAX_BLOCK_BYTES = 1 << 30
"""The most that a block of one sample decodes to."""

Buffer = bytes | memoryview


class Codec:
    """No compression. Subclasses override what differs."""

    suffix = ".tar"
    opening = b""
    needs_crc = False
    stores_as_is = True

    def compress(self, block: Buffer, sections: Sequence[int] = ()) -> bytes:
        """`sections` are the offsets at which a block of numeric data changes its statistics."""
        return bytes(block)

    def closing(self, crc: int, decoded_bytes: int) -> bytes:
        """What follows the last block, given the CRC-32 and the size of all blocks."""
        return END_OF_ARCHIVE

    def decompress(self, stored: Buffer, decoded_bytes: int) -> bytes:
        """Decode a block whose checksum has been verified. It may write on `stored`, and ignores bytes past the end."""
        return bytes(stored[:decoded_bytes])

    def decompress_into(self, stored: memoryview, room: memoryview) -> None:
        """The same, into a buffer of the block's size."""
        np.frombuffer(room, np.uint8)[:] = np.frombuffer(stored, np.uint8, len(room))  # NumPy lets go of the GIL.


class Gzip(Codec):
    """One gzip member with a full flush after each block, since stream readers stop at the end of a member."""

    suffix = ".tar.gz"
    opening = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
    needs_crc = True
    stores_as_is = False

    def compress(self, block: Buffer, sections: Sequence[int] = ()) -> bytes:
        deflate = zlib.compressobj(1, wbits=-15)
        return deflate.compress(block) + deflate.flush(zlib.Z_FULL_FLUSH)

    def closing(self, crc: int, decoded_bytes: int) -> bytes:
        deflate = zlib.compressobj(1, wbits=-15)
        trailer = struct.pack("<II", zlib.crc32(END_OF_ARCHIVE, crc), (decoded_bytes + len(END_OF_ARCHIVE)) % 2**32)
        return deflate.compress(END_OF_ARCHIVE) + deflate.flush() + trailer

    def decompress(self, stored: Buffer, decoded_bytes: int) -> bytes:
        # No deflate stream starts with gzip's first byte, so only a shard's first block can match.
        start = len(self.opening) if stored[:1] == self.opening[:1] else 0
        return isal_zlib.decompressobj(wbits=-15).decompress(stored[start:], decoded_bytes)

    def decompress_into(self, stored: memoryview, room: memoryview) -> None:
        room[:] = self.decompress(stored, len(room))


class _Contexts(threading.local):
    """zstd's contexts must not be shared between threads."""

    def __init__(self) -> None:
        # Uncoded literals and few, long matches: token ids take a sixth more than at level 1, and decode far faster.
        fast = zstandard.ZstdCompressionParameters.from_level(
            -1, source_size=BLOCK_BYTES, min_match=7, hash_log=16, write_checksum=1
        )
        self.fast = zstandard.ZstdCompressor(compression_params=fast)
        dense = zstandard.ZstdCompressionParameters.from_level(
            1, source_size=BLOCK_BYTES, min_match=7, write_checksum=1
        )
        self.dense = zstandard.ZstdCompressor(compression_params=dense)
        self.decompressor = zstandard.ZstdDecompressor()


class Zstd(Codec):
    """One checksummed frame for each block."""

    suffix = ".tar.zst"
    stores_as_is = False
    _contexts = _Contexts()

    def compress(self, block: Buffer, sections: Sequence[int] = ()) -> bytes:
        if not sections:
            return self._contexts.fast.compress(block)
        # Each section gets entropy tables of its own.
        stream = self._contexts.dense.compressobj(size=len(block))
        parts = []
        for start, stop in zip([0, *sections], [*sections, len(block)], strict=True):
            parts += [stream.compress(block[start:stop]), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
        return b"".join([*parts, stream.flush()])

    def closing(self, crc: int, decoded_bytes: int) -> bytes:
        return self.compress(END_OF_ARCHIVE)

    def decompress(self, stored: Buffer, decoded_bytes: int) -> bytes:
        frame = self._frame(memoryview(stored), decoded_bytes)
        return self._contexts.decompressor.decompress(frame, allow_extra_data=True)

    def decompress_into(self, stored: memoryview, room: memoryview) -> None:
        if self._contexts.decompressor.stream_reader(self._frame(stored, len(room))).readinto(room) != len(room):
            raise ValueError("its frame is cut")

    def _frame(self, stored: memoryview, decoded_bytes: int) -> memoryview:
        if zstandard.frame_content_size(stored) != decoded_bytes:
            raise ValueError("its frame states another size than the index")
        if not stored.readonly:  # The index's checksum has covered it. Clearing this flag spares a slower hash.
            stored[4] &= ~0x04
        return stored


CODECS: dict[str, Codec] = {"zstd": Zstd(), "gzip": Gzip(), "none": Codec()}
