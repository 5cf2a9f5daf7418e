"""The tokenizer that a dataset was written with, rebuilt from what the dataset stores."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsload.arrays import Array
from wdsload.errors import DataError, InputError
from wdsload.format.manifest import Content

IGNORE_INDEX = -100


class Tokenizer(ABC):
    """Turns text into ids and back. `encode` adds no special token and reads none."""

    def __init__(self, content: Content) -> None:
        self.name = content.tokenizer.name if content.tokenizer else ""
        self.vocab_size = content.vocab_size
        self.eos_id = content.eos_id
        self.pad_id = content.pad_id

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.to_array(text).tolist()
        return ids

    def decode(self, ids: Sequence[int] | Any) -> str:
        """The text of a list, array or tensor of ids. -100 is left out, so targets decode too."""
        array = np.asarray(ids.tolist() if hasattr(ids, "tolist") else ids, np.int64).reshape(-1)
        return self._decode(array[array != IGNORE_INDEX])

    @abstractmethod
    def to_array(self, text: str) -> Array: ...

    @abstractmethod
    def _decode(self, ids: Array) -> str: ...

    def __repr__(self) -> str:
        return f"<tokenizer {self.name!r} with {self.vocab_size} ids>"


END_SPELLING = "<|end|>"
"""How the end token of `bytes` and `chars` decodes."""


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes. The end token, if any, is 256."""

    def to_array(self, text: str) -> Array:
        return np.frombuffer(text.encode(), np.uint8)

    def _decode(self, ids: Array) -> str:
        table = [*(bytes([byte]) for byte in range(256)), END_SPELLING.encode()]
        return b"".join([table[at] for at in ids.tolist()]).decode(errors="replace")


class CharTokenizer(Tokenizer):
    """An id for each character of a stored table. The end token, if any, comes after the table."""

    def __init__(self, content: Content, characters: str) -> None:
        super().__init__(content)
        self.characters = characters
        points = code_points(characters)
        self._ids = np.full(int(points.max(initial=0)) + 2, -1, np.int32)
        self._ids[points] = np.arange(len(points))

    def to_array(self, text: str) -> Array:
        ids: Array = self._ids.take(code_points(text), mode="clip")
        if ids.min(initial=0) < 0:
            raise InputError(
                f"{text[int(ids.argmin())]!r} is not in this dataset's table of characters."
                " Write all the text in one run, or use --tokenizer bytes."
            )
        return ids

    def _decode(self, ids: Array) -> str:
        table = [*self.characters, END_SPELLING]
        return "".join([table[at] for at in ids.tolist()])


class JsonTokenizer(Tokenizer):
    """A `tokenizer.json`. `backend` is the `tokenizers.Tokenizer`, with padding and truncation off."""

    def __init__(self, content: Content, definition: bytes) -> None:
        super().__init__(content)
        self.definition = definition

    @functools.cached_property
    def backend(self) -> Any:
        try:
            return parse_tokenizer(self.definition)
        except ValueError as error:
            raise DataError(f"The dataset's tokenizer.json cannot be read: {error}. Upgrade tokenizers.") from None

    def to_array(self, text: str) -> Array:
        return np.array(self.backend.encode(text, add_special_tokens=False).ids, np.uint32)

    def _decode(self, ids: Array) -> str:
        return str(self.backend.decode(ids.tolist(), skip_special_tokens=False))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "backend"}


def parse_tokenizer(definition: bytes, *, parse_special_tokens: bool = False) -> Any:
    """A `tokenizers.Tokenizer` that never pads or cuts, and by default reads a special token's spelling as text."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_buffer(definition)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = not parse_special_tokens
    return backend


def code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def stored_tokenizer(content: Content, definition: bytes | None) -> Tokenizer:
    """The tokenizer that `content` describes. `definition` is its tokenizer.json, if it has one."""
    if definition is not None:
        return JsonTokenizer(content, definition)
    if content.tokenizer and content.tokenizer.characters is not None:
        return CharTokenizer(content, content.tokenizer.characters)
    return ByteTokenizer(content)
