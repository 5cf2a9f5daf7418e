"""Items in batches of about equal work, for threads to share."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from wdsgen.tokenizing.encoder import Encoder

BATCH_SIZE = 1 << 20
"""The characters or ids that one thread takes at a time."""
ITEM_COST = 256
"""What one more document adds to a batch's size, since even an empty sample takes a kilobyte of tar."""

Item = TypeVar("Item")


def batches(
    items: Iterable[Item], size_of: Callable[[Item], int], encoder: Encoder | None = None
) -> Iterator[list[Item]]:
    """A slow tokenizer gets small batches, so that no thread waits long for the last one."""
    batch, size, limit = [], 0, BATCH_SIZE // 8 if encoder and encoder.is_slow else BATCH_SIZE
    for item in items:
        batch.append(item)
        size += size_of(item) + ITEM_COST
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
