"""From planned steps to finished batches: chunks, bundles, collation, tensors."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from wdsload.catalog import Catalog
from wdsload.chunks import plan_chunks
from wdsload.collate.rows import SAMPLE, SHARD, Batch, Bundle, Maker, Rows, Tally
from wdsload.collate.tensors import tensor_maker
from wdsload.collators import COLLATORS
from wdsload.device import Feeder, Sent, open_link
from wdsload.format.tar import key_after
from wdsload.order.plan import Cursor, Step
from wdsload.planner import Blend, Planner
from wdsload.reader import Read, read_bundles
from wdsload.shelves import open_shelf
from wdsload.threads import map_ahead, shut_down

Delivery = tuple[Batch | None, Cursor, Tally, int]
"""One step: its batch, the cursor after it, and its tally and place in that. A rank may have no single sample."""


def deliver(
    planner: Planner, catalog: Catalog, blend: Blend, steps: Iterator[Step], sharers: int
) -> Generator[Delivery, None, None]:
    """The batch of each step. `sharers` counts the ranks and workers that share the stream. It closes the catalog."""
    _keep_freed_memory()
    options, kind = catalog.options, catalog.content.kind
    chunks = plan_chunks(steps, planner.locator(catalog, blend), catalog, planner.chunk_rows(blend, sharers))
    with contextlib.ExitStack() as stack:
        stack.callback(catalog.close)
        collate, shelf = COLLATORS[kind](catalog), open_shelf(catalog, sum(blend.lanes))
        read = read_bundles(chunks, catalog, shelf, collate, planner.bytes_per_row)
        stack.callback(read.close)
        if options.device is not None:
            yield from _on_device(read, Feeder(open_link(options.device)))
            return
        make = tensor_maker("numpy" if kind == "foreign" else options.tensors)
        for bundle, rows, cursors in read:
            batches = bundle.batches(make) if options.batched else _samples(bundle, rows, catalog, make)
            yield from zip(batches, cursors, itertools.repeat(bundle.tally), itertools.count())


@functools.cache
def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and faulting them in again costs more than filling a batch.

    It stops doing so up to the size of the largest block that it has seen freed, so this frees one, untouched.
    """
    bytes(31 << 20)


def _samples(bundle: Bundle, rows: Rows, catalog: Catalog, make: Maker) -> Iterator[Batch | None]:
    """A single window or document is a row, and a single page is a batch of its pairs."""
    samples = bundle.batches(make)
    if catalog.content.kind != "foreign":
        shards, numbers = rows.facts[[SHARD, SAMPLE]].tolist()
        keys = list(map(key_after, [catalog.shards[shard].first_key or "0" for shard in shards], numbers))
        samples = map(_with_key, samples, keys)
    if rows.edges[-1] == len(rows.edges) - 1:
        return samples
    return (next(samples) if start < stop else None for start, stop in itertools.pairwise(rows.edges))


def _with_key(sample: Batch, key: str) -> Batch:
    sample["__key__"] = key
    return sample


def _on_device(read: Iterator[Read], feeder: Feeder) -> Iterator[Delivery]:
    """A thread cuts and sends the next batch while the model works on this one."""

    def steps() -> Iterator[tuple[Iterator[Batch], Cursor, Tally, int]]:
        for bundle, _, cursors in read:
            batches = bundle.batches(np.asarray)
            yield from ((batches, cursor, bundle.tally, step) for step, cursor in enumerate(cursors))

    def send(job: tuple[Iterator[Batch], Cursor, Tally, int]) -> tuple[Sent, Cursor, Tally, int]:
        return feeder.send(next(job[0])), *job[1:]

    pool = ThreadPoolExecutor(1, "wdsload-collate")
    try:
        for sent, cursor, tally, step in map_ahead(pool, send, steps(), 1):
            yield feeder.receive(sent), cursor, tally, step
    finally:
        shut_down(pool)
