"""A unit's QA pages to samples: route to a split, and tokenize on threads."""

import itertools
from collections import Counter

import msgspec
import numpy as np

from wdsgen.batching import batches
from wdsgen.encoding import SPELLED
from wdsgen.inputs.files import Opener
from wdsgen.inputs.pages import PageReader, PlacedPage
from wdsgen.inputs.records import Notes
from wdsgen.inputs.units import Unit
from wdsgen.jobs import Bench
from wdsgen.runs import surround, take_runs
from wdsgen.work.recipe import Recipe, Route, Write
from wdsload.arrays import offsets
from wdsload.format import qa
from wdsload.format.samples import Samples
from wdsload.format.tokens import Runs
from wdsload.threads import map_ahead


class PageSamples:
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
