"""Work done ahead of its consumer, in order and bounded."""

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def available_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def shut_down(pool: Executor) -> None:
    """Wait for the pool's threads, unless this is one of ours: the garbage collector may end a loop from any thread."""
    pool.shutdown(wait=not threading.current_thread().name.startswith("wdsload"), cancel_futures=True)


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


def run_ahead(pool: Executor, items: Iterator[Item], count: int, slow_s: float) -> Generator[Item, None, None]:
    """`items`, made `count` at a time on the pool while each is used for more than `slow_s`, and else on demand.

    Beside a training step, the pool's work is hidden. Beside a quicker consumer, it would only contend for the GIL.
    """

    def make(group: list[Item]) -> None:
        for item in itertools.islice(items, count):
            group.append(item)  # One by one, so that those before an error are kept.

    ready: list[Item] = []
    is_slow = not slow_s
    while True:
        coming: list[Item] = []
        making = pool.submit(make, coming) if is_slow else None
        group = iter(ready) if making or ready else itertools.islice(items, count)
        if first := list(itertools.islice(group, 1)):
            started = time.perf_counter()
            yield first.pop()
            is_slow = time.perf_counter() - started >= slow_s
            yield from group
        elif not making:
            return None
        if making and (making.exception() or len(coming) < count):
            yield from coming
            return making.result()
        ready = coming
