"""The lines of a piece of a file, as UTF-8, without decoding those that need not be."""

import codecs
import functools
import io
from collections.abc import Iterator
from typing import BinaryIO

from wdsgen.inputs.files import MAX_RECORD_BYTES, Opener, too_large
from wdsgen.inputs.records import Origin, Piece

CHUNK_BYTES = 1 << 20


def line_origin(piece: Piece, opener: Opener) -> Origin:
    @functools.cache
    def count_before() -> int:
        if not piece.start:
            return 0
        with opener.quiet().binary(piece.file) as stream:
            return sum(len(chunk.splitlines()) for chunk in _raw_chunks(stream, 0, piece.start))

    return Origin(piece.file, "line", count_before)


def read_lines(piece: Piece, opener: Opener, stream: BinaryIO, origin: Origin) -> Iterator[tuple[int, bytes]]:
    """Each line that starts in the piece, with its number there. It keeps its line end."""
    number = 1
    for chunk in _chunks(piece, opener, stream):
        # readlines knows only "\n", and is twice as quick.
        lines = chunk.splitlines(keepends=True) if b"\r" in chunk else io.BytesIO(chunk).readlines()
        if len(chunk) > MAX_RECORD_BYTES and not chunk.endswith(b"\n"):
            raise too_large(origin.place(number + len(lines) - 1))
        if number == 1 and lines:
            lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
        yield from enumerate(lines, number)
        number += len(lines)


def _chunks(piece: Piece, opener: Opener, stream: BinaryIO) -> Iterator[bytes]:
    if opener.settings.is_strict_utf8:
        yield from _raw_chunks(stream, piece.start, piece.stop)
        return
    with opener.text(piece.file, stream) as text:
        while chunk := text.read(CHUNK_BYTES):
            yield (chunk + text.readline(MAX_RECORD_BYTES)).encode()


def _raw_chunks(stream: BinaryIO, start: int, stop: int | None) -> Iterator[bytes]:
    position = start
    if start:
        stream.seek(start - 1)
        position += len(stream.readline(MAX_RECORD_BYTES)) - 1  # The rest of a line of the piece before.
    while (stop is None or position < stop) and (chunk := stream.read(min(CHUNK_BYTES, (stop or 1 << 62) - position))):
        if not chunk.endswith(b"\n"):
            chunk += stream.readline(MAX_RECORD_BYTES)
        position += len(chunk)
        yield chunk
