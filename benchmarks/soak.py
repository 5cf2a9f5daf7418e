"""Read over faulty HTTP for some minutes, with resumes and server restarts, and compare each batch with the local one.

    python benchmarks/soak.py [DATASET] [--minutes 10] [--tokens-per-second 1000000]

It needs nginx and psutil. The servers run in another process, so the figures are the loader's own.
"""

import argparse
import contextlib
import gc
import json
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import wdsgen
import wdsload

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import servers

RESUME_EVERY_S = 20
RESTART_EVERY_S = 45


def serve(folder, fault_rate, pipe):
    """Sends the URL, restarts nginx now and then until it is told to stop, and sends the counts."""
    with servers.nginx(folder) as origin, servers.proxy(origin, fault_rate=fault_rate / len(servers.FAULTS)) as url:
        pipe.send(url)
        restarts = 0
        while not pipe.poll(RESTART_EVERY_S):
            origin.restart(down_s=1)
            restarts += 1
        pipe.send({"requests": url.requests, "faults": dict(url.faults), "server_restarts": restarts})


def footprint():
    gc.collect()
    process = psutil.Process()
    return {"rss_mb": process.memory_info().rss >> 20, "threads": process.num_threads(), "files": process.num_fds()}


def soak(folder, url, duration_s, tokens_per_second):
    """Memory is taken as each loop ends and after it. The first loop warms the process up."""
    options = {"batch_size": 32, "epochs": None, "tensors": "numpy"}
    generator, started, state = random.Random(0), time.monotonic(), None
    footprints, in_loops, num_batches, num_tokens = [], [], 0, 0
    with contextlib.closing(iter(wdsload.load(folder, **options))) as expected:
        while time.monotonic() - started < duration_s:
            loader = wdsload.load(url, **options)
            if state:
                loader.load_state_dict(json.loads(state))
            until = min(started + duration_s, time.monotonic() + RESUME_EVERY_S * generator.uniform(0.1, 1.9))
            with contextlib.closing(iter(loader)) as batches:
                for batch, local in zip(batches, expected, strict=False):
                    if batch.keys() != local.keys() or not all(np.array_equal(batch[k], local[k]) for k in local):
                        sys.exit(f"Batch {num_batches:,} differs from the local one.")
                    num_batches += 1
                    num_tokens += sum(batch[key].size for key in batch if key.endswith("input_ids"))
                    time.sleep(max(0, started + num_tokens / tokens_per_second - time.monotonic()))
                    if time.monotonic() >= until:
                        break
                in_loops.append(footprint()["rss_mb"])
            state = json.dumps(loader.state_dict())
            footprints.append(footprint())
    return {
        "equal_batches": num_batches,
        "tokens": num_tokens,
        "resumes": len(footprints) - 1,
        "start": footprints[0],
        "end": footprints[-1],
        "rss_mb_at_each_resume": [each["rss_mb"] for each in footprints],
        "rss_mb_in_each_loop": in_loops,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", nargs="?", help="a local dataset; by default, 32 million random tokens")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--tokens-per-second", type=float, default=1e6)
    parser.add_argument("--fault-rate", type=float, default=0.12, help="the share of requests that fail, in all ways")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.dataset or f"{scratch}/data"
        if not arguments.dataset:
            ids = np.random.default_rng(0).integers(0, 50_000, 32_000_000, np.uint16)
            wdsgen.write_tokens(ids, folder, seq_len=1024, shard_size="16MB")
            del ids
        context = multiprocessing.get_context("spawn")
        pipe, servers_end = context.Pipe()
        process = context.Process(target=serve, args=(folder, arguments.fault_rate, servers_end))
        process.start()
        servers_end.close()
        try:
            result = soak(folder, pipe.recv(), 60 * arguments.minutes, arguments.tokens_per_second)
        finally:
            with contextlib.suppress(BrokenPipeError):
                pipe.send("stop")
            process.join()
        print(json.dumps({**result, **pipe.recv()}))


if __name__ == "__main__":
    main()
