"""The commonest batch, full windows as inputs and targets, with nothing else on the path of a step.

It gives what `TokenCollator` and `split` would, a few rows at a time, so that they stay in the processor's cache.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from wdsload.arrays import Array
from wdsload.collate.rows import SOURCE_ID, Batch, Rows
from wdsload.collate.spans import ArenaSpans
from wdsload.collate.widen import WIDEN_ITEMS
from wdsload.format.tokens import TARGETS_AT
from wdsload.options import Options


def is_plain(rows: Rows, num_steps: int, width: int, options: Options) -> bool:
    spans = rows.samples
    return (
        options.layout == "shifted"
        and not (options.extra_keys or options.seq_len)
        and isinstance(spans, ArenaSpans)
        and len(spans.lengths) == num_steps * (options.batch_size or 0)
        and spans.lengths.min() == width + 1
        and not spans.has(TARGETS_AT).any()
    )


def plain_batches(rows: Rows, batch_size: int, width: int, make: Callable[[Array], Any]) -> Iterator[Batch]:
    sources = rows.facts[SOURCE_ID].reshape(-1, batch_size).copy()
    per_row = zip(np.ones(sources.shape, bool), sources, strict=True)
    for tokens in rows.samples.ids_in_parts(width + 1, batch_size * max(1, WIDEN_ITEMS // (batch_size * width))):
        steps = tokens.reshape(-1, batch_size, width + 1)
        wide = steps[..., :-1].astype(np.int64), steps[..., 1:].astype(np.int64)
        for inputs, targets, (mask, source_ids) in zip(*wide, per_row, strict=False):
            yield {
                "input_ids": make(inputs),
                "targets": make(targets),
                "sample_mask": make(mask),
                "source_id": make(source_ids),
            }
