"""Steps, some thousands of rows at a time, with the blocks that they need and when each can be let go."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from wdsload.arrays import Array, among, distinct, offsets, runs
from wdsload.catalog import BLOCK_BITS, Catalog
from wdsload.collate.rows import FIELDS, PART, SAMPLE, SAMPLE_ID, SHARD, SOURCE_ID
from wdsload.order.permutation import hashes
from wdsload.order.plan import Cursor
from wdsload.order.sources import Locator
from wdsload.order.steps import Steps

_FEW_BLOCKS = 32
"""So few are decoded sooner than a second chunk is planned."""


@dataclass
class Chunk:
    cursor_after: Callable[[int], Cursor]
    edges: Array
    """Step `i` has the rows `edges[i]:edges[i + 1]`."""
    blocks: Array
    """The ids of its blocks, sorted."""
    block_of_row: Array
    samples: Array
    """For each row, its block's place in `blocks`, and its sample's number in that block."""
    facts: Array
    """[FIELDS, rows], for the collator."""
    loads: list[int] = field(default_factory=list)
    """The blocks to decode, in order of need."""
    loaded_by: Array = field(init=False)
    """For each step, how many of `loads` it needs."""
    drops: list[int] = field(default_factory=list)
    dropped_by: Array = field(init=False)
    """For each step, how many of `drops` can go once it is gathered."""


def plan_chunks(steps: Iterator[Steps[Cursor]], locator: Locator, catalog: Catalog, chunk_rows: int) -> Iterator[Chunk]:
    """A block is kept from its first use to its last, where a gap of a whole chunk counts as an end.

    The first chunk is one step, so that the first batch does not wait for the indexes and blocks of thousands.
    """
    first_rows = 1 if catalog.counts("num_blocks").sum() > _FEW_BLOCKS else chunk_rows
    chunks = (_locate(group, locator, catalog) for group in _grouped(steps, first_rows, chunk_rows))
    if (first := next(chunks, None)) is None:
        return
    held = _schedule(first, np.empty(0, np.int64), first.blocks)
    yield first
    chunk = next(chunks, None)
    while chunk:
        following = next(chunks, None)
        held = _schedule(chunk, held, following.blocks if following else held[:0])
        yield chunk
        chunk = following


def _grouped(planned: Iterable[Steps[Cursor]], first_rows: int, chunk_rows: int) -> Iterator[Steps[Cursor]]:
    group, room = [], first_rows
    for steps in planned:
        start, costs = 0, offsets(np.maximum(steps.sizes, 1))
        while start < len(steps):
            stop = min(len(steps), int(costs.searchsorted(costs[start] + room)))
            group.append(steps.between(start, stop))
            start, room = stop, room - int(costs[stop] - costs[start])
            if room <= 0:
                yield Steps.joined(group)
                group, room = [], chunk_rows
    if group:
        yield Steps.joined(group)


def _locate(steps: Steps[Cursor], locator: Locator, catalog: Catalog) -> Chunk:
    source, draw, pair = steps.rows.T.copy()
    repeats = None
    if pair.any():  # The pairs of a page lie in one place.
        firsts, repeats = runs(draw * (source.max() + 1) + source)
        source, draw = source[firsts], draw[firsts]
    visits, visit, shard, position = locator.locate(source, draw)
    sample, part = catalog.samples_and_pieces(shard, position)
    if catalog.options.random_offset:
        part = (hashes(position, visits.key[visit]) >> np.uint64(1)).view(np.int64)
    facts = np.empty((FIELDS, len(draw)), np.int64)
    facts[SOURCE_ID], facts[SAMPLE_ID] = catalog.source_ids[shard], catalog.first_ids[shard] + position
    facts[PART], facts[SHARD], facts[SAMPLE] = part, shard, sample
    blocks, block_of_visit = distinct((visits.shard << BLOCK_BITS) + visits.block)
    first_samples, _ = catalog.samples_and_pieces(visits.shard, visits.block_start)
    block_of_row, samples = block_of_visit[visit], sample - first_samples[visit]
    if repeats is not None:
        facts, block_of_row, samples = (values.repeat(repeats, axis=-1) for values in (facts, block_of_row, samples))
        facts[PART] = pair
    return Chunk(steps.after, steps.edges, blocks, block_of_row, samples, facts)


def _schedule(chunk: Chunk, held: Array, needed_next: Array) -> Array:
    """Fill in the chunk's loads and drops, given the blocks held before it. Returns those held after it."""
    blocks, inverse = chunk.blocks, chunk.block_of_row
    first, last = np.empty((2, len(blocks)), np.int64)
    rows = np.arange(len(inverse))
    last[inverse], first[inverse[::-1]] = rows, rows[::-1]  # Where an index repeats, the last assignment stays.
    step_ends = chunk.edges[1:]

    new = np.flatnonzero(~among(blocks, held))
    new = new[np.argsort(first[new])]
    chunk.loads, chunk.loaded_by = blocks[new].tolist(), first[new].searchsorted(step_ends)

    idle = held[~among(held, blocks)]
    blocks, last = np.append(idle, blocks), np.append(np.full(len(idle), -1), last)
    kept = among(blocks, needed_next)
    gone = np.flatnonzero(~kept)
    gone = gone[np.argsort(last[gone])]
    chunk.drops, chunk.dropped_by = blocks[gone].tolist(), last[gone].searchsorted(step_ends)
    return np.sort(blocks[kept])
