"""From a position in the stream to a source and that source's draw.

Draw `k` of a source falls due at `(k + 1/2) / rate`, and the stream is all draws in order of due time.
"""

import bisect
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wdsload.arrays import Array, ramps


class Phase(NamedTuple):
    """From `position` on, when the sources have given `draws`, each gives its part `rates` of the samples."""

    position: int
    draws: Array
    rates: Array


class Mixture:
    def __init__(self, phases: Sequence[Phase]) -> None:
        self.phases = list(phases)
        self._starts = [phase.position for phase in phases]

    def then(self, schedule: Sequence[tuple[int, Array]], position: int, draws: Array) -> "Mixture":
        """This mixture up to `position`, where the sources have given `draws`, and from there on the schedule's."""
        current = [rates for start, rates in schedule if start <= position][-1]
        result = Mixture(
            [*(phase for phase in self.phases if phase.position < position), Phase(position, draws, current)]
        )
        for start, rates in schedule:
            if start > position:
                result = Mixture([*result.phases, Phase(start, result.draws_before(start), rates)])
        return result

    def draws(self, start: int, stop: int) -> tuple[Array, Array]:
        """The source and the draw of each position from `start` to `stop`."""
        at = bisect.bisect_right(self._starts, start) - 1
        if at + 1 < len(self._starts) and stop > (edge := self._starts[at + 1]):
            (sources, draws), (more_sources, more_draws) = self.draws(start, edge), self.draws(edge, stop)
            return np.append(sources, more_sources), np.append(draws, more_draws)
        phase = self.phases[at]
        first, last = start - phase.position, stop - phase.position
        if len(phase.rates) == 1:
            return np.zeros(stop - start, np.int64), np.arange(first, last) + phase.draws[0]
        skipped, sources, draws = _merge(phase.rates, first, last)
        window = slice(first - int(skipped.sum()), last - int(skipped.sum()))
        return sources[window], draws[window] + phase.draws[sources[window]]

    def draws_before(self, position: int) -> Array:
        """How many draws each source has given before `position`."""
        phase = self.phases[bisect.bisect_right(self._starts, position) - 1]
        done = position - phase.position
        skipped, sources, _ = _merge(phase.rates, done, done)
        counts: Array = phase.draws + skipped + np.bincount(sources[: done - skipped.sum()], minlength=len(skipped))
        return counts

    def due(self, source: int, draws: float) -> float:
        """The position by which a source is meant to have given so many draws."""
        phase = next((phase for phase in reversed(self.phases) if phase.draws[source] <= draws), self.phases[0])
        rate: float = phase.rates.item(source)
        return phase.position + (draws - phase.draws.item(source)) / rate if rate else math.inf


def _merge(rates: Array, first: int, last: int) -> tuple[Array, Array, Array]:
    """The draws around the places `first:last` of a phase, in order, and how many of each source precede them.

    No source is a whole draw ahead of or behind its rate, so a margin of one place for each source is enough.
    """
    margin = len(rates) + 2
    skipped = np.floor(max(0, first - margin) * rates).astype(np.int64)
    counts = np.ceil((last + margin) * rates).astype(np.int64) - skipped
    sources = np.repeat(np.arange(len(rates)), counts)
    draws = skipped[sources] + ramps(counts)
    order = np.argsort((draws + 0.5) / rates[sources], kind="stable")
    return skipped, sources[order], draws[order]
