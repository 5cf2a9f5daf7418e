"""Tar members with generated keys, built and taken apart many at a time."""

import functools
import itertools
import struct
import tarfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wdsload.arrays import Array, offsets

RECORD_BYTES = 512
END_OF_ARCHIVE = bytes(2 * RECORD_BYTES)
KEY_DIGITS = 12

_SIZE = slice(124, 135)
_CHECKSUM = slice(148, 154)
_MAGIC_WORD = 256 // 8
_MAGIC = int.from_bytes(b"\0ustar\x000", "little")
_OCTAL_PLACES = 8 ** np.arange(10, -1, -1)
_PADDING = [bytes(-size % RECORD_BYTES) for size in range(RECORD_BYTES)]

Payloads = Array | Sequence[bytes]
"""One member of many samples: a [samples, bytes] uint8 array, or a list where the sizes differ."""


def key_after(first_key: str, distance: int) -> str:
    """The key of the sample `distance` places after the one with `first_key`."""
    return first_key[:-KEY_DIGITS] + str(int(first_key[-KEY_DIGITS:]) + distance).zfill(KEY_DIGITS)


def pack(first_key: str, members: Mapping[str, Payloads]) -> tuple[memoryview, Array]:
    """The tar bytes of samples with consecutive keys, and the bytes that each sample takes."""
    sizes = {
        name: np.full(len(payloads), payloads.shape[1])
        if isinstance(payloads, np.ndarray)
        else np.fromiter(map(len, payloads), np.int64, len(payloads))
        for name, payloads in members.items()
    }
    headers = {name: _headers(first_key, name, sizes[name]) for name in members}
    sample_bytes = np.sum([member_bytes(size) for size in sizes.values()], axis=0)
    if all(isinstance(payloads, np.ndarray) for payloads in members.values()):
        table = np.zeros((len(sample_bytes), sample_bytes[0]), np.uint8)
        start = 0
        for name, payloads in members.items():
            size = sizes[name][0]
            table[:, start : start + RECORD_BYTES] = headers[name]
            table[:, start + RECORD_BYTES : start + RECORD_BYTES + size] = payloads
            start += member_bytes(size)
        return table.reshape(-1).data, sample_bytes
    columns: list[Sequence[bytes]] = []
    for name, payloads in members.items():
        padding = [_PADDING[size] for size in (sizes[name] % RECORD_BYTES).tolist()]
        columns += [headers[name].view(f"V{RECORD_BYTES}").ravel().tolist(), list(payloads), padding]
    return memoryview(b"".join(itertools.chain.from_iterable(zip(*columns, strict=True)))), sample_bytes


def unpack(block: bytes, num_members: int, skips: Mapping[int, int]) -> list[Sequence[bytes]]:
    """Some members of every sample in a block, as one column each.

    `skips` maps the places of the wanted members in a sample, rising, to the leading bytes to leave out.
    """
    sizes, position = [], 0
    for _ in range(num_members):
        sizes.append(_size_at(block, position))
        position += member_bytes(sizes[-1])
    num_samples, rest = divmod(len(block), position)
    if not rest and num_samples > 1 and _last_sample_has(block, position, sizes):
        fields = _layout(tuple(sizes), tuple(skips.items()), num_samples).unpack(block)
        step = 2 * len(skips)
        if all(fields[at::step].count(fields[at]) == num_samples for at in range(0, step, 2)):
            return [fields[at::step] for at in range(1, step, 2)]
    starts, stops = payload_spans(block)
    if len(starts) % num_members:
        raise ValueError("it ends inside a sample")
    return [
        [
            block[start + skip : stop]
            for start, stop in zip(starts[at::num_members], stops[at::num_members], strict=True)
        ]
        for at, skip in skips.items()
    ]


def payload_bounds(buffer: Array, starts: Array, sizes: Array) -> tuple[Array, Array]:
    """`payload_spans` of several blocks in a buffer at once, found by the magic word in their headers."""
    if (sizes % RECORD_BYTES).any():
        raise ValueError("it ends inside a member")
    records, counts = buffer.reshape(-1, RECORD_BYTES), sizes // RECORD_BYTES
    edges = offsets(counts)
    numbers = (starts // RECORD_BYTES - edges[:-1]).repeat(counts) + np.arange(edges[-1])  # The blocks, end to end.
    headers = np.flatnonzero(records.view("<u8")[:, _MAGIC_WORD][numbers] == _MAGIC)
    payload_bytes = (records[numbers[headers], _SIZE] - ord("0")) @ _OCTAL_PLACES
    if np.array_equal(offsets(member_bytes(payload_bytes) // RECORD_BYTES), np.append(headers, edges[-1])):
        firsts = (numbers[headers] + 1) * RECORD_BYTES
        return firsts, firsts + payload_bytes
    # A payload looks like a header, or a block is damaged.
    spans = [
        np.add(payload_spans(buffer[at : at + size].tobytes()), at) for at, size in zip(starts, sizes, strict=True)
    ]
    firsts, lasts = np.concatenate(spans, axis=1)
    return firsts, lasts


def payload_spans(block: bytes) -> tuple[list[int], list[int]]:
    """Where the payload of each member starts, and where it stops."""
    starts, stops, position, end = [], [], 0, len(block)
    while position < end:
        size = abs(int(block[position + 124 : position + 135], 8))
        position += RECORD_BYTES
        starts.append(position)
        stops.append(position + size)
        position += size + -size % RECORD_BYTES
    if position != end:
        raise ValueError("it ends inside a member")
    return starts, stops


def _size_at(block: bytes, position: int) -> int:
    return abs(int(block[position + 124 : position + 135], 8))


def member_bytes(size: Any) -> Any:
    return RECORD_BYTES + size + -size % RECORD_BYTES


def _last_sample_has(block: bytes, sample_bytes: int, sizes: Sequence[int]) -> bool:
    """A quick look that spares most blocks of uneven samples a layout of their own."""
    return block.startswith(b"%011o" % sizes[0], len(block) - sample_bytes + _SIZE.start)


@functools.lru_cache(maxsize=64)
def _layout(sizes: tuple[int, ...], skips: tuple[tuple[int, int], ...], num_samples: int) -> struct.Struct:
    """Cuts the size field and payload of each wanted member out of a block of equal samples, in one call."""
    wanted = dict(skips)
    sample = "".join(
        f"124x11s{377 + wanted[at]}x{size - wanted[at]}s{-size % RECORD_BYTES}x"
        if at in wanted
        else f"{member_bytes(size)}x"
        for at, size in enumerate(sizes)
    )
    return struct.Struct(sample * num_samples)


def _digits(numbers: Array, base: int, width: int) -> Array:
    return (numbers[:, None] // base ** np.arange(width - 1, -1, -1) % base + ord("0")).astype(np.uint8)


def _headers(first_key: str, name: str, sizes: Array) -> Array:
    """[samples, 512] ustar headers: a template with the key's number, the size and the checksum filled in."""
    template = np.frombuffer(tarfile.TarInfo(f"{first_key}.{name}").tobuf(tarfile.USTAR_FORMAT), np.uint8).copy()
    number = slice(len(first_key) - KEY_DIGITS, len(first_key))
    template[number] = template[_SIZE] = 0
    constant = int(template[:148].sum()) + 8 * ord(" ") + int(template[156:].sum())
    numbers = _digits(int(first_key[number]) + np.arange(len(sizes)), 10, KEY_DIGITS)
    octal_sizes = _digits(sizes, 8, 11)
    headers = np.tile(template, (len(sizes), 1))
    headers[:, number] = numbers
    headers[:, _SIZE] = octal_sizes
    varying = numbers.sum(axis=1, dtype=np.int64) + octal_sizes.sum(axis=1, dtype=np.int64)
    headers[:, _CHECKSUM] = _digits(constant + varying, 8, 6)
    return headers
