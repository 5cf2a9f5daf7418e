"""Teachers that compute: a Transformers causal model, or any callable from ids to logits."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wdsgen.teacher.reduction import sent_to, slice_rows
from wdsgen.teacher.samples import Run, Sample, Span
from wdsgen.tokenizing.definition import find_definition, stored_name
from wdsgen.tokenizing.subword import vocabulary_fingerprint
from wdsload.device import checked_device
from wdsload.errors import InputError, OptionError
from wdsload.extras import require
from wdsload.format.manifest import Content
from wdsload.format.tokenizer import parse_tokenizer
from wdsload.format.tokens import STARTS

HEAD_VALUES = 1 << 25
"""The logits that a model's output layer makes at once, unless the device takes more in one slice."""


class ModelTeacher:
    def __init__(
        self, model: Any, content: Content, *, device: Any, batch_size: int, documents_alone: bool, longest: int
    ) -> None:
        self._batch_size, self._documents_alone = batch_size, documents_alone
        is_named = isinstance(model, str | os.PathLike)
        weight = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
        usual = "cuda" if is_named and torch.cuda.is_available() else "cpu" if weight is None else weight.device
        self._device = checked_device(usual if device is None else device)
        name = os.fspath(model) if is_named else getattr(model, "name_or_path", "")
        if name:
            _check_tokenizer(name, content, required=is_named)
        if is_named:
            model = _load(name, self._device)
        elif not callable(model):
            raise OptionError(
                f"model is a {type(model).__name__}. Give a name, a path, or a callable from ids to logits."
            )
        self.name = stored_name(name) or getattr(model, "__name__", type(model).__name__)
        self._model = model.to(self._device).eval() if isinstance(model, torch.nn.Module) else model
        limit = getattr(getattr(model, "config", None), "max_position_embeddings", None)
        if limit and longest - 1 > limit:
            raise InputError(
                f"{self.name} takes {limit:,} positions, and the longest sample has {longest - 1:,}."
                " Write the dataset with a smaller --seq-len or --max-length."
            )
        self.vocab_size, self.identity = 0, ""
        self._forward: Callable[[Tensor], Tensor] = self._logits
        self._head: Callable[[Tensor], Tensor] = lambda logits: logits

    @torch.inference_mode()
    def probe(self, ids: np.ndarray[Any, Any]) -> None:
        """Learn the vocabulary, and whether the output layer alone turns hidden states into these logits.

        If it does, a batch's logits never exist all at once.
        """
        embeddings = getattr(getattr(self._model, "get_input_embeddings", lambda: None)(), "num_embeddings", 1 << 62)
        inputs = torch.from_numpy(ids.clip(0, embeddings - 1))[None].to(self._device)
        logits = self._logits(inputs)
        self.vocab_size, self.identity = logits.shape[-1], f"{logits.float().nan_to_num().std().item():.3g}"
        body, head = getattr(self._model, "base_model", None), getattr(self._model, "lm_head", None)
        if body is not None and head is not None and body is not self._model:

            def hidden_states(inputs: Tensor) -> Tensor:
                states: Tensor = body(input_ids=inputs, use_cache=False)[0]
                return states

            states = hidden_states(inputs)
            if states.shape[-1] == getattr(head, "in_features", None):
                head = _reusing_memory(head, states)
                if torch.allclose(head(states[0]).float(), logits[0].float(), atol=1e-4):
                    self._forward, self._head = hidden_states, head

    def spans(self, samples: Sequence[Sample]) -> Iterator[Span]:
        """Sequences of like length are run together, padded on the right, which a causal model cannot see."""
        runs = [Run(at, *ends) for at, sample in enumerate(samples) for ends in itertools.pairwise(self._edges(sample))]
        runs.sort(key=lambda run: run.start - run.stop)
        most_rows = max(HEAD_VALUES // self.vocab_size, slice_rows(self.vocab_size, self._device))
        for first in range(0, len(runs), self._batch_size):
            batch = runs[first : first + self._batch_size]
            lengths = np.array([run.stop - run.start for run in batch])
            is_real = np.arange(lengths[0]) < lengths[:, None]
            inputs = np.zeros(is_real.shape, np.int64)
            inputs[is_real] = np.concatenate([samples[at].ids[start:stop] for at, start, stop in batch])
            outputs = self._forward(torch.from_numpy(inputs).to(self._device)).flatten(0, 1)
            # Equal parts, since a short one costs a whole pass over the output layer too.
            count = -(-int(lengths.sum()) // most_rows)
            parts: Iterable[Tensor] = outputs.chunk(count)
            if not is_real.all():
                real = sent_to(outputs, torch.from_numpy(np.flatnonzero(is_real)))
                parts = map(outputs.__getitem__, real.chunk(count))
            yield Span(batch, map(self._head, parts))

    def _edges(self, sample: Sample) -> list[int]:
        starts = sample.flags(STARTS) if self._documents_alone else None
        return sorted({0, *([] if starts is None else np.flatnonzero(starts).tolist()), len(sample.ids) - 1})

    def _logits(self, inputs: Tensor) -> Tensor:
        output = self._model(inputs)
        output = getattr(output, "logits", output[0] if isinstance(output, tuple) else output)
        logits = output if isinstance(output, Tensor) else torch.as_tensor(output, device="cpu")
        if logits.shape[:-1] != inputs.shape:
            raise InputError(
                f"{self.name} gave {tuple(logits.shape)} for ids of {tuple(inputs.shape)}."
                " Return logits of [batch, positions, vocabulary]."
            )
        return logits


def _reusing_memory(head: Any, states: Tensor) -> Any:
    """A plain output layer whose logits last until its next call. On a CPU, fresh memory adds a quarter to its time."""
    is_plain = type(head) is torch.nn.Linear and head.bias is None and head.weight.dtype == states.dtype
    if not (is_plain and states.is_cpu and head.weight.is_cpu):
        return head
    logits = states.new_empty(0)
    return lambda some: torch.mm(some, head.weight.T, out=logits.resize_(len(some), head.out_features))


def _load(name: str, device: torch.device) -> Any:
    transformers = require("transformers", "teacher", "--model")
    try:
        # A CPU is slow in the half-precision types that most weights are stored in.
        return transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32 if device.type == "cpu" else "auto", trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise OptionError(f"{name!r} cannot be loaded as a causal language model: {reason} Check --model.") from None


def _check_tokenizer(name: str, content: Content, *, required: bool) -> None:
    if not content.tokenizer:
        return
    try:
        definition = find_definition(name, for_chat=False)
    except OptionError:
        if required and not os.path.isdir(name):
            raise
        return  # Weights that were saved without a tokenizer: only the size of the vocabulary can be checked.
    if vocabulary_fingerprint(parse_tokenizer(definition.json).get_vocab()) != content.tokenizer.fingerprint:
        raise InputError(
            f"The teacher {name!r} has another tokenizer than the dataset's, {content.tokenizer.name!r}."
            f" Write the dataset with --tokenizer {name}."
        )
