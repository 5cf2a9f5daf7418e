"""Tar members with generated keys, built and taken apart many at a time."""

import functools
import itertools
import tarfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wdsload.arrays import Array, offsets, ramps

RECORD_BYTES = 512
END_OF_ARCHIVE = bytes(2 * RECORD_BYTES)
KEY_DIGITS = 12

_NAME_BYTES = 100
_SIZE = slice(124, 135)
_CHECKSUM = slice(148, 154)
_OCTAL_PLACES = np.append(8 ** np.arange(6, -1, -1), 0)
_PADDING = [bytes(-size % RECORD_BYTES) for size in range(RECORD_BYTES)]
_BLANK = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_BLANK_SUM = int(_BLANK[_CHECKSUM], 8) - sum(_BLANK[_SIZE])
"""The checksum of a header, less its name and its size."""

Payloads = Array | Sequence[bytes]
"""One member of many samples: a [samples, bytes] uint8 array, or a list where the sizes differ."""


class _Extents(dict[bytes, tuple[int, int]]):
    """From a header's size field to where the payload stops and where the member does. Parsing takes far longer."""

    def __missing__(self, field: bytes) -> tuple[int, int]:
        if not field:
            raise ValueError("it ends inside a sample")
        if len(self) > 1 << 14:
            self.clear()
        size = abs(int(field, 8))
        self[field] = extent = RECORD_BYTES + size, member_bytes(size)
        return extent


_EXTENTS = _Extents()


def key_after(first_key: str, distance: int) -> str:
    """The key of the sample `distance` places after the one with `first_key`."""
    return first_key[:-KEY_DIGITS] + str(int(first_key[-KEY_DIGITS:]) + distance).zfill(KEY_DIGITS)


def keys_after(first_keys: Sequence[str], which: Array, distances: Array) -> list[str]:
    """`key_after(first_keys[which[i]], distances[i])` for many samples."""
    numbers = np.array([int(key[-KEY_DIGITS:]) for key in first_keys], np.int64)[which] + distances
    digits = _digits(numbers, 10, KEY_DIGITS).astype(np.uint32).view(f"U{KEY_DIGITS}")[:, 0]
    keys: list[str] = np.char.add(np.array([key[:-KEY_DIGITS] for key in first_keys], str)[which], digits).tolist()
    return keys


def pack(first_key: str, members: Mapping[str, Payloads]) -> tuple[memoryview, Array]:
    """The tar bytes of samples with consecutive keys, and the bytes that each sample takes."""
    sizes = {
        name: np.full(len(payloads), payloads.shape[1])
        if isinstance(payloads, np.ndarray)
        else np.fromiter(map(len, payloads), np.int64, len(payloads))
        for name, payloads in members.items()
    }
    sample_bytes = np.sum([member_bytes(size) for size in sizes.values()], axis=0)
    if all(isinstance(payloads, np.ndarray) for payloads in members.values()):
        table = rest = np.empty((len(sample_bytes), sample_bytes[0]), np.uint8)
        for name, payloads in members.items():
            payload_end, end = RECORD_BYTES + sizes[name][0], member_bytes(sizes[name][0])
            _headers(first_key, name, sizes[name], rest[:, :RECORD_BYTES])
            rest[:, RECORD_BYTES:payload_end] = payloads
            rest[:, payload_end:end] = 0
            rest = rest[:, end:]
        return table.reshape(-1).data, sample_bytes
    columns: list[Sequence[bytes]] = []
    for name, payloads in members.items():
        padding = [_PADDING[size] for size in (sizes[name] % RECORD_BYTES).tolist()]
        headers = _headers(first_key, name, sizes[name], np.empty((len(padding), RECORD_BYTES), np.uint8))
        columns += [headers.view(f"V{RECORD_BYTES}").ravel().tolist(), list(payloads), padding]
    return memoryview(b"".join(itertools.chain.from_iterable(zip(*columns, strict=True)))), sample_bytes


def encode_member(name: str, payload: bytes) -> bytes:
    """A member of any name, as `tarfile` writes it. That is slow, so it is left the names that need a PAX header."""
    if len(name) <= _NAME_BYTES and name.isascii():
        header, field, size = bytearray(_BLANK), name.encode(), b"%011o" % len(payload)
        header[: len(field)], header[_SIZE] = field, size
        header[_CHECKSUM] = b"%06o" % (_BLANK_SUM + sum(field) + sum(size))
    else:
        member = tarfile.TarInfo(name)
        member.size = len(payload)
        header = bytearray(member.tobuf(tarfile.PAX_FORMAT))
    return b"".join([header, payload, _PADDING[len(payload) % RECORD_BYTES]])


def unpack(block: bytes, num_members: int, skips: Mapping[int, int], *, copy: bool = True) -> list[list[Any]]:
    """Some members of every sample in a block, as one column each.

    `skips` maps the places of the wanted members in a sample to the leading bytes to leave out. Small payloads are
    quicker to copy, and large ones to view.
    """
    source, position, end = block if copy else memoryview(block), 0, len(block)
    columns: dict[int, list[Any]] = {at: [] for at in skips}
    members = [(columns.get(at, []).append, RECORD_BYTES + skips.get(at, end)) for at in range(num_members)]
    while position < end:
        for append, start in members:
            stop, size_bytes = _EXTENTS[block[position + 124 : position + 135]]
            append(source[position + start : position + stop])
            position += size_bytes
    if position != end:
        raise ValueError("it ends inside a member")
    return list(columns.values())


def sizes_at(buffer: Array, headers: Array) -> Array:
    """The sizes in the headers at these offsets. Seven digits are read, as one word, so each must be under 2 MB."""
    words = buffer.view("<u8").take((headers >> 3) + _SIZE.stop // 8)
    sizes: Array = (words.view(np.uint8) & 7).reshape(-1, 8) @ _OCTAL_PLACES
    return sizes


def first_sizes(buffer: Array, starts: Array, ends: Array, counts: Array, sample_bytes: Array) -> Array:
    """The size of each sample's first payload, for blocks in a buffer that hold `counts` samples.

    `sample_bytes[size]` is the size of such a sample. Packed windows mostly take equal room, so their headers are
    looked for at equal distances, all at once. A guess holds if each header found leads to the next.
    """
    distances = (ends - starts) // counts & -RECORD_BYTES
    distance, is_even = distances.repeat(counts), (distances * counts == ends - starts).repeat(counts)
    sizes = np.zeros(len(distance), np.int64)
    sizes[is_even] = sizes_at(buffer, (starts.repeat(counts) + ramps(counts) * distance)[is_even])
    holds = is_even & (sample_bytes.take(sizes, mode="clip") == distance)
    if (rest := ~np.logical_and.reduceat(holds, offsets(counts)[:-1])).any():
        sizes[rest.repeat(counts)] = _walked_sizes(buffer, starts[rest], ends[rest], counts[rest], sample_bytes)
    return sizes


def _walked_sizes(buffer: Array, starts: Array, ends: Array, counts: Array, sample_bytes: Array) -> Array:
    """The same, from header to header, with the blocks side by side."""
    sizes, headers = np.empty((counts.max(), len(starts)), np.int64), starts
    for size in sizes:
        size[:] = sizes_at(buffer, headers)
        headers = np.minimum(headers + sample_bytes.take(size, mode="clip"), ends)
    found: Array = sizes.T[np.arange(len(sizes)) < counts[:, None]]
    return found


def payload_spans(block: bytes) -> tuple[list[int], list[int]]:
    """Where the payload of each member starts, and where it stops."""
    starts, stops, position, end = [], [], 0, len(block)
    while position < end:
        stop, size_bytes = _EXTENTS[block[position + 124 : position + 135]]
        starts.append(position + RECORD_BYTES)
        stops.append(position + stop)
        position += size_bytes
    return starts, stops


def member_bytes(size: Any) -> Any:
    return size + (2 * RECORD_BYTES - 1) & -RECORD_BYTES


@functools.cache
def _four_digits(base: int) -> Array:
    """The four characters of each number below `base ** 4`, as one uint32."""
    characters = np.arange(base**4)[:, None] // base ** np.arange(3, -1, -1) % base + ord("0")
    return characters.astype(np.uint8).view(np.uint32).ravel()


def _digits(numbers: Array, base: int, width: int) -> Array:
    """[numbers, width] characters, looked up four at a time because division is slow."""
    groups = numbers[:, None] // (base**4) ** np.arange((width - 1) // 4, -1, -1) % base**4
    characters: Array = _four_digits(base)[groups].view(np.uint8)[:, -width:]
    return characters


def _headers(first_key: str, name: str, sizes: Array, headers: Array) -> Array:
    """Fill [samples, 512] `headers` with the first one, and then each one's key number, size and checksum."""
    number, first_name = slice(len(first_key) - KEY_DIGITS, len(first_key)), f"{first_key}.{name}"
    headers[:] = np.frombuffer(encode_member(first_name, b""), np.uint8)
    constant = _BLANK_SUM + sum(first_name.encode()) - sum(first_key[number].encode())
    headers[:, number] = numbers = _digits(int(first_key[number]) + np.arange(len(sizes)), 10, KEY_DIGITS)
    headers[:, _SIZE] = octal_sizes = _digits(sizes, 8, 11)
    varying = numbers.sum(axis=1, dtype=np.int64) + octal_sizes.sum(axis=1, dtype=np.int64)
    headers[:, _CHECKSUM] = _digits(constant + varying, 8, 6)
    return headers
