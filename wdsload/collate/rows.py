"""What a collator takes and gives.

A collator takes a bundle: the rows of several steps. It measures them all at once, and then cuts each step's batch
with a few array operations.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from wdsload.arrays import Array, offsets, ranges

SOURCE_ID, SAMPLE_ID, PART, SHARD, SAMPLE = range(FIELDS := 5)
"""The facts about a row. PART is the piece of a window, its random offset, or the pair of a page."""

SHEET_TOKENS = 1 << 17
"""Small batches are cut several at a time, since each cut hands the GIL over, but few enough to stay in cache."""

Batch = dict[str, Any]
Maker = Callable[[Array], Any]
"""Turns an array into a tensor."""


class Listed(NamedTuple):
    """Decoded samples, and each row's place among them. Rows may share one, as the pairs of a page do."""

    samples: Sequence[Any]
    of_row: Array


class Rows(NamedTuple):
    samples: Any
    """`Listed` or `Spans`."""
    facts: Array
    """[FIELDS, rows]"""
    edges: list[int]
    """Step `i` has the rows `edges[i]:edges[i + 1]`."""


class Seats:
    """The rows of a bundle's batches: each step's own, and then fillers up to `least_rows`."""

    def __init__(self, edges: list[int], least_rows: int) -> None:
        counts = np.diff(edges)
        self.sizes: Array = np.maximum(counts, least_rows)
        self._starts = starts = offsets(self.sizes)
        self._taken = None if starts[-1] == edges[-1] else ranges(starts[:-1], counts)
        self.edges: list[int] = edges if self._taken is None else starts.tolist()

    def spread(self, values: Array, filler: Any = 0) -> Array:
        """From a value for each row to one for each seat. With no fillers, that is the same array."""
        if self._taken is None:
            return values
        result = np.full((self.edges[-1], *values.shape[1:]), filler, values.dtype)
        result[self._taken] = values
        return result

    def largest(self, values: Array) -> Array:
        """From a value for each seat to the largest of each step. That of an empty step means nothing."""
        most: Array = np.maximum.reduceat(np.append(values, 0), self._starts[:-1])
        return most

    def steps_per_sheet(self, widths: Array) -> int:
        return max(1, SHEET_TOKENS // max(1, int(self.sizes.max() * widths.max())))

    def row_keys(self, facts: Array, names: Collection[str]) -> dict[str, Array]:
        """The keys of a batch that have one value for each seat."""
        columns = {
            "sample_mask": (np.ones(facts.shape[1], bool), False),
            "source_id": (facts[SOURCE_ID], 0),
            "sample_id": (facts[SAMPLE_ID], -1),
        }
        return {name: self.spread(*column).copy() for name, column in columns.items() if name in names}


@dataclass
class Tally:
    """What a bundle holds, for the loader's statistics. Each array has a value for each seat."""

    edges: list[int]
    source_ids: Array
    """-1 on fillers."""
    num_tokens: Array
    """Real tokens of input."""
    num_slots: Array
    """Real and padded tokens."""
    tokens_cut: Array
    without_targets: list[int] = field(default_factory=list)
    """Seats, noted as their batches are cut."""
    steps_counted: int = 0


class Bundle(Protocol):
    tally: Tally

    def batches(self, make: Maker) -> Iterator[Batch]:
        """The batch, or the single sample, of each step that has seats."""


Collator = Callable[[Rows], Bundle]
