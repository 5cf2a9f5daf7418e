"""The samples that a teacher is given, and what every teacher can do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from wdsload.arrays import Array
from wdsload.errors import InputError
from wdsload.format import npy, tar
from wdsload.format.blocks import scratch_for
from wdsload.format.dataset import Dataset
from wdsload.format.manifest import Content, Shard
from wdsload.format.tokens import STARTS, TARGETS, TOKENS


@dataclass(frozen=True)
class Sample:
    shard: Shard
    number: int
    members: dict[str, bytes]

    @property
    def ids(self) -> Array:
        return npy.decode(self.members[TOKENS]).astype(np.int64)

    @property
    def key(self) -> str:
        return tar.key_after(self.shard.first_key or "0", self.number)

    def flags(self, name: str) -> Array | None:
        packed = self.members.get(name)
        return None if packed is None else np.unpackbits(npy.decode(packed), count=len(self.ids)).astype(bool)


class Run(NamedTuple):
    """The input positions `start:stop` of one sample."""

    sample: int
    start: int
    stop: int


class Span(NamedTuple):
    """The teacher's logits for some runs, end to end, in slices of positions. The next slice may overwrite the last."""

    runs: Sequence[Run]
    slices: Iterator[Any]


class Teacher(Protocol):
    name: str
    vocab_size: int
    identity: Any
    """Changes when the teacher does, as far as that can be seen."""

    def spans(self, samples: Sequence[Sample]) -> Iterator[Span]:
        """Logits for every input position of these samples, in any order."""


def read_samples(dataset: Dataset, shard: Shard, start: int, stop: int) -> Iterator[Sample]:
    """Samples of a shard, without any teacher data that they hold already."""
    table = dataset.block_table(shard)
    names = [name for name in shard.members if name in (TOKENS, STARTS, TARGETS)]
    first_block, last_block = (table.sample_starts.searchsorted([start, stop - 1], "right") - 1).tolist()
    for block in range(first_block, last_block + 1):
        found = dataset.block(shard, block)
        data = found.decompress(found.read_into(scratch_for([found])))
        with dataset.parsing(shard, f"block {block}"):
            places = {shard.members.index(name): 0 for name in names}
            columns = tar.unpack(data, len(shard.members), places)
        for number, payloads in enumerate(zip(*columns, strict=True), table.sample_starts.item(block)):
            if start <= number < stop:
                yield Sample(shard, number, dict(zip(names, payloads, strict=True)))


def check_vocabulary(teacher: Teacher, content: Content) -> None:
    """A model's vocabulary is often padded a little beyond its tokenizer's."""
    size = content.vocab_size or 0
    is_too_large = content.tokenizer and teacher.vocab_size > max(size + -size % 128, 1.03 * size)
    if teacher.vocab_size < size or is_too_large:
        raise InputError(
            f"{teacher.name} gives logits for {teacher.vocab_size:,} ids, and the dataset's vocabulary has {size:,}."
            " Use a teacher with the tokenizer that the dataset was written with."
        )
