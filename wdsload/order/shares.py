"""The rules that turn the sizes of sources into their shares of a mixture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from wdsload.arrays import Array
from wdsload.errors import OptionError


@dataclass(frozen=True)
class SourceSize:
    name: str
    num_samples: int
    num_units: int
    """What shares are measured in: tokens, or for QA pairs."""
    alpha_size: int
    """What `alpha` raises to a power: tokens, or for QA pages."""

    @classmethod
    def of(cls, name: str, num_samples: int, num_rows: int, num_tokens: int, is_qa: bool) -> "SourceSize":
        units = num_rows if is_qa else num_tokens or num_samples
        return cls(name, num_samples, units, num_samples if is_qa else units)


def share_schedule(
    sizes: Sequence[SourceSize], weights: Any = None, alpha: Any = None, unimax: Any = None
) -> list[tuple[int, Array]] | None:
    """From which sample count each set of shares holds, or None if no mixture was asked for."""
    given = [name for name, value in (("weights", weights), ("alpha", alpha), ("unimax", unimax)) if value is not None]
    if len(given) > 1:
        raise OptionError(f"{' and '.join(given)} each set the mixture. Give one of them.")
    if alpha is not None:
        return [(0, alpha_shares(np.array([size.alpha_size for size in sizes], float), alpha))]
    if unimax is not None:
        return [(0, unimax_shares(np.array([size.num_units for size in sizes], float), *_unimax_settings(unimax)))]
    if weights is None:
        return None
    names = [size.name for size in sizes]
    return [(start, _weight_shares(names, phase)) for start, phase in _phases(weights)]


def describe_shares(
    sizes: Sequence[SourceSize], shares: Array | None, epoch_rows: int | None = None, *, rows_are_units: bool = False
) -> dict[str, dict[str, float]]:
    """Each source's share, and the passes that it makes in an epoch: `epoch_rows`, or as many samples as there are."""
    units, samples = np.array([[size.num_units, size.num_samples] for size in sizes], float).T
    shares = units / units.sum() if shares is None else shares
    passes = shares / units  # For each unit that is delivered.
    counted = units if epoch_rows and rows_are_units else samples
    passes *= (epoch_rows or samples.sum()) / (passes * counted).sum()
    return {
        size.name: {"share": share, "repeats": repeats}
        for size, share, repeats in zip(sizes, shares.tolist(), passes.tolist(), strict=True)
    }


def alpha_shares(sizes: Array, alpha: Any) -> Array:
    if not _is_amount(alpha):
        raise OptionError(f"alpha is {alpha!r}. Give a number from 0 (equal shares) through 1 (shares by size).")
    weights = (sizes / sizes.max()) ** alpha
    shares: Array = weights / weights.sum()
    return shares


def unimax_shares(sizes: Array, budget: float, max_epochs: float) -> Array:
    """Spread the budget evenly, smallest source first, giving none more than `max_epochs` passes."""
    if budget > max_epochs * sizes.sum() * (1 + 1e-9):
        raise OptionError(
            f"unimax has a budget of {budget:,.0f}, and {max_epochs:g} epochs of this data hold"
            f" {max_epochs * sizes.sum():,.0f}. Lower the budget, or allow more epochs."
        )
    amounts = np.zeros(len(sizes))
    for done, source in enumerate(np.argsort(sizes, kind="stable")):
        amounts[source] = min(max_epochs * sizes[source], (budget - amounts.sum()) / (len(sizes) - done))
    shares: Array = amounts / amounts.sum()
    return shares


def _is_amount(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < float("inf")


def _unimax_settings(unimax: Any) -> tuple[float, float]:
    if isinstance(unimax, Mapping) and set(unimax) == {"budget", "max_epochs"}:
        unimax = unimax["budget"], unimax["max_epochs"]
    if not (isinstance(unimax, tuple | list) and len(unimax) == 2 and all(_is_amount(x) and x for x in unimax)):
        raise OptionError(f"unimax is {unimax!r}. Give (budget, max_epochs), with the budget in tokens, or QA pairs.")
    return float(unimax[0]), float(unimax[1])


def _phases(weights: Any) -> list[tuple[int, Mapping[str, Any]]]:
    if isinstance(weights, Mapping) and weights:
        if all(isinstance(key, str) for key in weights):
            return [(0, weights)]
        counts_are_valid = all(isinstance(key, Integral) and int(key) >= 0 for key in weights) and 0 in weights
        if counts_are_valid and all(isinstance(phase, Mapping) for phase in weights.values()):
            return [(int(start), weights[start]) for start in sorted(weights)]
    raise OptionError(
        f"weights is {weights!r}. Give a dict such as {{'en': 3, 'de': 1}}, or one for each sample count from 0:"
        " {0: {...}, 1_000_000: {...}}."
    )


def _weight_shares(names: Sequence[str], weights: Mapping[str, Any]) -> Array:
    if unknown := [name for name in weights if name not in names]:
        raise OptionError(f"weights names {unknown[0]!r}, and the sources are {list(names)}.")
    if missing := [name for name in names if name not in weights]:
        raise OptionError(f"weights leaves out {missing}. Give each a weight, or 0, or choose some with languages=.")
    if not all(map(_is_amount, weights.values())) or not any(weights.values()):
        raise OptionError(f"weights is {dict(weights)!r}. Give finite numbers, none negative and not all 0.")
    values = np.array([weights[name] for name in names], float)
    shares: Array = values / values.sum()
    return shares
