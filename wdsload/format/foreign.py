"""Samples that another tool wrote: any members, grouped by key as stock webdataset groups them.

This walks the tar itself, because `tarfile` takes a cut or damaged header for the end of the archive, and is slow.
"""

import io
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from wdsload.format.codecs import MAX_BLOCK_BYTES
from wdsload.format.manifest import Content, Shard
from wdsload.format.samples import Wanted
from wdsload.format.tar import END_OF_ARCHIVE, RECORD_BYTES

_KEY_AND_SUFFIX = re.compile(r"((?:.*/|)[^.]+)[.]([^/]*)", re.DOTALL)
_METADATA = re.compile(r"__[^/]*__($|/)")
_FILES, _WITHOUT_PAYLOAD = b"0\x007", b"123456"
_PAX, _LONG_NAME, _SPARSE = b"xLS"
_ADLER_MODULUS = 65521

Read = Callable[[int], bytes]


def walk_samples(read: Read) -> Iterator[tuple[dict[str, Any], int]]:
    """Each sample of a whole archive, with the offset of its end. Damage raises ValueError."""
    sample: dict[str, Any] = {}
    end = 0
    for name, payload, offset in _files(read):
        if not (match := _KEY_AND_SUFFIX.fullmatch(name)) or _METADATA.match(name):
            continue
        key, suffix = match[1], match[2].lower()
        if sample.get("__key__") != key:
            if sample:
                yield sample, end
            sample = {"__key__": key}
        if suffix in sample:
            raise ValueError(f"the member {name!r} occurs twice")
        sample[suffix], end = payload, offset
    if sample:
        yield sample, end


def decode(block: bytes, shard: Shard, content: Content, wanted: Wanted) -> list[dict[str, Any]]:
    return [sample for sample, _ in walk_samples(io.BytesIO(block + END_OF_ARCHIVE).read)]


def _files(read: Read) -> Iterator[tuple[str, bytes, int]]:
    offset, overrides = 0, dict[bytes, bytes]()
    while (header := read(RECORD_BYTES)) != END_OF_ARCHIVE[:RECORD_BYTES]:
        if len(header) < RECORD_BYTES:
            raise ValueError(f"it is cut after {offset + len(header):,} bytes of tar")
        size, kind = _checked_size(header, offset), header[156]
        size = 0 if kind in _WITHOUT_PAYLOAD else int(overrides.get(b"size", size))
        if not 0 <= size <= MAX_BLOCK_BYTES or kind == _SPARSE or b"GNU.sparse.major" in overrides:
            raise ValueError(f"the member at byte {offset:,} is sparse, or over the limit of 1 GiB")
        payload, padding = read(size), read(-size % RECORD_BYTES)
        offset += RECORD_BYTES + len(payload) + len(padding)
        if len(payload) < size or offset % RECORD_BYTES:
            raise ValueError(f"it is cut after {offset:,} bytes of tar")
        if kind == _PAX:
            overrides.update(_pax_records(payload))
        elif kind == _LONG_NAME:
            overrides[b"path"] = payload.rstrip(b"\0")
        else:
            if kind in _FILES:
                yield (overrides.get(b"path") or _name(header)).decode(errors="surrogateescape"), payload, offset
            overrides = {}
    # Reading to the end also makes a decompressor check its checksum.
    for rest in iter(lambda: read(1 << 16), b""):
        if rest.strip(b"\0"):
            raise ValueError(f"it goes on after an end-of-archive mark at byte {offset:,}")


def _checked_size(header: bytes, offset: int) -> int:
    try:
        stated = int(header[148:156].strip(b" \0"), 8)
        size = int(header[124:136].strip(b" \0") or b"0", 8)
    except ValueError:
        stated = size = -1
    # The low half of Adler-32 is one more than the sum of the bytes, and far quicker than sum().
    found = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + 8 * ord(" ")
    if stated < 0 or (stated - found) % _ADLER_MODULUS:
        raise ValueError(f"the tar header at byte {offset:,} is damaged" if offset else "it is not a tar archive")
    return size


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    has_prefix = header[345] and header[257:263] == b"ustar\0"
    return header[345:500].partition(b"\0")[0] + b"/" + name if has_prefix else name


def _pax_records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Records of the form "LENGTH KEY=VALUE\\n"."""
    start = 0
    while start < len(data) and data[start]:
        space = data.index(b" ", start)
        stop = start + int(data[start:space])
        if stop <= space:
            raise ValueError("a PAX header is damaged")
        key, _, value = data[space + 1 : stop - 1].partition(b"=")
        yield key, value
        start = stop
