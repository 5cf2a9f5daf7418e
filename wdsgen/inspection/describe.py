"""`wdsgen info`: what a dataset holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from wdsgen.inspection.opening import opened
from wdsgen.inspection.terminal import printable, table
from wdsgen.inspection.totals import counts_lines, grouped, teacher_loss, totals, totals_table
from wdsload.arrays import Array
from wdsload.format.dataset import Dataset
from wdsload.format.manifest import Manifest, Shard
from wdsload.order.shares import SourceSize, alpha_shares, describe_shares
from wdsload.storage import Location

MAX_SHARDS_MEASURED = 64
_BAR_WIDTH = 40


def info(
    dataset: Location,
    *,
    alpha: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float | None = None,
) -> dict[str, Any]:
    """A dataset's content, sizes and length histograms as plain data. With `alpha`, also that mixture's shares."""
    with opened(dataset, storage_options, timeout) as found:
        return facts_of(found, alpha)


def facts_of(dataset: Dataset, alpha: float | None) -> dict[str, Any]:
    manifest, splits = dataset.manifest, dict[str, Any]()
    for (split, language), shards in grouped(manifest).items():
        splits.setdefault(split, {"languages": {}})["languages"][language or "default"] = totals(shards)
    for split, facts in splits.items():
        facts.update(totals(shard for shard in manifest.shards if shard.split == split))
    return {
        "format_version": manifest.version,
        "fingerprint": manifest.fingerprint,
        **msgspec.to_builtins(msgspec.structs.asdict(manifest.content)),
        **totals(manifest.shards),
        "splits": splits,
        "counts": manifest.counts,
        "teacher_loss": teacher_loss(manifest),
        "lengths": length_histograms(dataset),
        "mixture": None if alpha is None else mixture(manifest, alpha),
    }


def info_text(dataset: Dataset, alpha: float | None) -> str:
    manifest, facts = dataset.manifest, facts_of(dataset, alpha)
    lines = [dataset.store.describe(), "", *table(content_rows(manifest)), "", *table(totals_table(manifest)), ""]
    lines += counts_lines(manifest)
    for name, histogram in facts["lengths"].items():
        most = max(count for _, _, count in histogram["bins"])
        bars = [[bin_name(low, high), f"{count:,}"] for low, high, count in histogram["bins"]]
        lines += ["", histogram_title(name, histogram)]
        for line, (_, _, count) in zip(table(bars, 0), histogram["bins"], strict=True):
            lines.append(f"  {line}  {'#' * -(-count * _BAR_WIDTH // most)}".rstrip())
    if alpha is not None:
        rows = [[name, f"{row['share']:.3%}", f"{row['repeats']:.2f}"] for name, row in facts["mixture"].items()]
        lines += ["", f"Mixture at alpha {alpha:g}", *table([["source", "share", "repeats per epoch"], *rows], 1)]
    return "\n".join(map(printable, lines)).replace("\n\n\n", "\n\n").rstrip()


def content_rows(manifest: Manifest) -> list[list[str]]:
    content, teacher = manifest.content, manifest.content.teacher
    forms = {"top_k": "top {}", "draws": "{} draws", "dense": "all {} logits"}
    rows = {
        "kind": content.kind,
        "window": content.seq_len and f"{content.seq_len} + 1 tokens, stride {content.stride}, {content.pack}",
        "tokenizer": content.tokenizer and content.tokenizer.name,
        "vocabulary": content.vocab_size and f"{content.vocab_size:,} ids, {content.dtype}",
        "end, pad id": content.eos_id is not None and f"{content.eos_id}, {content.pad_id}",
        "prefixes": (content.question_prefix or content.answer_prefix)
        and f"{content.question_prefix!r}, {content.answer_prefix!r}",
        "teacher": teacher and f"{teacher.name}, {forms[teacher.form].format(teacher.width)}",
        "temperatures": teacher and ", ".join(f"{value:g}" for value in teacher.temperatures),
        "compression": content.compression,
        "fingerprint": manifest.fingerprint,
    }
    return [[name, str(value)] for name, value in rows.items() if value]


def mixture(manifest: Manifest, alpha: float) -> dict[str, dict[str, float]]:
    """For the training split, or else the first."""
    sizes, is_qa = [], manifest.content.kind == "qa"
    for (split, language), shards in grouped(manifest).items():
        if split == manifest.shards[0].split:
            total = totals(shards)
            sizes.append(
                SourceSize.of(
                    language or "default", total["num_samples"], total["num_rows"], total["num_tokens"], is_qa
                )
            )
    return (
        describe_shares(sizes, alpha_shares(np.array([size.alpha_size for size in sizes], float), alpha))
        if sizes
        else {}
    )


def length_histograms(dataset: Dataset) -> dict[str, dict[str, Any]]:
    """From the indexes of up to MAX_SHARDS_MEASURED shards, spread over the dataset."""
    every = dataset.manifest.shards
    shards = every[:: max(1, -(-len(every) // MAX_SHARDS_MEASURED))]
    if dataset.content.kind == "foreign" or not shards:
        return {}
    columns = {f"tokens in a {dataset.content.kind[:-1]}": "length"}
    if dataset.content.kind == "qa":
        sides = {"tokens in a question": "row_question_length", "tokens in an answer": "row_answer_length"}
        columns = {"pairs in a page": "num_rows", **(sides if dataset.content.dtype else {})}
    return {
        name: {**_histogram(dataset, shards, column), "is_sampled": len(shards) < len(every)}
        for name, column in columns.items()
    }


def histogram_title(name: str, histogram: Mapping[str, Any]) -> str:
    sampled = ", in a sample of the shards" if histogram["is_sampled"] else ""
    figures = "mean {mean:,.1f}, median {median:,}, most {max:,}".format_map(histogram)
    return f"{name.capitalize()}: {figures}{sampled}"


def bin_name(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,}-{high:,}"


def _histogram(dataset: Dataset, shards: Sequence[Shard], column: str) -> dict[str, Any]:
    counts: Array = np.zeros(1, np.int64)
    for shard in shards:
        lengths = dataset.sample_lengths(shard) if column == "length" else dataset.column(shard, column)
        more = np.bincount(lengths.clip(0).astype(np.int64).clip(0, 1 << 25), minlength=len(counts))
        more[: len(counts)] += counts
        counts = more
    lowest, highest = int(counts.nonzero()[0][0]), len(counts) - 1
    tops = sorted({min(highest, 1 << power) for power in range(max(0, lowest - 1).bit_length(), 27)})
    bins = [
        [low, high, int(counts[low : high + 1].sum())]
        for low, high in zip([lowest, *(top + 1 for top in tops)], tops, strict=False)
    ]
    mean, median = (
        float(counts @ np.arange(len(counts)) / counts.sum()),
        int(counts.cumsum().searchsorted(counts.sum() / 2)),
    )
    return {"mean": mean, "median": median, "max": highest, "bins": bins}
