"""Pages of question-answer pairs: `KEY.mp`, and `KEY.tokens.npy` when they are tokenized."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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

Pair = tuple[Any, Any, int]
"""A decoded row: question and answer, as the bytes of their ids or as text, and the page's own id."""


@dataclass(frozen=True)
class Page:
    id: int | str | None
    domain: str | None
    questions: list[str]
    answers: list[str]


class _StoredPage(msgspec.Struct, gc=False):
    id: int | str | None
    lengths: list[int] = []
    questions: list[str] = []
    answers: list[str] = []


_decode_page = msgspec.msgpack.Decoder(_StoredPage).decode


def usable_id(page_id: int | str | None) -> int:
    return page_id if isinstance(page_id, int) and LOWEST_PAGE_ID <= page_id < 1 << 63 else NO_PAGE_ID


def encode(pages: Sequence[Page], language: str | None, runs: Runs | None) -> Samples:
    """`runs` holds the ids of each page's first question, first answer, second question and so on."""
    num_rows = np.array([len(page.questions) for page in pages])
    row_starts = offsets(num_rows)
    records: list[dict[str, Any]] = [
        {"id": _storable(page.id), "domain": page.domain, "language": language} for page in pages
    ]
    columns = {
        "num_rows": num_rows,
        "page_id": np.array([usable_id(page.id) for page in pages], np.int64),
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


def decode(block: bytes, shard: Shard, content: Content, wanted: Wanted) -> list[tuple[Pair, ...]]:
    if wanted.dtype is None:
        pages = map(_decode_page, tar.unpack(block, 1, {0: 0})[0])
        return [tuple(zip(page.questions, page.answers, itertools.repeat(usable_id(page.id)))) for page in pages]
    item_bytes = np.dtype(wanted.dtype).itemsize
    payloads, records = tar.unpack(block, 2, {0: npy.HEADER_BYTES, 1: 0})
    ids, stored = b"".join(convert_ids(payloads, block, item_bytes)), list(map(_decode_page, records))
    # All pairs of the block are cut at once. Tuples of bytes and numbers cost the garbage collector nothing.
    lengths = itertools.chain.from_iterable([page.lengths for page in stored])
    edges = (offsets(np.fromiter(lengths, np.int64)) * item_bytes).tolist()
    if edges[-1] != len(ids):
        raise ValueError("the lengths of its pages do not add up to their tokens")
    texts, counts = (
        [ids[start:stop] for start, stop in itertools.pairwise(edges)],
        [len(p.lengths) // 2 for p in stored],
    )
    page_ids = itertools.chain.from_iterable(map(itertools.repeat, [usable_id(page.id) for page in stored], counts))
    pairs = zip(texts[0::2], texts[1::2], page_ids, strict=True)
    return [tuple(itertools.islice(pairs, count)) for count in counts]


def _storable(page_id: int | str | None) -> int | str | None:
    """msgpack's integers end at 64 bits."""
    return str(page_id) if isinstance(page_id, int) and not -(1 << 63) <= page_id < 1 << 64 else page_id


def _domain_hash(domain: str | None) -> int:
    return 0 if domain is None else xxhash.xxh3_64_intdigest(domain.encode()) | 1
