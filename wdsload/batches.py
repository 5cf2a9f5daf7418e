"""From planned steps to finished batches: chunks, bundles, collation, tensors."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

from wdsload.catalog import Catalog
from wdsload.chunks import plan_chunks
from wdsload.collate.rows import SAMPLE, SHARD, Batch, Bundle, Collator, Rows, Tally
from wdsload.collate.tensors import Maker, split, tensor_maker, to_tensors
from wdsload.collators import COLLATORS
from wdsload.device import Feeder, Sent, open_link
from wdsload.format.tar import key_after
from wdsload.order.plan import Cursor, Step
from wdsload.planner import Blend, Planner
from wdsload.reader import read_bundles
from wdsload.shelves import open_shelf
from wdsload.threads import map_ahead, shut_down

JOINED_TOKENS = 1 << 17
"""Small batches are cut several at a time, but few enough to stay in the processor's cache."""

Delivery = tuple[Batch | None, Cursor, Tally, int]
"""One step: its batch, the cursor after it, and its tally and place in that. A rank may have no single sample."""

_Read = Iterator[tuple[Rows, list[Cursor]]]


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
        read = stack.enter_context(contextlib.closing(read_bundles(chunks, catalog, shelf, planner.bytes_per_row)))
        if options.device is not None:
            yield from _on_device(read, collate, Feeder(open_link(options.device)))
            return
        make = tensor_maker("numpy" if kind == "foreign" else options.tensors)
        for rows, cursors in read:
            bundle = collate(rows)
            batches = _batches(bundle, make) if options.batched else _samples(bundle, rows, catalog, make)
            yield from zip(batches, cursors, itertools.repeat(bundle.tally), itertools.count())


@functools.cache
def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and faulting them in again costs more than filling a batch.

    It stops doing so up to the size of the largest block that it has seen freed, so this frees one, untouched.
    """
    bytes(31 << 20)


def _batches(bundle: Bundle, make: Maker, *, squeeze: bool = False) -> Iterator[Batch]:
    """A batch for each step that has rows."""
    edges = bundle.tally.edges
    num_steps = len(edges) - 1
    at_once = max(1, JOINED_TOKENS // (edges[1] * bundle.tally.num_slots.item(0))) if bundle.is_even and edges[1] else 1
    for first in range(0, num_steps, at_once):
        count = min(at_once, num_steps - first)
        if count > 1 or (squeeze and edges[first] < edges[first + 1]):
            yield from split(bundle.batch(first, first + count), count, make, squeeze=squeeze)
        elif edges[first] < edges[first + 1]:
            yield to_tensors(bundle.batch(first, first + 1), make)


def _samples(bundle: Bundle, rows: Rows, catalog: Catalog, make: Maker) -> Iterator[Batch | None]:
    """A single window or document is a row, and a single page is a batch of its pairs."""
    kind = catalog.content.kind
    samples = _batches(bundle, make, squeeze=kind in ("windows", "documents"))
    shards, numbers = rows.facts[[SHARD, SAMPLE]].tolist()
    for row, stop in itertools.pairwise(rows.edges):
        sample = next(samples) if row < stop else None
        if sample and kind != "foreign":
            sample["__key__"] = key_after(catalog.shards[shards[row]].first_key or "0", numbers[row])
        yield sample


def _on_device(read: _Read, collate: Collator, feeder: Feeder) -> Iterator[Delivery]:
    """A thread cuts and sends the next batch while the model works on this one."""

    def steps() -> Iterator[tuple[Bundle, Cursor, int]]:
        for rows, cursors in read:
            yield from zip(itertools.repeat(collate(rows)), cursors, itertools.count())

    def send(job: tuple[Bundle, Cursor, int]) -> tuple[Sent, Cursor, Tally, int]:
        bundle, cursor, step = job
        return feeder.send(bundle.batch(step, step + 1)), cursor, bundle.tally, step

    pool = ThreadPoolExecutor(1, "wdsload-collate")
    try:
        for sent, cursor, tally, step in map_ahead(pool, send, steps(), 1):
            yield feeder.receive(sent), cursor, tally, step
    finally:
        shut_down(pool)
