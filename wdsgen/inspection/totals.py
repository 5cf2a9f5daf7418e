"""What a manifest's shards add up to, for each split and language."""

from collections.abc import Iterable
from typing import Any

from wdsgen.inspection.terminal import size_text
from wdsload.format.manifest import Manifest, Shard

SAMPLE_NAMES = {"windows": "windows", "documents": "documents", "qa": "pages", "foreign": "samples"}
TEACHER_LOSS = "teacher loss in millinats"
TEACHER_TARGETS = "teacher targets"


def grouped(manifest: Manifest) -> dict[tuple[str, str | None], list[Shard]]:
    groups: dict[tuple[str, str | None], list[Shard]] = {}
    for shard in manifest.shards:
        groups.setdefault((shard.split, shard.language), []).append(shard)
    return groups


def totals(shards: Iterable[Shard]) -> dict[str, Any]:
    shards = list(shards)
    names = ("num_samples", "num_rows", "num_tokens", "size_bytes")
    return {"num_shards": len(shards), **{name: sum(getattr(shard, name) for shard in shards) for name in names}}


def totals_table(manifest: Manifest) -> list[list[str]]:
    content = manifest.content
    columns = {
        SAMPLE_NAMES[content.kind]: "num_samples",
        **({"pairs": "num_rows"} if content.kind == "qa" else {}),
        **({"tokens": "num_tokens"} if content.dtype else {}),
        "shards": "num_shards",
    }
    rows = [["split", "language", *columns, "size"]]
    for (split, language), shards in grouped(manifest).items():
        total = totals(shards)
        rows.append(
            [split, language or "-", *(f"{total[name]:,}" for name in columns.values()), size_text(total["size_bytes"])]
        )
    return rows


def teacher_loss(manifest: Manifest) -> float | None:
    num_targets = manifest.counts.get(TEACHER_TARGETS)
    return manifest.counts.get(TEACHER_LOSS, 0) / 1000 / num_targets if num_targets else None


def counts_lines(manifest: Manifest) -> list[str]:
    lines = [
        f"{name.capitalize()}: {count:,.0f}"
        for name, count in manifest.counts.items()
        if not name.startswith("teacher")
    ]
    if (loss := teacher_loss(manifest)) is not None:
        lines.append(f"Teacher's loss on the next token: {loss:.3f}")
    return lines
