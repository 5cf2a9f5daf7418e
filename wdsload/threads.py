"""Work done ahead of its consumer, in order and bounded."""

import contextlib
import gc
import itertools
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# The collector's latest phase comes last. A callback written in Python could swallow a Ctrl-C.
_GC_PHASES = OrderedDict.fromkeys(("start", "stop"))
gc.callbacks.append(_GC_PHASES.move_to_end)  # type: ignore[arg-type]


def available_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def shut_down(pool: Executor) -> None:
    """End the pool's threads, and wait for them where that is safe."""
    pool.shutdown(wait=_may_wait(), cancel_futures=True)


def wait_until_idle(pool: Executor) -> None:
    """For a pool of one thread, which this starts if need be."""
    if _may_wait():
        with contextlib.suppress(RuntimeError):  # The interpreter is ending, and has joined the thread.
            pool.submit(int).result()


def _may_wait() -> bool:
    """The garbage collector may end a loop anywhere: on one of our threads, or under a lock that they need."""
    return next(reversed(_GC_PHASES)) == "stop" and not threading.current_thread().name.startswith("wdsload")


def map_ahead(
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], depth: int
) -> Generator[Result, None, None]:
    """Like `map`, with up to `depth` calls running ahead. `Executor.map` would drain `items` first."""
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def run_ahead(pool: Executor, items: Iterator[Item], count: int, slow_s: float) -> Iterator[Item]:
    """`items`, made `count` at a time on the pool while each is used for more than `slow_s`, and else on demand.

    Beside a training step, the pool's work is hidden. Beside a quicker consumer, it would only contend for the GIL.
    """
    return itertools.chain.from_iterable(_groups_ahead(pool, items, count, slow_s))


def _groups_ahead(pool: Executor, items: Iterator[Item], count: int, slow_s: float) -> Iterator[Iterable[Item]]:
    def make(group: list[Item]) -> None:
        for item in itertools.islice(items, count):
            group.append(item)  # One by one, so that those before an error are kept.

    step_s: float | None = 0.0
    untimed = count
    while step_s is not None:
        if step_s < slow_s:
            step_s = yield from _timed(itertools.islice(items, untimed))
            untimed = min(2 * untimed, 16 * count)
            continue
        ready: list[Item] = []
        while step_s >= slow_s:
            making = pool.submit(make, coming := list[Item]())
            if ready:
                step_s = (yield from _timed(iter(ready))) or 0.0
            ready = coming
            if making.exception() or len(ready) < count:
                yield ready
                making.result()
                return
        yield ready


def _timed(items: Iterator[Item]) -> Generator[Iterable[Item], None, float | None]:
    """Returns the seconds that the consumer spent on the first item, or None if there was none."""
    if not (first := list(itertools.islice(items, 1))):
        return None
    started = time.perf_counter()
    yield first
    step_s = time.perf_counter() - started
    first.clear()
    yield items
    return step_s
