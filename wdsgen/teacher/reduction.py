"""Logits to the stored forms, on the logits' own device, a slice of positions at a time."""

from collections.abc import Iterable

import torch
from torch import Tensor

from wdsload.arrays import Array
from wdsload.format.manifest import TeacherInfo
from wdsload.format.teacher import LOWEST_LOGPROB, draw_shares

_SLICE_VALUES = {"cpu": 1 << 21}
_DEVICE_SLICE_VALUES = 1 << 26


def slice_rows(vocab_size: int, device: torch.device) -> int:
    """On a CPU a slice should fit in the cache; on a GPU it should keep the device busy."""
    return max(1, _SLICE_VALUES.get(device.type, _DEVICE_SLICE_VALUES) // vocab_size)


def reduce_logits(slices: Iterable[Tensor], targets: Tensor, info: TeacherInfo, seed: int) -> dict[str, Array]:
    """What is stored for each position, and under `loss` the teacher's loss on its target."""
    parts, done, generator = [], 0, None
    for whole in slices:
        generator = generator or torch.Generator(whole.device).manual_seed(seed >> 1)
        targets = targets.to(whole.device)
        for some in whole.split(slice_rows(info.vocab_size, whole.device)):
            logits = some.to(torch.float32, copy=True)
            chosen = logits.gather(-1, targets[done : (done := done + len(some)), None])[:, 0]
            if info.form == "top_k":
                normalizer, part = _top_k(logits, info)
            else:
                normalizer = logits.logsumexp(-1)
                logprobs = logits.sub_(normalizer[:, None]).clamp_(min=LOWEST_LOGPROB)
                part = {"logprobs": logprobs.half()} if info.form == "dense" else _draws(logprobs, info, generator)
            parts.append({**part, "loss": normalizer - chosen, "normalizer": normalizer})
    return {name: torch.cat([part[name] for part in parts]).cpu().numpy() for name in parts[0]}


def _top_k(logits: Tensor, info: TeacherInfo) -> tuple[Tensor, dict[str, Tensor]]:
    """`sums` holds, for each temperature T, the log of the sum of p^(1/T) over the tokens outside the k."""
    values, ids = logits.topk(info.width)
    floor = torch.maximum(values[:, -1:], values[:, :1] + LOWEST_LOGPROB)
    rest = logits.sub_(floor).scatter_(-1, ids, -torch.inf)
    tails: dict[float, Tensor] = {}
    powers, previous = rest, 0.0
    for temperature in sorted(info.temperatures, reverse=True):
        # Halving the temperature squares the terms, which is far cheaper than another exp.
        powers = powers.square_() if previous == 2 * temperature else (rest / temperature).exp_()
        tails[temperature], previous = powers.sum(-1).log() + floor[:, 0] / temperature, temperature
    normalizer = torch.logaddexp(values.logsumexp(-1), tails[1.0])
    sums = torch.stack([tails[temperature] - normalizer / temperature for temperature in info.temperatures], -1)
    return normalizer, {"ids": ids, "logprobs": values - normalizer[:, None], "sums": sums}


def _draws(logprobs: Tensor, info: TeacherInfo, generator: torch.Generator) -> dict[str, Tensor]:
    """`sums` holds, for each temperature T, the log of the sum of p^(1/T) over all tokens."""
    mixture, sums, top = torch.zeros_like(logprobs), [], logprobs.amax(-1, keepdim=True)
    for temperature, share in zip(info.temperatures, draw_shares(info.temperatures), strict=True):
        powers = (logprobs - top).div_(temperature).exp_()
        total = powers.sum(-1, keepdim=True)
        mixture.addcmul_(powers, share / total)
        sums.append(total.log() + top / temperature)
    # One draw from each of `width` equal strata: unbiased, and steadier than independent draws.
    cumulative = mixture.cumsum(-1, dtype=torch.float64 if logprobs.is_cpu else None)
    noise = torch.rand((len(logprobs), info.width), generator=generator, device=logprobs.device)
    points = (noise + torch.arange(info.width, device=logprobs.device)) * (cumulative[:, -1:] / info.width)
    ids = torch.searchsorted(cumulative, points.clamp_(min=1e-30)).clamp_(max=logprobs.shape[1] - 1)
    values, order = logprobs.gather(-1, ids).sort(dim=-1, descending=True, stable=True)
    return {"ids": ids.gather(-1, order), "logprobs": values, "sums": torch.cat(sums, -1)}
