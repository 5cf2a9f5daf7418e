"""From planned steps to finished batches: chunks, bundles, collation, tensors."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from wdsload import heap
from wdsload.arrays import distinct
from wdsload.catalog import Catalog
from wdsload.chunks import plan_chunks
from wdsload.collate.rows import SAMPLE, SHARD, Batch, Bundle, Maker, Rows, Tally
from wdsload.collate.tensors import tensor_maker
from wdsload.device import Feeder, open_link
from wdsload.format.tar import keys_after
from wdsload.order.plan import Cursor
from wdsload.order.steps import Steps
from wdsload.planner import Blend, Planner
from wdsload.reader import Read, read_bundles
from wdsload.threads import run_ahead, shut_down, wait_until_idle

SLOW_STEP_S = 0.001
MAX_STEPS_AHEAD, AHEAD_BYTES = 16, 16 << 20
"""Batches made at a time on a thread, and their bytes."""

Delivery = tuple[Batch | None, Callable[[int], Cursor], Tally, int]
"""One step: its batch, its bundle's cursors and tally, and its number in those. A rank may have no single sample."""


@contextlib.contextmanager
def deliver(
    planner: Planner, catalog: Catalog, blend: Blend, steps: Iterator[Steps[Cursor]], sharers: int
) -> Iterator[Iterator[Delivery]]:
    """The batch of each step. `sharers` counts the ranks and workers that share the stream. It closes the catalog."""
    heap.keep_freed_memory()
    options = catalog.options
    chunks = plan_chunks(steps, planner.locator(catalog, blend), catalog, planner.chunk_rows(blend, sharers))
    read = read_bundles(chunks, catalog, sum(blend.lanes), planner.bytes_per_row)
    pool, pid = ThreadPoolExecutor(1, "wdsload-collate"), os.getpid()  # A fork has the pool, but not its thread.
    try:
        if catalog.remote:
            wait_until_idle(pool)  # It starts first and ends last, for `heap.return_freed_memory`.
        count = max(1, min(MAX_STEPS_AHEAD, AHEAD_BYTES // planner.most_batch_bytes()))
        if options.device is None:
            make = tensor_maker("numpy" if catalog.content.kind == "foreign" else options.tensors)
            singles = functools.partial(_samples, catalog, make)
            cutting = _deliveries(read, (lambda bundle, _: bundle.batches(make)) if options.batched else singles)
            yield run_ahead(pool, cutting, count, SLOW_STEP_S)
            return
        feeder = Feeder(open_link(options.device), count)
        sending = _deliveries(read, lambda bundle, _: feeder.send(bundle.batches(np.asarray)))
        sent = run_ahead(pool, sending, count, SLOW_STEP_S)
        yield ((feeder.receive(batch), after, tally, step) for batch, after, tally, step in sent)
    finally:
        catalog.close()  # Ends any read that the pool's thread is waiting for.
        (wait_until_idle if catalog.remote and os.getpid() == pid else shut_down)(pool)
        with contextlib.suppress(ValueError):  # The garbage collector has called this from inside it.
            read.close()
        shut_down(pool)
        if catalog.remote:
            heap.return_freed_memory()


def _deliveries(read: Iterator[Read], cut: Callable[[Bundle, Rows], Iterator[Any]]) -> Iterator[Any]:
    return itertools.chain.from_iterable(
        zip(cut(bundle, rows), itertools.repeat(cursor_after), itertools.repeat(bundle.tally), itertools.count())
        for bundle, rows, cursor_after in read
    )


def _samples(catalog: Catalog, make: Maker, bundle: Bundle, rows: Rows) -> Iterator[Batch | None]:
    """A single window or document is a row, and a single page is a batch of its pairs."""
    samples = bundle.batches(make)
    if catalog.content.kind != "foreign":
        shards, of_row = distinct(rows.facts[SHARD])
        first_keys = [catalog.shards[shard].first_key or "0" for shard in shards.tolist()]
        samples = map(_with_key, samples, keys_after(first_keys, of_row, rows.facts[SAMPLE]))
    if rows.edges[-1] == len(rows.edges) - 1:
        return samples
    return (next(samples) if start < stop else None for start, stop in itertools.pairwise(rows.edges))


def _with_key(sample: Batch, key: str) -> Batch:
    sample["__key__"] = key
    return sample
