"""Blocks read and decompressed on threads, ahead of need, in order of need, bounded in bytes.

The threads run as little Python as they can. Each hand-over of the GIL costs more than parsing a block, so that is
left to the consumer's thread.
"""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from wdsload.catalog import Catalog
from wdsload.chunks import BLOCK_BITS
from wdsload.downloads import Download, Downloads
from wdsload.format.blocks import Block
from wdsload.shelves import Shelf
from wdsload.threads import available_cores, shut_down

MAX_DECODE_THREADS = 4
TASK_BYTES = 4 << 20
DECODED_AHEAD_BYTES = 20 << 20

_Load = tuple[Block, Download | None]


class Prefetcher:
    """Takes block ids in order of need, and hands the decoded blocks back in that order."""

    def __init__(self, catalog: Catalog, shelf: Shelf) -> None:
        self._catalog, self._shelf = catalog, shelf
        self._decoders = ThreadPoolExecutor(min(MAX_DECODE_THREADS, available_cores()), "wdsload-decode")
        self._downloads = Downloads() if catalog.remote else None
        self._waiting: deque[_Load] = deque()
        self._tasks: deque[tuple[Future[list[Any]], list[Block]]] = deque()
        self._blocks: list[Block] = []
        self._decoded: list[Any] = []
        self._decoding_bytes = 0

    @property
    def wants_more(self) -> bool:
        return self._downloads is not None and self._downloads.wants_more

    def expect(self, block_ids: Iterable[int]) -> None:
        catalog, downloads = self._catalog, self._downloads
        for block_id in block_ids:
            shard, number = divmod(block_id, 1 << BLOCK_BITS)
            block = catalog.dataset(shard).block(catalog.shards[shard], number)
            self._waiting.append((block, downloads and downloads.expect(block_id, block)))

    def take(self, count: int) -> list[Any]:
        """The next blocks, as the shelf knows them."""
        while len(self._blocks) < count:
            self.start()
            task, blocks = self._tasks.popleft()
            self._decoded += task.result()
            self._blocks += blocks
            self._decoding_bytes -= sum([block.decoded_bytes for block in blocks])
            if self._downloads:
                self._downloads.forget(sum([block.stored_bytes for block in blocks]))
        self.start()
        blocks, decoded = self._blocks[:count], self._decoded[:count]
        del self._blocks[:count], self._decoded[:count]
        return self._shelf.admit(blocks, decoded)

    def start(self) -> None:
        """Set going whatever the limits allow."""
        if self._downloads:
            self._downloads.start()
        while self._decoding_bytes < DECODED_AHEAD_BYTES and (loads := self._next_task()):
            blocks = [block for block, _ in loads]
            rooms = self._shelf.reserve(len(loads), lambda: wait([task for task, _ in self._tasks]))
            self._tasks.append((self._decoders.submit(self._decode, loads, rooms), blocks))

    def close(self) -> None:
        """Call it after closing the catalog, which ends the reads that are under way."""
        if self._downloads:
            self._downloads.close()
        shut_down(self._decoders)

    def _next_task(self) -> list[_Load]:
        loads, limit = [], self._decoding_bytes + TASK_BYTES
        while self._waiting and self._decoding_bytes < limit:
            block, download = load = self._waiting[0]
            if download and not download.request:
                break
            self._waiting.popleft()
            self._decoding_bytes += block.decoded_bytes
            loads.append(load)
        return loads

    def _decode(self, loads: list[_Load], rooms: list[Any]) -> list[Any]:
        fill = self._shelf.fill
        return [
            fill(block, download.wait() if download else block.dataset.read_block(block), room)
            for (block, download), room in zip(loads, rooms, strict=True)
        ]
