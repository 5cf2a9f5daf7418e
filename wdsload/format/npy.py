"""`.npy` members. Their header always takes 128 bytes, so a reader can step over it."""

import functools
import io
import itertools
from collections.abc import Sequence

import numpy as np

from wdsload.arrays import Array

HEADER_BYTES = 128
ITEM_SIZE_AT = 23
"""The place in the header of the digit that gives the bytes of one item."""


@functools.lru_cache(maxsize=4096)
def header(descr: str, shape: tuple[int, ...]) -> bytes:
    text = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}"
    return b"\x93NUMPY\x01\x00\x76\x00" + text.encode().ljust(HEADER_BYTES - 11) + b"\n"


def encode(array: Array) -> bytes:
    return header(array.dtype.str, array.shape) + array.tobytes()


def decode(data: bytes) -> Array:
    """Any `.npy` file but a pickled one. A flat array with our own header skips NumPy's slow header parser."""
    descr = data[21:24].decode("latin-1")
    if descr in ("<u2", "<u4", "|u1"):
        array = np.frombuffer(data[HEADER_BYTES:], np.uint8)
        if data.startswith(header(descr, (len(array) // int(descr[2]),))):
            return array.view(descr).copy()
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def encode_rows(rows: Array) -> Array:
    """Each row of a 2-D array as its own file: [rows, bytes] uint8."""
    files = np.empty((len(rows), HEADER_BYTES + rows.shape[1] * rows.itemsize), np.uint8)
    files[:, :HEADER_BYTES] = np.frombuffer(header(rows.dtype.str, rows.shape[1:]), np.uint8)
    files[:, HEADER_BYTES:].view(rows.dtype)[:] = rows
    return files


def encode_runs(values: Array, bounds: Sequence[int]) -> list[bytes]:
    """Each run `values[bounds[i]:bounds[i + 1]]` as its own file."""
    data, size, descr = values.tobytes(), values.itemsize, values.dtype.str
    return [
        header(descr, (stop - start,)) + data[start * size : stop * size] for start, stop in itertools.pairwise(bounds)
    ]
