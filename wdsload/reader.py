"""From planned steps to their decoded samples."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from wdsload.catalog import Catalog
from wdsload.chunks import Chunk
from wdsload.collate.rows import Bundle, Collator, Rows
from wdsload.collators import COLLATORS
from wdsload.in_place import can_read_in_place, rows_in_place
from wdsload.order.plan import Cursor
from wdsload.prefetch import Prefetcher
from wdsload.shelves import Shelf, open_shelf
from wdsload.threads import map_ahead, shut_down

MAX_CHUNKS_AHEAD = 16
BUNDLE_BYTES, BUNDLE_ROWS = 16 << 20, 8192


class Read(NamedTuple):
    bundle: Bundle
    rows: Rows
    cursor_after: Callable[[int], Cursor]


def read_bundles(
    chunks: Iterator[Chunk], catalog: Catalog, lanes: int, bytes_per_row: float
) -> Generator[Read, None, None]:
    """Some steps at a time, ready to be cut into batches.

    All background work is set going from the generator, so none outlives it. It closes the catalog.
    """
    collate = COLLATORS[catalog.content.kind](catalog)
    if can_read_in_place(catalog):
        return _read_in_place(chunks, catalog, collate)
    return _read_ahead(chunks, catalog, collate, lanes, bytes_per_row)


def _read_in_place(chunks: Iterator[Chunk], catalog: Catalog, collate: Collator) -> Generator[Read, None, None]:
    with contextlib.closing(catalog):
        for chunk in chunks:
            rows = rows_in_place(chunk, catalog)
            yield Read(collate(rows), rows, chunk.cursor_after)


def _read_ahead(
    chunks: Iterator[Chunk], catalog: Catalog, collate: Collator, lanes: int, bytes_per_row: float
) -> Generator[Read, None, None]:
    bundle_rows = int(min(BUNDLE_ROWS, BUNDLE_BYTES // bytes_per_row))
    shelf = open_shelf(catalog, lanes)
    prefetcher, planner = Prefetcher(catalog, shelf, lanes), ThreadPoolExecutor(1, "wdsload-plan")
    held: dict[int, int] = {}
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
            chunk = queue.popleft()
            for rows, first_step, done in _gather(chunk, prefetcher, shelf, held, bundle_rows):
                bundle = collate(rows)
                prefetcher.start()  # Not before: the threads would contend for the GIL with the work above.
                yield Read(bundle, rows, functools.partial(_cursor, chunk.cursor_after, first_step))
                shelf.release(done)  # The caller cuts all of a bundle's batches before it asks for the next.
    finally:
        catalog.close()
        prefetcher.close()
        shut_down(planner)  # Last, for `heap.return_freed_memory`.
        catalog.close()  # A thread may have opened a file since.


def _cursor(cursor_after: Callable[[int], Cursor], first_step: int, step: int) -> Cursor:
    return cursor_after(first_step + step)


def _gather(
    chunk: Chunk, prefetcher: Prefetcher, shelf: Shelf, held: dict[int, int], bundle_rows: int
) -> Iterator[tuple[Rows, int, list[int]]]:
    """For each bundle: its rows, its first step, and the blocks that no later one needs."""
    edges, ids = chunk.edges, chunk.blocks.tolist()
    places = dict(zip(ids, range(len(ids)), strict=True))
    blocks = np.array([held.get(block, 0) for block in ids], np.int64)
    step = loaded = dropped = 0
    while step < len(edges) - 1:
        start = edges.item(step)
        prefetcher.begin()
        at_hand = chunk.loaded_by.searchsorted(loaded + prefetcher.num_begun, "right")
        end = max(step + 1, int(min(at_hand, edges.searchsorted(start + bundle_rows, "right") - 1)))
        loads = chunk.loads[loaded : (loaded := chunk.loaded_by[end - 1])]
        for block, decoded in zip(loads, prefetcher.take(len(loads)), strict=True):
            held[block] = blocks[places[block]] = decoded
        rows = slice(start, edges[end])
        samples = shelf.pick(blocks[chunk.block_of_row[rows]], chunk.samples[rows])
        drops = chunk.drops[dropped : (dropped := chunk.dropped_by[end - 1])]
        own_edges = (edges[step : end + 1] - start).tolist()
        yield Rows(samples, chunk.facts[:, rows], own_edges), step, list(map(held.pop, drops))
        step = end
