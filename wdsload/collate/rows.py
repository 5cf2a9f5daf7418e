"""What a collator takes and gives."""

from typing import Any, NamedTuple

import numpy as np

from wdsload.arrays import Array

SOURCE_ID, SAMPLE_ID, PART, SHARD, SAMPLE = range(FIELDS := 5)
"""The facts about a row. PART is the piece of a window, its random offset, or the pair of a page."""

Batch = dict[str, Any]


class Rows(NamedTuple):
    samples: Any
    """A list of decoded samples, or their `Spans`."""
    facts: Array
    """[FIELDS, rows]"""


class Tally(NamedTuple):
    """What a batch holds, for the loader's statistics."""

    source_ids: Array
    num_tokens: Array | int
    """Real tokens of input, for each row or for all alike."""
    num_slots: int
    """Real and padded tokens of one row."""
    filler_rows: int = 0
    rows_cut: int = 0
    tokens_cut: int = 0
    rows_without_targets: int = 0


def with_fillers(values: Array, num_rows: int, filler: int) -> Array:
    """A fresh array of `num_rows` values."""
    if len(values) == num_rows:
        return values.copy()
    return np.concatenate([values, np.full(num_rows - len(values), filler, values.dtype)])


def row_keys(facts: Array, num_rows: int, names: frozenset[str]) -> Batch:
    """The keys that have one value for each row."""
    keys = {}
    if "sample_mask" in names:
        keys["sample_mask"] = np.frombuffer(bytearray(b"\x01" * facts.shape[1]).ljust(num_rows, b"\0"), bool)
    if "source_id" in names:
        keys["source_id"] = with_fillers(facts[SOURCE_ID], num_rows, 0)
    if "sample_id" in names:
        keys["sample_id"] = with_fillers(facts[SAMPLE_ID], num_rows, -1)
    return keys
