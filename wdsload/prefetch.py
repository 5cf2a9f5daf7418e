"""Blocks read and decompressed on threads, ahead of need, in order of need, bounded in bytes.

The threads run as little Python as they can. Each hand-over of the GIL costs more than parsing a block, so that is
left to the consumer's thread.
"""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

from wdsload.catalog import Catalog
from wdsload.crew import Crew
from wdsload.downloads import Download, Downloads
from wdsload.format.blocks import Block
from wdsload.shelves import Shelf
from wdsload.threads import available_cores, shut_down

MAX_DECODE_THREADS = 4
TASK_BYTES = 2 << 20
DECODED_AHEAD_BYTES = 20 << 20

_Load = tuple[Block, Download | None]


class _Task(NamedTuple):
    loads: list[_Load]
    future: Future[list[Any]]


class Prefetcher:
    """Takes block ids in order of need, and hands the decoded blocks back in that order."""

    def __init__(self, catalog: Catalog, shelf: Shelf, lanes: int) -> None:
        self._catalog, self._shelf = catalog, shelf
        self._decoders = Crew(1 + min(MAX_DECODE_THREADS, max(1, available_cores() - 1)), "wdsload-decode")
        self._downloads = Downloads(lanes) if catalog.remote else None
        self._waiting: deque[_Load] = deque()
        self._tasks: deque[_Task] = deque()
        self._blocks: list[Block] = []
        self._decoded: list[Any] = []
        self._decoding_bytes = 0

    @property
    def wants_more(self) -> bool:
        return self._downloads is not None and self._downloads.wants_more

    @property
    def num_begun(self) -> int:
        """How many blocks can be taken without waiting for the network, or for more decoding than is under way."""
        return len(self._blocks) + sum([len(task.loads) for task in self._tasks])

    def expect(self, block_ids: Iterable[int]) -> None:
        catalog, downloads = self._catalog, self._downloads
        for block_id in block_ids:
            block = catalog.block(block_id)
            self._waiting.append((block, downloads.expect(block_id, block) if downloads else None))

    def begin(self) -> None:
        """See that some blocks from a disk are begun, so that a bundle can take more than its first step's."""
        if not (self.num_begun or self._downloads):
            self._decode_here()

    def take(self, count: int) -> list[int]:
        """The next blocks, as the shelf knows them."""
        while len(self._blocks) < count:
            if self.num_begun < count:
                self.start()
            if not self._tasks:
                self._decode_here()
            loads, future = self._tasks.popleft()
            self._decoded += future.result()
            for block, download in loads:
                self._blocks.append(block)
                self._decoding_bytes -= block.decoded_bytes
                if self._downloads and download:
                    self._downloads.forget(download)
        blocks, decoded = self._blocks[:count], self._decoded[:count]
        del self._blocks[:count], self._decoded[:count]
        return self._shelf.admit(blocks, decoded)

    def start(self) -> None:
        """Set going whatever the limits allow."""
        if self._downloads:
            self._downloads.start()
        while self._decoding_bytes < DECODED_AHEAD_BYTES and (loads := self._next_loads()):
            self._submit(self._decoders, loads)

    def close(self) -> None:
        """Call it after closing the catalog, which ends the reads that are under way."""
        if self._downloads:
            self._downloads.close()
        shut_down(self._decoders)

    def _decode_here(self) -> None:
        """With nothing under way, wait for the next block, and keep its task: waking a thread would take longer."""
        if self._downloads and self._waiting and (download := self._waiting[0][1]):
            self._downloads.start()
            download.wait()
        if loads := self._next_loads():
            self._submit(Crew(1), loads)

    def _submit(self, pool: Executor, loads: list[_Load]) -> None:
        rooms = self._shelf.reserve(len(loads), lambda: [task.future.exception() for task in self._tasks])
        self._tasks.append(_Task(loads, pool.submit(self._decode, loads, rooms)))

    def _next_loads(self) -> list[_Load]:
        loads, limit = [], self._decoding_bytes + TASK_BYTES
        while self._waiting and self._decoding_bytes < limit:
            block, download = load = self._waiting[0]
            if download and not download.has_arrived:
                break
            self._waiting.popleft()
            self._decoding_bytes += block.decoded_bytes
            loads.append(load)
        return loads

    def _decode(self, loads: list[_Load], rooms: list[Any]) -> list[Any]:
        downloaded = [download.take() if download else None for _, download in loads]
        return self._shelf.fill([block for block, _ in loads], downloaded, rooms)
