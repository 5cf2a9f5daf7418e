"""Windows and documents: `KEY.tokens.npy`, with optional bit masks of document starts and of targets."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsload.arrays import Array, offsets, ranges
from wdsload.format import npy, tar, teacher
from wdsload.format.manifest import Content, Shard
from wdsload.format.samples import Samples, Wanted

TOKENS = "tokens.npy"
STARTS = "starts.npy"
TARGETS = "targets.npy"

Row = tuple[bytes, bytes | None, bytes | None, Any]
"""A decoded sample: its ids, the packed bits of its starts and of its targets, and its teacher data."""

LENGTH, IDS_AT, STARTS_AT, TARGETS_AT = range(LAYOUT_FIELDS := 4)
"""The layout of a sample that stays in its block: its number of tokens, and where its members' values start."""
ABSENT = 0
ID_TYPE_AT = tar.RECORD_BYTES + npy.ITEM_SIZE_AT
"""In a block, the digit that gives the bytes of an id."""
_VALUES_AT = tar.RECORD_BYTES + npy.HEADER_BYTES
_FIELDS = {TOKENS: IDS_AT, STARTS: STARTS_AT, TARGETS: TARGETS_AT}


@dataclass(frozen=True)
class Runs:
    """Runs of tokens laid end to end, with optional flags for each token."""

    ids: Array
    lengths: Array
    starts: Array | None = None
    targets: Array | None = None

    def flags(self) -> dict[str, Array]:
        return {name: bits for name, bits in ((STARTS, self.starts), (TARGETS, self.targets)) if bits is not None}


def encode_windows(ids: Array, flags: dict[str, Array]) -> Samples:
    """Samples of one length, from [samples, tokens] arrays."""
    members: dict[str, tar.Payloads] = {TOKENS: npy.encode_rows(ids)}
    for name, bits in flags.items():
        members[name] = npy.encode_rows(np.packbits(bits, axis=1))
    lengths = np.full(len(ids), ids.shape[1])
    return Samples(members, lengths, lengths)


def encode_runs(runs: Runs, columns: dict[str, Array]) -> Samples:
    """A sample for each run."""
    members: dict[str, tar.Payloads] = {TOKENS: npy.encode_runs(runs.ids, offsets(runs.lengths).tolist())}
    for name, bits in runs.flags().items():
        byte_starts = offsets(-(-runs.lengths // 8))
        aligned = np.zeros(8 * byte_starts[-1], bool)
        aligned[ranges(8 * byte_starts[:-1], runs.lengths)] = bits
        members[name] = npy.encode_runs(np.packbits(aligned), byte_starts.tolist())
    return Samples(members, runs.lengths, runs.lengths, {"length": runs.lengths, **columns})


def last_window_length(shard: Shard) -> int:
    """Of windows over a concatenation, only a shard's last can be short."""
    return shard.num_tokens - (shard.num_samples - 1) * shard.max_length


def decode(block: bytes, shard: Shard, content: Content, wanted: Wanted) -> list[Row]:
    names = [
        name
        for name in shard.members
        if name in (TOKENS, TARGETS) or (wanted.starts if name == STARTS else wanted.teacher)
    ]
    skips = {shard.members.index(name): npy.HEADER_BYTES for name in names}
    columns = dict(zip(names, tar.unpack(block, len(shard.members), skips, copy=not wanted.teacher), strict=True))
    assert wanted.dtype
    item_bytes = np.dtype(wanted.dtype).itemsize
    ids = convert_ids(columns[TOKENS], block, item_bytes)
    absent: Sequence[Any] = [None] * len(ids)
    starts, targets = columns.get(STARTS, absent), columns.get(TARGETS, absent)
    taught = absent
    if wanted.teacher and content.teacher:
        taught = teacher.decode(columns, [len(row) // item_bytes - 1 for row in ids], content.teacher)
    return list(zip(ids, starts, targets, taught, strict=True))


def convert_ids(payloads: Sequence[bytes], block: bytes, item_bytes: int) -> Sequence[bytes]:
    """The block's `tokens.npy` payloads with `item_bytes` for each id. A block's ids all have one type."""
    stored_bytes = block[ID_TYPE_AT] - ord("0")
    if stored_bytes not in (2, item_bytes) or math.gcd(*map(len, payloads)) % stored_bytes:
        raise ValueError("its ids are not of the manifest's type")
    if stored_bytes == item_bytes:
        return payloads
    return [np.frombuffer(payload, "<u2").astype("<u4").tobytes() for payload in payloads]


def most_sample_bytes(length: int, item_bytes: int) -> int:
    """The tar bytes of a sample with both bit masks."""
    return sum(_member_bytes(tuple(_FIELDS), length, item_bytes))


def window_start(shard: Shard, sample: int, item_bytes: int) -> int:
    """In a block of windows over a concatenation, where the ids of one start."""
    return _VALUES_AT + (sample and sample * sum(_member_bytes(shard.members, shard.max_length, item_bytes)))


def locate(buffer: Array, blocks: Array, members: tuple[str, ...], item_bytes: int, *, is_concat: bool) -> Array:
    """[samples, LAYOUT_FIELDS] for blocks in a buffer. With `is_concat`, only a block's last sample can be short.

    `blocks` has four rows: each block's start, size and number of samples, and the longest sample of its shard.
    """
    starts, sizes, counts, longest = blocks
    if (buffer[starts + ID_TYPE_AT] != ord("0") + item_bytes).any():
        raise ValueError("its ids are not of the manifest's type")
    limits = longest.repeat(counts)
    if is_concat:
        last_headers = starts + np.minimum((counts - 1) * sum(_member_bytes(members, longest, item_bytes)), sizes)
        lengths = limits.copy()
        lengths[counts.cumsum() - 1] = (tar.sizes_at(buffer, last_headers) - npy.HEADER_BYTES) // item_bytes
    else:
        sample_bytes = _sample_bytes_by_payload(members, 1 << int(longest.max()).bit_length(), item_bytes)
        payload_bytes = tar.first_sizes(buffer, starts, starts + sizes, counts, sample_bytes)
        lengths = (payload_bytes - npy.HEADER_BYTES) // item_bytes
    if lengths.min() < 1 or (lengths > limits).any():
        raise ValueError("a sample is empty, or longer than the manifest says")
    member_bytes = _member_bytes(members, lengths, item_bytes)
    edges = offsets(sum(member_bytes))
    block_edges = edges[offsets(counts)]
    if (np.diff(block_edges) != sizes).any():
        raise ValueError("it holds other samples than the index says")
    layout = np.full((len(lengths), LAYOUT_FIELDS), ABSENT, np.int64)
    layout[:, LENGTH] = lengths
    values_at = edges[:-1] + (starts - block_edges[:-1] + _VALUES_AT).repeat(counts)
    for name, size in zip(members, member_bytes, strict=True):
        layout[:, _FIELDS[name]] = values_at
        values_at += size
    return layout


@functools.lru_cache(maxsize=8)
def _sample_bytes_by_payload(members: tuple[str, ...], longest: int, item_bytes: int) -> Array:
    lengths = np.arange(-npy.HEADER_BYTES, longest * item_bytes) // item_bytes
    return np.asarray(sum(_member_bytes(members, lengths, item_bytes)))


def _member_bytes(members: Sequence[str], length: Any, item_bytes: int) -> list[Any]:
    sizes = [length * item_bytes if name == TOKENS else length + 7 >> 3 for name in members]
    return [tar.member_bytes(npy.HEADER_BYTES + size) for size in sizes]
