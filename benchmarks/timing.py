"""Timing contenders side by side: each run in a fresh fork, taking turns, and the median of the rounds."""

import contextlib
import json
import os
import resource
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

OURS = "wdskit"


@dataclass
class Row:
    """`contenders` maps names to functions that yield amounts of work. A name in brackets is a limit, not a peer."""

    name: str
    unit: str
    contenders: dict[str, Callable]
    prepare: list[Callable] = field(default_factory=list)
    before_each: Callable = tuple
    most_seconds: float = 1.5
    rounds: int | None = None
    warm_up: bool = True

    @property
    def peers(self):
        return [name for name in self.contenders if not name.startswith((OURS, "("))]


def in_fork(function):
    """The result of `function`, by way of JSON. Whatever it started ends with it."""
    reading, writing = os.pipe()
    sys.stdout.flush()
    if not (pid := os.fork()):
        os.setpgid(0, 0)
        os.dup2(2, 1)
        try:
            result = function()
        except BaseException:
            traceback.print_exc()
            result = {"failed": True}
        os.write(writing, json.dumps(result).encode() + b"\n")
        os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        result = json.loads(pipe.readline())
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    if result == {"failed": True}:
        raise RuntimeError("A contender failed; its traceback is above.")
    return result


def cpu_seconds():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def rate(contender, most_seconds, warm_up=True, before=tuple):
    """Work for each second and for each CPU-second, from opening the data on. A slow contender is cut short."""
    if warm_up:  # A fork's first touch of each page is slow, and so are the imports that a tool leaves for later.
        rate(contender, 0.15, warm_up=False)
        before()
    total, started, cpu = 0, time.perf_counter(), cpu_seconds()
    amounts = iter(contender())
    for amount in amounts:
        total += amount
        if time.perf_counter() - started > most_seconds:
            break
    seconds = time.perf_counter() - started
    del amounts  # Ends any workers, whose time counts only then.
    return total / seconds, total / (cpu_seconds() - cpu)


def measure(row, rounds):
    """For each contender, its two rates in each round."""
    for prepare in row.prepare:
        in_fork(lambda prepare=prepare: bool(prepare()))
    runs = {name: [] for name in row.contenders}
    for _ in range(row.rounds or rounds):
        for name, contender in row.contenders.items():
            for tries_left in range(0 if name.startswith(OURS) else 3, -1, -1):  # Some peers have races.
                row.before_each()
                try:
                    runs[name].append(in_fork(partial(rate, contender, row.most_seconds, row.warm_up, row.before_each)))
                    break
                except RuntimeError:
                    if not tries_left:
                        raise
    return runs


def medians(runs):
    return {name: [statistics.median(column) for column in zip(*rates, strict=True)] for name, rates in runs.items()}


def print_header(columns="unit | wdskit | fastest peer | ratio | per CPU-second | others, and (limits)"):
    print(f"| row | {columns} |\n" + "|---" * (columns.count("|") + 2) + "|")


def line(row, rates):
    """The slowest of our own entries, against the fastest peer."""
    ours = min(rate for name, rate in rates.items() if name.startswith(OURS))
    others = sorted(((rate, name) for name, rate in rates.items() if not name.startswith(OURS)), reverse=True)
    best = next(((rate, name) for rate, name in others if name in row.peers), None)
    versus = (
        [f"{best[1]} {best[0][0]:.3g}", *(f"{a / b:.1f}x" for a, b in zip(ours, best[0], strict=True))]
        if best
        else [""] * 3
    )
    rest = "; ".join(f"{name} {rate[0]:.4g}" for rate, name in others if not best or name != best[1])
    return f"| {' | '.join([row.name, row.unit, f'{ours[0]:.4g}', *versus, rest])} |"
