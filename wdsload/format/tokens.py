"""Windows and documents: `KEY.tokens.npy`, with optional bit masks of document starts and of targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsload.arrays import Array, offsets, ramps
from wdsload.format import npy, tar, teacher
from wdsload.format.manifest import Content, Shard
from wdsload.format.samples import Samples, Wanted

TOKENS = "tokens.npy"
STARTS = "starts.npy"
TARGETS = "targets.npy"

Row = tuple[bytes, bytes | None, bytes | None, Any]
"""A decoded sample: its ids, a 0 or 1 byte for each token for starts and for targets, and its teacher data."""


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
        aligned[np.repeat(8 * byte_starts[:-1], runs.lengths) + ramps(runs.lengths)] = bits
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
    columns = dict(zip(names, tar.unpack(block, len(shard.members), skips), strict=True))
    assert wanted.dtype
    item_bytes = np.dtype(wanted.dtype).itemsize
    ids = convert_ids(columns[TOKENS], block, item_bytes)
    absent = [None] * len(ids)
    starts, targets = (
        _unpack_bits(columns[name], ids, item_bytes) if name in columns else absent for name in (STARTS, TARGETS)
    )
    taught = absent
    if wanted.teacher and content.teacher:
        taught = teacher.decode(columns, [len(row) // item_bytes - 1 for row in ids], content.teacher)
    return list(zip(ids, starts, targets, taught, strict=True))


def convert_ids(payloads: Sequence[bytes], block: bytes, item_bytes: int) -> Sequence[bytes]:
    """The block's `tokens.npy` payloads with `item_bytes` for each id. A block's ids all have one type."""
    stored_bytes = block[tar.RECORD_BYTES + npy.ITEM_SIZE_AT] - ord("0")
    if stored_bytes not in (2, item_bytes) or any(size % stored_bytes for size in set(map(len, payloads))):
        raise ValueError("its ids are not of the manifest's type")
    if stored_bytes == item_bytes:
        return payloads
    return [np.frombuffer(payload, "<u2").astype("<u4").tobytes() for payload in payloads]


def _unpack_bits(packed: Sequence[bytes], ids: Sequence[bytes], item_bytes: int) -> list[Any]:
    bits = np.unpackbits(np.frombuffer(b"".join(packed), np.uint8)).tobytes()
    rows, start = [], 0
    for row in ids:
        length = len(row) // item_bytes
        rows.append(bits[start : start + length])
        start += length + -length % 8
    if start != len(bits):
        raise ValueError("a bit mask has another length than its tokens")
    return rows
