"""A job is a list of units. This runs them here or on other machines, keeps what is finished, and publishes it."""

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
import xxhash
from msgspec.structs import replace

from wdsgen.executors import InThisThread, open_executor
from wdsgen.output.destination import Destination, open_destination
from wdsgen.output.publication import Publication, publishing
from wdsgen.output.shards import ShardWriters
from wdsgen.progress import progress_bar
from wdsgen.settings import RunSettings
from wdsgen.tokenizing.threads import no_library_threads
from wdsload import __version__
from wdsload.errors import WdsError
from wdsload.format.manifest import Compression, Shard, Task
from wdsload.storage import Location
from wdsload.threads import available_cores

THREADS_PER_PROCESS = 4
"""Reading and packing hold the GIL, so one process keeps only a few tokenizing threads busy."""


class UnitResult(msgspec.Struct):
    shards: list[Shard] = []
    num_records: int = 0
    highest_id: int = 0
    counts: dict[str, int] = {}
    bad_records: list[str] = []


@dataclass(frozen=True)
class Bench:
    """What a unit works with."""

    writers: ShardWriters
    pool: Executor
    threads: int
    advance: Callable[[int], None]


class Work(Protocol):
    """One unit's work. It must survive pickling to run in another process."""

    @property
    def number(self) -> int: ...

    @property
    def size(self) -> int:
        """How far it moves the progress bar."""

    def __call__(self, bench: Bench) -> UnitResult: ...


@dataclass(frozen=True)
class Job:
    units: Sequence[Work]
    compression: Compression
    shard_bytes: int
    progress_unit: str
    stays_here: bool = False
    """Whether its units hold something that cannot go to another process, such as a pipe or a model."""


def job_id(*parts: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr((__version__, *parts)).encode())


def part_name(index: int, count: int) -> str:
    return f"part-{index:05d}-of-{count:05d}"


def open_output(output: Location, run: RunSettings) -> contextlib.AbstractContextManager[Publication]:
    """A task writes a folder of its own inside the output, so all tasks can be given the same one."""
    location = f"{os.fspath(output).rstrip('/')}/{part_name(*run.task)}" if run.task else output
    return publishing(open_destination(location, run.access()), overwrite=run.overwrite, append=run.append)


def task_of(job: str, run: RunSettings) -> Task | None:
    return run.task and Task(job=job, index=run.task[0], count=run.task[1])


def run_job(job: Job, publication: Publication, run: RunSettings) -> tuple[UnitResult, int]:
    """The results of this task's units, joined in order, and how many of them an earlier run had finished."""
    index, count = run.task or (0, 1)
    units = job.units[-(-len(job.units) * index // count) : -(-len(job.units) * (index + 1) // count)]
    destination, folder = publication.destination, publication.folder
    results = _finished(destination, folder)
    num_kept, left = len(results), [unit for unit in units if unit.number not in results]
    total = sum(unit.size for unit in units)
    with progress_bar(total, total - sum(unit.size for unit in left), job.progress_unit, run.progress) as advance:
        workers = run.workers or available_cores()
        processes = max(1, min(len(left), -(-workers // THREADS_PER_PROCESS)))
        do = functools.partial(_run_unit, destination, folder, job.compression, job.shard_bytes)
        if job.stays_here or not (run.executor or run.scheduler or processes > 1):
            results.update({unit.number: do(unit, workers, advance) for unit in left})
        else:
            threads = run.workers or 1 if run.executor or run.scheduler else -(-workers // processes)
            with open_executor(run, processes) as executor:
                results.update(_run_elsewhere(executor, functools.partial(do, threads=threads), left, advance))
    return _joined([results[unit.number] for unit in units]), num_kept


def _finished(destination: Destination, folder: str) -> dict[int, UnitResult]:
    sizes, results = destination.sizes(folder), {}
    for name in sizes:
        if name.endswith(".done"):
            result = msgspec.json.decode(destination.read(f"{folder}/{name}") or b"", type=UnitResult)
            if all(sizes.get(shard.path.rpartition("/")[2]) == shard.size_bytes for shard in result.shards):
                results[int(name.removesuffix(".done"))] = result
    return results


def _run_unit(
    destination: Destination,
    folder: str,
    compression: Compression,
    shard_bytes: int,
    unit: Work,
    threads: int,
    advance: Callable[[int], None] = lambda _: None,
) -> UnitResult:
    """Doing a unit twice, even at once, is harmless: both runs put the same bytes under the same names."""
    pool = ThreadPoolExecutor(threads, "wdsgen") if threads > 1 else InThisThread()
    try:
        writers = ShardWriters(destination, f"{folder}/{unit.number}", compression, shard_bytes, pool, 2 * threads)
        with no_library_threads():
            result = unit(Bench(writers, pool, threads, advance))
        result.shards = writers.finish()
    finally:
        pool.shutdown(cancel_futures=True)
    destination.write(f"{folder}/{unit.number}.done", msgspec.json.encode(result))
    return result


def _run_elsewhere(
    executor: Executor, do: Callable[[Work], UnitResult], units: Sequence[Work], advance: Callable[[int], None]
) -> dict[int, UnitResult]:
    futures = {executor.submit(do, unit): unit for unit in units}
    results = {}
    try:
        for future in as_completed(futures):
            results[futures[future].number] = future.result()
            advance(futures[future].size)
    except Exception as error:
        if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
            raise WdsError(
                "A worker died, perhaps for lack of memory. Run the command again: finished work is kept."
            ) from error
        raise
    finally:
        for future in futures:
            future.cancel()
    return results


def _joined(results: Sequence[UnitResult]) -> UnitResult:
    whole, counts = UnitResult(), Counter[str]()
    for result in results:
        whole.shards += [replace(shard, first_record=shard.first_record + whole.num_records) for shard in result.shards]
        whole.num_records += result.num_records
        whole.highest_id = max(whole.highest_id, result.highest_id)
        whole.bad_records += result.bad_records
        counts.update(result.counts)
    whole.counts = dict(counts)
    return whole
