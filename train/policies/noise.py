"""The random numbers that the built-in policies use, as pure functions of each sample's seed (`batch["seed"]`).

Torch's generator would make a sample's noise depend on its batch. With these, neither the batch size, the number of
ranks nor a resume changes it. Each number is a SplitMix64 hash of the seed and a counter, computed on the device.
"""

import math

import torch
from torch import Tensor

# SplitMix64's constants. Torch computes in int64, so subtracting 2**64 gives the signed integer with the same bits.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64
_GOLDEN_INVERSE = pow(_GOLDEN, -1, 2**64) - 2**64

_COUNTERS_PER_STREAM = 1 << 40
_RANDOM_BITS = 23  # An integer of 23 bits, plus a half, is exact in a float32.


def _unsigned_shift_right(words: Tensor, shift: int) -> Tensor:
    """Shift int64 values as if they were unsigned. `>>` alone would fill the top bits with the sign."""
    return (words >> shift) & ((1 << (64 - shift)) - 1)


def uniform(seeds: Tensor, stream: int, *shape: int) -> Tensor:
    """Float32 (B, *shape), strictly between 0 and 1, from int64 `seeds` (B,).

    A policy that needs several independent draws for one sample uses another `stream` number for each.
    """
    # The words are seed + counter * _GOLDEN, modulo 2**64, rearranged so that the product is taken last. torch.compile
    # would make `counter * _GOLDEN` part of an index, and a CUDA kernel's indices cannot hold that constant.
    starts = seeds * _GOLDEN_INVERSE + stream * _COUNTERS_PER_STREAM
    counters = torch.arange(1, math.prod(shape) + 1, device=seeds.device)
    words = (starts[:, None] + counters) * _GOLDEN

    words = (words ^ _unsigned_shift_right(words, 30)) * _FIRST_MULTIPLIER
    words = (words ^ _unsigned_shift_right(words, 27)) * _SECOND_MULTIPLIER

    top_bits = _unsigned_shift_right(words, 64 - _RANDOM_BITS)
    fractions = (top_bits.float() + 0.5).div(2**_RANDOM_BITS)
    return fractions.reshape(len(seeds), *shape)


def normal(seeds: Tensor, stream: int, *shape: int) -> Tensor:
    """Standard normal float32 (B, *shape), made by passing `uniform` through the inverse of the normal CDF."""
    return torch.erfinv(2 * uniform(seeds, stream, *shape) - 1) * math.sqrt(2)
