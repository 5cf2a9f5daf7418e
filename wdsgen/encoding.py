"""A batch of documents to runs of ids, with their special tokens and targets. This is the work that threads share."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from wdsgen.inputs.documents import Chat, Document, Exchange, Ids
from wdsgen.inputs.records import BadRecordError
from wdsgen.runs import Fragments, id_dtype, join_runs, surround, take_runs
from wdsgen.tokenizing.encoder import Encoder
from wdsgen.tokenizing.subword import SubwordEncoder
from wdsload.arrays import Array, offsets
from wdsload.errors import InputError
from wdsload.format.tokens import Runs

SPELLED = "special tokens spelled in the text"


@dataclass
class Encoded:
    documents: list[Document]
    fragments: Fragments | None = None
    highest_id: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    bad: list[tuple[Document, str]] = field(default_factory=list)


@dataclass(frozen=True)
class DocumentEncoder:
    encoder: Encoder | None
    vocab_size: int | None
    dtype: str | None
    """None if the largest id decides."""

    def __call__(self, documents: list[Document]) -> Encoded:
        """All the documents hold the same type of content."""
        result, first = Encoded(documents), documents[0].content
        if isinstance(first, Ids):
            runs = self._ids(result)
        elif isinstance(first, Chat):
            runs = self._chats(result)
        else:
            runs = self._exchanges(result) if isinstance(first, Exchange) else self._texts(result)
        if runs is not None:
            opens, closes, records = np.array([(d.opens, d.closes, d.record) for d in result.documents], np.int64).T
            has_bounds = not isinstance(first, Ids) or first.has_bounds
            result.fragments = Fragments(runs, opens.astype(bool), closes.astype(bool), records, has_bounds)
        return result

    @property
    def _closing(self) -> tuple[int, ...]:
        assert self.encoder
        closing, eos_id = self.encoder.closing, self.encoder.eos_id
        return closing if eos_id is None or closing[-1:] == (eos_id,) else (*closing, eos_id)

    def _encode(self, texts: list[str], result: Encoded) -> tuple[Array, Array]:
        assert self.encoder
        try:
            ids, lengths = self.encoder.encode(texts)
        except (UnicodeEncodeError, TypeError):
            where = result.documents[0]
            raise InputError(
                f"At or after {where.origin.place(where.number)}, a text holds half of a surrogate pair. Remove it."
            ) from None
        return ids.astype(self.dtype, copy=False), lengths

    def _texts(self, result: Encoded) -> Runs:
        assert self.encoder
        documents = result.documents
        texts = [str(document.content) for document in documents]
        result.counts[SPELLED] += self.encoder.count_spelled(texts)
        contexts = [document.context for document in documents]
        ids, lengths = self._encode(list(map(str.__add__, contexts, texts)), result)
        if any(contexts):
            _, repeated = self._encode(contexts, result)
            runs = take_runs(Runs(ids, lengths), offsets(lengths)[:-1] + repeated, lengths - repeated)
            ids, lengths = runs.ids, runs.lengths
        opens, closes = np.array([(document.opens, document.closes) for document in documents]).T
        return surround(ids, lengths, self.encoder.opening, self._closing, opens, closes)

    def _exchanges(self, result: Encoded) -> Runs:
        assert self.encoder
        texts = [str(text) for document in result.documents for text in document.content]
        result.counts[SPELLED] += self.encoder.count_spelled(texts)
        is_prompt = np.arange(len(texts)) % 2 == 0
        halves = surround(*self._encode(texts, result), self.encoder.opening, self._closing, is_prompt, ~is_prompt)
        # An empty response leaves no target, or the model would learn to say nothing.
        is_target = ~is_prompt & np.array([bool(text.strip()) for text in texts])
        return Runs(halves.ids, halves.lengths.reshape(-1, 2).sum(axis=1), None, np.repeat(is_target, halves.lengths))

    def _chats(self, result: Encoded) -> Runs | None:
        from wdsgen.tokenizing.chat import chat_encoder

        assert isinstance(self.encoder, SubwordEncoder)
        with self.encoder.backends.lock:
            chats = chat_encoder(self.encoder)
        documents, result.documents, parts = result.documents, [], []
        for document in documents:
            assert isinstance(document.content, Chat)
            try:
                ids, targets, texts, num_dropped = chats.encode(document.content.messages)
            except BadRecordError as error:
                result.bad.append((document, str(error)))
                continue
            result.counts[SPELLED] += self.encoder.count_spelled(texts)
            result.counts["turns whose reasoning the chat template left out"] += num_dropped
            result.documents.append(document)
            parts.append(Runs(ids.astype(self.dtype), np.array([len(ids)]), None, targets))
        return join_runs(parts) if parts else None

    def _ids(self, result: Encoded) -> Runs | None:
        limit = self.vocab_size or 1 << 32
        contents = [document.content for document in result.documents if isinstance(document.content, Ids)]
        arrays = [content.ids for content in contents]
        one_type = len({array.dtype for array in arrays}) == 1
        ids = (
            arrays[0]
            if len(arrays) == 1
            else np.concatenate(arrays, dtype=None if one_type else np.int64, casting="unsafe")
        )
        highest = int(ids.max())
        if highest >= limit or (ids.dtype.kind == "i" and ids.min() < 0):
            return self._without_bad_ids(result, arrays, limit)
        result.highest_id = highest
        targets = [content.targets for content in contents if content.targets is not None]
        ids = ids.astype(self.dtype or id_dtype(highest + 1), copy=False)
        return Runs(ids, np.array(list(map(len, arrays))), None, np.concatenate(targets) if targets else None)

    def _without_bad_ids(self, result: Encoded, arrays: list[Array], limit: int) -> Runs | None:
        documents, result.documents = result.documents, []
        for document, ids in zip(documents, arrays, strict=True):
            if not len(outside := np.flatnonzero((ids < 0) | (ids.astype(np.uint64) >= limit))):
                result.documents.append(document)
                continue
            problem = (
                f"the id {ids[outside[0]]} is not from 0 to {limit - 1:,}. Check --dtype, --vocab-size and --tokenizer."
            )
            if document.origin.file.format == "tokens":
                raise InputError(f"{document.origin.place(document.number + int(outside[0]))}: {problem}")
            result.bad.append((document, problem))
        return self._ids(result) if result.documents else None
