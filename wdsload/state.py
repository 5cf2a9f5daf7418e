"""A loader's state as a small JSON-safe dict, and back."""

import json
from collections.abc import Collection, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from wdsload.errors import OptionError, StateError
from wdsload.order.mixture import Mixture, Phase
from wdsload.order.plan import Cursor
from wdsload.order.track import Mark
from wdsload.planner import Blend, Planner

STATE_VERSION = 1

_CHANGES = ("weights", "sources")


@dataclass(frozen=True)
class Place:
    """Where a run stands. `parked` keeps the marks of languages that were dropped at a resume."""

    blend: Blend
    cursor: Cursor
    parked: Mapping[str, tuple[Mark, Mark]] = field(default_factory=dict)


class _Order(msgspec.Struct):
    """What varies in shape. It is stored as one string, as `torch.distributed.checkpoint` needs fixed keys."""

    names: tuple[str, ...]
    fingerprints: tuple[str, ...]
    lanes: tuple[int, ...]
    live: tuple[str, ...]
    phases: list[tuple[int, list[int], list[float]]]
    tracks: dict[str, tuple[Mark, Mark]]
    options: dict[str, Any]


class _State(msgspec.Struct):
    version: int
    epoch: int
    step: int
    loop_epochs: int
    worker_skip: int
    order: str


def to_dict(planner: Planner, place: Place, worker_skip: int = 0) -> dict[str, Any]:
    blend, cursor = place.blend, place.cursor
    tracks = zip(_track_names(planner), zip(cursor.starts, cursor.marks, strict=True), strict=True)
    order = _Order(
        blend.names,
        blend.fingerprints,
        blend.lanes,
        tuple(sorted(planner.sources)),
        [(phase.position, phase.draws.tolist(), phase.rates.tolist()) for phase in blend.mixture.phases],
        {**place.parked, **dict(tracks)},
        _order_options(planner),
    )
    text = msgspec.json.encode(order).decode()
    return msgspec.structs.asdict(
        _State(STATE_VERSION, cursor.epoch, cursor.step, cursor.loop_epochs, worker_skip, text)
    )


def from_dict(planner: Planner, given: Mapping[str, Any], allow_changes: Collection[str] = ()) -> tuple[Place, int]:
    """The place that a state describes, and its `worker_skip`. A state of other data or options is refused."""
    allowed = {allow_changes} if isinstance(allow_changes, str) else set(allow_changes)
    if not allowed <= set(_CHANGES):
        raise OptionError(f"allow_changes is {allow_changes!r}. Choose from {_CHANGES}.")
    state, order = _parse(given)
    changes = _changes(planner, order, allowed)
    mixture = Mixture([Phase(at, np.array(draws, np.int64), np.array(rates)) for at, draws, rates in order.phases])
    blend, tracks = Blend(order.names, order.fingerprints, order.lanes, mixture), dict(order.tracks)
    if changes:
        blend = _reblend(planner, blend, tracks)
    starts, marks = zip(*(tracks.pop(name, (Mark(), Mark())) for name in _track_names(planner)), strict=True)
    return Place(blend, Cursor(state.epoch, state.step, starts, marks, state.loop_epochs), tracks), state.worker_skip


def _track_names(planner: Planner) -> list[str]:
    return sorted(planner.sources) if planner.catalog.options.monolingual else [""]


def _order_options(planner: Planner) -> dict[str, Any]:
    """The options that decide the order, in a form that compares equal after JSON."""
    options = planner.catalog.options
    names = ("split", "seed", "shuffle_buffer", "random_offset", "monolingual", "single_domain", "group_by_length")
    widths = ("layout", "max_length", "pad_to_multiple_of") if options.group_by_length else ()
    stored_lengths = {dataset.content.seq_len for dataset in planner.catalog.datasets}
    weights = {name: value for name in ("weights", "alpha", "unimax") if (value := getattr(options, name)) is not None}
    if options.weights and planner.schedule:  # As shares, so that {"a": 2, "b": 2} equals {"b": 1, "a": 1}.
        weights["weights"] = [
            [start, dict(zip(planner.sources, shares.round(12).tolist(), strict=True))]
            for start, shares in planner.schedule
        ]
    return {
        **{name: getattr(options, name) for name in (*names, *widths)},
        "shuffle": options.shuffled,
        "seq_len": None if stored_lengths == {options.seq_len} else options.seq_len,
        "steps_per_epoch": "given" if options.steps_per_epoch else None,
        "whole_pages": planner.whole_pages or (planner.catalog.content.kind == "qa" and not options.batched),
        "weights": json.loads(json.dumps(weights, default=float)) or None,
    }


def _parse(given: Mapping[str, Any]) -> tuple[_State, _Order]:
    try:
        if given["version"] > STATE_VERSION:
            raise StateError(f"The state has version {given['version']}, from a later wdskit. Upgrade wdskit.")
        state = msgspec.convert(dict(given), _State)
        order = msgspec.json.decode(state.order, type=_Order)
        columns: list[Sized] = [order.fingerprints, order.lanes]
        columns += [column for _, draws, rates in order.phases for column in (draws, rates)]
        if not order.phases or any(len(column) != len(order.names) for column in columns) or min(order.lanes) < 1:
            raise ValueError("its sources do not add up")
    except StateError:
        raise
    except (KeyError, TypeError, ValueError, msgspec.MsgspecError) as error:
        raise StateError(f"This is not a loader's state ({error}). Pass what loader.state_dict() returned.") from None
    return state, order


def _changes(planner: Planner, order: _Order, allowed: set[str]) -> set[str]:
    """Which of the allowed things changed. Any other difference is an error."""
    now, changes = _order_options(planner), set()
    for name, value in now.items():
        if name != "weights" and order.options.get(name) != value:
            raise StateError(
                f"The state was saved with {name}={order.options.get(name)!r}, and this loader has {name}={value!r}."
                " Use the same option, or start afresh."
            )
    for name, identity in zip(order.names, order.fingerprints, strict=True):
        if name in planner.sources and planner.sources[name].fingerprint != identity:
            raise StateError(
                f"The state was saved on other data: the fingerprint of {repr(name) if name else 'the dataset'}"
                " differs."
                " Load the same dataset, split and languages, or start afresh."
            )
    if set(order.live) != set(planner.sources):
        changes.add("sources")
    if order.options.get("weights") != now["weights"]:
        changes.add("weights")
    if changes and (planner.pooled or order.live == ("",)):
        raise StateError(
            "The state differs in its weights, and reading in stored order keeps no place for each source."
        )
    # Other sources need other weights, so allowing the first allows the second.
    if refused := changes - allowed - ({"weights"} if "sources" in changes & allowed else set()):
        was, has = (list(order.live), sorted(planner.sources))
        if "sources" not in refused:
            was, has = order.options["weights"], now["weights"]
        raise StateError(
            f"The state was saved with the {min(refused)} {was}, and this loader has {has}."
            f" If that is meant, pass allow_changes={tuple(sorted(changes, reverse=True))}."
        )
    return changes


def _reblend(planner: Planner, old: Blend, tracks: dict[str, tuple[Mark, Mark]]) -> Blend:
    """The old blend up to the state's place, and this loader's mixture from there on."""
    new = planner.first_blend()
    known = {
        name: rest
        for blend in (new, old)
        for name, *rest in zip(blend.names, blend.fingerprints, blend.lanes, strict=True)
    }
    names = tuple(sorted(known))
    spread = np.array([[name == other for other in names] for name in old.names], np.int64)  # [old, all]
    mixture = Mixture([Phase(at, draws @ spread, rates @ spread) for at, draws, rates in old.mixture.phases])
    if planner.catalog.options.monolingual:
        marks = [tracks.get(name, (Mark(), Mark()))[1] for name in names]
        position = sum(mark.position for mark in marks)
        sizes = [planner.sources[n].rows_per_draw if n in planner.sources else 1 for n in names]
        draws = np.array([mark.rows // size for mark, size in zip(marks, sizes, strict=True)], np.int64)
    else:
        # A page or a sorted stretch that is half delivered is finished first.
        start, mark = tracks[""]
        end, offset = mark.end or (mark.position, mark.offset)
        position = end + bool(offset)
        if offset and not mark.end and names[mixture.draws(end, position)[0][0]] not in planner.sources:
            tracks[""], position = (start, Mark(end, 0, mark.rows)), end
        draws = mixture.draws_before(position)
    fingerprints, lanes = zip(*(known[name] for name in names), strict=True)
    return Blend(names, fingerprints, lanes, mixture.then(planner.rates(names), position, draws))
