"""The keys that keep attention, and the loss, inside each document of a packed row."""

import functools
from typing import Any

import numpy as np

from wdsload.arrays import Array
from wdsload.collate.padding import Gaps
from wdsload.collate.rows import Batch, Seats
from wdsload.collate.spans import Spans
from wdsload.format.tokenizer import IGNORE_INDEX
from wdsload.format.tokens import ABSENT, STARTS_AT
from wdsload.options import Options


class Boundaries:
    """Places are counted along all of a bundle's rows, end to end. Padding is a sequence of its own."""

    def __init__(self, spans: Spans, firsts: Array, lengths: Array, gaps: Gaps, seats: Seats, options: Options) -> None:
        """Each seat has `lengths` inputs, from the token `firsts` of its sample on."""
        self._options, self._shift = options, options.layout == "shifted"
        packed = np.flatnonzero(spans.layout[:, STARTS_AT] != ABSENT)
        longest = int(lengths[packed].max(initial=0))
        found, tokens = spans.set_bits(spans.layout[packed, STARTS_AT], firsts[packed], longest + 1)
        seat, row_starts = packed[found], gaps.row_starts
        real_starts = row_starts[:-1] + gaps.before
        places, past_last = real_starts[seat] + tokens, tokens - lengths[seat]
        inside = places[(tokens > 0) & (past_last < 0)]
        opens = np.sort(np.concatenate([row_starts, real_starts, real_starts + lengths, inside]), kind="stable")
        self._opens = opens[np.diff(opens, prepend=-1) > 0]
        self._sizes = np.diff(self._opens)
        self._lost = places[(tokens > 0) & (past_last <= 0)] - 1 if self._shift else self._opens
        step_starts = row_starts[seats.edges]
        self._steps: list[list[int]] = np.stack(
            [step_starts, self._opens.searchsorted(step_starts), self._lost.searchsorted(step_starts)], axis=1
        ).tolist()
        self._dtype = np.dtype(np.uint16 if max(gaps.widths) < 1 << 16 else np.int32)

    def keys(self, first: int, stop: int, labels: Array) -> Batch:
        """The keys of some steps. No target in `labels` is left to cross into another document."""
        (origin, first_open, first_lost), (_, stop_open, stop_lost) = self._steps[first], self._steps[stop]
        labels.put(self._lost[first_lost:stop_lost] - origin, IGNORE_INDEX)
        keys: Batch = {}
        edges = self._opens[first_open : stop_open + 1] - origin
        sizes = self._sizes[first_open:stop_open]
        if "position_ids" in self._options.extra_keys or not self._shift:
            # Places may wrap around in this type, since their distances do not.
            narrow = edges[:-1].astype(self._dtype).repeat(sizes)
            np.subtract(_ramp(1 << len(narrow).bit_length(), self._dtype)[: len(narrow)], narrow, out=narrow)
            narrow = narrow.reshape(labels.shape)
            keys["position_ids"] = narrow.astype(np.int64) if self._options.device is None else narrow
        if self._shift and "cu_seq_lens" not in self._options.extra_keys:
            return keys
        edges = edges.astype(np.int32)
        if self._shift:
            return {**keys, "cu_seq_lens": edges}
        for side in "qk":
            keys[f"cu_seq_lens_{side}"], keys[f"max_length_{side}"] = edges.copy(), int(sizes.max())
        return {**keys, "use_cache": False}


@functools.lru_cache(maxsize=4)
def _ramp(size: int, dtype: np.dtype[Any]) -> Array:
    return np.arange(size).astype(dtype)
