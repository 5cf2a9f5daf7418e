"""`wdsgen cat`: samples as text."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsgen.inspection.opening import opened
from wdsgen.settings import refuse
from wdsload.format.dataset import Dataset
from wdsload.format.manifest import Shard
from wdsload.format.samples import Wanted
from wdsload.format.tar import key_after
from wdsload.storage import Location


class SampleText(NamedTuple):
    key: str
    split: str
    language: str | None
    text: str


def cat(
    dataset: Location,
    n: int | None = None,
    *,
    split: str | None = None,
    language: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    timeout: float | None = None,
) -> Iterator[SampleText]:
    """The first `n` samples in stored order, decoded. Without a tokenizer, the text is the ids."""
    with opened(dataset, storage_options, timeout) as found:
        every = found.manifest.shards
        shards = [shard for shard in every if split in (None, shard.split) and language in (None, shard.language)]
        present = sorted({f"{shard.split} {shard.language or ''}".strip() for shard in every})
        refuse(not shards, f"{found.store.describe()} has no such split and language. It has {present}.")
        yield from itertools.islice(sample_texts(found, shards), n)


def sample_texts(dataset: Dataset, shards: Sequence[Shard]) -> Iterator[SampleText]:
    for shard in shards:
        for number, sample in enumerate(decoded_samples(dataset, shard, Wanted(dataset.content.dtype))):
            key = key_after(shard.first_key, number) if shard.first_key else sample["__key__"]
            with dataset.parsing(shard, key):
                text = _text(dataset, sample)
            yield SampleText(key, shard.split, shard.language, text)


def decoded_samples(dataset: Dataset, shard: Shard, wanted: Wanted) -> Iterator[Any]:
    for block, stored in dataset.stored_blocks(shard):
        yield from block.samples(block.decompress(stored), wanted)


def _text(dataset: Dataset, sample: Any) -> str:
    def decode(ids: bytes | str) -> str:
        if isinstance(ids, str):
            return ids
        array = np.frombuffer(ids, dataset.content.dtype)
        return dataset.tokenizer.decode(array) if dataset.tokenizer else " ".join(map(str, array.tolist()))

    if dataset.content.kind == "qa":
        return "\n".join(f"Q: {decode(question)}\nA: {decode(answer)}" for question, answer in sample.pairs())
    if dataset.content.kind == "foreign":
        return "\n".join(_member(name, value) for name, value in sample.items() if name != "__key__")
    return decode(sample[0])


def _member(name: str, payload: bytes) -> str:
    is_text = name.rpartition(".")[2] in ("txt", "text", "json", "cls")
    return f"{name}: {payload.decode(errors='replace') if is_text else f'{len(payload):,} bytes'}"
