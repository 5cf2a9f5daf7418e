"""Logits to the stored forms, on the logits' own device, a slice of positions at a time."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from wdsload.arrays import Array, offsets
from wdsload.format.manifest import TeacherInfo
from wdsload.format.teacher import LOWEST_LOGPROB, draw_shares

_SLICE_VALUES = {"cpu": 1 << 21}
_DEVICE_SLICE_VALUES = 1 << 26
_WIDEN_BY_THEMSELVES = (torch.float16, torch.bfloat16)
"""Added to float32 they give float32, which spares a pass over the logits."""


def slice_rows(vocab_size: int, device: torch.device) -> int:
    """On a CPU a slice should fit in the cache; on a GPU it should keep the device busy."""
    return max(1, _SLICE_VALUES.get(device.type, _DEVICE_SLICE_VALUES) // vocab_size)


def sent_to(other: Tensor, values: Tensor) -> Tensor:
    """On the device of `other`. Only CUDA need not wait: it stages the values before they can be freed."""
    return values.to(other.device, non_blocking=other.is_cuda)


def reduce_logits(
    slices: Iterable[Tensor], targets: Sequence[Array], seeds: Sequence[int], info: TeacherInfo
) -> list[dict[str, Array]]:
    """For each run, given its targets and its seed: what is stored, and under `loss` the teacher's loss.

    The slices hold the logits of all the runs. Nothing waits for their device until the last is queued.
    """
    lengths, parts, done = list(map(len, targets)), [], 0
    given = [torch.from_numpy(np.concatenate(targets))[:, None]]
    if info.form == "draws":
        generators = (torch.Generator().manual_seed(seed >> 1) for seed in seeds)
        pairs = zip(lengths, generators, strict=True)
        given.append(torch.cat([torch.rand(n, info.width, generator=g, device="cpu") for n, g in pairs]))
    for whole in slices:
        given = [sent_to(whole, values) for values in given]
        for logits in whole.split(slice_rows(info.vocab_size, whole.device)):
            own_targets, *noise = (values[done : done + len(logits)] for values in given)
            done += len(logits)
            normalizer, part = _top_k(logits, info) if info.form == "top_k" else _from_logprobs(logits, info, *noise)
            loss = normalizer - logits.gather(-1, own_targets)[:, 0].float()
            parts.append({**part, "loss": loss, "normalizer": normalizer})
    columns = [torch.cat([part[name] for part in parts]).cpu().numpy() for name in parts[0]]
    edges = itertools.pairwise(offsets(lengths).tolist())
    return [{name: values[a:b] for name, values in zip(parts[0], columns, strict=True)} for a, b in edges]


def _largest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` in one pass: the largest values all lie in the groups of ids that have the largest maxima."""
    size = logits.shape[1]
    num_groups = size // (members := math.isqrt(size // count))
    if members < 4:
        return logits.topk(count)
    grouped = logits[:, : members * num_groups].unflatten(1, (members, num_groups))
    best = grouped.amax(1).topk(count).indices
    every = torch.arange(size, device=logits.device)
    ids = (best[:, None] + every[: members * num_groups : num_groups, None]).flatten(1)
    ids = torch.cat([ids, every[members * num_groups :].expand(len(ids), -1)], 1)
    values, places = logits.gather(1, ids).topk(count)
    return values, ids.gather(1, places)


def _top_k(logits: Tensor, info: TeacherInfo) -> tuple[Tensor, dict[str, Tensor]]:
    """`sums` holds, for each temperature T, the log of the sum of p^(1/T) over the tokens outside the k."""
    logits = logits if logits.dtype in _WIDEN_BY_THEMSELVES else logits.float()
    values, ids = _largest(logits, info.width)
    values = values.float()
    floor = torch.maximum(values[:, -1:], values[:, :1] + LOWEST_LOGPROB)
    tails: dict[float, Tensor] = {}
    powers, previous = logits, 0.0
    for temperature in sorted(info.temperatures, reverse=True):
        if previous == 2 * temperature:  # That squares the terms, which is far cheaper than another exp.
            powers.square_()
        else:
            powers = torch.add(floor / -temperature, logits, alpha=1 / temperature).exp_().scatter_(-1, ids, 0.0)
        tails[temperature], previous = powers.sum(-1).log() + floor[:, 0] / temperature, temperature
    normalizer = torch.logaddexp(values.logsumexp(-1), tails[1.0])
    sums = torch.stack([tails[temperature] - normalizer / temperature for temperature in info.temperatures], -1)
    return normalizer, {"ids": ids, "logprobs": values - normalizer[:, None], "sums": sums}


def _from_logprobs(logits: Tensor, info: TeacherInfo, noise: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
    logits = logits.float()
    normalizer = logits.logsumexp(-1)
    logprobs = (logits - normalizer[:, None]).clamp_(min=LOWEST_LOGPROB)
    return normalizer, {"logprobs": logprobs.half()} if noise is None else _draws(logprobs, info, noise)


def _draws(logprobs: Tensor, info: TeacherInfo, noise: Tensor) -> dict[str, Tensor]:
    """`sums` holds, for each temperature T, the log of the sum of p^(1/T) over all tokens."""
    mixture, sums, top = torch.zeros_like(logprobs), [], logprobs.amax(-1, keepdim=True)
    for temperature, share in zip(info.temperatures, draw_shares(info.temperatures), strict=True):
        powers = (logprobs - top).div_(temperature).exp_()
        total = powers.sum(-1, keepdim=True)
        mixture.addcmul_(powers, share / total)
        sums.append(total.log() + top / temperature)
    # One draw from each of `width` equal strata: unbiased, and steadier than independent draws.
    # In float32, the rounding of a GPU's parallel sum would give impossible tokens a chance.
    cumulative = mixture.cumsum(-1, dtype=None if logprobs.is_mps else torch.float64)
    points = (noise + torch.arange(info.width, device=logprobs.device)) * (cumulative[:, -1:] / info.width)
    ids = torch.searchsorted(cumulative, points.clamp_(min=1e-30)).clamp_(max=logprobs.shape[1] - 1)
    values, order = logprobs.gather(-1, ids).sort(dim=-1, descending=True, stable=True)
    return {"ids": ids.gather(-1, order), "logprobs": values, "sums": torch.cat(sums, -1)}
