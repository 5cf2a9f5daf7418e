"""Counts of what a loader has handed out."""

import warnings
from collections.abc import Sequence

import numpy as np

from wdsload.collate.rows import Tally
from wdsload.storage.store import Traffic

_TOTALS = ("filler_rows", "rows_cut", "tokens_cut", "rows_without_targets")


class Stats:
    """Steps are noted as they go and added up a bundle at a time, which keeps NumPy off the path of a step."""

    def __init__(self, source_names: Sequence[str], traffic: Traffic) -> None:
        self._names, self._traffic = source_names, traffic
        self._tally: Tally | None = None
        self._last_step = self._steps = self._slots = 0
        self._rows, self._tokens = np.zeros((2, len(source_names)), np.int64)
        self._totals = np.zeros(len(_TOTALS), np.int64)
        self._has_warned = False
        self.wait_s = 0.0

    def note(self, tally: Tally, step: int) -> None:
        """Count a step of a bundle. Those before it have been noted."""
        if tally is not self._tally:
            self._fold()
        self._tally, self._last_step = tally, step
        self._steps += 1
        if tally.without_targets and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "A row has no target left after it was cut, so it teaches nothing. Raise max_length or seq_len."
                ' loader.stats["rows_without_targets"] counts such rows.',
                stacklevel=2,
            )

    def as_dict(self) -> dict[str, float]:
        self._fold()
        tokens = int(self._tokens.sum())
        return {
            "steps": self._steps,
            "samples": int(self._rows.sum()),
            "tokens": tokens,
            **{f"samples/{name}": rows for name, rows in zip(self._names, self._rows.tolist(), strict=True)},
            **{f"tokens/{name}": count for name, count in zip(self._names, self._tokens.tolist(), strict=True)},
            "padding_tokens": self._slots - tokens,
            "padding_fraction": 1 - tokens / self._slots if self._slots else 0.0,
            **dict(zip(_TOTALS, self._totals.tolist(), strict=True)),
            **vars(self._traffic),
            "wait_seconds": self.wait_s,
        }

    def _fold(self) -> None:
        if (tally := self._tally) is None:
            return
        seats = slice(tally.edges[tally.steps_counted], tally.edges[self._last_step + 1])
        tally.steps_counted = self._last_step + 1
        bins, cut = tally.source_ids[seats] + 1, tally.tokens_cut[seats]  # Fillers fall into the first bin.
        rows = np.bincount(bins, minlength=len(self._names) + 1)
        self._rows += rows[1:]
        self._tokens += np.bincount(bins, tally.num_tokens[seats], len(rows))[1:].astype(np.int64)
        self._slots += int(tally.num_slots[seats].sum())
        idle = sum(seats.start <= seat < seats.stop for seat in tally.without_targets)
        self._totals += np.array([rows[0], np.count_nonzero(cut), cut.sum(), idle])
