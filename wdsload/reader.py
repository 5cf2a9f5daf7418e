"""From planned steps to their decoded samples."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from wdsload.catalog import Catalog
from wdsload.chunks import Chunk
from wdsload.collate.rows import Rows
from wdsload.order.plan import Cursor
from wdsload.prefetch import Prefetcher
from wdsload.shelves import Shelf
from wdsload.threads import map_ahead, shut_down

MAX_CHUNKS_AHEAD = 16


class Bundle(NamedTuple):
    """The rows of one step, or of several full ones that are cheaper to collate together."""

    rows: Rows
    cursors: list[Cursor]


def read_bundles(
    chunks: Iterator[Chunk], catalog: Catalog, shelf: Shelf, steps_per_bundle: int
) -> Generator[Bundle, None, None]:
    """All background work is set going from here, so none outlives this generator. It closes the catalog."""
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
            yield from _gather(
                queue.popleft(), prefetcher, shelf, held, steps_per_bundle, catalog.options.batch_size or 1
            )
    finally:
        catalog.close()
        shut_down(planner)
        prefetcher.close()
        catalog.close()  # A thread may have opened a file since.


def _gather(
    chunk: Chunk, prefetcher: Prefetcher, shelf: Shelf, held: dict[int, Any], steps_per_bundle: int, batch_size: int
) -> Iterator[Bundle]:
    edges, ids = chunk.edges, chunk.blocks.tolist()
    places = dict(zip(ids, range(len(ids)), strict=True))
    blocks = np.fromiter((held.get(block, 0) for block in ids), shelf.block_type, len(ids))
    step = loaded = dropped = 0
    while step < len(chunk.cursors):
        end = min(step + steps_per_bundle, len(chunk.cursors))
        if edges[end] - edges[step] != (end - step) * batch_size:
            end = step + 1
        for block in chunk.loads[loaded : (loaded := chunk.loaded_by[end - 1])]:
            held[block] = blocks[places[block]] = prefetcher.take()
        rows = slice(edges[step], edges[end])
        samples = shelf.pick(blocks[chunk.block_of_row[rows]], chunk.samples[rows])
        if dropped < chunk.dropped_by[end - 1]:
            drops = chunk.drops[dropped : (dropped := chunk.dropped_by[end - 1])]
            shelf.release(list(map(held.pop, drops)))
            blocks[[places[block] for block in drops if block in places]] = 0
        yield Bundle(Rows(samples, chunk.facts[:, rows]), chunk.cursors[step:end])
        step = end
