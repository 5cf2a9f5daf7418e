"""What one unit of `tokens`, `docs` or `qa` does: read, tokenize on threads, route to a split, pack."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import msgspec
import numpy as np
import xxhash

from wdsgen.encoding import SPELLED, DocumentEncoder, Encoded
from wdsgen.inputs.documents import Document, DocumentReader, Ids
from wdsgen.inputs.files import Opener
from wdsgen.inputs.pages import PageReader, PlacedPage
from wdsgen.inputs.records import Notes
from wdsgen.inputs.units import Unit
from wdsgen.jobs import Bench, UnitResult
from wdsgen.output.destination import Destination
from wdsgen.output.publication import TOKENIZER_NAME, Publication
from wdsgen.packing import BestFitPacker, DocumentPacker, Packer, WindowPacker
from wdsgen.runs import Fragments, join_runs, surround, take_runs
from wdsgen.settings import Settings
from wdsgen.tokenizing.encoder import Encoder
from wdsgen.tokenizing.subword import SubwordEncoder
from wdsload.arrays import offsets
from wdsload.errors import InputError, StorageError
from wdsload.format import qa
from wdsload.format.manifest import Content
from wdsload.format.samples import Samples
from wdsload.format.tokens import Runs
from wdsload.storage import Access
from wdsload.threads import map_ahead

BATCH_SIZE = 1 << 20
"""The characters or ids that one thread takes at a time."""
ITEM_COST = 256
"""What one more document adds to a batch's size, since even an empty sample takes a kilobyte of tar."""
GATHERED_SIZE = 1 << 16
HASHED_TOKENS = 4096
MAX_STREAMS = 2000

Item = TypeVar("Item")
Route = tuple[str, str | None]


@dataclass(frozen=True)
class Recipe:
    """What all units of a job share."""

    settings: Settings
    content: Content
    encoder: Encoder | None
    access: Access
    salt: str
    """Makes the keys differ from those of the dataset that is appended to."""
    held_out_by_hash: float
    definition_path: str | None = None
    """Where in the output the tokenizer's definition is, if it was taken out of `encoder`."""

    def packed(self, publication: Publication) -> "Recipe":
        """A scheduler holds every unit at once, so megabytes of tokenizer go by way of the output instead."""
        if not isinstance(self.encoder, SubwordEncoder):
            return self
        path = publication.stage(TOKENIZER_NAME, self.encoder.source.json).path
        return replace(self, encoder=self.encoder.with_definition(b""), definition_path=path)

    def unpacked(self, destination: Destination) -> "Recipe":
        if not (self.definition_path and isinstance(self.encoder, SubwordEncoder)):
            return self
        if not (definition := destination.read(self.definition_path)):
            raise StorageError(f"A worker cannot see {destination.name}. Give an output that all machines share.")
        return replace(self, encoder=self.encoder.with_definition(definition), definition_path=None)

    def route(self, split: str, language: str | None, identity: Callable[[], bytes]) -> Route:
        """Validation takes by content, so equal documents never land on both sides."""
        if split == "train" and self.held_out_by_hash:
            is_held_out = xxhash.xxh3_64_intdigest(identity()) < self.held_out_by_hash * 2**64
            return "validation" if is_held_out else split, language
        return split, language


@dataclass(frozen=True)
class InputWork:
    recipe: Recipe
    unit: Unit

    @property
    def number(self) -> int:
        return self.unit.number

    @property
    def size(self) -> int:
        return self.unit.size_bytes

    def __call__(self, bench: Bench) -> UnitResult:
        notes, routes = Notes(self.recipe.settings.skip_bad), set[Route]()

        def write(route: Route, batches: Iterable[Samples]) -> None:
            if route not in routes:
                _check_new_route(route, routes)
                routes.add(route)
            for samples in batches:
                bench.writers.stream(*route, f"{self.recipe.salt} {self.number}").add(samples)

        with contextlib.closing(Opener(self.recipe.settings, self.recipe.access, bench.advance)) as opener:
            job = _Pages if self.recipe.content.kind == "qa" else _Documents
            recipe = self.recipe.unpacked(bench.writers.destination)
            highest_id = job(recipe, self.unit, notes).run(opener, bench, write)
        return UnitResult([], notes.num_records, highest_id, dict(notes.counts), notes.bad_records)


Write = Callable[[Route, Iterable[Samples]], None]


def _check_new_route(route: Route, known: set[Route]) -> None:
    if len(known) == MAX_STREAMS:
        raise InputError(f"The input has over {MAX_STREAMS:,} languages and splits. Check --language-field.")
    for other in known:
        for name, other_name in zip(route, other, strict=True):
            if name and other_name and name != other_name and name.casefold() == other_name.casefold():
                raise InputError(
                    f"The input has both {other_name!r} and {name!r}, which would be kept apart. Spell them one way."
                )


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


class _Gathering:
    """Lets a packer wait for a fair amount, so that a batch of a hundred languages does not cost a hundred calls."""

    def __init__(self, packer: Packer, has_bounds: bool) -> None:
        self._packer, self.has_bounds = packer, has_bounds
        self._held: list[Fragments] = []
        self._size = 0

    def add(self, fragments: Fragments) -> Iterator[Samples]:
        self._held.append(fragments)
        self._size += len(fragments.runs.ids) + ITEM_COST * len(fragments.opens)
        if self._size >= GATHERED_SIZE:
            yield from self._pass_on()

    def finish(self) -> Iterator[Samples]:
        if self._held:
            yield from self._pass_on()
        yield from self._packer.finish()

    def _pass_on(self) -> Iterator[Samples]:
        held, self._held, self._size = self._held, [], 0
        marks = map(np.concatenate, zip(*((part.opens, part.closes, part.records) for part in held), strict=True))
        opens, closes, records = marks
        runs = join_runs([part.runs for part in held])
        return self._packer.add(Fragments(runs, opens, closes, records, self.has_bounds))


class _Documents:
    def __init__(self, recipe: Recipe, unit: Unit, notes: Notes) -> None:
        self._recipe, self._unit, self._notes = recipe, unit, notes
        self._packers: dict[Route, _Gathering] = {}
        self._last_route: Route = ("", None)

    def run(self, opener: Opener, bench: Bench, write: Write) -> int:
        content, encoder = self._recipe.content, self._recipe.encoder
        reader = DocumentReader(opener, self._notes, encoder.find_cut if encoder else None)
        documents = itertools.chain.from_iterable(map(reader.read, self._unit.pieces))
        alike = itertools.groupby(documents, lambda d: (d.content.has_bounds,) if type(d.content) is Ids else ())
        work = (batch for _, group in alike for batch in batches(group, lambda document: document.size, encoder))
        encode, highest_id = DocumentEncoder(encoder, content.vocab_size, content.dtype), 0
        for encoded in map_ahead(bench.crew, encode, work, bench.crew.depth):
            highest_id = max(highest_id, encoded.highest_id)
            self._notes.counts.update(encoded.counts)
            for document, problem in encoded.bad:
                self._notes.bad(document.origin.place(document.number), problem)
            for route, fragments, first in self._routed(encoded):
                write(route, self._packer(route, fragments, first).add(fragments))
        for route, packer in self._packers.items():
            write(route, packer.finish())
        return highest_id

    def _routed(self, encoded: Encoded) -> Iterator[tuple[Route, Fragments, Document]]:
        if (fragments := encoded.fragments) is None:
            return
        self._notes.counts["documents"] += int(fragments.opens.sum())
        ids, edges = fragments.runs.ids, offsets(fragments.runs.lengths).tolist()
        chosen: dict[Route, list[int]] = {}
        for at, document in enumerate(encoded.documents):

            def identity(at: int = at) -> bytes:
                return ids[edges[at] : min(edges[at + 1], edges[at] + HASHED_TOKENS)].astype("<u4").tobytes()

            if not fragments.has_bounds:
                self._last_route = document.origin.file.split, document.language
            elif document.opens:
                self._last_route = self._recipe.route(document.origin.file.split, document.language, identity)
            chosen.setdefault(self._last_route, []).append(at)
        for route, numbers in chosen.items():
            yield route, fragments.select(np.array(numbers)), encoded.documents[numbers[0]]

    def _packer(self, route: Route, fragments: Fragments, first: Document) -> Packer:
        if route not in self._packers:
            self._packers[route] = _Gathering(self._new_packer(route, first), fragments.has_bounds)
        packer = self._packers[route]
        needs_bounds = self._recipe.content.pack != "concat" or self._recipe.held_out_by_hash
        if packer.has_bounds != fragments.has_bounds or (needs_bounds and not packer.has_bounds):
            raise InputError(
                f"{first.origin.file.name}: a token file without an index marks no documents, so it can only be cut"
                ' into windows, and apart from other input. Use "wdsgen tokens", with --append for the rest.'
            )
        return packer

    def _new_packer(self, route: Route, first: Document) -> Packer:
        settings, content, counts = self._recipe.settings, self._recipe.content, self._notes.counts
        if content.seq_len is None:
            return DocumentPacker(
                settings.max_length, content.closing_ids if settings.overflow == "truncate" else None, counts
            )
        if content.pack == "best-fit":
            return BestFitPacker(content.seq_len, counts)
        opener, split = None, first.origin.file.split
        if split in self._unit.openers:
            # After documents that went either way, the id that closed the unit before may belong to the other side.
            opener = None if self._recipe.held_out_by_hash else self._unit.openers[split]
            opener = content.eos_id if not isinstance(first.content, Ids) else opener
        stride = content.stride if route[0] == "train" else None
        return WindowPacker(content.seq_len, stride or content.seq_len, opener)


class _Pages:
    def __init__(self, recipe: Recipe, unit: Unit, notes: Notes) -> None:
        self._recipe, self._unit, self._notes = recipe, unit, notes

    def run(self, opener: Opener, bench: Bench, write: Write) -> int:
        pages = itertools.chain.from_iterable(map(PageReader(opener, self._notes).read, self._unit.pieces))
        work = batches(
            pages, lambda placed: sum(map(len, placed.page.questions + placed.page.answers)), self._recipe.encoder
        )
        for encoded, counts in map_ahead(bench.crew, self._encode, work, bench.crew.depth):
            self._notes.counts.update(counts)
            for route, samples in encoded.items():
                write(route, [samples])
        return 0

    def _encode(self, batch: list[PlacedPage]) -> tuple[dict[Route, Samples], Counter[str]]:
        routed: dict[Route, list[qa.Page]] = {}
        for page, split, language in batch:
            pairs = page.questions, page.answers
            routed.setdefault(self._recipe.route(split, language, lambda: msgspec.json.encode(pairs)), []).append(page)  # noqa: B023
        counts = Counter[str]()
        return {route: qa.encode(pages, route[1], self._runs(pages, counts)) for route, pages in routed.items()}, counts

    def _runs(self, pages: list[qa.Page], counts: Counter[str]) -> Runs | None:
        settings, encoder = self._recipe.settings, self._recipe.encoder
        if encoder is None:
            return None
        prefixes = settings.question_prefix, settings.answer_prefix
        pairs = (pair for page in pages for pair in zip(page.questions, page.answers, strict=True))
        texts = [prefix + text for pair in pairs for prefix, text in zip(prefixes, pair, strict=True)]
        counts[SPELLED] += encoder.count_spelled(texts)
        ids, lengths = encoder.encode(texts)
        runs = Runs(ids.astype(self._recipe.content.dtype), lengths)
        if settings.max_length:
            kept = np.minimum(lengths, settings.max_length - len(encoder.opening) - len(encoder.closing))
            counts["texts truncated"] += int((kept < lengths).sum())
            counts["tokens cut off"] += int((lengths - kept).sum())
            runs = take_runs(runs, offsets(lengths)[:-1], kept)
        everywhere = np.ones(len(texts), bool)
        return surround(runs.ids, runs.lengths, encoder.opening, encoder.closing, everywhere, everywhere)
