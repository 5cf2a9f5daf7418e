"""Seeds and permutations from fixed integer hashes. NumPy's generators may change between releases; these cannot."""

import json

import numpy as np
import xxhash

from wdsload.arrays import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUND_SHIFTS = np.array([[0], [10], [20]], np.uint32)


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


def permute(index: Array, which: Array, sizes: Array, keys: Array) -> Array:
    """Element `index[i]` of the permutation `which[i]`. Each is of `sizes` things and chosen by `keys`; none is built.

    Each round multiplies, adds and folds within the next power of two. A result past the size goes round again.
    """
    keys = keys.astype(np.uint64)
    bits = np.frexp(sizes - 1.0)[1].astype(np.int64)
    table = np.empty((9, len(sizes)), np.uint32)
    table[:3] = sizes, (1 << bits) - 1, (bits >> 1) + 1
    table[3:6] = keys.astype(np.uint32) >> _ROUND_SHIFTS | np.uint32(1)
    table[6:] = keys >> np.uint64(32) >> _ROUND_SHIFTS
    result, pending, value = np.empty(len(index), np.uint32), np.arange(len(index)), index.astype(np.uint32)
    while len(pending):
        size, mask, fold, *terms = table.take(which[pending], 1)
        for factor, summand in zip(terms[:3], terms[3:], strict=True):
            value = (value * factor + summand) & mask
            value ^= value >> fold
        result[pending] = value
        (outside,) = (value >= size).nonzero()
        pending, value = pending[outside], value[outside]
    # Few rounds are uneven for tiny sizes. A last turn makes every place equally likely.
    turned: Array = (result + (keys >> np.uint64(23)).view(np.int64)[which]) % sizes[which]
    return turned
