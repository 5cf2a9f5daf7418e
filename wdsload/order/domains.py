"""`single_domain`: one page of each domain in each pass, taking turns."""

import numpy as np

from wdsload.arrays import Array
from wdsload.order.permutation import derive, hashes


class DomainTurns:
    def __init__(self, domains: Array, seed: int) -> None:
        """`domains` holds a hash for each page. A page with 0 has no domain, and is taken in every pass."""
        self._pages = np.argsort(domains, kind="stable")
        ordered = domains[self._pages]
        self._starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]) | (ordered == 0))
        self._counts = np.diff(self._starts, append=len(domains))
        self._first_turns = (hashes(ordered[self._starts], derive(seed, "domains")) >> np.uint64(2)).astype(np.int64)

    def __len__(self) -> int:
        return len(self._starts)

    def __call__(self, number: int) -> Array:
        """The pages of pass `number`."""
        pages: Array = self._pages[self._starts + (self._first_turns + number) % self._counts]
        return pages

    def mean(self, values: Array) -> float:
        """The long-run mean of a value for each page, over the pages that are taken."""
        return float((np.add.reduceat(values[self._pages].astype(float), self._starts) / self._counts).mean())
