"""Files of token ids: `.npy`, headerless (nanoGPT, OLMo), llm.c, Megatron and datatrove."""

import contextlib
import struct
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from wdsgen.inputs.files import InputFile, Opener
from wdsload.arrays import Array, offsets
from wdsload.errors import InputError, NotFoundError

CHUNK_TOKENS = 1 << 20

_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_HEADER_BYTES = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}


@dataclass(frozen=True)
class TokenLayout:
    dtype: np.dtype[Any]
    offset_bytes: int
    num_tokens: int
    bounds: Array | None = None
    """Where each document starts, and the end. None if the file does not say."""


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
            " make"
            f" {expected:,}. The file is cut, or --dtype is wrong."
        )
    return layout


def read_tokens(file: InputFile, layout: TokenLayout, opener: Opener, start: int, stop: int) -> Iterator[Array]:
    """The ids from `start` to `stop`, some at a time."""
    edges = [(first, min(stop, first + CHUNK_TOKENS)) for first in range(start, stop, CHUNK_TOKENS)]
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


def check_width(ids: Array, file: InputFile) -> None:
    """A --dtype that is too narrow shows as a high half that is nearly always 0 or 1."""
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
    return TokenLayout(dtype, stream.tell(), shape[0] * shape[1], np.arange(shape[0] + 1) * shape[1])


def _llm_c(head: bytes) -> TokenLayout | None:
    magic, _, count = struct.unpack("<iii", head[:12].ljust(12, b"\0"))
    return TokenLayout(np.dtype(_LLM_C_DTYPES[magic]), _LLM_C_HEADER_BYTES, count) if magic in _LLM_C_DTYPES else None


def _indexed(file: InputFile, opener: Opener) -> TokenLayout | None:
    """The layout that an index beside the file gives."""
    path, mark, query = file.location.partition("?") if file.location.startswith("http") else (file.location, "", "")
    if file.member or not path.endswith((".bin", ".ds")):
        return None
    index_path, parse = (path[:-4] + ".idx", _megatron) if path.endswith(".bin") else (path + ".index", _datatrove)
    index = InputFile(index_path + mark + query, "tokens", None)
    with contextlib.suppress(NotFoundError), opener.binary(index) as stream:
        try:
            return parse(stream.read(), file.size_bytes or 0)
        except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
            raise InputError(f"{index.name} is not an index of {file.name} ({error}). Copy both again.") from None
    return None


def _megatron(index: bytes, size_bytes: int) -> TokenLayout:
    magic, version, code, num_sequences, num_documents = _MEGATRON_HEADER.unpack_from(index)
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise ValueError("it has another header than Megatron's")
    dtype, at = np.dtype(_MEGATRON_DTYPES[code]), _MEGATRON_HEADER.size
    lengths = np.frombuffer(index, "<i4", num_sequences, at)
    pointers = np.frombuffer(index, "<i8", num_sequences, at + 4 * num_sequences)
    firsts = np.frombuffer(index, "<i8", num_documents, at + 12 * num_sequences)
    starts = offsets(lengths)
    if lengths.min(initial=0) < 0 or firsts.min(initial=0) < 0 or (pointers != starts[:-1] * dtype.itemsize).any():
        raise ValueError("its sequences do not lie end to end")
    return TokenLayout(dtype, 0, int(starts[-1]), _bounds(starts[firsts], int(starts[-1])))


def _datatrove(index: bytes, size_bytes: int) -> TokenLayout:
    ends = np.frombuffer(index, "<i8")
    count = int(ends[-1]) if len(ends) else 0
    return TokenLayout(np.dtype("<u4" if count and size_bytes == 4 * count else "<u2"), 0, count, _bounds(ends, count))


def _bounds(edges: Array, count: int) -> Array:
    bounds = np.concatenate([[0], edges, [count]]).astype(np.int64)
    if (np.diff(bounds) < 0).any():
        raise ValueError("its documents are out of order")
    return np.unique(bounds)
