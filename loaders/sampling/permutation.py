"""Shuffles and random numbers that are pure functions of a key and a position.

They keep no state, so any process can compute the value at any position, and gets the same one on every machine. Saved
loader states depend on these exact values.
"""

import hashlib
import json
import math

import numpy as np
from numpy.typing import NDArray

from roboshard.transforms.chunking import Ints

Words = NDArray[np.uint64]

FEISTEL_ROUNDS = 6
_MIN_GRID_SIDE = 4  # a smaller grid would shuffle a tiny dataset unevenly
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment
_MANTISSA_BITS = 53  # of a float64


def derive_key(*parts: object) -> int:
    """Hash some values into a key for random numbers.

    Args:
        *parts: Values that JSON can hold, such as a seed, a label and an epoch.

    Returns:
        An unsigned 64-bit integer.
    """
    digest = hashlib.sha256(json.dumps(parts).encode()).digest()
    return int.from_bytes(digest[:8], "little")


def _mix(words: Words) -> Words:
    """Apply SplitMix64's finalizer, in which every input bit affects every output bit."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def random_words(key: int, positions: Ints, count: int) -> Words:
    """Return `count` random uint64 values for each of N positions, as (N, count)."""
    seeds = _mix(positions.astype(np.uint64) * _GOLDEN_GAMMA + np.uint64(key))
    increments = np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN_GAMMA
    return _mix(seeds[:, None] + increments)


def uniform(key: int, positions: Ints, count: int) -> NDArray[np.float64]:
    """Return `count` random floats in [0, 1) for each of N positions, as (N, count)."""
    top_bits = random_words(key, positions, count) >> np.uint64(64 - _MANTISSA_BITS)
    return top_bits / 2.0**_MANTISSA_BITS


def permute(indices: Ints, size: int, round_keys: Words) -> Ints:
    """Look up some entries of a random permutation of 0 .. size - 1, without building it.

    A Feistel network permutes the cells of a grid that is slightly larger than `size`. A result of `size` or more goes
    through the network again until it is in range, which is known as cycle walking.

    Args:
        indices: (N,), each below `size`.
        size: The length of the permutation.
        round_keys: (N, FEISTEL_ROUNDS). Indices that have equal rows here go through the same permutation.

    Returns:
        int64 (N,): where each index is sent.
    """
    rows = max(_MIN_GRID_SIDE, math.isqrt(size - 1) + 1)  # the square root, rounded up
    columns = max(_MIN_GRID_SIDE, (size + rows - 1) // rows)
    values = indices.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left_size = np.uint64(rows)
        right_size = np.uint64(columns)
        left, right = np.divmod(values[pending], right_size)
        for keys in round_keys[pending].T:
            noise = _mix(right ^ keys) >> np.uint64(1)  # 63 bits, so that the sum cannot overflow
            mixed = (left + noise) % left_size
            left, right = right, mixed
            left_size, right_size = right_size, left_size
        values[pending] = left * right_size + right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
