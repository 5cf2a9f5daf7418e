"""Where units run: the user's executor, a Dask cluster, or local processes."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor

from wdsgen.settings import RunSettings
from wdsload.errors import WdsError
from wdsload.extras import require


@contextlib.contextmanager
def open_executor(run: RunSettings, processes: int) -> Iterator[Executor]:
    if run.executor:
        yield run.executor
    elif run.scheduler:
        distributed = require("distributed", "dask", "--scheduler")
        try:
            client = distributed.Client(run.scheduler, set_as_default=False, timeout=10)
        except (OSError, ValueError):
            raise WdsError(f"No Dask scheduler answers at {run.scheduler}. Check the address.") from None
        with client:
            yield client.get_executor(pure=False)
    else:
        import loky  # Unlike multiprocessing, it neither forks our threads nor runs the user's script again.

        if not run.workers:  # Each process takes memory, and a container's quota may be far below its cores.
            processes = min(processes, loky.cpu_count())
        executor = loky.ProcessPoolExecutor(processes, initializer=_follow_parent, initargs=(os.getpid(),))
        try:
            yield executor
        finally:
            executor.shutdown(kill_workers=sys.exc_info()[0] is not None)


def _follow_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    atexit.register(os._exit, 0)  # The parent would wait while the tokenizer is freed piece by piece.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
