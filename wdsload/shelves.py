"""Where decoded blocks wait until their samples are used."""

import contextlib
import functools
import mmap
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from wdsload.arrays import Array
from wdsload.catalog import Catalog
from wdsload.collate.spans import ArenaSpans
from wdsload.format import npy, tar, tokens
from wdsload.format.codecs import BLOCK_BYTES, Buffer
from wdsload.format.dataset import PARSE_ERRORS, Dataset
from wdsload.format.index import BlockTable
from wdsload.format.manifest import Shard
from wdsload.format.samples import Wanted

MAX_SLOT_BYTES = 1 << 20
_MOST_SAMPLES = BLOCK_BYTES // (2 * tar.RECORD_BYTES)
_BUNDLES_IN_USE = 3


class Stored(NamedTuple):
    """Some blocks of one shard as they were read, with their checksums verified."""

    dataset: Dataset
    shard: Shard
    table: BlockTable
    blocks: list[int]
    data: Sequence[Buffer]


class Shelf(Protocol):
    """`fill` runs on the decoding threads, and the rest on the consumer's."""

    block_type: Any
    """The NumPy type of what stands for a block."""

    def reserve(self, wait_for_fills: Callable[[], object]) -> Any:
        """Room for one block."""

    def fill(self, rooms: list[Any], stored: Stored) -> list[Any]:
        """Decode some blocks. Each result stands for its block in `pick` and `release`."""

    def pick(self, blocks: Array, samples: Array) -> Any:
        """One sample from each of these blocks, in the form that the collator takes."""

    def release(self, blocks: list[Any]) -> None:
        """Called at most once after each `pick`, with the blocks that are no longer needed."""


def open_shelf(catalog: Catalog, num_blocks: int) -> Shelf:
    """`num_blocks` is about how many will be held at once."""
    content, options = catalog.content, catalog.options
    wanted = Wanted(content.dtype, starts=options.separates_documents, teacher=content.teacher is not None)
    item_bytes = np.dtype(content.dtype).itemsize
    is_uniform = all(shard.narrowest_id_bytes == item_bytes for shard in catalog.shards)
    if is_uniform and not any(dataset.content.teacher for dataset in catalog.datasets):
        longest = int(catalog.counts("max_length").max())
        slot_bytes = max(BLOCK_BYTES, tokens.most_sample_bytes(longest, item_bytes))
        if slot_bytes <= (MAX_SLOT_BYTES if content.kind == "windows" else BLOCK_BYTES) and content.kind != "qa":
            widest = max(longest, *(d.content.seq_len or 0 for d in catalog.datasets), options.max_length or 0)
            margin_bytes = (widest + (options.pad_to_multiple_of or 0) + 8) * item_bytes
            return ArenaShelf(item_bytes, num_blocks, slot_bytes, margin_bytes)
    return ListShelf(wanted)


class ListShelf:
    """Each block as a list of decoded samples. It serves every kind."""

    block_type: Any = object

    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted

    def reserve(self, wait_for_fills: Callable[[], object]) -> None:
        return None

    def fill(self, rooms: list[Any], stored: Stored) -> list[Any]:
        dataset, shard, table, blocks, data = stored
        return [dataset.samples(shard, table, *pair, self._wanted) for pair in zip(blocks, data, strict=True)]

    def pick(self, blocks: Array, samples: Array) -> list[Any]:
        return list(map(list.__getitem__, blocks.tolist(), samples.tolist()))

    def release(self, blocks: list[Any]) -> None:
        pass


class ArenaShelf:
    """Blocks of tokens, decompressed straight into the slots of one buffer. A batch is then one gather from it."""

    block_type: Any = np.int64

    def __init__(self, item_bytes: int, num_slots: int, slot_bytes: int, margin_bytes: int) -> None:
        self._item_bytes = item_bytes
        self._slot_bytes, self._margin_bytes = slot_bytes, margin_bytes + -margin_bytes % mmap.PAGESIZE
        self._free: list[int] = []
        self._released: deque[list[int]] = deque()
        self._memory = mmap.mmap(-1, 1)
        self._layouts = np.empty((0, _MOST_SAMPLES, tokens.LAYOUT_FIELDS), np.int32)
        self._grow(num_slots)

    def reserve(self, wait_for_fills: Callable[[], object]) -> int:
        if not self._free:
            wait_for_fills()
            self._grow(len(self._layouts) * 3 // 2 + 1)
        return self._free.pop()

    def fill(self, rooms: list[Any], stored: Stored) -> list[Any]:
        dataset, shard, table, blocks, data = stored
        memory, decompress_into = memoryview(self._memory), dataset.codec.decompress_into
        # All but the last block of concatenated windows are alike.
        first_uneven = shard.num_blocks - 1 if dataset.content.pack == "concat" else 0
        item_size_at, item_size = tar.RECORD_BYTES + npy.ITEM_SIZE_AT, ord("0") + self._item_bytes
        try:
            for room, block, part in zip(rooms, blocks, data, strict=True):
                start, size = self._margin_bytes + room * self._slot_bytes, table.decoded_bytes.item(block)
                if size > self._slot_bytes:
                    raise ValueError("it is larger than the manifest's longest sample allows")
                decompress_into(part, memory[start : start + size])
                if memory[start + item_size_at] != item_size:
                    raise ValueError("its ids are not of the manifest's type")
                if block < first_uneven:
                    layout = _full_windows(shard.members, shard.max_length, self._item_bytes, size)
                else:
                    layout = tokens.locate(self._bytes[start : start + size], shard, self._item_bytes)
                table.check_count(block, len(layout))
                self._layouts[room, : len(layout)] = layout
        except PARSE_ERRORS as error:
            raise dataset.unreadable(shard, f"block {block}", error) from None
        return rooms

    def pick(self, blocks: Array, samples: Array) -> ArenaSpans:
        bases = blocks * self._slot_bytes + self._margin_bytes
        return ArenaSpans(
            self._bytes,
            bases,
            self._layouts.reshape(-1, tokens.LAYOUT_FIELDS).take(blocks * _MOST_SAMPLES + samples, 0),
            self._item_bytes,
        )

    def release(self, blocks: list[int]) -> None:
        # The collator may run a bundle or two behind, and must not find another block in a slot.
        self._released.append(blocks)
        if len(self._released) > _BUNDLES_IN_USE:
            self._free += self._released.popleft()

    def _grow(self, num_slots: int) -> None:
        """Only the slots that get used take memory."""
        memory = mmap.mmap(-1, num_slots * self._slot_bytes + 2 * self._margin_bytes, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[: len(self._memory)] = self._memory
        layouts = np.empty((num_slots, *self._layouts.shape[1:]), np.int32)
        layouts[: len(self._layouts)] = self._layouts
        self._free += range(num_slots - 1, len(self._layouts) - 1, -1)
        self._memory, self._layouts, self._bytes = memory, layouts, np.frombuffer(memory, np.uint8)


_full_windows = functools.lru_cache(maxsize=64)(tokens.locate_full_windows)
