"""From planned steps to finished batches: chunks, bundles, collation, tensors."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from wdsload.catalog import Catalog
from wdsload.chunks import plan_chunks
from wdsload.collate.foreign import ForeignCollator
from wdsload.collate.plain import is_plain, plain_batches
from wdsload.collate.qa import PairCollator
from wdsload.collate.rows import SAMPLE, SHARD, SOURCE_ID, Batch, Rows, Tally
from wdsload.collate.tokens import TokenCollator
from wdsload.collate.widen import WIDEN_ITEMS, split, tensor_maker, to_tensors, widen
from wdsload.device import Feeder, open_link
from wdsload.format.tar import key_after
from wdsload.format.tokens import TARGETS
from wdsload.order.plan import Cursor, Step
from wdsload.planner import STRETCH_ROWS, Blend, Planner
from wdsload.reader import Bundle, read_bundles
from wdsload.shelves import open_shelf
from wdsload.threads import map_ahead, shut_down

CHUNK_BYTES = 64 << 20
MAX_GLOBAL_CHUNK_ROWS = 1 << 20
BUNDLE_TOKENS, BUNDLE_ROWS = 1 << 20, 4096

Collator = Callable[[Rows], tuple[Batch, Tally]]
_ALL_ROWS = slice(0, None)


Delivery = tuple[Batch | None, Cursor, Tally | None, slice]
"""One step: its batch, the cursor after it, and its rows of a tally. A rank may have no single sample to give."""


def deliver(
    planner: Planner, catalog: Catalog, blend: Blend, steps: Iterator[Step], sharers: int
) -> Generator[Delivery, None, None]:
    """The batch of each step. `sharers` counts the ranks and workers that share the stream. It closes the catalog."""
    options, content = catalog.options, catalog.content
    _keep_freed_memory()
    lanes, num_blocks = sum(blend.lanes), int(catalog.counts("num_blocks").sum())
    chunk_rows = _chunk_rows(planner, blend, sharers)
    chunks = plan_chunks(steps, planner.locator(catalog, blend), catalog, chunk_rows)
    shelf = open_shelf(catalog, min(num_blocks, 2 * lanes + 256))
    with contextlib.ExitStack() as stack:
        stack.callback(catalog.close)
        collate = _COLLATORS[content.kind](catalog)
        bundles = stack.enter_context(contextlib.closing(read_bundles(chunks, catalog, shelf, _bundle_steps(catalog))))
        if options.device is None and not (content.teacher and options.batched):
            yield from _cut_apart(bundles, collate, catalog)
            return
        feeder = None if options.device is None else Feeder(open_link(options.device))
        finish = functools.partial(_finish, collate, feeder.send if feeder else widen)
        finished: Iterator[tuple[Any, Tally, Cursor]] = map(finish, bundles)
        if feeder or (content.teacher and content.teacher.form != "dense"):
            stack.callback(shut_down, pool := ThreadPoolExecutor(1, "wdsload-collate"))
            finished = stack.enter_context(contextlib.closing(map_ahead(pool, finish, bundles, 1)))
        make = tensor_maker(options.tensors)
        for batch, tally, cursor in finished:
            yield feeder.receive(batch) if feeder else to_tensors(batch, make), cursor, tally, _ALL_ROWS


@functools.cache
def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and faulting them in again costs more than filling a batch.

    It stops doing so up to the size of the largest block that it has seen freed, so this frees one, untouched.
    """
    bytes(31 << 20)


def _finish(collate: Collator, last_step: Callable[[Batch], Any], bundle: Bundle) -> tuple[Any, Tally, Cursor]:
    batch, tally = collate(bundle.rows)
    return last_step(batch), tally, bundle.cursors[0]


def _cut_apart(bundles: Iterator[Bundle], collate: Collator, catalog: Catalog) -> Iterator[Delivery]:
    """The steps of each bundle. A single window or document is a row, and a single page is a batch of its pairs."""
    kind, options, batched = catalog.content.kind, catalog.options, catalog.options.batched
    width = max(_window_widths(catalog), default=0) if batched else 0
    make = tensor_maker("numpy" if kind == "foreign" else catalog.options.tensors)
    for rows, cursors in bundles:
        if not (batched or rows.facts.shape[1]):
            yield None, cursors[0], None, _ALL_ROWS
            continue
        if width and is_plain(rows, len(cursors), width, options):
            parts = plain_batches(rows, options.batch_size or 0, width, make)
            tally = Tally(rows.facts[SOURCE_ID], width, width)
        else:
            batch, tally = collate(rows)
            squeeze = not batched and kind != "qa"
            parts = iter([batch]) if kind == "foreign" else split(batch, len(cursors), make, squeeze=squeeze)
        size = rows.facts.shape[1] // len(cursors)
        spans = [slice(at * size, (at + 1) * size) for at in range(len(cursors))] if len(cursors) > 1 else [_ALL_ROWS]
        if not batched and kind != "foreign":
            parts = map(_with_key, parts, itertools.repeat(catalog), *rows.facts[[SHARD, SAMPLE]].tolist())
        yield from zip(parts, cursors, itertools.repeat(tally), spans)


def _with_key(sample: Batch, catalog: Catalog, shard: int, number: int) -> Batch:
    sample["__key__"] = key_after(catalog.shards[shard].first_key or "0", number)
    return sample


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
    # The collator widens these all at once, which is slow beyond the processor's cache.
    tokens = 2 * WIDEN_ITEMS if options.separates_documents or catalog.content.pack == "best-fit" else BUNDLE_TOKENS
    if len(widths) != 1 or whole_batch_keys or catalog.content.teacher or options.device is not None:
        return 1
    return max(1, min(tokens // widths.pop(), BUNDLE_ROWS) // (options.batch_size or 1))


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
