"""The shards that a loader reads, numbered across its datasets, and what they have in common."""

import copy
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from wdsload.arrays import Array, groups, offsets
from wdsload.errors import OptionError
from wdsload.format.blocks import Block
from wdsload.format.dataset import Dataset, IndexCache
from wdsload.format.manifest import Content, Shard
from wdsload.format.tokens import STARTS, last_window_length
from wdsload.options import Options
from wdsload.storage import Location, open_store
from wdsload.storage.local import open_files_allowed

UNNAMED_SOURCE = "default"
MAX_REQUESTS = 64
BLOCK_BITS = 24
"""A block's id is its shard's number, shifted by this, plus its own."""


class Catalog:
    """A position is a sample or, under a shorter `seq_len`, a piece of one."""

    def __init__(self, data: Location | Mapping[str, Location], options: Options) -> None:
        self.options, cache = options, IndexCache()
        named = isinstance(data, Mapping)
        locations = dict(data) if isinstance(data, Mapping) else {UNNAMED_SOURCE: data}
        if not locations or not all(isinstance(name, str) for name in locations):
            raise OptionError('Give one dataset, or a dict of names and datasets such as {"web": "data/web"}.')
        self.access = options.access(max_open_files=max(1, open_files_allowed() // len(locations)))
        self.datasets = [Dataset(open_store(location, self.access), cache) for location in locations.values()]
        try:
            self.content = _common_content(dict(zip(locations, self.datasets, strict=True)), options)
            options.check_kind(self.content.kind, tokenized=self.content.dtype is not None)
            self._choose_shards(list(locations) if named else None)
            self._check_shards(named)
        finally:
            self.close()
        self.datasets = self.reconnect().datasets

    def reconnect(self) -> "Catalog":
        """A copy with connections of its own, for one loop or one question. Close it afterwards."""
        other = copy.copy(self)
        other.datasets = [copy.copy(dataset) for dataset in self.datasets]
        for dataset in other.datasets:
            dataset.store = dataset.store.reconnect()
        return other

    def close(self) -> None:
        for dataset in self.datasets:
            dataset.store.close()

    @property
    def remote(self) -> bool:
        return any(dataset.store.remote for dataset in self.datasets)

    @property
    def has_one_id_type(self) -> bool:
        """Whether every block stores its ids in the type of `content`. Those of early blocks may be narrower."""
        item_bytes = np.dtype(self.content.dtype).itemsize
        return all(shard.narrowest_id_bytes == item_bytes for shard in self.shards)

    @property
    def window_widths(self) -> list[int]:
        """The width of `input_ids` for each dataset. Only windows have one."""
        if self.content.kind != "windows":
            return []
        return [self.options.seq_len or dataset.content.seq_len or 0 for dataset in self.datasets]

    def dataset(self, shard: int) -> Dataset:
        return self.datasets[self.owners[shard]]

    def block(self, block_id: int) -> Block:
        shard, number = divmod(block_id, 1 << BLOCK_BITS)
        return self.dataset(shard).block(self.shards[shard], number)

    def counts(self, name: str) -> Array:
        """One number of the manifest, for each shard."""
        return np.array([getattr(shard, name) for shard in self.shards], np.int64)

    def column(self, shard: int, name: str) -> Array:
        return self.dataset(shard).column(self.shards[shard], name)

    def block_starts(self, shard: int) -> Array:
        dataset, entry = self.dataset(shard), self.shards[shard]
        starts = dataset.block_table(entry).sample_starts
        if not self._cuts_pieces:
            return starts
        if dataset.content.pack == "best-fit":
            firsts: Array = self._piece_starts(dataset, entry)[starts]
            return firsts
        return np.append(starts[:-1].astype(np.int64) * self._pieces_per_window(dataset), self.positions[shard])

    def prepare(self, shards: Sequence[int], column: str | None = None) -> None:
        """Fetch the indexes of remote shards side by side, not one round trip after another."""

        def fetch(shard: int) -> None:
            self.column(shard, column) if column else self.dataset(shard).block_table(self.shards[shard])

        unknown = [
            shard
            for shard in set(shards)
            if self.dataset(shard).store.remote and not self.dataset(shard).cache.has(self.shards[shard], column)
        ]
        if len(unknown) > 1:
            pool = ThreadPoolExecutor(MAX_REQUESTS, "wdsload-index")
            try:
                list(pool.map(fetch, unknown))
            except BaseException:
                self.close()
                raise
            finally:
                pool.shutdown(cancel_futures=True)

    def samples_and_pieces(self, shard: Array, position: Array) -> tuple[Array, Array]:
        """For positions in shards: the number of the sample in its shard, and of the piece in its sample."""
        sample, piece = position.copy(), np.zeros_like(position)
        for number, at in groups(shard) if self._cuts_pieces else ():
            dataset = self.dataset(number)
            if dataset.content.pack == "best-fit":
                starts = self._piece_starts(dataset, self.shards[number])
                sample[at] = starts.searchsorted(position[at], "right") - 1
                piece[at] = position[at] - starts[sample[at]]
            else:
                sample[at], piece[at] = np.divmod(position[at], self._pieces_per_window(dataset))
        return sample, piece

    @property
    def _cuts_pieces(self) -> bool:
        seq_len = self.options.seq_len
        return not self.options.random_offset and any(
            seq_len not in (None, dataset.content.seq_len) for dataset in self.datasets
        )

    def _pieces(self, length: int | Array) -> Array:
        pieces: Array = np.maximum(1, -(-(np.asarray(length, np.int64) - 1) // (self.options.seq_len or 1)))
        return pieces

    def _pieces_per_window(self, dataset: Dataset) -> int:
        return int(self._pieces((dataset.content.seq_len or 0) + 1))

    def _piece_starts(self, dataset: Dataset, shard: Shard) -> Array:
        return offsets(self._pieces(dataset.column(shard, "length")))

    def _count_positions(self, dataset: Dataset, shard: Shard) -> int:
        if dataset.content.pack == "best-fit":
            return int(self._piece_starts(dataset, shard)[-1])
        return (shard.num_samples - 1) * self._pieces_per_window(dataset) + int(self._pieces(last_window_length(shard)))

    def _choose_shards(self, dataset_names: list[str] | None) -> None:
        split, languages = self.options.split, self.options.languages
        found = [
            (owner, shard)
            for owner, dataset in enumerate(self.datasets)
            for shard in dataset.manifest.shards
            if shard.split == split
        ]
        present = list(dict.fromkeys(shard.language or UNNAMED_SOURCE for _, shard in found))
        keep = [at for at, (_, s) in enumerate(found) if not languages or (s.language or UNNAMED_SOURCE) in languages]
        self.owners, self.shards = [found[at][0] for at in keep], [found[at][1] for at in keep]
        for dataset in self.datasets:
            if split not in (splits := {shard.split for shard in dataset.manifest.shards}):
                raise OptionError(f"{dataset.store.describe()} has no split {split!r}. It has {sorted(splits)}.")
        if unknown := [language for language in languages or () if language not in present]:
            raise OptionError(f"languages names {unknown[0]!r}, and the split {split!r} has {present}.")
        if empty := set(range(len(self.datasets))) - set(self.owners):
            raise OptionError(f"{self.datasets[min(empty)].store.describe()} has none of {languages}. Leave it out.")

        cuts_pieces = self._cuts_pieces
        sizes = [self._count_positions(self.datasets[at], s) if cuts_pieces else s.num_samples for at, s in found]
        self.positions: Array = np.array(sizes, np.int64)[keep]
        self.first_ids: Array = offsets(sizes)[keep]
        self.source_names = dataset_names or [name for name in present if not languages or name in languages]
        numbers = {name: number for number, name in enumerate(self.source_names)}
        self.source_ids: Array = np.array(
            self.owners if dataset_names else [numbers[shard.language or UNNAMED_SOURCE] for shard in self.shards]
        )

    def _check_shards(self, named: bool) -> None:
        options = self.options
        if options.separates_documents and self.content.kind == "windows":
            for owner, shard in zip(self.owners, self.shards, strict=True):
                if STARTS not in shard.members:
                    raise OptionError(
                        f"position_ids and cu_seq_lens need document starts, and"
                        f" {self.datasets[owner].store.describe(shard.path)} was written from input that has none."
                        " Write it from documents, or from a token file with an index."
                    )
        if options.monolingual and named:
            for name, at in zip(self.source_names, range(len(self.datasets)), strict=True):
                if (
                    len({shard.language for owner, shard in zip(self.owners, self.shards, strict=True) if owner == at})
                    > 1
                ):
                    raise OptionError(
                        f"monolingual fills a step from one dataset, and {name!r} holds several languages."
                        ' Join the datasets with "wdsgen merge", or choose one language with languages=.'
                    )


def _common_content(datasets: Mapping[str, Dataset], options: Options) -> Content:
    """The content that a loader delivers from these datasets. It refuses those that cannot share a batch."""
    contents = {name: dataset.content for name, dataset in datasets.items()}
    first_name, first = next(((n, c) for n, c in contents.items() if c.tokenizer), next(iter(contents.items())))
    for name, content in contents.items():
        pair = f"{first_name!r} and {name!r}"
        if (content.kind, content.dtype is None) != (first.kind, first.dtype is None):
            raise OptionError(f"{pair} hold different kinds of sample. Load them apart, or write them alike.")
        if content.tokenizer and first.tokenizer and content.tokenizer.fingerprint != first.tokenizer.fingerprint:
            raise OptionError(
                f"{pair} have different tokenizers ({first.tokenizer.name} and {content.tokenizer.name}),"
                " so their ids mean different things. Write both with one tokenizer."
            )
        if first.tokenizer and not content.tokenizer and (content.vocab_size or 0) > 1.01 * (first.vocab_size or 0):
            raise OptionError(f"{pair} have different tokenizers: {name!r} has ids up to {content.vocab_size}.")
        forms = [c.teacher and msgspec.structs.replace(c.teacher, name="") for c in (first, content)]
        if options.teacher is not False and forms[0] != forms[1]:
            raise OptionError(f"{pair} differ in their teacher data. Write them alike, or pass teacher=False.")
        _check_seq_len(datasets[name], options)
    if options.teacher and not first.teacher and first.kind in ("windows", "documents"):
        raise OptionError('teacher=True, and the data has no teacher output. Add it with "wdsgen teacher".')
    return msgspec.structs.replace(
        first,
        dtype=first.dtype and max(content.dtype or first.dtype for content in contents.values()),
        vocab_size=max(content.vocab_size or 0 for content in contents.values()) or None,
        teacher=None if options.teacher is False else first.teacher,
    )


def _check_seq_len(dataset: Dataset, options: Options) -> None:
    stored, where = dataset.content.seq_len, dataset.store.describe()
    if stored and (options.seq_len or 0) > stored:
        raise OptionError(
            f"seq_len is {options.seq_len}, and {where} stores {stored}. Write it with a longer --seq-len."
        )
    if stored and options.random_offset and (options.seq_len or stored) == stored:
        raise OptionError(
            f"random_offset needs a seq_len below the {stored} that {where} stores. For windows of T tokens at any"
            " offset, write with --seq-len 2T --stride T and load with seq_len=T."
        )
