"""Long uncompressed windows on a disk, each read only as its batch is cut.

There is nothing to decode or to hold. Read ahead, a window would pass through main memory twice more.
"""

import functools

import numpy as np

from wdsload.arrays import Array, runs
from wdsload.catalog import Catalog
from wdsload.chunks import Chunk
from wdsload.collate.rows import SAMPLE, Rows
from wdsload.collate.spans import Spans
from wdsload.format import npy
from wdsload.format.blocks import Block
from wdsload.format.tokens import IDS_AT, LAYOUT_FIELDS, LENGTH, TARGETS, last_window_length, window_start

_APART_BYTES = 1 << 40
"""The collator sees the windows as lying this far apart in one buffer."""
_MISFIT = "a window has another length or type than the manifest says"

_Window = tuple[Block, int, bytes]
"""Its block, the place of its ids in that, and the `.npy` header that must come before them."""


def can_read_in_place(catalog: Catalog) -> bool:
    """Whether each block is one plain window, or two at a shard's end, and each window is one row."""
    options, datasets = catalog.options, catalog.datasets
    if catalog.remote or options.seq_len or options.separates_documents:
        return False
    return (
        all(d.codec.stores_as_is and d.content.pack == "concat" and not d.content.teacher for d in datasets)
        and catalog.has_one_id_type
        and all(s.num_samples <= s.num_blocks + 1 and TARGETS not in s.members for s in catalog.shards)
    )


def rows_in_place(chunk: Chunk, catalog: Catalog) -> Rows:
    item_bytes = np.dtype(catalog.content.dtype).itemsize
    blocks = list(map(catalog.block, chunk.blocks.tolist()))
    for first, count in np.transpose(runs(chunk.blocks - np.arange(len(blocks)))).tolist():
        _announce(blocks[first], blocks[first + count - 1])
    descr, windows, lengths = f"<u{item_bytes}", [], []
    for at, in_block, in_shard in zip(
        chunk.block_of_row.tolist(), chunk.samples.tolist(), chunk.facts[SAMPLE].tolist(), strict=True
    ):
        shard = (block := blocks[at]).shard
        lengths.append(length := shard.max_length if in_shard < shard.num_samples - 1 else last_window_length(shard))
        ids_at = window_start(shard, in_block, item_bytes)
        if not 0 < length * item_bytes <= block.stored_bytes - ids_at:
            raise block.unreadable(_MISFIT)
        windows.append((block, ids_at, npy.header(descr, (length,))))
    layout = np.zeros((len(windows), LAYOUT_FIELDS), np.int64)
    layout[:, LENGTH], layout[:, IDS_AT] = lengths, np.arange(1, len(windows) + 1) * _APART_BYTES
    before_bytes = max([ids_at for _, ids_at, _ in windows], default=0)
    cut = functools.partial(_cut, windows, before_bytes, max([block.stored_bytes for block in blocks], default=0))
    return Rows(Spans(cut, layout, item_bytes), chunk.facts, chunk.edges.tolist())


def _announce(first: Block, last: Block) -> None:
    """The system reads these adjacent blocks into its page cache meanwhile."""
    shard, stop = first.shard, last.offset_bytes + last.stored_bytes
    first.dataset.store.announce(shard.path, shard.size_bytes, first.offset_bytes, stop)


def _cut(
    windows: list[_Window], before_bytes: int, after_bytes: int, starts: Array, width: int, item_bytes: int
) -> Array:
    """Each block is read to the place that puts its ids in their row. The next overwrites what lies past that row."""
    row_bytes = before_bytes + width * item_bytes
    buffer = np.empty(len(starts) * row_bytes + after_bytes, np.uint8).data
    for row, start in enumerate(starts.tolist()):
        negated, padding_bytes = divmod(-start, _APART_BYTES)
        if negated:  # A filler has no window.
            block, ids_at, header = windows[-negated - 1]
            place = row * row_bytes + before_bytes + padding_bytes
            block.read_into(buffer[place - ids_at :])
            if buffer[place - npy.HEADER_BYTES : place].tobytes() != header:
                raise block.unreadable(_MISFIT)
    return np.ndarray((len(starts), width), f"<u{item_bytes}", buffer, before_bytes, (row_bytes, item_bytes))
