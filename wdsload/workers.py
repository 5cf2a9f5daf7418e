"""What a loader needs to run inside the worker processes of a `DataLoader`."""

import contextlib
import fcntl
import multiprocessing.context
import multiprocessing.reduction
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

_MAX_OPEN_LOOPS = 8


class Worker(NamedTuple):
    id: int
    count: int  # type: ignore[assignment]
    team: int
    """The same for all workers that one `DataLoader` iterator started."""


def current_worker() -> Worker | None:
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if data else None
    return Worker(info.id, info.num_workers, info.seed - info.id) if info else None


def is_spawning() -> bool:
    """Whether this pickle is on its way to a new child process."""
    return multiprocessing.context.get_spawning_popen() is not None


class Board:
    """A note that a process and its workers can all read and write.

    Each worker has its own copy of the loader, so this is how `set_epoch` reaches persistent workers, and how one
    epoch's workers tell the next that it is used up. It lives in a file with no name, so nothing is left behind.
    """

    def __init__(self, inherited: Any = None) -> None:
        if inherited is None:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
        else:
            self._descriptor = inherited.detach()
        self._closer = weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        """A child process shares the board. Any other copy gets a blank one."""
        return Board, ((multiprocessing.reduction.DupFd(self._descriptor),) if is_spawning() else ())

    @contextlib.contextmanager
    def editing(self) -> Iterator[dict[str, Any]]:
        if not self._closer.alive:  # A loop that is collected along with its loader ends after the file is closed.
            yield {}
            return
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            before = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
            note = msgspec.json.decode(before or b"{}")
            yield note
            # One write, never shorter than the last, so a worker that is killed cannot leave half a note.
            if (after := msgspec.json.encode(note).ljust(len(before))) != before:
                os.pwrite(self._descriptor, after, 0)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


def join_loop(note: dict[str, Any], worker: Worker, number: int, begin: Callable[[], Any]) -> Any:
    """The start of a team's `number`-th loop. The first worker to ask calls `begin`, and the rest get its answer."""
    loops = note.setdefault("loops", [])
    name = [worker.team, worker.count, number]
    loop = next((loop for loop in reversed(loops) if loop["name"] == name and worker.id not in loop["joined"]), None)
    if loop is None:
        loops.append(loop := {"name": name, "joined": [], "start": begin()})
    loop["joined"].append(worker.id)
    note["loops"] = [loop for loop in loops if len(loop["joined"]) < loop["name"][1]][-_MAX_OPEN_LOOPS:]
    return loop["start"]
