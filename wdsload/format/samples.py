"""What every kind of sample hands to the shard writer, and what a reader asks of it."""

from dataclasses import dataclass, field

from wdsload.arrays import Array
from wdsload.format.tar import Payloads


@dataclass(frozen=True)
class Samples:
    """Some samples, encoded and ready to be given keys."""

    members: dict[str, Payloads]
    num_tokens: Array
    """For each sample."""
    max_lengths: Array
    """For each sample, the tokens of its longest row."""
    columns: dict[str, Array] = field(default_factory=dict)
    """For the sample index. Without a `num_rows` column, each sample is one row."""


@dataclass(frozen=True)
class Wanted:
    """What a reader needs of each sample. Members that it does not need are never copied."""

    dtype: str | None
    starts: bool = False
    teacher: bool = False
