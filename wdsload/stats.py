"""Counts of what a loader has handed out."""

import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np

from wdsload.collate.rows import Tally
from wdsload.storage.store import Traffic

_FOLD_EVERY = 512
_TOTALS = ("filler_rows", "rows_cut", "tokens_cut", "rows_without_targets")


class Stats:
    """Steps are noted as they go and added up some hundreds at a time, which keeps NumPy off the path of a step."""

    def __init__(self, source_names: Sequence[str], traffic: Traffic) -> None:
        self._names, self._traffic = source_names, traffic
        self._noted: list[tuple[Tally, slice]] = []
        self._rows = np.zeros(len(source_names), np.int64)
        self._tokens = np.zeros(len(source_names), np.int64)
        self._totals: Counter[str] = Counter()
        self._has_warned = False
        self.wait_s = 0.0

    def note(self, tally: Tally, rows: slice) -> None:
        """Count one step: these rows of a tally."""
        self._noted.append((tally, rows))
        if tally.rows_without_targets and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "A row has no target left after it was cut, so it teaches nothing. Raise max_length or seq_len."
                ' loader.stats["rows_without_targets"] counts such rows.',
                stacklevel=2,
            )
        if len(self._noted) == _FOLD_EVERY:
            self._fold()

    def as_dict(self) -> dict[str, float]:
        self._fold()
        tokens, slots = int(self._tokens.sum()), self._totals["slots"]
        return {
            "steps": self._totals["steps"],
            "samples": int(self._rows.sum()),
            "tokens": tokens,
            **{f"samples/{name}": rows for name, rows in zip(self._names, self._rows.tolist(), strict=True)},
            **{f"tokens/{name}": count for name, count in zip(self._names, self._tokens.tolist(), strict=True)},
            "padding_tokens": slots - tokens,
            "padding_fraction": 1 - tokens / slots if slots else 0.0,
            **{name: self._totals[name] for name in _TOTALS},
            **vars(self._traffic),
            "wait_seconds": self.wait_s,
        }

    def _fold(self) -> None:
        noted, self._noted = self._noted, []
        self._totals["steps"] += len(noted)
        # The steps of one tally come one after another, so its last one tells how far it got.
        for tally, stop in {id(tally): (tally, rows.stop) for tally, rows in noted}.values():
            start = noted[0][1].start if tally is noted[0][0] else None
            self._add(tally, slice(start, stop))

    def _add(self, tally: Tally, rows: slice) -> None:
        sources = tally.source_ids[rows]
        counts = np.bincount(sources, minlength=len(self._names))
        self._rows += counts
        if isinstance(tally.num_tokens, int):
            self._tokens += counts * tally.num_tokens
        else:
            np.add.at(self._tokens, sources, tally.num_tokens[rows])
        self._totals["slots"] += (len(sources) + tally.filler_rows) * tally.num_slots
        if not rows.start and any(tally[3:]):
            self._totals.update(dict(zip(_TOTALS, tally[3:], strict=True)))
