"""Files of token ids: `.npy`, headerless (nanoGPT, OLMo), llm.c, Megatron and datatrove."""

import contextlib
import itertools
import os
import struct
import tokenize
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from wdsgen.inputs.files import InputFile, Opener
from wdsgen.inputs.token_indexes import INDEX_BY_SUFFIX, PARSE_ERRORS, TokenIndex, bounds_in
from wdsgen.locations import is_http
from wdsload.arrays import Array
from wdsload.errors import InputError, NotFoundError, WdsError

CHUNK_TOKENS = 1 << 20

_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_HEADER_BYTES = 1024
_LARGEST_LIKELY_ID = 1 << 24


@dataclass(frozen=True)
class TokenLayout:
    dtype: np.dtype[Any]
    offset_bytes: int
    num_tokens: int
    bounds: Callable[[int, int], Array] | None = None
    """The edges of documents, from the first at or after one place to the first at or after another.

    None if the file does not mark documents.
    """


def is_token_array(source: Any) -> bool:
    """Whether a Python object is one stream of ids."""
    return getattr(source, "ndim", None) == 1 and str(source.dtype).removeprefix("torch.").startswith(
        ("int", "uint", "float")
    )


def token_layout(file: InputFile, opener: Opener) -> TokenLayout:
    if file.source is not None:
        return TokenLayout(_integer(np.asarray(file.source[:1]).dtype, file), 0, len(file.source))
    if file.compression or file.size_bytes is None:
        raise InputError(f"{file.name}: a token file is read in pieces, so it must be a plain file. Unpack it first.")
    with opener.binary(file) as stream:
        head = stream.read(16)
        stream.seek(0)
        layout = _npy(stream, file) if head.startswith(b"\x93NUMPY") else _llm_c(head) or _indexed(file, opener)
    given = opener.settings.dtype
    if layout is None:
        if not given:
            raise InputError(f"{file.name} has no header that tells its type. Give --dtype, such as uint16.")
        dtype = np.dtype(given).newbyteorder("<")
        layout = TokenLayout(dtype, 0, file.size_bytes // dtype.itemsize)
    if given and layout.dtype.name != given:
        raise InputError(f"{file.name} says that it holds {layout.dtype.name}, and --dtype is {given}. Leave it out.")
    if (expected := layout.offset_bytes + layout.num_tokens * layout.dtype.itemsize) != file.size_bytes:
        raise InputError(
            f"{file.name} has {file.size_bytes:,} bytes, and {layout.num_tokens:,} ids of {layout.dtype.name} would"
            f" make {expected:,}. The file is cut, or --dtype is wrong."
        )
    return layout


def read_tokens(
    file: InputFile, layout: TokenLayout, opener: Opener, start: int, stop: int, bounds: Array | None = None
) -> Iterator[Array]:
    """The ids from `start` to `stop`, some at a time. A chunk ends at one of `bounds` if it can."""
    cuts = [start]
    while cuts[-1] < stop:
        reach = min(stop, cuts[-1] + CHUNK_TOKENS)
        bound = 0 if bounds is None else int(bounds[bounds.searchsorted(reach, "right") - 1])
        cuts.append(bound if cuts[-1] < bound <= reach else reach)
    edges = itertools.pairwise(cuts)
    if file.source is not None:
        yield from (np.asarray(file.source[first:last]) for first, last in edges)
        return
    with opener.binary(file) as stream:
        stream.seek(layout.offset_bytes + start * layout.dtype.itemsize)
        for first, last in edges:
            data = stream.read((last - first) * layout.dtype.itemsize)
            if len(data) != (last - first) * layout.dtype.itemsize:
                raise InputError(f"{file.name} got shorter while it was being read. Run the command again.")
            yield np.frombuffer(data, layout.dtype)


def check_width(ids: Array, file: InputFile, vocab_size: int | None) -> None:
    """A --dtype that is too wide shows as huge ids, and one that is too narrow as a high half of 0 or 1."""
    if not vocab_size and ids.max() >= _LARGEST_LIKELY_ID:
        raise InputError(
            f"{file.name} holds the id {ids.max():,} when read as {ids.dtype.name}. Give a narrower --dtype, such as"
            " uint16, or --vocab-size if the ids are really that large."
        )
    low, high = ids[: len(ids) // 2 * 2].reshape(-1, 2).T
    if len(low) >= 32 and ids.itemsize > 1 and high.max() <= 3 < low.max() and len(np.unique(low)) > 8:
        raise InputError(
            f"{file.name}: every second id is 0 or close to it, so the ids are wider than {ids.dtype.name}."
            " Give a wider --dtype, such as uint32 or int64."
        )


def _integer(dtype: np.dtype[Any], file: InputFile) -> np.dtype[Any]:
    if dtype.kind not in "iu":
        raise InputError(f"{file.name} holds {dtype}, and token ids are integers. Save them as integers.")
    return dtype


def _npy(stream: BinaryIO, file: InputFile) -> TokenLayout:
    try:
        major, _ = np.lib.format.read_magic(stream)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError):
        raise InputError(f"{file.name} has a broken .npy header. Save it again with numpy.save.") from None
    _integer(dtype, file)
    if len(shape) == 1 and shape[0] >= 0:
        return TokenLayout(dtype, stream.tell(), shape[0])
    if len(shape) != 2 or is_fortran or min(shape) < 1 or shape[0] * shape[1] > (file.size_bytes or 0):
        raise InputError(
            f"{file.name} has the shape {shape}, or is cut. Save one stream of ids,"
            " or a row for each document in C order."
        )
    num_rows, width = shape

    def bounds(start: int, stop: int) -> Array:
        return np.arange(-(-start // width), -(-stop // width) + 1) * int(width)

    return TokenLayout(dtype, stream.tell(), num_rows * width, bounds)


def _llm_c(head: bytes) -> TokenLayout | None:
    magic, _, count = struct.unpack("<iii", head[:12].ljust(12, b"\0"))
    return TokenLayout(np.dtype(_LLM_C_DTYPES[magic]), _LLM_C_HEADER_BYTES, count) if magic in _LLM_C_DTYPES else None


def _indexed(file: InputFile, opener: Opener) -> TokenLayout | None:
    """The layout that an index beside the file gives."""
    path, mark, query = file.location.partition("?") if is_http(file.location) else (file.location, "", "")
    stem, suffix = os.path.splitext(path)
    if file.member or suffix not in INDEX_BY_SUFFIX:
        return None
    index_suffix, open_index = INDEX_BY_SUFFIX[suffix]
    beside = InputFile(stem + index_suffix + mark + query, "tokens", None)

    @contextlib.contextmanager
    def opened() -> Iterator[TokenIndex]:
        with opener.quiet().binary(beside) as stream:
            try:
                yield open_index(stream, file.size_bytes or 0)
            except WdsError:
                raise
            except PARSE_ERRORS as error:
                raise InputError(f"{beside.name} is not an index of {file.name} ({error}). Copy both again.") from None

    def bounds(start: int, stop: int) -> Array:
        with opened() as index:
            return bounds_in(index, start, stop)

    with contextlib.suppress(NotFoundError), opened() as index:
        return TokenLayout(index.dtype, 0, index.num_tokens, bounds)
    return None
