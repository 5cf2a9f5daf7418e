"""The options of `load`, checked once."""

import dataclasses
import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from wdsload.errors import OptionError
from wdsload.order.cuts import LastBatch
from wdsload.quantities import byte_count, seconds, whole_number
from wdsload.storage import Access
from wdsload.storage.store import DEFAULT_TIMEOUT_S

EXTRA_KEYS = ("source_id", "sample_mask", "sample_id", "position_ids", "cu_seq_lens")

_CHOICES = {
    "last_batch": ("short", "pad", "drop"),
    "tensors": ("torch", "numpy"),
    "layout": ("shifted", "hf"),
    "padding": ("longest", "max_length"),
    "padding_side": ("right", "left"),
}
_LOWEST = {
    **dict.fromkeys(("batch_size", "max_tokens", "shuffle_buffer", "epochs", "steps_per_epoch", "world_size"), 1),
    **dict.fromkeys(("seq_len", "pad_to_multiple_of", "max_length"), 1),
    "rank": 0,
    "seed": -(1 << 63),
    "pad_id": -(1 << 63),
}
_FLAGS = ("shuffle", "teacher", "random_offset", "monolingual", "single_domain", "whole_pages", "group_by_length")
_NEED_BATCHES = ("monolingual", "whole_pages", "group_by_length", "device")
_ONLY_FOR = {
    ("windows",): ("seq_len", "random_offset"),
    ("qa",): ("single_domain", "whole_pages"),
    ("windows", "documents"): ("layout", "teacher"),
    ("documents", "qa"): ("padding", "pad_to_multiple_of", "max_length", "group_by_length", "max_tokens"),
    ("windows", "documents", "qa"): ("batch_size", "padding_side", "pad_id", "extra_keys"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/api.md describes each."""

    batch_size: int | None = None
    max_tokens: int | None = None
    split: str = "train"
    languages: Sequence[str] | None = None
    seed: int = 0
    shuffle: bool | None = None
    shuffle_buffer: int | None = None
    epochs: int | None = 1
    steps_per_epoch: int | None = None
    rank: int | None = None
    world_size: int | None = None
    last_batch: LastBatch = "short"
    tensors: Literal["torch", "numpy"] = "torch"
    device: Any = None
    layout: Literal["shifted", "hf"] = "shifted"
    extra_keys: Sequence[str] = ()
    teacher: bool | None = None
    seq_len: int | None = None
    random_offset: bool = False
    weights: Mapping[Any, Any] | None = None
    alpha: float | None = None
    unimax: tuple[float, float] | Mapping[str, float] | None = None
    monolingual: bool = False
    single_domain: bool = False
    whole_pages: bool | None = None
    padding: Literal["longest", "max_length"] = "longest"
    padding_side: Literal["right", "left"] = "right"
    pad_to_multiple_of: int | None = None
    pad_id: int | None = None
    max_length: int | None = None
    group_by_length: bool = False
    cache_dir: str | os.PathLike[str] | None = None
    cache_size: int | str | None = None
    timeout: float = DEFAULT_TIMEOUT_S
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> "Options":
        names = [option.name for option in dataclasses.fields(cls)]
        values = dict(given)
        for name, value in given.items():
            if name not in names:
                close = difflib.get_close_matches(name, names, 1)
                raise OptionError(f"There is no option {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
            if name in _CHOICES and value not in _CHOICES[name]:
                raise OptionError(f"{name} is {value!r}. Choose one of {_CHOICES[name]}.")
            if name in _LOWEST and (value is not None or name == "seed"):
                values[name] = whole_number(name, value, _LOWEST[name])
            if name in _FLAGS and value not in (None, True, False):
                raise OptionError(f"{name} is {value!r}. Give True or False.")
            if name in ("languages", "extra_keys") and value is not None:
                values[name] = (value,) if isinstance(value, str) else tuple(value)
        options = cls(**{**values, "extra_keys": values.get("extra_keys") or ()})
        options._check_combinations()
        return options

    @property
    def shuffled(self) -> bool:
        return self.split == "train" if self.shuffle is None else bool(self.shuffle)

    @property
    def batched(self) -> bool:
        return self.batch_size is not None or self.max_tokens is not None

    @property
    def least_rows(self) -> int:
        """The rows that fillers make a batch up to."""
        return (self.batch_size or 1) if self.last_batch == "pad" else int(self.batched)

    @property
    def separates_documents(self) -> bool:
        return "position_ids" in self.extra_keys or "cu_seq_lens" in self.extra_keys

    @property
    def uses_lengths(self) -> bool:
        return self.group_by_length or self.max_tokens is not None

    def access(self, max_open_files: int = Access.max_open_files) -> Access:
        if self.cache_size is not None and self.cache_dir is None:
            raise OptionError("cache_size needs cache_dir, the folder to keep downloaded blocks in.")
        return Access(
            seconds("timeout", self.timeout),
            dict(self.storage_options or {}),
            None if self.cache_dir is None else os.path.abspath(os.path.expanduser(self.cache_dir)),
            None if self.cache_size is None else byte_count("cache_size", self.cache_size),
            max_open_files=max_open_files,
        )

    def check_kind(self, kind: str, *, tokenized: bool) -> None:
        """Refuse options that cannot apply to this kind of sample."""
        for kinds, names in _ONLY_FOR.items():
            for name in names:
                if kind not in kinds and getattr(self, name) not in (getattr(Options, name), False):
                    remedy = "Pass batch_size=None and add stock stages" if name == "batch_size" else "Leave it out"
                    raise OptionError(f"{name} applies to {' and '.join(kinds)}, and this data is {kind}. {remedy}.")
        if kind == "qa" and self.separates_documents:
            raise OptionError("position_ids and cu_seq_lens apply to windows and documents, and this data is qa.")
        for name in () if tokenized or kind != "qa" else (*_ONLY_FOR["documents", "qa"], "padding_side", "pad_id"):
            if getattr(self, name) != getattr(Options, name):
                raise OptionError(f"{name} needs tokens, and this dataset holds text. Write it with --tokenizer.")

    def _check_combinations(self) -> None:
        unknown = [key for key in self.extra_keys if key not in EXTRA_KEYS]
        unbatched = [name for name in _NEED_BATCHES if getattr(self, name) not in (None, False) and not self.batched]
        multiple = self.pad_to_multiple_of or 1
        for is_wrong, message in (
            (unknown, f"extra_keys has {unknown}. Choose from {EXTRA_KEYS}."),
            (self.batch_size and self.max_tokens, "max_tokens replaces batch_size. Give one of them."),
            (unbatched, f"{' and '.join(unbatched)} applies to batches. Give a batch_size."),
            (
                not self.batched and "cu_seq_lens" in self.extra_keys,
                "cu_seq_lens describes a whole batch. Give a batch_size.",
            ),
            (self.last_batch == "pad" and not self.batch_size, 'last_batch="pad" fills up to batch_size. Give one.'),
            (self.last_batch == "drop" and self.max_tokens, 'last_batch="drop" needs batch_size, not max_tokens.'),
            ((self.rank is None) != (self.world_size is None), "Give both rank and world_size, or neither."),
            (
                self.world_size and (self.rank or 0) >= self.world_size,
                f"rank is {self.rank}, and must be below world_size, {self.world_size}.",
            ),
            (self.shuffle_buffer and not self.shuffled, "shuffle_buffer needs shuffle=True."),
            (self.device is not None and self.tensors == "numpy", 'device needs tensors="torch".'),
            (self.padding == "max_length" and not self.max_length, 'padding="max_length" needs max_length.'),
            (
                self.padding == "max_length" and self.uses_lengths,
                'With padding="max_length" all rows are equally wide. Leave out group_by_length and max_tokens.',
            ),
            (
                (self.max_length or 0) % multiple,
                f"max_length, {self.max_length}, is not a multiple of pad_to_multiple_of, {multiple}. Change one.",
            ),
            (self.languages == (), "languages is empty. Name at least one, or leave it out to read all."),
        ):
            if is_wrong:
                raise OptionError(message)
