"""Operations on runs of ids that are laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from wdsload.arrays import Array, offsets, ramps
from wdsload.format.tokens import Runs

_LONG_RUN = 200
"""Above this mean length, a slice for each run is quicker than an index for each token."""


@dataclass(frozen=True)
class Fragments:
    """Documents as runs of ids. The first may go on from the batch before, and the last into the next."""

    runs: Runs
    opens: Array
    closes: Array
    records: Array
    has_bounds: bool

    def select(self, chosen: Array) -> "Fragments":
        """Some of the runs, by their rising numbers."""
        if len(chosen) == len(self.opens):
            return self
        runs = take_runs(self.runs, offsets(self.runs.lengths)[chosen], self.runs.lengths[chosen])
        return Fragments(runs, self.opens[chosen], self.closes[chosen], self.records[chosen], self.has_bounds)


def id_dtype(vocab_size: int) -> Literal["uint16", "uint32"]:
    """The type that ids are stored in."""
    return "uint16" if vocab_size <= 1 << 16 else "uint32"


def take_runs(runs: Runs, starts: Array, lengths: Array) -> Runs:
    """The runs `ids[starts[i]:starts[i] + lengths[i]]`, with their flags."""
    if len(lengths) and lengths.mean() > _LONG_RUN:
        spans = list(map(slice, starts.tolist(), (starts + lengths).tolist()))
        columns = [
            None if x is None else np.concatenate([x[span] for span in spans])
            for x in (runs.ids, runs.starts, runs.targets)
        ]
    else:
        index = np.repeat(starts, lengths) + ramps(lengths)
        columns = [None if x is None else x[index] for x in (runs.ids, runs.starts, runs.targets)]
    ids, start_flags, targets = columns
    assert ids is not None
    return Runs(ids, lengths, start_flags, targets)


def join_runs(parts: Sequence[Runs]) -> Runs:
    if len(parts) == 1:
        return parts[0]
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    joined: list[Any] = [None if column[0] is None else np.concatenate(column) for column in columns]
    return Runs(*joined)


def surround(
    ids: Array, lengths: Array, opening: Sequence[int], closing: Sequence[int], opens: Array, closes: Array
) -> Runs:
    """Put special tokens before the runs that open a text, and after those that close one."""
    if not (opening or closing):
        return Runs(ids, lengths)
    total = lengths + opens * len(opening) + closes * len(closing)
    edges = offsets(total)
    result, is_text = np.empty(edges[-1], ids.dtype), np.ones(edges[-1], bool)
    for firsts, tokens in ((edges[:-1][opens], opening), (edges[1:][closes] - len(closing), closing)):
        places = firsts[:, None] + np.arange(len(tokens))
        result[places], is_text[places] = tokens, False
    result[is_text] = ids
    return Runs(result, total)
