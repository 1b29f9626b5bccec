"""Measures the statistics of state and action vectors, and normalizes the vectors with them.

A build stores these statistics in the version's manifest, whose hash is the version's id. So the fields of `Dimension`
and `Statistics` are stored JSON keys, and every measurement must give the same bits on every machine.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Method = Literal["mean_std", "quantile", "min_max", "none"]

METHODS: tuple[Method, ...] = ("mean_std", "quantile", "min_max", "none")
IDLE = 0.01  # By default, a step is idle if nothing changes after it by more than this many standard deviations.
_MIN_MOVING_RANGE = 1e-3  # in the recorded unit, where it is usually a millimetre or a milliradian
_VALUES_PER_BLOCK = 1 << 14  # that are summed at once
_MAX_MEASURING_BYTES = 128 << 20  # of values that `measure_all` holds at once, unless one dimension has more


def is_noise(centre: float, spread: float) -> bool:
    """Whether values that spread this far around `centre` differ by under 1e-6, or only by float32's rounding."""
    return spread < 1e-6 or spread <= 2**-22 * abs(centre)


@dataclass(frozen=True)
class Dimension:
    """The statistics of one dimension of a vector, in the recorded unit. Every number is exactly a float32.

    Attributes:
        name: Such as "shoulder_pan".
        mean: The mean of the measured values.
        std: Their standard deviation.
        min: The least of them.
        max: The greatest of them.
        q01: Their 1% quantile.
        q99: Their 99% quantile.
        offset: A value is normalized to (raw - offset) / scale.
        scale: It is 0 for a constant dimension, which is always normalized to 0.
        exempt: Whether every method leaves the values as they are, as for a gripper that is either open or closed.
    """

    name: str
    mean: float
    std: float
    min: float
    max: float
    q01: float
    q99: float
    offset: float = 0.0
    scale: float = 1.0
    exempt: bool = False

    @property
    def barely_moves(self) -> bool:
        """Whether it is all but constant, so that an ordinary change would lie far outside what was recorded."""
        value_range = self.max - self.min
        # `is_noise` takes a spread like a standard deviation, for which an eighth of the range stands in.
        return value_range < _MIN_MOVING_RANGE or is_noise(self.mean, value_range / 8)

    def using(self, method: Method) -> "Dimension":
        """Return a copy with the offset and scale of this normalization method."""
        offset, scale = self._offset_and_scale(method)
        if self.min < self.max and is_noise(offset, scale):
            scale = 1.0  # dividing by so small a scale would turn rounding errors into a signal
        return replace(self, offset=_round_to_float32(offset), scale=_round_to_float32(scale))

    def _offset_and_scale(self, method: Method) -> tuple[float, float]:
        if method == "none" or self.exempt:
            return 0.0, 1.0
        if method == "mean_std":
            return self.mean, self.std
        # The other two methods map a range to -1 .. 1. A dimension that moves in under 1% of the steps has equal
        # quantiles without being constant, so there "quantile" falls back to the range of "min_max".
        if method == "quantile" and not is_noise(self.q01, (self.q99 - self.q01) / 2):
            return (self.q99 + self.q01) / 2, (self.q99 - self.q01) / 2
        return (self.max + self.min) / 2, (self.max - self.min) / 2


@dataclass(frozen=True)
class Statistics:
    """The statistics of a vector, such as the state or the action, and the normalization that follows from them.

    Attributes:
        method: The normalization method that set each dimension's offset and scale.
        count: The number of steps that were measured.
        dimensions: The statistics of each dimension, in order.
    """

    method: Method
    count: int
    dimensions: tuple[Dimension, ...]

    @property
    def width(self) -> int:
        """The number of dimensions."""
        return len(self.dimensions)

    @property
    def names(self) -> list[str]:
        """The dimensions' names, in order."""
        return [dimension.name for dimension in self.dimensions]

    def vector(self, field: str) -> Floats:
        """Collect one statistic of all dimensions.

        Args:
            field: A numeric attribute of `Dimension`, such as "mean", "std", "min", "max", "q01" or "q99".

        Returns:
            float32 (width,).
        """
        return np.array([getattr(dimension, field) for dimension in self.dimensions], np.float32)

    def using(self, method: Method) -> "Statistics":
        """Return the same measurements with the offsets and scales of this normalization method."""
        return Statistics(method, self.count, tuple(dimension.using(method) for dimension in self.dimensions))

    @cached_property
    def _offset_and_scale(self) -> tuple[Floats, Floats]:
        return self.vector("offset"), self.vector("scale")

    def normalize(self, raw: Floats) -> Floats:
        """Normalize raw values (..., width) into a new float32 array. Nothing is clipped."""
        offset, scale = self._offset_and_scale
        is_constant = scale == 0
        scale = np.where(is_constant, np.float32(1), scale)
        if raw.ndim == 3:
            # For a batch of action chunks, NumPy is several times as fast if it broadcasts a whole chunk at a time, and
            # not one short vector.
            offset = np.tile(offset, (raw.shape[1], 1))
            scale = np.tile(scale, (raw.shape[1], 1))
        normalized = np.asarray(raw - offset, np.float32)
        normalized /= scale
        normalized[..., is_constant] = 0
        return normalized

    def denormalize(self, normalized: Floats) -> Floats:
        """Turn normalized values (..., width) back into raw ones."""
        offset, scale = self._offset_and_scale
        return normalized * scale + offset

    @cached_property
    def parked(self) -> NDArray[np.bool_]:
        """bool (width,), true for the "parked" dimensions: those that are normalized although they barely move."""
        if self.method == "none":
            return np.zeros(self.width, bool)
        return np.array([dimension.barely_moves and not dimension.exempt for dimension in self.dimensions], bool)

    def clip_parked(self, raw: Floats) -> Floats:
        """Clip the parked dimensions of raw values (..., width) to their recorded range, and leave the others alone.

        A parked dimension can have a tiny scale, so a small deviation on a robot would be normalized to a huge value.
        """
        if not self.parked.any():
            return raw
        clipped = raw.clip(self.vector("min"), self.vector("max"))
        return np.where(self.parked, clipped, raw)


def measure(name: str, values: Floats) -> Dimension:
    """Measure one dimension from all its values, float32 (N,). This sorts them in place."""
    values.sort()
    count = len(values)
    least = float(values[0])
    greatest = float(values[-1])
    blocks = [values[start : start + _VALUES_PER_BLOCK] for start in range(0, count, _VALUES_PER_BLOCK)]
    is_constant = least == greatest
    mean = least if is_constant else _exact_sum(block.astype(np.float64) for block in blocks) / count
    variance = _exact_sum(np.square(block.astype(np.float64) - mean) for block in blocks) / count
    return Dimension(
        name,
        mean=_round_to_float32(mean),
        std=_round_to_float32(math.sqrt(variance)),
        min=_round_to_float32(least),
        max=_round_to_float32(greatest),
        q01=_round_to_float32(_quantile(values, 0.01)),
        q99=_round_to_float32(_quantile(values, 0.99)),
    )


def measure_all(names: Sequence[str], count: int, rows: Callable[[], Iterable[Floats]]) -> Statistics:
    """Measure every dimension of a vector.

    Exact quantiles need all of a dimension's values in memory. A large dataset is therefore read several times, for a
    few dimensions each time.

    Args:
        names: The name of each dimension.
        count: The number of rows in all.
        rows: A function that goes through all the rows at each call, in blocks of (n, len(names)).

    Returns:
        Statistics with the method "none". Call `using` on them to choose another.
    """
    bytes_per_dimension = count * np.dtype(np.float32).itemsize
    dimensions_per_pass = max(1, _MAX_MEASURING_BYTES // bytes_per_dimension)
    dimensions: list[Dimension] = []
    for start in range(0, len(names), dimensions_per_pass):
        selected = slice(start, start + dimensions_per_pass)
        columns = np.empty((len(names[selected]), count), np.float32)
        rows_read = 0
        for block in rows():
            columns[:, rows_read : rows_read + len(block)] = block[:, selected].T
            rows_read += len(block)
        dimensions.extend(map(measure, names[selected], columns))
        del columns  # or it would still be held while the next pass allocates its own
    return Statistics("none", count, tuple(dimensions))


def _round_to_float32(value: float) -> float:
    return float(np.float32(value)) + 0.0  # adding 0.0 turns -0.0, which JSON spells differently, into 0.0


def _quantile(sorted_values: Floats, fraction: float) -> float:
    """Interpolate linearly between the two nearest values."""
    position = fraction * (len(sorted_values) - 1)
    below = float(sorted_values[math.floor(position)])
    above = float(sorted_values[math.ceil(position)])
    return below + (above - below) * (position % 1)


def _exact_sum(blocks: Iterable[NDArray[np.float64]]) -> float:
    """Return the correctly rounded sum, which depends neither on the order of the terms nor on the processor.

    This equals `math.fsum` of all the terms, and is faster. It overwrites the blocks, each of which may have up to
    _VALUES_PER_BLOCK terms. The method is that of Rump, Ogita and Oishi (2008).
    """
    partial_sums = []
    for terms in blocks:
        largest = max(terms.max(), -terms.min())
        while 0 < largest < math.inf:
            # Adding and then subtracting a large power of two rounds each term to its top bits. These lie on a grid so
            # coarse that their sum has no rounding error. The next round does the same with the bits that remain.
            _, exponent = math.frexp(largest)
            power_of_two = math.ldexp(4 * _VALUES_PER_BLOCK, exponent)
            top_bits = terms + power_of_two - power_of_two
            partial_sums.append(top_bits.sum())
            terms -= top_bits
            largest = max(terms.max(), -terms.min())
        partial_sums.append(largest)  # This is 0, unless a term is NaN or infinite, which must show in the result.
    return math.fsum(partial_sums)


def padded(values: NDArray[Any], width: int, indices: Sequence[int] = ()) -> NDArray[Any]:
    """Widen the last axis with zeros (or False), always into a new array.

    Args:
        values: (..., n).
        width: The length of the result's last axis, at least n.
        indices: The index in the result of each of the n values. By default they come first.
    """
    if values.shape[-1] == width and not indices:
        return values.copy()
    result = np.zeros((*values.shape[:-1], width), values.dtype)
    if indices:
        result[..., list(indices)] = values
    else:
        result[..., : values.shape[-1]] = values
    return result
