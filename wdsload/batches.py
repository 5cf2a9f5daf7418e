"""From planned steps to finished batches: chunks, bundles, collation, tensors."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from wdsload.catalog import Catalog
from wdsload.chunks import plan_chunks
from wdsload.collate.foreign import ForeignCollator
from wdsload.collate.qa import PairCollator
from wdsload.collate.rows import SAMPLE, SHARD, Batch, Rows, Tally
from wdsload.collate.tokens import TokenCollator
from wdsload.collate.widen import tensor_maker, to_tensors, widen
from wdsload.device import Feeder, open_link
from wdsload.format.tar import key_after
from wdsload.format.tokens import TARGETS
from wdsload.order.plan import Cursor, Step
from wdsload.planner import STRETCH_ROWS, Blend, Planner
from wdsload.reader import Bundle, read_bundles
from wdsload.shelves import open_shelf
from wdsload.threads import map_ahead

CHUNK_BYTES = 32 << 20
MAX_GLOBAL_CHUNK_ROWS = 1 << 20
BUNDLE_TOKENS = 1 << 18
SHARED_BLOCKS_MATTER = 16
"""With more blocks than this for each lane, decoding those that two lanes share twice costs little."""

Collator = Callable[[Rows], tuple[Batch, Tally]]
_ALL_ROWS = slice(0, None)


class Delivery(NamedTuple):
    """One step. `batch` is None where a rank has no single sample to give."""

    batch: Batch | None
    cursor: Cursor
    tally: Tally | None = None
    rows: slice = _ALL_ROWS


def deliver(
    planner: Planner, catalog: Catalog, blend: Blend, steps: Iterator[Step], sharers: int
) -> Generator[Delivery, None, None]:
    """The batch of each step. `sharers` counts the ranks and workers that share the stream. It closes the catalog."""
    options, content = catalog.options, catalog.content
    _keep_freed_memory()
    lanes, num_blocks = sum(blend.lanes), int(catalog.counts("num_blocks").sum())
    keeps_shared = sharers == 1 and lanes < num_blocks <= SHARED_BLOCKS_MATTER * lanes and planner.holds_blocks
    chunk_rows = _chunk_rows(planner, blend, sharers)
    chunks = plan_chunks(steps, planner.locator(catalog, blend), catalog, chunk_rows, lanes * keeps_shared)
    shelf = open_shelf(catalog, min(num_blocks, 3 * lanes + 256))
    with contextlib.ExitStack() as stack:
        stack.callback(catalog.close)
        collate = _COLLATORS[content.kind](catalog)
        bundles = stack.enter_context(contextlib.closing(read_bundles(chunks, catalog, shelf, _bundle_steps(catalog))))
        if not options.batched:
            yield from _singles(bundles, collate, catalog)
            return
        feeder = None if options.device is None else Feeder(open_link(options.device))
        finish = functools.partial(_finish, collate, feeder.send if feeder else widen)
        finished: Iterator[tuple[Any, Tally, list[Cursor]]] = map(finish, bundles)
        if feeder or (content.teacher and content.teacher.form != "dense"):
            pool = stack.enter_context(ThreadPoolExecutor(1, "wdsload-collate"))
            finished = stack.enter_context(contextlib.closing(map_ahead(pool, finish, bundles, 1)))
        make, size = tensor_maker(options.tensors), options.batch_size or 0
        for batch, tally, cursors in finished:
            if len(cursors) == 1:
                yield Delivery(feeder.receive(batch) if feeder else to_tensors(batch, make), cursors[0], tally)
                continue
            for number, cursor in enumerate(cursors):
                rows = slice(number * size, (number + 1) * size)
                yield Delivery({key: make(array[rows]) for key, array in batch.items()}, cursor, tally, rows)


@functools.cache
def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and faulting them in again costs more than filling a batch.

    It stops doing so up to the size of the largest block that it has seen freed, so this frees one, untouched.
    """
    bytes(31 << 20)


def _finish(collate: Collator, last_step: Callable[[Batch], Any], bundle: Bundle) -> tuple[Any, Tally, list[Cursor]]:
    batch, tally = collate(bundle.rows)
    return last_step(batch), tally, bundle.cursors


def _singles(bundles: Iterator[Bundle], collate: Collator, catalog: Catalog) -> Iterator[Delivery]:
    """A window or document is one row of a batch, a page is a batch of its pairs, and both carry their key."""
    kind = catalog.content.kind
    make = tensor_maker("numpy" if kind == "foreign" else catalog.options.tensors)
    for rows, cursors in bundles:
        if not rows.facts.shape[1]:
            yield Delivery(None, cursors[0])
            continue
        batch, tally = collate(rows)
        if kind == "foreign":
            yield Delivery(batch, cursors[0], tally)
            continue
        batch = widen(batch)
        places = zip(cursors, rows.facts[SHARD].tolist(), rows.facts[SAMPLE].tolist(), strict=True)
        for number, (cursor, shard, sample) in enumerate(places):
            key = key_after(catalog.shards[shard].first_key or "0", sample)
            if kind == "qa":
                yield Delivery({"__key__": key, **to_tensors(batch, make)}, cursor, tally)
            else:
                row = {name: make(array[number, ...]) for name, array in batch.items()}
                yield Delivery({"__key__": key, **row}, cursor, tally, slice(number, number + 1))


def _window_widths(catalog: Catalog) -> list[int]:
    """The width of `input_ids` for each source."""
    if catalog.content.kind != "windows":
        return []
    widths = [catalog.options.seq_len or dataset.content.seq_len or 0 for dataset in catalog.datasets]
    return widths if len(widths) > 1 else widths * len(catalog.source_names)


def _bundle_steps(catalog: Catalog) -> int:
    """Small batches of windows are collated several at a time, and then cut apart."""
    options, widths = catalog.options, set(_window_widths(catalog))
    whole_batch_keys = "cu_seq_lens" in options.extra_keys or (options.separates_documents and options.layout == "hf")
    if len(widths) != 1 or whole_batch_keys or catalog.content.teacher or options.device is not None:
        return 1
    return max(1, BUNDLE_TOKENS // (widths.pop() * (options.batch_size or 1)))


def _chunk_rows(planner: Planner, blend: Blend, sharers: int) -> int:
    """A chunk must reach every lane and span a sorted stretch, or blocks would be let go too soon."""
    rows = min(STRETCH_ROWS, CHUNK_BYTES / planner.bytes_per_position, MAX_GLOBAL_CHUNK_ROWS / sharers)
    pairs_per_page = max(facts.rows_per_draw for facts in planner.sources.values())
    rows = max(min(rows, planner.draws_within_reach(blend) / sharers), 2 * sum(blend.lanes) * pairs_per_page / sharers)
    return int(max(1, rows, planner.sorted_rows() if planner.catalog.options.group_by_length else 0))


def _token_collator(catalog: Catalog) -> Collator:
    has_targets = any(TARGETS in shard.members for shard in catalog.shards)
    return TokenCollator(catalog.content, catalog.options, _window_widths(catalog), has_targets)


def _pair_collator(catalog: Catalog) -> Collator:
    return PairCollator(catalog.content, catalog.options, [dataset.repeated_page_ids for dataset in catalog.datasets])


def _foreign_collator(catalog: Catalog) -> Collator:
    return ForeignCollator([catalog.dataset(at).store.describe(shard.path) for at, shard in enumerate(catalog.shards)])


_COLLATORS: dict[str, Callable[[Catalog], Collator]] = {
    "windows": _token_collator,
    "documents": _token_collator,
    "qa": _pair_collator,
    "foreign": _foreign_collator,
}
