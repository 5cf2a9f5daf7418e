"""From a source's n-th draw to a place in a block.

A source is an endless run of passes over its shards. A pass permutes the shards, the runs of adjacent blocks in
each shard, and the positions in each block. It is then cut into equal stretches, one for each lane, and draw `k` is
the next place of lane `k mod lanes`. So each lane needs one block at a time, and neighbours come from different blocks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cachetools
import numpy as np

from wdsload.arrays import Array, among, groups, offsets, ranges
from wdsload.order.permutation import derive, hashes, permutation, permute

RUN_BLOCKS = 8
"""Blocks that stay side by side in the order, so that one request can fetch several."""

MIN_LANES, MAX_LANES = 128, 768
LANE_POSITIONS = 1280
"""A lane's first and last block are also read by its neighbours, so short lanes would waste reads."""
BUFFER_BYTES = 100 << 20

_SOURCE_SHIFT = 48
_START, _END, _RUN, _SHARD, _BLOCK, _FIRST, _KEY = range(7)


class Shards(Protocol):
    """What the order needs to know about the shards, which it knows by number."""

    positions: Array
    """How many positions each shard holds."""

    def block_starts(self, shard: int) -> Array:
        """The first position of each block of a shard, and the shard's end."""

    def prepare(self, shards: Sequence[int]) -> None:
        """Says that `block_starts` is about to be asked for these shards."""


@dataclass(frozen=True)
class Source:
    name: str
    shards: Array
    size: int
    """Draws in one pass."""
    lanes: int = 1
    subset: Callable[[int], Array] | None = None
    """For a source that takes only some positions in each pass: given the pass, their numbers in stored order."""


class Visits(NamedTuple):
    """Blocks, each in one pass."""

    shard: Array
    block: Array
    block_start: Array
    """The block's first position in its shard."""
    key: Array
    """Differs from block to block and from pass to pass."""


class Places(NamedTuple):
    visits: Visits
    """Those that have a place, which are far fewer."""
    visit: Array
    shard: Array
    position: Array
    """In the shard."""


class _Pass(NamedTuple):
    lane_starts: Array
    shards: Array
    shard_starts: Array
    key: int
    chosen: Array | None


def default_lanes(num_positions: int, num_blocks: int, held_bytes: float) -> int:
    """Lanes for data whose blocks each take `held_bytes` of memory while they are being read."""
    lanes = min(MAX_LANES, num_blocks, max(MIN_LANES, num_positions // LANE_POSITIONS))
    return max(1, min(lanes, int(BUFFER_BYTES / max(1.0, held_bytes))))


def share_lanes(lanes: int, rates: Array, num_blocks: Array) -> list[int]:
    """Each source's lanes: by its part of the draws, but a few even for a rare one, and never more than its blocks."""
    fewest = max(1, min(8, lanes // len(rates)))
    shares: list[int] = (
        np.minimum(np.maximum(np.rint(lanes * rates / rates.sum()), fewest), num_blocks).astype(int).tolist()
    )
    return shares


class Locator:
    """Finds the places of draws. It remembers the runs that it met last, so it serves one thread and one loop."""

    def __init__(self, sources: Sequence[Source], shards: Shards, seed: int, *, shuffle: bool) -> None:
        self._sources, self._shards, self._seed, self._shuffle = sources, shards, seed, shuffle
        self._sizes = np.array([source.size for source in sources])
        self._lanes = np.array([source.lanes for source in sources])
        self._passes: cachetools.LRUCache[tuple[int, int], _Pass] = cachetools.LRUCache(2 * len(sources) + 2)
        # A row for each block of the runs in use. Its start and end are places on a line that holds all passes.
        self._blocks = np.empty((0, 7), np.int64)
        self._full_sizes = np.array([shards.positions[source.shards].sum() for source in sources])

    def rank_keys(self, source: Array, draw: Array) -> Array:
        """Sorting a step by these keeps each lane with the same rank, whatever the number of ranks."""
        _, _, lane = self._passes_and_lanes(source, draw)
        keys: Array = (lane * 40503 + source * 49471).astype(np.uint16)  # 0.618 and 0.755 of 2**16
        return keys

    def locate(self, source: Array, draw: Array) -> Places:
        passes, depth, lane = self._passes_and_lanes(source, draw)
        line = np.empty(len(draw), np.int64)
        for label, at in groups(passes * len(self._sources) + source):
            number, index = divmod(label, len(self._sources))
            table = self._pass(index, number)
            place = table.lane_starts[lane[at]] + depth[at]
            line[at] = self._origin(index, number) + (place if table.chosen is None else table.chosen[place])
        return self._places(line)

    def _passes_and_lanes(self, source: Array, draw: Array) -> tuple[Array, Array, Array]:
        """Each draw's pass, its depth in its lane, and its lane."""
        which = source if len(self._sources) > 1 else 0  # NumPy divides by one number far faster than by many.
        size, lanes = self._sizes[which], self._lanes[which]
        passes = draw // size
        within = draw - passes * size
        depth = within // lanes
        return passes, depth, within - depth * lanes

    def _origin(self, source: int, number: int) -> int:
        return (source << _SOURCE_SHIFT) + number * int(self._full_sizes[source])

    def _order(self, size: int, key: int) -> Array:
        return permutation(size, key) if self._shuffle else np.arange(size)

    def _pass(self, index: int, number: int) -> _Pass:
        if (known := self._passes.get((index, number))) is not None:
            return known
        source = self._sources[index]
        key = derive(self._seed, "pass", source.name, number)
        lane_order = self._order(source.lanes, derive(key, "lanes"))
        lane_starts = np.empty(source.lanes, np.int64)
        lane_starts[lane_order] = offsets(source.size // source.lanes + (lane_order < source.size % source.lanes))[:-1]
        shard_order = self._order(len(source.shards), derive(key, "shards"))
        shards = source.shards[shard_order]
        table = self._passes[index, number] = _Pass(
            lane_starts, shards, offsets(self._shards.positions[shards]), key, None
        )
        if source.subset:
            stored_starts = np.zeros(len(self._shards.positions), np.int64)
            stored_starts[source.shards] = offsets(self._shards.positions[source.shards])[:-1]
            wanted = np.zeros(table.shard_starts[-1], bool)
            wanted[source.subset(number)] = True
            in_use = self._blocks
            everything = self._places(self._origin(index, number) + np.arange(len(wanted)))
            chosen = np.flatnonzero(wanted[stored_starts[everything.shard] + everything.position])
            self._blocks = in_use
            table = self._passes[index, number] = table._replace(chosen=chosen)
        return table

    def _places(self, line: Array) -> Places:
        ordered = np.sort(line)
        firsts, stops = (ordered.searchsorted(self._blocks[:, edge]) for edge in (_START, _END))
        if (stops - firsts).sum() < len(line):
            gap_starts = np.append(0, stops)
            unknown = ordered[ranges(gap_starts, np.append(firsts, len(line)) - gap_starts)]
            in_use = among(self._blocks[:, _RUN], self._blocks[firsts < stops, _RUN])
            blocks = np.concatenate([self._blocks[in_use], *self._new_runs(unknown)])
            self._blocks = blocks[np.argsort(blocks[:, _START])]
            firsts, stops = (ordered.searchsorted(self._blocks[:, edge]) for edge in (_START, _END))
        start, end, _, shard, block, first, key = self._blocks[firsts < stops].T.copy()
        visit = end.searchsorted(line, "right")
        within = line - start[visit]
        if self._shuffle:
            within = permute(within, visit, end - start, key)
        return Places(Visits(shard, block, first, key), visit, shard[visit], first[visit] + within)

    def _new_runs(self, line: Array) -> list[Array]:
        """The rows of the block table for the runs that hold these sorted places."""
        visits, done = [], 0
        while done < len(line):
            index, rest = divmod(line.item(done), 1 << _SOURCE_SHIFT)
            number, place = divmod(rest, int(self._full_sizes[index]))
            table, origin = self._pass(index, number), self._origin(index, number)
            slot = int(table.shard_starts.searchsorted(place, "right")) - 1
            stop = int(line.searchsorted(origin + table.shard_starts[slot + 1]))
            start = origin + table.shard_starts.item(slot)
            visits.append((table.shards.item(slot), derive(table.key, "shard", slot), start, line[done:stop] - start))
            done = stop
        rows = []
        for first in range(0, len(visits), 256):
            self._shards.prepare([visit[0] for visit in visits[first : first + 256]])
            rows += [self._shard_runs(*visit) for visit in visits[first : first + 256]]
        return rows

    def _shard_runs(self, shard: int, key: int, start: int, places: Array) -> Array:
        block_starts = self._shards.block_starts(shard)
        num_blocks = len(block_starts) - 1
        edges = np.append(block_starts[:-1:RUN_BLOCKS], block_starts[-1]).astype(np.int64)
        run_order = self._order(len(edges) - 1, key)
        run_starts = offsets(np.diff(edges)[run_order])
        slots = np.flatnonzero(np.diff(places.searchsorted(run_starts)))
        blocks = (run_order[slots, None] * RUN_BLOCKS + np.arange(RUN_BLOCKS)).ravel()
        slots, blocks = np.repeat(slots, RUN_BLOCKS)[blocks < num_blocks], blocks[blocks < num_blocks]
        rows = np.empty((len(blocks), 7), np.int64)
        rows[:, _RUN] = start + run_starts[slots]
        rows[:, _SHARD], rows[:, _BLOCK], rows[:, _FIRST] = shard, blocks, block_starts[blocks]
        shift = rows[:, _RUN] - edges[run_order[slots]]
        rows[:, _START], rows[:, _END] = rows[:, _FIRST] + shift, block_starts[blocks + 1].astype(np.int64) + shift
        rows[:, _KEY] = hashes(blocks, key ^ 1).view(np.int64)
        return rows
