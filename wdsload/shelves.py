"""Where decoded blocks wait until their samples are used."""

import itertools
import mmap
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from wdsload import heap
from wdsload.arrays import Array, distinct, ranges
from wdsload.catalog import Catalog
from wdsload.collate.rows import Listed
from wdsload.collate.spans import Spans, cutter, margin_bytes
from wdsload.format import tar, tokens
from wdsload.format.blocks import PARSE_ERRORS, Block, scratch_for
from wdsload.format.codecs import BLOCK_BYTES
from wdsload.format.samples import Wanted

MAX_SLOT_BYTES = 1 << 20
_SPARE_BYTES = 64 << 20
"""For the blocks that are decoded ahead, and those of the bundles in use."""
_SAMPLE_BITS = 16
_MOST_SAMPLES = BLOCK_BYTES // (2 * tar.RECORD_BYTES)

Downloaded = list[memoryview | None]
_Form = tuple[tuple[str, ...], bool]
"""What some blocks share: the members of a sample, and whether they hold windows over a concatenation."""


class Shelf(Protocol):
    """`fill` runs on the decoding threads, and the rest on the consumer's."""

    def reserve(self, count: int, wait_for_fills: Callable[[], object]) -> list[Any]:
        """Room for so many blocks."""

    def fill(self, blocks: list[Block], downloaded: Downloaded, rooms: list[Any]) -> list[Any]:
        """Decompress blocks. Those that have not been downloaded are read first."""

    def admit(self, blocks: list[Block], filled: list[Any]) -> list[int]:
        """Parse what `fill` gave. Each number stands for its block in `pick` and `release`."""

    def pick(self, blocks: Array, samples: Array) -> Any:
        """One sample from each of these blocks, in the form that the collator takes."""

    def release(self, blocks: list[int]) -> None:
        """Let go of blocks that nothing reads any more."""


def open_shelf(catalog: Catalog, lanes: int) -> Shelf:
    content, options = catalog.content, catalog.options
    wanted = Wanted(content.dtype, starts=options.separates_documents, teacher=content.teacher is not None)
    item_bytes = np.dtype(content.dtype).itemsize
    if catalog.has_one_id_type and not any(dataset.content.teacher for dataset in catalog.datasets):
        longest = int(catalog.counts("max_length").max())
        slot_bytes = max(BLOCK_BYTES, tokens.most_sample_bytes(longest, item_bytes))
        if slot_bytes <= (MAX_SLOT_BYTES if content.kind == "windows" else BLOCK_BYTES) and content.kind != "qa":
            widest = max(longest, *(d.content.seq_len or 0 for d in catalog.datasets))
            num_slots = min(int(catalog.counts("num_blocks").sum()), 2 * lanes + _SPARE_BYTES // slot_bytes)
            return ArenaShelf(item_bytes, num_slots, slot_bytes, margin_bytes(widest, item_bytes, options))
    return ListShelf(wanted)


class ListShelf:
    """Each block as a list of decoded samples. It serves every kind."""

    def __init__(self, wanted: Wanted) -> None:
        self._wanted, self._numbers = wanted, itertools.count()
        self._blocks: dict[int, list[Any]] = {}

    def reserve(self, count: int, wait_for_fills: Callable[[], object]) -> list[Any]:
        return [None] * count

    def fill(self, blocks: list[Block], downloaded: Downloaded, rooms: list[None]) -> list[bytes]:
        scratch = scratch_for(blocks)
        return [b.decompress(stored or b.read_into(scratch)) for b, stored in zip(blocks, downloaded, strict=True)]

    def admit(self, blocks: list[Block], filled: list[bytes]) -> list[int]:
        numbers = list(itertools.islice(self._numbers, len(blocks)))
        self._blocks.update(
            zip(numbers, map(Block.samples, blocks, filled, itertools.repeat(self._wanted)), strict=True)
        )
        return numbers

    def pick(self, blocks: Array, samples: Array) -> Listed:
        places, of_row = distinct((blocks << _SAMPLE_BITS) + samples)
        lists = map(self._blocks.__getitem__, (places >> _SAMPLE_BITS).tolist())
        return Listed(list(map(list.__getitem__, lists, (places & (1 << _SAMPLE_BITS) - 1).tolist())), of_row)

    def release(self, blocks: list[int]) -> None:
        for number in blocks:
            del self._blocks[number]


class ArenaShelf:
    """Blocks of tokens, decompressed straight into the slots of one buffer. A batch is then one gather from it."""

    def __init__(self, item_bytes: int, num_slots: int, slot_bytes: int, margin_bytes: int) -> None:
        self._item_bytes = item_bytes
        self._slot_bytes, self._margin_bytes = slot_bytes, margin_bytes + -margin_bytes % mmap.PAGESIZE
        self._free: list[int] = []
        self._shapes: dict[int, object] = {}
        """For a slot of full windows, all that its layout follows from. The next such block mostly has the same."""
        self._view = memoryview(b"")
        self._layouts = np.empty((0, _MOST_SAMPLES, tokens.LAYOUT_FIELDS), np.int64)
        self._grow(num_slots)

    def reserve(self, count: int, wait_for_fills: Callable[[], object]) -> list[int]:
        if len(self._free) < count:
            wait_for_fills()
            self._grow(len(self._layouts) * 3 // 2 + count)
        rooms, self._free[-count:] = self._free[-count:], []
        return rooms

    def fill(self, blocks: list[Block], downloaded: Downloaded, rooms: list[int]) -> list[int]:
        slots, slot_bytes, scratch = self._view[self._margin_bytes :], self._slot_bytes, scratch_for(blocks)
        for block, stored, room in zip(blocks, downloaded, rooms, strict=True):
            if block.decoded_bytes > slot_bytes:
                raise block.unreadable("it is larger than the manifest's longest sample allows")
            block.decompress_into(slots[room * slot_bytes : room * slot_bytes + block.decoded_bytes], stored, scratch)
        return rooms

    def admit(self, blocks: list[Block], filled: list[int]) -> list[int]:
        alike: dict[_Form, list[tuple[Block, int]]] = {}
        id_types_at = self._margin_bytes + tokens.ID_TYPE_AT
        for block, room in zip(blocks, filled, strict=True):
            shard = block.shard
            is_concat = block.dataset.content.pack == "concat"
            is_full = is_concat and block.number < shard.num_blocks - 1
            id_type = self._view[id_types_at + room * self._slot_bytes]
            shape = (shard.members, shard.max_length, block.num_samples, block.decoded_bytes, id_type)
            if not is_full or self._shapes.get(room) != shape:
                self._shapes[room] = shape if is_full else None
                alike.setdefault((shard.members, is_concat), []).append((block, room))
        for form, group in alike.items():
            try:
                self._locate(form, group)
            except PARSE_ERRORS:  # One at a time, to name the block.
                for block, room in group:
                    with block.dataset.parsing(block.shard, f"block {block.number}"):
                        self._locate(form, [(block, room)])
        return filled

    def pick(self, blocks: Array, samples: Array) -> Spans:
        layout = self._layouts.reshape(-1, tokens.LAYOUT_FIELDS).take(blocks * _MOST_SAMPLES + samples, 0)
        return Spans(cutter(self._bytes), layout, self._item_bytes)

    def release(self, blocks: list[int]) -> None:
        self._free += blocks

    def _locate(self, form: _Form, blocks: list[tuple[Block, int]]) -> None:
        facts = np.array([(room, b.decoded_bytes, b.num_samples, b.shard.max_length) for b, room in blocks]).T.copy()
        rooms, counts = facts[0].copy(), facts[2]
        facts[0] = rooms * self._slot_bytes + self._margin_bytes
        layout = tokens.locate(self._bytes, facts, form[0], self._item_bytes, is_concat=form[1])
        self._layouts.reshape(-1, tokens.LAYOUT_FIELDS)[ranges(rooms * _MOST_SAMPLES, counts)] = layout

    def _grow(self, num_slots: int) -> None:
        memory = heap.reused_or_mapped(num_slots * self._slot_bytes + 2 * self._margin_bytes)
        memory[: len(self._view)] = self._view
        layouts = np.empty((num_slots, *self._layouts.shape[1:]), np.int64)
        layouts[: len(self._layouts)] = self._layouts
        self._free[:0] = range(num_slots - 1, len(self._layouts) - 1, -1)
        self._view, self._layouts, self._bytes = memory, layouts, np.frombuffer(memory, np.uint8)
