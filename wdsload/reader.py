"""From planned steps to their decoded samples."""

import bisect
import itertools
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from wdsload.catalog import Catalog
from wdsload.chunks import Chunk
from wdsload.collate.rows import Rows
from wdsload.order.plan import Cursor
from wdsload.prefetch import Prefetcher
from wdsload.shelves import Shelf
from wdsload.threads import map_ahead, shut_down

MAX_CHUNKS_AHEAD = 16
BUNDLE_BYTES, BUNDLE_ROWS = 16 << 20, 8192


def read_bundles(
    chunks: Iterator[Chunk], catalog: Catalog, shelf: Shelf, bytes_per_row: float
) -> Generator[tuple[Rows, list[Cursor]], None, None]:
    """The rows of some steps at a time, and the cursor after each step.

    All background work is set going from here, so none outlives this generator. It closes the catalog.
    """
    bundle_rows = min(BUNDLE_ROWS, BUNDLE_BYTES // bytes_per_row)
    prefetcher, planner = Prefetcher(catalog, shelf), ThreadPoolExecutor(1, "wdsload-plan")
    held: dict[int, Any] = {}
    try:
        planned: Iterator[Chunk | None] = chunks
        if catalog.remote:  # Planning may wait for an index. Otherwise a thread would cost more than it saves.
            planned = map_ahead(planner, lambda _: next(chunks, None), itertools.count(), 1)
        queue: deque[Chunk] = deque()
        for number in itertools.count():
            least = 2 if number else 1
            while len(queue) < least or (number and prefetcher.wants_more and len(queue) < MAX_CHUNKS_AHEAD):
                if (chunk := next(planned, None)) is None:
                    break
                queue.append(chunk)
                prefetcher.expect(chunk.loads)
            if not queue:
                return
            prefetcher.start()
            yield from _gather(queue.popleft(), prefetcher, shelf, held, bundle_rows)
    finally:
        catalog.close()
        shut_down(planner)
        prefetcher.close()
        catalog.close()  # A thread may have opened a file since.


def _gather(
    chunk: Chunk, prefetcher: Prefetcher, shelf: Shelf, held: dict[int, Any], bundle_rows: float
) -> Iterator[tuple[Rows, list[Cursor]]]:
    edges, ids = chunk.edges, chunk.blocks.tolist()
    places = dict(zip(ids, range(len(ids)), strict=True))
    blocks = np.fromiter((held.get(block, 0) for block in ids), shelf.block_type, len(ids))
    step = loaded = dropped = 0
    while step < len(chunk.cursors):
        start = edges[step]
        end = max(step + 1, bisect.bisect_right(edges, start + bundle_rows) - 1)
        loads = chunk.loads[loaded : (loaded := chunk.loaded_by[end - 1])]
        for block, decoded in zip(loads, prefetcher.take(len(loads)), strict=True):
            held[block] = blocks[places[block]] = decoded
        rows = slice(start, edges[end])
        samples = shelf.pick(blocks[chunk.block_of_row[rows]], chunk.samples[rows])
        drops = chunk.drops[dropped : (dropped := chunk.dropped_by[end - 1])]
        blocks[[places[block] for block in drops if block in places]] = 0
        own_edges = [edge - start for edge in edges[step : end + 1]]
        yield Rows(samples, chunk.facts[:, rows], own_edges), chunk.cursors[step:end]
        shelf.release(list(map(held.pop, drops)))
        step = end
