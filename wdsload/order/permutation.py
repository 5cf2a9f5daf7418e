"""Seeds and permutations from fixed integer hashes. NumPy's generators may change between releases; these cannot."""

import json
from typing import Any

import numpy as np
import xxhash

from wdsload.arrays import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive(*parts: int | str) -> int:
    """A 64-bit key for one purpose. Unlike `seed + epoch`, different parts never give related keys."""
    return xxhash.xxh3_64_intdigest(json.dumps(parts).encode())


def hashes(values: Array, key: Array | int) -> Array:
    """A uint64 for each value: SplitMix64's output function, which maps distinct values to distinct hashes."""
    mixed: Array = values.astype(np.uint64) * _GOLDEN + np.asarray(key).astype(np.uint64)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return np.asarray(mixed)


def permutation(size: int, key: int) -> Array:
    return np.argsort(hashes(np.arange(size), key))


def permute(index: Array, size: Array, key: Array) -> Array:
    """Element `index[i]` of a permutation of `size[i]` things, chosen by `key[i]`, without building any of them.

    Each round multiplies, adds and folds within the next power of two. A result past `size` goes round again.
    """
    bits = np.frexp((size - 1).astype(np.float64))[1].astype(np.uint32)
    mask: Any
    fold: Any
    low: Any
    high: Any
    mask, fold = (np.uint32(1) << bits) - np.uint32(1), (bits >> np.uint32(1)) + np.uint32(1)
    key = key.astype(np.uint64)
    low, high = key.astype(np.uint32), (key >> np.uint64(32)).astype(np.uint32)
    result, sizes = np.empty(len(index), np.int64), size
    pending: Array
    value: Any
    pending, value = np.arange(len(index)), index.astype(np.uint32)
    while len(pending):
        for shift in (np.uint32(0), np.uint32(10), np.uint32(20)):
            value = (value * ((low >> shift) | np.uint32(1)) + (high >> shift)) & mask
            value ^= value >> fold
        result[pending] = value
        outside = np.flatnonzero(value >= size)
        pending, value, size, mask, fold, low, high = (
            column[outside] for column in (pending, value, size, mask, fold, low, high)
        )
    # Few rounds are uneven for tiny sizes. A last turn makes every place equally likely.
    return (result + (key >> np.uint64(23)).view(np.int64)) % sizes
