"""What the writers need of a tokenizer, and the two that need no files."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from wdsgen.runs import id_dtype
from wdsload.arrays import Array
from wdsload.format.manifest import Content, TokenizerInfo, digest
from wdsload.format.tokenizer import CharTokenizer

CONTEXT_CHARS = 256
"""The text before a cut that is tokenized again with what follows it."""


class Encoder(ABC):
    """Safe to use from several threads, and small enough to send to another process."""

    info: TokenizerInfo
    vocab_size: int
    eos_id: int | None
    pad_id: int | None
    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()
    """The special tokens that the tokenizer itself puts around a text."""
    definition: bytes | None = None
    """The tokenizer.json to store with the dataset."""
    is_slow = False
    """Whether tokenizing takes far longer than all other work on a text."""

    @abstractmethod
    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        """All ids end to end, with no special token added, and how many belong to each text."""

    def identity(self) -> str:
        """Whatever decides its ids, beyond what the manifest says of it."""
        return digest(self.definition or b"")

    def find_cut(self, text: str) -> int | None:
        """A place where a long text may be cut without changing its ids."""
        return len(text)

    def count_spelled(self, texts: Sequence[str]) -> int:
        """How often the texts spell a special token."""
        return 0

    def content_fields(self) -> dict[str, Any]:
        closing_ids = {*self.closing[-1:], *(() if self.eos_id is None else (self.eos_id,))}
        return {
            "tokenizer": self.info,
            "vocab_size": self.vocab_size,
            "dtype": id_dtype(self.vocab_size),
            "eos_id": self.eos_id,
            "pad_id": self.eos_id if self.pad_id is None else self.pad_id,
            "closing_ids": tuple(sorted(closing_ids)),
        }


class TableEncoder(Encoder):
    """`bytes`, or with a table of characters `chars`. The end token, if there is one, follows the table."""

    def __init__(self, characters: str | None, *, has_end_token: bool) -> None:
        size = 256 if characters is None else len(characters)
        self.vocab_size, self.eos_id, self.pad_id = size + has_end_token, size if has_end_token else None, None
        name: Any = "bytes" if characters is None else "chars"
        identity = xxhash.xxh3_128_hexdigest(f"{name} {characters}".encode())
        self.info = TokenizerInfo(kind=name, name=name, fingerprint=identity, characters=characters)
        content = Content(kind="documents", compression="none")
        self._table = None if characters is None else CharTokenizer(content, characters)

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        if self._table:
            return self._table.to_array("".join(texts)), np.fromiter(map(len, texts), np.int64, len(texts))
        encoded = [text.encode() for text in texts]
        return np.frombuffer(b"".join(encoded), np.uint8), np.fromiter(map(len, encoded), np.int64, len(texts))
