"""A unit's documents to windows or document samples: tokenize on threads, route to a split, pack."""

import itertools
from collections.abc import Iterator

import numpy as np

from wdsgen.batching import ITEM_COST, batches
from wdsgen.encoding import DocumentEncoder, Encoded
from wdsgen.inputs.documents import Document, DocumentReader, Ids
from wdsgen.inputs.files import Opener
from wdsgen.inputs.records import Notes
from wdsgen.inputs.units import Unit
from wdsgen.jobs import Bench
from wdsgen.packing import BestFitPacker, DocumentPacker, Packer, WindowPacker
from wdsgen.runs import Fragments, join_runs
from wdsgen.work.recipe import Recipe, Route, Write
from wdsload.arrays import offsets
from wdsload.errors import InputError
from wdsload.format.samples import Samples
from wdsload.threads import map_ahead

GATHERED_SIZE = 1 << 16
HASHED_TOKENS = 4096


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


class TokenSamples:
    def __init__(self, recipe: Recipe, unit: Unit, notes: Notes) -> None:
        self._recipe, self._unit, self._notes = recipe, unit, notes
        self._packers: dict[Route, _Gathering] = {}
        self._last_route: Route = ("", None)

    def run(self, opener: Opener, bench: Bench, write: Write) -> int:
        """Returns the highest of the ids that came as ids."""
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
