"""A unit of input as the work of a job: its samples go to the shards of their split and language."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from wdsgen.inputs.files import Opener
from wdsgen.inputs.records import Notes
from wdsgen.inputs.units import Unit
from wdsgen.jobs import Bench, UnitResult
from wdsgen.work.page_samples import PageSamples
from wdsgen.work.recipe import Recipe, Route
from wdsgen.work.token_samples import TokenSamples
from wdsload.errors import InputError
from wdsload.format.samples import Samples

MAX_STREAMS = 2000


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
            maker = PageSamples if self.recipe.content.kind == "qa" else TokenSamples
            recipe = self.recipe.unpacked(bench.writers.destination)
            highest_id = maker(recipe, self.unit, notes).run(opener, bench, write)
        return UnitResult([], notes.num_records, highest_id, dict(notes.counts), notes.bad_records)


def _check_new_route(route: Route, known: set[Route]) -> None:
    if len(known) == MAX_STREAMS:
        raise InputError(f"The input has over {MAX_STREAMS:,} languages and splits. Check --language-field.")
    for other in known:
        for name, other_name in zip(route, other, strict=True):
            if name and other_name and name != other_name and name.casefold() == other_name.casefold():
                raise InputError(
                    f"The input has both {other_name!r} and {name!r}, which would be kept apart. Spell them one way."
                )
