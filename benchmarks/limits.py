"""What a rate does not show: the first batch, memory, waits beside a busy loop, slow networks, and many ranks."""

import argparse
import contextlib
import gc
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import corpus
import numpy as np
import psutil
import torch  # noqa: F401  # Imported before any clock starts, as in a training script.
from corpus import NUM_TOKENS, repeated
from timing import in_fork

import wdsgen
import wdsload

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import servers

main_windows = partial(corpus.windows, 1024, "uint16", NUM_TOKENS, "zstd")


def first_batch(data, state=None, steps=1, **options):
    """Seconds to the first batch, and the peak memory over so many steps, less three batches."""
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    loader = wdsload.load(data, **{"batch_size": 32, "epochs": None, **options})
    if state:
        loader.load_state_dict(state)
    batches = iter(loader)
    size = sum(tensor.nbytes for tensor in next(batches).values())
    seconds, peak = time.perf_counter() - started, 0
    for step in range(steps):
        next(batches)
        peak = peak if step % 50 else max(peak, psutil.Process().memory_info().rss)
    return f"{seconds:.3f} s, {(peak - before - 3 * size) / 1e6:.0f} MB"


def state_after(data, steps, **options):
    """A state deep in an epoch, made by skipping whole short epochs."""
    loader = wdsload.load(data, **{"batch_size": 32, "epochs": None, "steps_per_epoch": steps, **options})
    loader.set_epoch(1)
    return loader.state_dict()


def starts():
    times = []
    for _ in range(5):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "wdsgen", "--help"], check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - started)
    yield "wdsgen --help", f"{np.median(times):.3f} s"
    for name, data, options in (
        ("200 M tokens", main_windows(), {}),
        ("200 G tokens in 1,000 shards", repeated(1024, 195_000, 1000), {}),
        ("windows of 128", repeated(128, 1_000_000, 100), {}),
        ("windows of 32,768", repeated(32768, 6000, 100), {"batch_size": 4}),
        ("teacher, k = 64", corpus.taught(), {"batch_size": 8, "steps": 300}),
    ):
        yield f"first batch, memory: {name}", in_fork(partial(first_batch, data, **{"steps": 6000, **options}))
    data, options = repeated(4, 100_000, 100_000), {"rank": 517, "world_size": 1024, "steps_per_epoch": 200_000}
    state = in_fork(partial(state_after, data, 200_000, **options))
    yield (
        "resume: 10^10 samples, 100,000 shards, 1,024 ranks",
        in_fork(partial(first_batch, data, state, 100, **options)),
    )


def waits(data, step_s, seconds, holds_gil, **options):
    """How much slower a loop runs, and its waits for batches. Its step is pure Python, or waits as for a GPU.

    A Python step's time is held against its own CPU time, which cancels the machine's changes of speed.
    """

    def spin(count):
        started, cpu = time.perf_counter(), time.thread_time()
        if not holds_gil:
            time.sleep(step_s)
        for _ in range(count):
            pass
        return time.perf_counter() - started, time.thread_time() - cpu if holds_gil else step_s

    def stretch(steps):
        return np.divide(*np.sum(steps, axis=0))

    count = int(1e6 * step_s / min(spin(10**6)[0] for _ in range(5))) if holds_gil else 0
    alone = stretch([spin(count) for _ in range(int(1 / step_s))])
    batches, steps, pauses = iter(wdsload.load(data, 32, epochs=None, **options)), [], []
    started = time.perf_counter()
    while (asked := time.perf_counter()) < started + 1 + seconds:
        next(batches)
        pause, step = time.perf_counter() - asked, spin(count)
        if asked > started + 1:
            pauses.append(pause), steps.append(step)
    return (
        f"steps {stretch(steps) / alone - 1:+.1%}, waiting {sum(pauses) / seconds:.2%}, median wait"
        f" {1e3 * np.median(pauses):.3f} ms, 99.9th percentile {1e3 * np.quantile(pauses, 0.999):.1f} ms"
    )


def busy_loops():
    yield "a 5 ms step that holds the GIL", in_fork(partial(waits, main_windows(), 0.005, 12, True))
    yield "a 5 ms step that sleeps", in_fork(partial(waits, main_windows(), 0.005, 12, False))


def rate(data):
    started = time.perf_counter()
    tokens = sum(batch["input_ids"].numel() for batch in wdsload.load(data, 32))
    return f"{tokens / 1e6 / (time.perf_counter() - started):.0f} M tokens/s"


def slow_network():
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(servers.proxy(stack.enter_context(servers.nginx(corpus.WORK)), delay_s=0.03))
        url, large = f"{root}/{main_windows().name}", f"{root}/{repeated(1024, 195_000, 1000).name}"
        yield "30 ms: first batch, memory", in_fork(partial(first_batch, url, steps=6000))
        state = in_fork(partial(state_after, large, 3_000_000))
        resume = partial(first_batch, large, state, 6000, steps_per_epoch=3_000_000)
        yield "30 ms: resume in the middle of 200 G tokens", in_fork(resume)
        yield "30 ms: rate", in_fork(partial(rate, url))
        for name, holds_gil in (("sleeps", False), ("holds the GIL", True)):
            consumer = partial(waits, url, 32 * 1024 / 2e6, 12, holds_gil)
            yield f"30 ms: a consumer of 2 M tokens/s that {name}", in_fork(consumer)


def bytes_read(data, world_size):
    loaders = [wdsload.load(data, 32, rank=rank, world_size=world_size) for rank in range(world_size)]
    assert sum(int(batch["sample_mask"].sum()) for loader in loaders for batch in loader) == 1_000_000
    return f"{sum(loader.stats['bytes_fetched'] for loader in loaders) / wdsgen.info(data)['size_bytes']:.2f}x"


def many_ranks():
    data = repeated(1024, 100_000, 10)
    for world_size in (2, 7, 8, 64):
        yield f"bytes read by {world_size} ranks, of a million samples", in_fork(partial(bytes_read, data, world_size))
    with servers.nginx(corpus.WORK) as root:
        yield "the same by 8 ranks over HTTP", in_fork(partial(bytes_read, f"{root}/{data.name}", 8))


def padding():
    for name, data, options in (
        ("documents", corpus.documents(), {}),
        ("group_by_length", corpus.documents(), {"group_by_length": True}),
        ("best-fit", corpus.packed("best-fit"), {}),
    ):
        loader = wdsload.load(data, 32, **options)
        sum(1 for _ in loader)
        yield f"padding: {name}", f"{loader.stats['padding_fraction']:.2%}"
    for name, data in (("token", main_windows()), ("teacher position", corpus.taught())):
        facts = wdsgen.info(data)
        yield f"bytes for each {name}", f"{facts['size_bytes'] / facts['num_samples'] / 1024:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the groups to run")
    only = parser.parse_args().only
    wdsload.load, gc.freeze()  # Imports the loader.
    print("| measure | result |\n|---|---|")
    for group in (starts, busy_loops, slow_network, many_ranks, padding):
        for name, result in group() if re.search(only, group.__name__) else ():
            print(f"| {name} | {result} |", flush=True)
