"""What a run wrote, for Python callers and for the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass

from wdsgen.inspection.terminal import printable, size_text, table
from wdsgen.inspection.totals import counts_lines, totals_table
from wdsload.format.manifest import Manifest

MAX_NAMES = 3
MAX_BAD_RECORDS = 20


@dataclass(frozen=True, repr=False)
class Summary:
    output: str
    manifest: Manifest
    seconds: float
    routes: Sequence[tuple[str, str]] = ()
    """Each input, and the split that its name or `--split` gave it."""
    skipped_files: Sequence[str] = ()
    bad_records: Sequence[str] = ()
    units_kept: int = 0
    """Units that a killed run had finished."""

    @property
    def counts(self) -> dict[str, int]:
        """Whatever was read, skipped, split or cut, for the whole dataset."""
        return self.manifest.counts

    def __str__(self) -> str:
        manifest = self.manifest
        size = size_text(sum(shard.size_bytes for shard in manifest.shards))
        lines = [f"Wrote {self.output}: {size} in {self.seconds:.1f} s", "", *table(totals_table(manifest)), ""]
        for split in dict.fromkeys(split for _, split in self.routes):
            lines.append(f"Read for {split}: {_some([name for name, other in self.routes if other == split])}")
        if self.skipped_files:
            lines.append(f"Not read, as they do not look like data: {_some(self.skipped_files)}")
        if self.units_kept:
            lines.append(f"Units kept from an earlier run: {self.units_kept}")
        lines += counts_lines(manifest)
        lines += [f"  {record}" for record in self.bad_records[:MAX_BAD_RECORDS]]
        if len(self.bad_records) > MAX_BAD_RECORDS:
            lines.append("  and more")
        if task := manifest.task:
            lines.append(f'This is part {task.index} of {task.count}. When all are written, run "wdsgen merge".')
        return "\n".join(map(printable, lines)).rstrip()

    __repr__ = __str__


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_NAMES:,} more" if len(names) > MAX_NAMES else ""
    return ", ".join(names[:MAX_NAMES]) + more
