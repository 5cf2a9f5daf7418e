"""A track turns a stream of draws into steps, and gives one rank its rows of each.

It works a stretch of draws at a time. Every rank works out the same stretch, so the ranks agree without talking.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from wdsload.arrays import Array, offsets, ramps, ranges
from wdsload.order.cuts import LastBatch, Shape, even_steps, fill, rank_share, share_tail, split_bins
from wdsload.order.permutation import derive, permutation
from wdsload.order.steps import Steps

SOURCE, DRAW, PART = range(3)
"""The columns of an array of rows. The part is a pair's number in its page."""

Draws = Callable[[int, int], tuple[Array, Array]]
"""Given a range of positions, the source and the draw of each."""


class Progress(NamedTuple):
    """Steps of one shape that were taken from a stretch that is sorted by length."""

    world_size: int
    batch_size: int | None
    max_tokens: int | None
    steps: int


class Mark(Struct, frozen=True, gc=False, array_like=True):
    """A place in a track: `offset` rows into the sample at `position`, with `rows` rows behind it."""

    position: int = 0
    offset: int = 0
    rows: int = 0
    end: tuple[int, int] | None = None
    """Inside a sorted stretch, the place stays at its start, and this is the position and offset of its end."""
    taken: tuple[Progress, ...] = ()


class Sizes(NamedTuple):
    num_rows: Array | None
    """For each draw, where a sample has several rows."""
    widths: Array | None
    """[rows, 2] padded widths, where lengths shape the batches."""


@dataclass(frozen=True)
class Rules:
    """What all tracks of a loader share."""

    shape: Shape
    rank: int
    last_batch: LastBatch
    whole_pages: bool
    group_by_length: bool
    seed: int
    measure: Callable[[Array, Array], Sizes] | None
    """None where each draw is one row and lengths do not matter."""
    rank_keys: Callable[[Array, Array], Array] | None
    """None keeps the order of the draws."""

    @property
    def global_batch(self) -> int | None:
        """The rows of every full step, if that is a fixed number."""
        fixed = self.shape.batch_size is not None and not self.whole_pages
        return self.shape.world_size * (self.shape.batch_size or 0) if fixed else None


@dataclass(frozen=True)
class _Stretch:
    rows: Array
    positions: Array
    widths: Array | None

    def __getitem__(self, at: slice | Array) -> "_Stretch":
        return _Stretch(self.rows[at], self.positions[at], None if self.widths is None else self.widths[at])


@dataclass(frozen=True)
class Track:
    name: str
    source: int
    """Its number in the mixture, if it is one language."""
    draws: Draws
    rules: Rules
    size: int
    """Draws in an epoch."""
    num_rows: int | None
    """Rows in an epoch, if every epoch has the same."""
    stretch_rows: int
    rows_per_draw: float

    def steps(self, mark: Mark, end: int | None) -> Iterator[Steps[Mark]]:
        """This rank's steps from `mark` to the position `end`, a stretch at a time."""
        span = usual_span = max(1, round(self.stretch_rows / self.rows_per_draw))
        steps_of = self._sorted_steps if self.rules.group_by_length else self._plain_steps
        while end is None or mark.position < end:
            before = mark
            stop = end if end is not None and end - mark.position < 1.5 * span else mark.position + span
            if steps := steps_of(before, stop, stop == end):
                yield steps
                mark = steps.last
            if stop == end and before.end is None:
                return
            span = usual_span if steps else 2 * span

    def _expand(self, mark: Mark, stop: int) -> _Stretch:
        source, draw = self.draws(mark.position, stop)
        positions = np.arange(mark.position, stop)
        num_rows, widths = self.rules.measure(source, draw) if self.rules.measure else (None, None)
        rows = np.zeros((len(draw), 3), np.int64)
        rows[:, SOURCE], rows[:, DRAW] = source, draw
        if num_rows is not None:
            rows, positions = np.repeat(rows, num_rows, axis=0), np.repeat(positions, num_rows)
            rows[:, PART] = ramps(num_rows)
        return _Stretch(rows, positions, widths)[mark.offset :]

    def _plain_steps(self, mark: Mark, stop: int, is_last: bool) -> Steps[Mark]:
        stretch = self._expand(mark, stop)
        cuts = self._cut(stretch, self.rules.shape, self.rules.last_batch if is_last else "pad", is_sorted=False)
        if not is_last:
            cuts = cuts[:-2]  # These depend on what follows, so the next stretch cuts them again.
        ends = cuts[:, -1]
        positions, parts = np.append(stretch.positions, stop)[ends], np.append(stretch.rows[:, PART], 0)[ends]
        return Steps(
            *self._deal(stretch.rows, cuts),
            lambda step: Mark(positions.item(step), parts.item(step), mark.rows + ends.item(step)),
        )

    def _sorted_steps(self, mark: Mark, stop: int, is_last: bool) -> Steps[Mark]:
        """Sort the stretch by length, cut it into steps, and shuffle those."""
        rules, shape = self.rules, self.rules.shape
        if mark.end:
            end = mark.end
            stretch = self._expand(mark, end[0] + bool(end[1]))
            stretch = stretch[
                : len(stretch.rows) - int((stretch.rows[stretch.positions == end[0], PART] >= end[1]).sum())
            ]
        else:
            stretch, end = self._expand(mark, stop), (stop, 0)
            if rules.global_batch and (not is_last or rules.last_batch == "drop"):
                whole = len(stretch.rows) - len(stretch.rows) % rules.global_batch
                if whole < len(stretch.rows):
                    end = stretch.positions.item(whole), stretch.rows.item(whole, PART)
                stretch = stretch[:whole]

        # Steps that were taken with another shape are cut as they were then, and what they left is cut afresh.
        current = (shape.world_size, shape.batch_size, shape.max_tokens)
        earlier, done = mark.taken, 0
        if earlier and earlier[-1][:3] == current:
            earlier, done = earlier[:-1], earlier[-1].steps
        left = np.arange(len(stretch.rows))
        for number, progress in enumerate(earlier):
            order, cuts = self._sort(stretch, left, Shape(*progress[:3]), derive(mark.position, number))
            left = np.sort(order[ranges(cuts[progress.steps :, 0], _sizes(cuts[progress.steps :]))])
        order, cuts = self._sort(stretch, left, shape, derive(mark.position, len(earlier)))

        cuts = cuts[done:]
        edges, chosen = offsets(sizes := _sizes(cuts)), order[ranges(cuts[:, 0], sizes)]
        if not rules.whole_pages:  # Puts a page's pairs side by side again.
            apart = np.arange(len(sizes)).repeat(sizes) * len(stretch.rows)
            chosen = np.sort(chosen + apart) - apart

        def after(step: int) -> Mark:
            rows, taken = mark.rows + edges.item(step + 1), (*earlier, Progress(*current, done + step + 1))
            return Mark(*end, rows) if step + 1 == len(sizes) else Mark(mark.position, mark.offset, rows, end, taken)

        return Steps(*self._deal(stretch.rows[chosen], cuts - cuts[:, :1] + edges[:-1, None]), after)

    def _sort(self, stretch: _Stretch, left: Array, shape: Shape, key: int) -> tuple[Array, Array]:
        if not len(left):
            return left, np.empty((0, 2), np.int64)
        assert stretch.widths is not None
        lengths = stretch.widths[left].sum(axis=1)
        if self.rules.whole_pages:
            pages = self._page_edges(stretch.rows[left])
            lengths = np.repeat(np.maximum.reduceat(lengths, pages[:-1]), np.diff(pages))
        order = left[np.argsort(-lengths, kind="stable")]
        cuts = self._cut(stretch[order], shape, "short", is_sorted=True)
        return order, cuts[permutation(len(cuts), derive(self.rules.seed, self.name, key))]

    def _page_edges(self, rows: Array) -> Array:
        return np.append(np.flatnonzero(rows[:, PART] == 0), len(rows))

    def _cut(self, stretch: _Stretch, shape: Shape, last_batch: LastBatch, *, is_sorted: bool) -> Array:
        """[steps, 2]: where each step starts and stops. With whole pages, the edges of every rank's batch."""
        num_rows, ranks, widths = len(stretch.rows), shape.world_size, stretch.widths
        if self.rules.whole_pages:
            pages = self._page_edges(stretch.rows)
            edges = fill(np.diff(pages), None if widths is None else np.maximum.reduceat(widths, pages[:-1]), shape, 1)
            steps = [edges[at : at + ranks + 1] for at in range(0, len(edges) - 1, ranks)]
            last = steps.pop()
            if last_batch != "drop" or last[-1] - last[0] >= ranks * (shape.batch_size or 0):
                steps.append(split_bins(last, pages, ranks))
            return np.array(steps, np.int64).reshape(-1, ranks + 1)
        if shape.batch_size is not None:
            edges = even_steps(num_rows, ranks * shape.batch_size, last_batch)
        else:
            edges = fill(np.ones(num_rows, np.int64), widths, shape, ranks)
            # Only when the rows get shorter can the last step take some of the one before within its budget.
            edges = share_tail(edges) if is_sorted else edges
        return np.array(edges).repeat(2)[1:-1].reshape(-1, 2)

    def _deal(self, rows: Array, cuts: Array) -> tuple[Array, Array]:
        """This rank's rows and their edges, for steps that lie end to end from the first row on."""
        rules, sizes = self.rules, _sizes(cuts)
        rank, world_size, rows = rules.rank, rules.shape.world_size, rows[: sizes.sum()]
        if world_size == 1 or not len(cuts):
            return rows, offsets(sizes)
        if rules.whole_pages:
            counts = cuts[:, rank + 1] - cuts[:, rank]
            return rows.take(ranges(cuts[:, rank], counts), axis=0), offsets(counts)
        firsts, counts = rank_share(sizes, rank, world_size)
        mine = ranges(cuts[:, 0] + firsts, counts)
        if rules.rank_keys:
            step_of_row = np.arange(len(cuts), dtype=np.min_scalar_type(len(cuts))).repeat(sizes)
            mine = np.lexsort((rules.rank_keys(rows[:, SOURCE], rows[:, DRAW]), step_of_row))[mine]
        return rows.take(mine, axis=0), offsets(counts)


def _sizes(cuts: Array) -> Array:
    sizes: Array = cuts[:, -1] - cuts[:, 0]
    return sizes
