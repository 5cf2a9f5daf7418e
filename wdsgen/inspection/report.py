"""`wdsgen report`: one self-contained page about a dataset."""

import importlib.resources
import itertools
import os
from collections.abc import Mapping
from typing import Any

import jinja2
import numpy as np

from wdsgen.inspection.describe import bin_name, content_rows, histogram_title, length_histograms, mixture
from wdsgen.inspection.opening import opened
from wdsgen.inspection.samples import decoded_samples, sample_texts
from wdsgen.inspection.terminal import printable
from wdsgen.inspection.totals import counts_lines, grouped, totals_table
from wdsload.errors import StorageError
from wdsload.format import teacher
from wdsload.format.dataset import Dataset
from wdsload.format.samples import Wanted
from wdsload.storage import Location

ALPHAS = (1.0, 0.7, 0.5, 0.3)
MAX_SAMPLES = 24
MAX_SAMPLE_CHARS = 1500
COVERAGE_POSITIONS = 50_000


def report(
    dataset: Location,
    output: Location,
    *,
    alpha: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float | None = None,
) -> None:
    """Write the page to `output`. It loads nothing and runs no script."""
    with opened(dataset, storage_options, timeout) as found:
        manifest = found.manifest
        groups = list(grouped(manifest).values())[:MAX_SAMPLES]
        each = min(3, MAX_SAMPLES // max(1, len(groups)))
        alphas = sorted({*ALPHAS, *(() if alpha is None else (alpha,))}, reverse=True)
        charts = [
            (histogram_title(name, histogram), [(bin_name(low, high), count) for low, high, count in histogram["bins"]])
            for name, histogram in length_histograms(found).items()
        ]
        template = importlib.resources.files("wdsgen.inspection").joinpath("report.html").read_text("utf-8")
        page = (
            jinja2.Environment(autoescape=True, trim_blocks=True)
            .from_string(template)
            .render(
                name=os.path.basename(found.store.describe().rstrip("/")),
                content=content_rows(manifest),
                totals=totals_table(manifest),
                counts=counts_lines(manifest),
                charts=charts,
                mixtures={value: mixture(manifest, value) for value in alphas},
                coverage=_coverage(found),
                samples=[sample for shards in groups for sample in itertools.islice(sample_texts(found, shards), each)],
                max_chars=MAX_SAMPLE_CHARS,
            )
        )
    try:
        with open(output, "w", encoding="utf-8") as file:
            file.write(printable(page))
    except OSError as error:
        raise StorageError(f"{output} cannot be written: {error.strerror}. Choose another -o.") from None


def _coverage(dataset: Dataset) -> tuple[str, list[tuple[str, int]]] | None:
    """How much of the teacher's probability the stored tokens hold, over the first positions of the data."""
    info = dataset.content.teacher
    if not info or info.form == "dense":
        return None
    masses, wanted = [], Wanted(dataset.content.dtype, teacher=True)
    for _, _, _, taught in itertools.chain.from_iterable(
        decoded_samples(dataset, s, wanted) for s in dataset.manifest.shards
    ):
        order = taught["ids"].argsort(axis=1)
        ids, levels = (
            np.take_along_axis(values, order, 1).astype(np.int64)
            for values in (taught["ids"], teacher.levels(taught["steps"]))
        )
        masses.append((np.exp(-levels / info.steps_per_nat) * (np.diff(ids, axis=1, prepend=-1) > 0)).sum(axis=1))
        if sum(map(len, masses)) >= COVERAGE_POSITIONS:
            break
    mass = np.concatenate([[], *masses]).clip(0, 1)
    if not len(mass):
        return None
    counts, _ = np.histogram(mass, 10, (0, 1))
    title = f"Probability held by the stored tokens: mean {mass.mean():.1%}, over the first {len(mass):,} positions"
    return title, [(f"{10 * at}-{10 * at + 10}%", count) for at, count in enumerate(counts.tolist())]
