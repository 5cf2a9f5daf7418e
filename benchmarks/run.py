"""wdskit beside its peers, as a Markdown table. `make bench` installs the peers and runs this.

Set WDSKIT_BENCH_TEXT to a JSON Lines file with a `text` field to use your own text, and WDSKIT_BENCH_DIR to choose
where the data goes (about 6 GB). Use a new folder for each text.
"""

import argparse
import contextlib
import dataclasses
import gc
import itertools
import json
import re
import statistics

import reading
import writing
from timing import OURS, line, measure, medians, print_header


def duel(row, rounds):
    """Ours against the fastest peer alone, round by round, since the machine's speed drifts less within a round.

    Where we have several entries, it is the one with the lowest median.
    """
    trial = medians(measure(row, 1))
    peer = max(row.peers, key=trial.get)
    own = [name for name in trial if name.startswith(OURS)]
    runs = measure(dataclasses.replace(row, contenders={name: row.contenders[name] for name in (*own, peer)}), rounds)
    ratios = ([a[0] / b[0] for a, b in zip(runs[name], runs[peer], strict=True)] for name in own)
    low, median, high = statistics.quantiles(min(ratios, key=statistics.median))
    return f"| {row.name} | {peer} | {median:.2f}x | {low:.2f} to {high:.2f} |"


def plot(results, path):
    import matplotlib.pyplot as plt

    rates = dict(sorted(results["windows 32 x 1024"].items(), key=lambda item: item[1]))
    rates = {name: rate[0] for name, rate in rates.items() if not name.startswith("(")}
    figure, axes = plt.subplots(figsize=(7, 2.8), layout="constrained")
    axes.bar_label(
        axes.barh(list(rates), list(rates.values()), color=["C0" if n == OURS else "0.7" for n in rates]), fmt=" %.0f"
    )
    axes.set(xlabel="million tokens per second", title="Shuffled 32 x 1024 int64 inputs and targets")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main(only, rounds, plot_path, json_path, duels):
    gc.freeze()  # Or each fork would pay for a first collection of all that the peers import.
    wanted, results = re.compile(only).search, {}
    print_header("peer | median ratio | middle half") if duels else print_header()
    with contextlib.ExitStack() as stack:
        tables = (
            reading.window_rows(),
            reading.feature_rows(),
            reading.remote_rows(stack, wanted),
            writing.command_rows(),
        )
        for row in filter(lambda row: wanted(row.name), itertools.chain(*tables)):
            if duels:
                if row.peers:
                    print(duel(row, rounds), flush=True)
                continue
            results[row.name] = medians(measure(row, rounds))
            print(line(row, results[row.name]), flush=True)
    if json_path:
        with open(json_path, "w") as file:
            json.dump(results, file, indent=1)
    if plot_path:
        plot(results, plot_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression for the names of the rows to run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--duels", action="store_true", help="for close rows: the ratio to the best peer in each round")
    parser.add_argument("--plot", dest="plot_path", help="draw the first row into this file")
    parser.add_argument("--json", dest="json_path", help="save every rate, per second and per CPU-second")
    main(**vars(parser.parse_args()))
