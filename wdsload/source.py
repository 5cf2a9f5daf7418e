"""The first stage of a loader: it runs loops, and keeps the bookmark at what the caller has been handed."""

import atexit
import contextlib
import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from wdsload.batches import Delivery, deliver
from wdsload.bookmark import Bookmark
from wdsload.collate.rows import Batch
from wdsload.errors import NoLengthError, OptionError, StateError
from wdsload.order.plan import Cursor, Plan
from wdsload.order.steps import Steps
from wdsload.parcels import Parcel
from wdsload.planner import Planner
from wdsload.ranks import Rank, current_rank
from wdsload.resharding import refuse_second_split
from wdsload.stats import Stats
from wdsload.workers import current_worker, is_spawning

Stages = Callable[[Iterator[Batch]], Iterator[Any]]

_LOOPS: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
_LOOP_NUMBERS = itertools.count(1)


@atexit.register
def _close_loops() -> None:
    """An iterator that is kept to the end of a program must be closed while its modules still exist."""
    for loop in list(_LOOPS):
        with contextlib.suppress(ValueError):  # Another thread is in it.
            loop.close()


class BatchSource:
    """Copies of a pipeline, as `map` and `compose` make them, share one of these."""

    def __init__(self, planner: Planner) -> None:
        self.planner, self.options = planner, planner.catalog.options
        self.bookmark = Bookmark(planner)
        self.stats = Stats(planner.catalog.source_names, planner.catalog.access.traffic)
        self._rank = None if self.options.rank is None else Rank(self.options.rank, self.options.world_size or 1)
        self._running: object | None = None
        self._restores = 0
        self._length: tuple[Any, int] = (None, 0)

    def __getstate__(self) -> dict[str, Any]:
        self.bookmark.refresh()
        refuse_second_split(self.rank.world_size)
        # A spawned worker cannot ask torch.distributed for the rank.
        return {**vars(self), "_running": None, "_rank": self.rank if is_spawning() else self._rank}

    @property
    def rank(self) -> Rank:
        """Looked up at each use, since a loader may be built before `init_process_group`."""
        return self._rank or current_rank()

    @property
    def cursor(self) -> Cursor:
        """In the running loop, or else at the start of the next."""
        self.bookmark.refresh()
        if self._running or self.bookmark.status == "lost":
            return self.bookmark.cursor
        with self._planning() as plan:
            return self.bookmark.coming(plan)

    def length(self) -> int:
        if self.options.epochs is None:
            raise NoLengthError(
                "An endless loader (epochs=None) has no len. Leave that out; steps_per_epoch sets a loop's length."
            )
        cursor, blend = self.cursor, self.bookmark.place.blend
        if self._length[0] != (key := (self.rank, cursor.epoch - cursor.loop_epochs, self._restores)):
            with self.planner.planning(blend, self.rank) as plan:
                self._length = key, plan.loop_length(cursor) - (0 if self.options.batched else plan.idle_steps(cursor))
        return self._length[1]

    def set_epoch(self, epoch: int) -> None:
        self.bookmark.refresh()
        with self._planning() as plan:
            self.bookmark.set_epoch(plan, epoch)
        self._running = None

    def state_dict(self) -> dict[str, Any]:
        self.bookmark.refresh()
        return self.bookmark.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: Collection[str]) -> None:
        self.bookmark.load_state_dict(state, allow_changes)
        self._running = None
        self._restores += 1

    def batch_at(self, step: int, epoch: int | None) -> Batch:
        self.bookmark.refresh()
        place = self.bookmark.place
        with contextlib.closing(self.planner.catalog.reconnect()) as catalog:
            plan = self.planner.plan(catalog, place.blend, self.rank)
            self._check_not_empty(plan)
            start = None if epoch is None else plan.seek(place.cursor, epoch)
            rows = plan.step_at(step, start, singles=not self.options.batched)
            steps = Steps.listed([(rows, place.cursor)])
            with deliver(self.planner, catalog, place.blend, iter([steps]), 1) as deliveries:
                ((batch, *_),) = deliveries
        assert batch is not None
        return batch

    def enter(self) -> None:
        """Call it when a loop is asked for, before the first batch: a worker must claim its loop at once."""
        refuse_second_split(self.rank.world_size)
        if worker := current_worker():
            if self.options.device is not None:
                raise OptionError("device= cannot be used in DataLoader's workers. Iterate over the loader itself.")
            self.bookmark.enter_worker_loop(self.rank, worker)

    def __call__(self) -> Iterator[Batch]:
        self.enter()
        return self.run(None, one_to_one=True)

    def run(self, stages: Stages | None, *, one_to_one: bool) -> Generator[Any, None, None]:
        """One loop through `stages`. If they give one item for each batch, a batch counts when its item comes out."""
        _LOOPS.add(loop := self._loop(stages, one_to_one))
        return loop

    def _loop(self, stages: Stages | None, one_to_one: bool) -> Generator[Any, None, None]:
        self.bookmark.refresh()
        bookmark, worker, rank, restores, token = self.bookmark, current_worker(), self.rank, self._restores, object()
        blend, stride = bookmark.place.blend, worker.count if worker else 1
        stats, note, clock = self.stats, self.stats.note, time.perf_counter

        def take_over(cursor: Cursor) -> None:
            if restores != self._restores:
                raise StateError("load_state_dict was called during this loop. Start a new loop to go on from there.")
            self._running, bookmark.status, bookmark.worker_skip = token, "used", stride - 1
            bookmark.cursor = cursor
            bookmark.publish()

        def counted(deliveries: Iterable[Delivery]) -> Iterator[Batch]:
            """Move the bookmark past each step as its batch, if it has one, is taken."""
            for batch, cursor_after, tally, step in deliveries:
                if self._running is not token:
                    take_over(cursor_after(step))
                bookmark.passed = cursor_after, step
                if batch is not None:
                    note(tally, step)
                    yield batch

        with contextlib.ExitStack() as stack:
            catalog = stack.enter_context(contextlib.closing(self.planner.catalog.reconnect()))
            plan = self.planner.plan(catalog, blend, rank)
            self._check_not_empty(plan)
            start = bookmark.coming(plan)
            steps = plan.loop(start)
            if worker:
                steps = self._own_steps(steps, bookmark.worker_skip, stride)
            stack.callback(self._leave, token)
            deliveries = stack.enter_context(deliver(self.planner, catalog, blend, steps, rank.world_size * stride))
            if stages is None:
                items = counted(deliveries)
            elif one_to_one:
                items = _through(stages, deliveries, counted)
            else:
                items = stages(counted(deliveries))
            if isinstance(items, Generator):
                stack.callback(items.close)
            asked, loop_number = clock(), next(_LOOP_NUMBERS)
            for item in items:
                stats.wait_s += clock() - asked
                yield Parcel.of(item, loop_number) if worker and type(item) is dict else item
                asked = clock()
            if self._running is None and bookmark.cursor == start and not worker:
                take_over(start)  # An empty loop uses up its epoch too.

    def _own_steps(self, planned: Iterator[Steps[Cursor]], skip: int, stride: int) -> Iterator[Steps[Cursor]]:
        """DataLoader takes one batch from each worker in turn."""
        for steps in planned:
            given = np.arange(len(steps)) if self.options.batched else np.flatnonzero(steps.sizes)
            yield steps.chosen(own := given[skip::stride])
            skip += len(own) * stride - len(given)

    def _leave(self, token: object) -> None:
        if self._running is token:
            self._running = None
            self.bookmark.refresh()
            self.bookmark.publish()

    def _planning(self) -> contextlib.AbstractContextManager[Plan]:
        return self.planner.planning(self.bookmark.place.blend, self.rank)

    def _check_not_empty(self, plan: Plan) -> None:
        if self.options.last_batch == "drop" and plan.is_empty(self.bookmark.cursor):
            raise OptionError(
                f'last_batch="drop" leaves no step: the data is smaller than one batch on each of'
                f' {self.rank.world_size} ranks. Use a smaller batch_size, or last_batch="short".'
            )


def _through(
    stages: Stages, deliveries: Iterator[Delivery], counted: Callable[[Iterable[Delivery]], Iterator[Batch]]
) -> Iterator[Any]:
    """For stages that give one item for each batch, and may fetch ahead: a step counts when its item comes out."""
    pending = deque[Delivery]()

    def batches() -> Iterator[Batch]:
        for delivery in deliveries:
            pending.append(delivery)
            if delivery[0] is not None:
                yield delivery[0]

    items, counting = stages(batches()), counted(iter(pending.popleft, None))
    with contextlib.closing(items) if isinstance(items, Generator) else contextlib.nullcontext():
        for item in items:
            next(counting)
            yield item
    deque(counted(pending), 0)
