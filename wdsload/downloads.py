"""Remote blocks, requested side by side and ahead of need, with neighbours joined into one request."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from wdsload.catalog import MAX_REQUESTS
from wdsload.format.blocks import Block
from wdsload.format.codecs import BLOCK_BYTES, Buffer
from wdsload.heap import BufferPool
from wdsload.threads import shut_down

REQUESTED_AHEAD_BYTES, REQUESTED_AHEAD_BLOCKS = 24 << 20, 224
"""Enough to keep all connections busy. The later a block is requested, the more of its neighbours can join it."""
HELD_BYTES, LEAST_HELD_BYTES = 140 << 20, 48 << 20
"""For blocks that were fetched along with a neighbour that is needed sooner, less what the lanes hold."""
_LANE_BYTES = BLOCK_BYTES + (32 << 10)
"""A decoded block, and its shard's index."""
MAX_REQUEST_BYTES = 2 << 20
_SHARES = 8
"""A request takes only a part of the room that is left, so that requests stay about equal."""


class Download(msgspec.Struct):
    id: int
    block: Block
    request: Future[None] | None = None
    buffer: memoryview = memoryview(b"")

    @property
    def has_arrived(self) -> bool:
        """Or failed."""
        return self.request is not None and self.request.done()

    def wait(self) -> None:
        assert self.request
        self.request.exception()

    def take(self) -> memoryview:
        assert self.request
        self.request.result()
        return self.buffer[: self.block.stored_bytes]


class Downloads:
    """Only `Download.take` may be called from another thread than the consumer's."""

    def __init__(self, lanes: int) -> None:
        self._room_bytes = self._limit_bytes = max(LEAST_HELD_BYTES, HELD_BYTES - lanes * _LANE_BYTES)
        self._buffers = BufferPool(self._limit_bytes + REQUESTED_AHEAD_BYTES)
        self._pool = ThreadPoolExecutor(MAX_REQUESTS, "wdsload-fetch")
        self._unrequested: deque[Download] = deque()
        self._joinable: dict[int, Download] = {}
        self._num_requested = self._requested_bytes = self._known_bytes = 0

    @property
    def wants_more(self) -> bool:
        """Whether knowing more of the order would save requests. Joining further ahead only breaks up later runs."""
        return self._known_bytes < 1.25 * self._limit_bytes

    def expect(self, block_id: int, block: Block) -> Download:
        """Blocks must be expected in order of need. Neighbours have consecutive ids."""
        self._unrequested.append(download := Download(block_id, block))
        self._joinable.setdefault(block_id, download)
        self._known_bytes += block.stored_bytes
        return download

    def start(self) -> None:
        """Set going whatever the limit allows."""
        while (
            self._unrequested
            and self._requested_bytes < REQUESTED_AHEAD_BYTES
            and self._num_requested < REQUESTED_AHEAD_BLOCKS
        ):
            download = self._unrequested.popleft()
            self._num_requested += 1
            self._requested_bytes += download.block.stored_bytes
            if not download.request:
                self._request(download)

    def forget(self, download: Download) -> None:
        """Its bytes have been used."""
        stored_bytes = download.block.stored_bytes
        self._num_requested -= 1
        self._requested_bytes -= stored_bytes
        self._known_bytes -= stored_bytes
        self._room_bytes += stored_bytes
        self._buffers.give_back(download.buffer)

    def close(self) -> None:
        shut_down(self._pool)

    def _request(self, download: Download) -> None:
        if self._joinable.get(download.id) is download:
            del self._joinable[download.id]
        run, size_bytes = deque([download]), download.block.stored_bytes
        most_bytes = min(MAX_REQUEST_BYTES, self._room_bytes // _SHARES)
        for direction, add in ((1, run.append), (-1, run.appendleft)):
            block_id = download.id + direction
            while size_bytes < most_bytes and (neighbour := self._joinable.pop(block_id, None)):
                add(neighbour)
                block_id, size_bytes = block_id + direction, size_bytes + neighbour.block.stored_bytes
        self._room_bytes -= size_bytes
        for joined in run:
            joined.buffer = self._buffers.take(joined.block.stored_bytes)
        request = self._pool.submit(_fetch, [joined.block for joined in run], [joined.buffer for joined in run])
        for joined in run:
            joined.request = request


def _fetch(adjacent: list[Block], buffers: list[memoryview]) -> None:
    """Copies, so that a block that is needed late does not keep its neighbours in memory."""

    def keep(at: int, stored: Buffer) -> None:
        buffers[at][: len(stored)] = stored

    adjacent[0].dataset.read_blocks(adjacent, keep)
