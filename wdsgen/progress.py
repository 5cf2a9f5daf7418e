"""A progress bar on standard error. In a log file it prints every ten seconds."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def progress_bar(total: int, done: int, unit: str, shown: bool) -> Iterator[Callable[[int], Any]]:
    if not shown:
        yield lambda _: None
        return
    from tqdm import tqdm

    interval_s = 0.2 if sys.stderr.isatty() else 10
    with tqdm(total=total or None, initial=done, unit=unit, unit_scale=True, mininterval=interval_s, miniters=1) as bar:
        yield lambda count: bar.update(min(count, total - bar.n) if total else count)
        bar.update(max(0, total - bar.n))
