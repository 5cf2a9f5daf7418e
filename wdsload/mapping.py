"""The `map` stage: one result for each item, in order, from this process or from workers."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsload.errors import OptionError, WdsError
from wdsload.threads import map_ahead
from wdsload.transport import dumps

_function: Callable[[Any], Any]


@dataclass(frozen=True)
class Map:
    function: Callable[[Any], Any]
    num_workers: int = 0

    def __call__(self, items: Iterator[Any]) -> Iterator[Any]:
        if not self.num_workers:
            yield from map(self.apply, items)
            return
        pool = ProcessPoolExecutor(self.num_workers, initializer=_start_worker, initargs=(self.apply,))
        try:
            pool.submit(int).result()  # Forks the workers now, before the reader has threads.
            first_seed = random.getrandbits(31)
            jobs = ((seed, dumps(item)) for seed, item in enumerate(items, first_seed))
            yield from map(pickle.loads, map_ahead(pool, _run_job, jobs, 2 * self.num_workers))
        except BrokenProcessPool as error:
            raise WdsError(
                "A worker of map() died, perhaps for lack of memory. Try num_workers=0 to see the cause."
            ) from error
        finally:
            pool.shutdown(cancel_futures=True)

    def apply(self, item: Any) -> Any:
        result = self.function(item)
        if result is None:
            raise OptionError(
                f"{self.function!r}, given to map(), returned None. Return the batch, or drop items with select()."
            )
        if isinstance(item, dict) and isinstance(result, dict) and "__key__" in item:
            result.setdefault("__key__", item["__key__"])
        return result


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function  # noqa: PLW0603
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    multiprocessing.connection.wait([parent.sentinel])
    os._exit(1)


def _run_job(job: tuple[int, bytes]) -> bytes:
    """Seeded for each item, so that random transforms neither repeat across workers nor depend on their number."""
    seed, item = job[0] % 2**32, pickle.loads(job[1])
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
    return dumps(_function(item))
