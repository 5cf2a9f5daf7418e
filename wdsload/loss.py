"""The distillation loss, from stored teacher output."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from wdsload.errors import OptionError
from wdsload.extras import require
from wdsload.format.teacher import draw_shares
from wdsload.format.tokenizer import IGNORE_INDEX

if TYPE_CHECKING:
    from torch import Tensor

_NEVER = -1e30
"""A logit that has no mass and yet, unlike minus infinity, a finite gradient."""


def distillation_loss(
    student_logits: "Tensor",
    batch: Mapping[str, Any],
    temperature: float = 1.0,
    reduction: Literal["mean", "sum"] = "mean",
) -> "Tensor":
    """KL(teacher || student) at `temperature`, over the positions that have a target. It is not scaled by T squared.

    For top-k data the tokens outside the k count as one more class. For draws it is an unbiased estimate.
    """
    torch = require("torch", "torch", "distillation_loss")
    if "teacher_ids" not in batch and "teacher_logits" not in batch:
        raise OptionError('The batch has no teacher keys. Add them with "wdsgen teacher", and leave out teacher=False.')
    if not temperature > 0 or reduction not in ("mean", "sum"):
        raise OptionError('temperature must be above 0, and reduction "mean" or "sum".')
    if tuple(student_logits.shape[:-1]) != tuple(batch["input_ids"].shape):
        raise OptionError(
            f"The student's logits are {tuple(student_logits.shape)}, and input_ids is"
            f" {tuple(batch['input_ids'].shape)}. Pass the logits as the model gave them, unshifted."
        )

    def tensor(key: str) -> "Tensor":
        found: Tensor = torch.as_tensor(batch[key]).to(student_logits.device)
        return found

    if "targets" in batch:
        real = tensor("targets") != IGNORE_INDEX
    else:
        real = torch.nn.functional.pad(tensor("labels")[..., 1:] != IGNORE_INDEX, (0, 1))
    student = student_logits[real].to(
        torch.promote_types(student_logits.dtype, torch.float32)
    )  # [positions, vocabulary]
    if "teacher_logits" in batch:
        teacher = (tensor("teacher_logits")[real].to(student.dtype) / temperature).log_softmax(-1)
        _check_vocabulary(teacher.shape[-1], student)
        total = _kl(teacher, (student / temperature).log_softmax(-1)[:, : teacher.shape[-1]])
    else:
        stored = tensor("teacher_temperatures").reshape(-1, batch["teacher_temperatures"].shape[-1])[0].tolist()
        column = _column(stored, temperature)
        ids, logprobs = tensor("teacher_ids")[real], tensor("teacher_logprobs")[real].to(student.dtype)
        _check_vocabulary(int(ids.max()) + 1 if len(ids) else 0, student)
        chosen, scaled = student.gather(-1, ids) / temperature, student / temperature
        if "teacher_tails" in batch:
            tail = scaled.scatter_(-1, ids, _NEVER).logsumexp(-1, keepdim=True)
            teacher = torch.cat([logprobs / temperature, tensor("teacher_tails")[real][:, column, None]], -1)
            total = _kl(teacher.log_softmax(-1), torch.cat([chosen, tail], -1).log_softmax(-1))
        else:
            # [positions, draws, temperatures]
            teachers = logprobs[..., None] / logprobs.new_tensor(stored) - tensor("teacher_logsumexps")[real][:, None]
            drawn_with = (teachers + logprobs.new_tensor(draw_shares(stored)).log()).logsumexp(-1)
            teacher = teachers[..., column]
            ratios = teacher - (chosen - scaled.logsumexp(-1, keepdim=True))
            total = ((teacher - drawn_with).exp() * ratios).sum() / ids.shape[-1]
    return total if reduction == "sum" else total / max(1, len(student))


def _kl(teacher: "Tensor", student: "Tensor") -> "Tensor":
    return (teacher.exp() * (teacher - student.clamp(min=_NEVER))).sum()


def _column(stored: list[float], temperature: float) -> int:
    for column, value in enumerate(stored):
        if math.isclose(value, temperature, rel_tol=1e-5):
            return column
    raise OptionError(
        f"The data serves the temperatures {', '.join(f'{value:g}' for value in stored)}, not {temperature:g}."
        f' Use one of those, or run "wdsgen teacher" with --temperature {temperature:g}.'
    )


def _check_vocabulary(needed: int, student: "Tensor") -> None:
    if needed > student.shape[-1]:
        raise OptionError(
            f"The teacher uses {needed} ids, and the student has {student.shape[-1]}. Give it the teacher's vocabulary."
        )
