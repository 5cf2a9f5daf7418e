"""Blocks fetched and decoded on threads, ahead of need, in order of need, bounded in bytes."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from wdsload.catalog import MAX_REQUESTS, Catalog
from wdsload.chunks import BLOCK_BITS
from wdsload.format.codecs import Buffer
from wdsload.shelves import Shelf, Stored
from wdsload.threads import available_cores, shut_down

MAX_DECODE_THREADS = 4
TASK_BYTES = 2 << 20
DECODED_AHEAD_BYTES = 8 << 20
REQUESTED_AHEAD_BYTES = 24 << 20
JOINED_AHEAD_BYTES = 64 << 20
"""How far ahead, in stored bytes, a remote block may be fetched along with a neighbour that is needed sooner."""
MAX_REQUEST_BYTES = 2 << 20


@dataclass(slots=True)
class _Load:
    id: int
    shard: int
    block: int
    stored_bytes: int
    decoded_bytes: int
    """Both sizes are the shard's means, which are known without its index."""
    download: Future[list[Buffer]] | None = None
    part: int = 0
    room: Any = None


class Prefetcher:
    """Takes block ids in order of need, and hands the decoded blocks back in that order."""

    def __init__(self, catalog: Catalog, shelf: Shelf) -> None:
        self._catalog, self._shelf = catalog, shelf
        self._decoders = ThreadPoolExecutor(min(MAX_DECODE_THREADS, available_cores()), "wdsload-decode")
        self._downloaders = ThreadPoolExecutor(MAX_REQUESTS, "wdsload-fetch") if catalog.remote else None
        self._unrequested: deque[_Load] = deque()
        self._joinable: dict[int, _Load] = {}
        self._waiting: deque[_Load] = deque()
        self._tasks: deque[tuple[Future[list[Any]], int, int]] = deque()
        self._ready: deque[Any] = deque()
        self._decoding_bytes = self._requested_bytes = self._known_bytes = 0

    @property
    def wants_more(self) -> bool:
        """Whether knowing more of the order would let it join more requests."""
        return self._downloaders is not None and self._known_bytes < JOINED_AHEAD_BYTES

    def expect(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            number, block = divmod(block_id, 1 << BLOCK_BITS)
            shard = self._catalog.shards[number]
            load = _Load(
                block_id, number, block, shard.size_bytes // shard.num_blocks, shard.decoded_bytes // shard.num_blocks
            )
            self._known_bytes += load.stored_bytes
            if self._downloaders:
                self._unrequested.append(load)
                self._joinable.setdefault(block_id, load)
            else:
                self._waiting.append(load)

    def take(self) -> Any:
        if not self._ready:
            self.start()
            task, stored_bytes, decoded_bytes = self._tasks.popleft()
            self._ready.extend(task.result())
            self._decoding_bytes -= decoded_bytes
            self._requested_bytes -= stored_bytes
            self._known_bytes -= stored_bytes
            self.start()
        return self._ready.popleft()

    def start(self) -> None:
        """Set going whatever the limits allow."""
        while self._unrequested and self._requested_bytes < REQUESTED_AHEAD_BYTES:
            self._request(self._unrequested.popleft())
        while self._waiting and self._decoding_bytes < DECODED_AHEAD_BYTES:
            loads, stored_bytes, decoded_bytes = [], 0, 0
            while self._waiting and decoded_bytes < TASK_BYTES:
                loads.append(self._waiting.popleft())
                loads[-1].room = self._shelf.reserve(self._wait_for_fills)
                stored_bytes += loads[-1].stored_bytes
                decoded_bytes += loads[-1].decoded_bytes
            self._decoding_bytes += decoded_bytes
            self._tasks.append((self._decoders.submit(self._decode, loads), stored_bytes, decoded_bytes))

    def close(self) -> None:
        """Call it after closing the catalog, which ends the reads that are under way."""
        for pool in filter(None, (self._downloaders, self._decoders)):
            shut_down(pool)

    def _request(self, load: _Load) -> None:
        self._requested_bytes += load.stored_bytes
        self._waiting.append(load)
        if load.download:
            return
        if self._joinable.get(load.id) is load:
            del self._joinable[load.id]
        run = deque([load])
        for direction, add in ((1, run.append), (-1, run.appendleft)):
            block_id = load.id + direction
            while len(run) * load.stored_bytes < MAX_REQUEST_BYTES and block_id in self._joinable:
                add(self._joinable.pop(block_id))
                block_id += direction
        assert self._downloaders
        download = self._downloaders.submit(self._read, run[0].shard, run[0].block, len(run))
        for part, joined in enumerate(run):
            joined.download, joined.part = download, part

    def _read(self, number: int, first: int, count: int) -> list[Buffer]:
        dataset, shard = self._catalog.dataset(number), self._catalog.shards[number]
        return dataset.read_blocks(shard, dataset.block_table(shard), first, count)

    def _wait_for_fills(self) -> None:
        wait([task for task, _, _ in self._tasks])

    def _decode(self, loads: list[_Load]) -> list[Any]:
        by_shard: dict[int, list[_Load]] = {}
        for load in loads:
            by_shard.setdefault(load.shard, []).append(load)
        for number, own in by_shard.items():
            dataset, shard = self._catalog.dataset(number), self._catalog.shards[number]
            table, blocks = dataset.block_table(shard), [load.block for load in own]
            downloaded = [load.download.result()[load.part] for load in own if load.download]
            stored = Stored(dataset, shard, table, blocks, downloaded or dataset.read_scattered(shard, table, blocks))
            for load, decoded in zip(own, self._shelf.fill([load.room for load in own], stored), strict=True):
                load.room = decoded
        return [load.room for load in loads]
