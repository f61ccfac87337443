"""Integer hashes and permutations of our own, so that no library's version can change an order.

Golden vectors pin all of this. A change needs a new order version, with the old one kept for saved states.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tiercache import _native
from tiercache._base.ranges import Ints

Words: TypeAlias = NDArray[np.uint64]

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
FIRST_MULTIPLIER, SECOND_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_ROUNDS = 8


def _words(value: int | NDArray[Any]) -> Words:
    if isinstance(value, int):
        return np.array([value % (1 << 64)], np.uint64)
    return value.astype(np.uint64, copy=False)


def hash_of(*parts: int | NDArray[Any]) -> Words:
    """Hash the parts together with SplitMix64. Arrays among them broadcast against each other."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = (state ^ _words(part)) + GOLDEN_GAMMA
        state = (state ^ (state >> 30)) * FIRST_MULTIPLIER
        state = (state ^ (state >> 27)) * SECOND_MULTIPLIER
        state ^= state >> 31
    return state


def permute(positions: Ints, sizes: int | Ints, keys: Words) -> Ints:
    """Return where each position goes in the pseudorandom permutation of `range(size)` that its key selects.

    A Feistel network shuffles a near-square grid of at least that size, and is applied again to results past it.
    """
    limits = _words(sizes)
    if _native.compiled:
        table = np.empty((3, len(positions)), np.uint64)
        table[0], table[1], table[2] = positions, limits, keys
        _native.compiled.permute(table)
        return table[0, :].view(np.int64)
    rows = np.sqrt(limits).astype(np.uint64) + 1
    columns = (limits + rows - 1) // rows
    values = _feistel(_words(positions), rows, columns, keys)
    outside = np.flatnonzero(values >= limits)
    while len(outside):
        limit, *grid = (part if len(part) == 1 else part[outside] for part in (limits, rows, columns, keys))
        values[outside] = _feistel(values[outside], *grid)
        outside = outside[values[outside] >= limit]
    return values.view(np.int64)


def _feistel(values: Words, rows: Words, columns: Words, keys: Words) -> Words:
    halves, moduli = list(np.divmod(values, columns)), (rows, columns)
    for number in range(_ROUNDS):
        side = number % 2
        keys = keys * SECOND_MULTIPLIER + GOLDEN_GAMMA
        noise = (halves[1 - side] + keys) * FIRST_MULTIPLIER
        noise ^= noise >> 32
        noise *= SECOND_MULTIPLIER
        noise >>= 32
        noise *= moduli[side]
        noise >>= 32
        noise += halves[side]
        halves[side] = np.minimum(noise, noise - moduli[side])  # below the modulus, the difference wraps
    joined: Words = halves[0] * columns + halves[1]
    return joined


def sort_within(groups: Ints, keys: Words, key_bits: int) -> Ints:
    """Return the indices that sort stably by `groups`, which must be ascending, and then by `keys`."""
    place_bits = len(groups).bit_length()
    packed = groups.view(np.uint64) << key_bits | keys
    if int(groups[-1]).bit_length() + key_bits + place_bits > 64:
        return packed.argsort(kind="stable")
    packed = packed << place_bits | np.arange(len(groups), dtype=np.uint64)
    packed.sort()  # several times faster than a stable argsort
    return (packed & ((1 << place_bits) - 1)).view(np.int64)
