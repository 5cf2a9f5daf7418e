"""Compressed files, read front to back. A cut one is an error."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

import zstandard

# Small, because zstd can expand its input 32,000-fold and each call returns all of its output.
_INPUT_BYTES = 1 << 14


READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)

DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    **dict.fromkeys((".zst", ".zstd"), lambda file: _ZstdReader(file)),  # noqa: PLW0108
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_MAGIC = {
    ".gz": rb"\x1f\x8b\x08",
    ".zst": rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18",
    ".bz2": rb"BZh\d1AY",
    ".xz": rb"\xfd7zXZ\0",
}


def compression_of(head: bytes) -> str | None:
    """The suffix of the compression that a file's first bytes show."""
    return next((suffix for suffix, magic in _MAGIC.items() if re.match(magic, head)), None)


def decompressed(file: Any, suffix: str | None) -> Any:
    return io.BufferedReader(DECOMPRESSORS[suffix](file), 1 << 18) if suffix else file


class _ZstdReader(io.RawIOBase):
    """zstandard's own reader ends quietly inside a frame."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self._frame: Any = None
        self._input, self._output = b"", memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output:
            data, self._input = self._input or self._file.read(_INPUT_BYTES), b""
            if not data:
                if self._frame:
                    raise EOFError("it ends inside a zstd frame")
                return 0
            self._frame = self._frame or self._decompressor.decompressobj()
            self._output = memoryview(self._frame.decompress(data))
            if self._frame.eof:
                self._input, self._frame = self._frame.unused_data, None
        count = min(len(buffer), len(self._output))
        buffer[:count], self._output = self._output[:count], self._output[count:]
        return count
