"""Pages of question-answer pairs: `KEY.mp`, and `KEY.tokens.npy` when they are tokenized."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
import xxhash

from wdsload.arrays import Array, offsets
from wdsload.format import npy, tar
from wdsload.format.manifest import Content, Shard
from wdsload.format.samples import Samples, Wanted
from wdsload.format.tokens import TOKENS, Runs, convert_ids

PAGE = "mp"
NO_PAGE_ID = -(1 << 63)
LOWEST_PAGE_ID = -(1 << 62)
"""Ids below this are kept free, for the pages whose own id cannot serve."""


@dataclass(frozen=True)
class Page:
    id: int | str | None
    domain: str | None
    questions: list[str]
    answers: list[str]


class StoredPage(msgspec.Struct, gc=False):
    """A page's record. It holds texts, or else `lengths`: of its first question, its first answer and so on."""

    id: int | str | None
    lengths: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()
    questions: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()
    ids: bytes = b""
    """The bytes of those texts' ids, from the page's other member."""

    @property
    def num_pairs(self) -> int:
        return len(self.questions) or len(self.lengths) // 2

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        """Each question and its answer, as text or as the bytes of their ids."""
        if not self.lengths:
            return zip(self.questions, self.answers, strict=True)
        edges = offsets(self.lengths) * (len(self.ids) // max(1, sum(self.lengths)))
        texts = [self.ids[start:stop] for start, stop in itertools.pairwise(edges.tolist())]
        return zip(texts[0::2], texts[1::2], strict=True)


_decode_page = msgspec.msgpack.Decoder(StoredPage).decode


def usable_ids(page_ids: Sequence[int | str | None]) -> Array:
    """As int64, with NO_PAGE_ID for those that cannot serve."""
    usable = [each if isinstance(each, int) and LOWEST_PAGE_ID <= each < 1 << 63 else NO_PAGE_ID for each in page_ids]
    return np.array(usable, np.int64)


def encode(pages: Sequence[Page], language: str | None, runs: Runs | None) -> Samples:
    """`runs` holds the ids of each page's first question, first answer, second question and so on."""
    num_rows = np.array([len(page.questions) for page in pages])
    row_starts = offsets(num_rows)
    records: list[dict[str, Any]] = [
        {"id": _storable(page.id), "domain": page.domain, "language": language} for page in pages
    ]
    columns = {
        "num_rows": num_rows,
        "page_id": usable_ids([page.id for page in pages]),
        "domain": np.array([_domain_hash(page.domain) for page in pages], np.uint64),
    }
    if runs is None:
        for record, page in zip(records, pages, strict=True):
            record.update(questions=page.questions, answers=page.answers)
        zeros: Array = np.zeros(len(pages), np.int64)
        return Samples({PAGE: list(map(msgspec.msgpack.encode, records))}, zeros, zeros, columns)
    lengths = runs.lengths.tolist()
    for record, (start, stop) in zip(records, itertools.pairwise(row_starts.tolist()), strict=True):
        record["lengths"] = lengths[2 * start : 2 * stop]
    token_starts = offsets(runs.lengths)[2 * row_starts]
    questions, answers = runs.lengths[0::2], runs.lengths[1::2]
    return Samples(
        {TOKENS: npy.encode_runs(runs.ids, token_starts.tolist()), PAGE: list(map(msgspec.msgpack.encode, records))},
        np.diff(token_starts),
        np.maximum.reduceat(questions + answers, row_starts[:-1]),
        {**columns, "row_question_length": questions, "row_answer_length": answers},
    )


def decode(block: bytes, shard: Shard, content: Content, wanted: Wanted) -> list[StoredPage]:
    if wanted.dtype is None:
        return list(map(_decode_page, tar.unpack(block, 1, {0: 0})[0]))
    item_bytes = np.dtype(wanted.dtype).itemsize
    payloads, records = tar.unpack(block, 2, {0: npy.HEADER_BYTES, 1: 0})
    pages = list(map(_decode_page, records))
    for page, ids in zip(pages, convert_ids(payloads, block, item_bytes), strict=True):
        if sum(page.lengths) * item_bytes != len(ids):
            raise ValueError("the lengths of a page do not add up to its tokens")
        page.ids = ids
    return pages


def _storable(page_id: int | str | None) -> int | str | None:
    """msgpack's integers end at 64 bits."""
    return str(page_id) if isinstance(page_id, int) and not -(1 << 63) <= page_id < 1 << 64 else page_id


def _domain_hash(domain: str | None) -> int:
    return 0 if domain is None else xxhash.xxh3_64_intdigest(domain.encode()) | 1
