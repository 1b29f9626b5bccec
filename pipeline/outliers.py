"""Finding values of the state or the action that lie far from all the others.

There are two searches. `find_extreme_values` finds values that would ruin the normalization statistics, and a build
treats their episodes as bad. `find_outliers_and_jumps` finds milder ones, about which `roboshard doctor` only warns.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from roboshard.format.npy import Array
from roboshard.transforms.normalization import Floats

# For each episode number, a function that reads that episode's values (steps, width). Not all of them fit in memory.
TrackReaders = Mapping[int, Callable[[], Floats]]

EXTREME_DISTANCE = 10_000  # from the median; pixels, millimetres, degrees and motor ticks all stay below it
_EXTREME_RATIO = 100  # an extreme value is also this many times as far from the median as any ordinary value
_OUTLIER_RATIO = 5  # an outlier is this many times as far from the median as is usual
_JUMP_RATIO = 10  # a jump is a change between two steps that is this many times as large as is usual
_SAMPLED_STEPS = 1 << 20  # about this many steps are read to learn what is usual


class Outlier(NamedTuple):
    """One value that lies far out.

    Attributes:
        episode: The episode's number.
        step: The step's position in the episode.
        dimension: The dimension's position in the state or the action.
        value: The value, or for a jump its change from the step before.
        ratio: How many times as far out it is as ordinary values.
    """

    episode: int
    step: int
    dimension: int
    value: float
    ratio: float


def find_extreme_values(readers: TrackReaders, dimensions: Sequence[int]) -> Iterator[Outlier]:
    """Yield each episode's most extreme value in each of these dimensions, if it has one.

    Values are extreme if they lie over EXTREME_DISTANCE from the median, are at most a tenth of all steps, and are
    separated from the other values by a wide gap. So a clock, or a force that builds up, has none.
    """
    for dimension in dimensions:
        columns = [read()[:, dimension].copy() for read in readers.values()]
        values = np.concatenate(columns).astype(np.float64)
        median = np.median(values)
        max_extreme_count = max(1, len(values) // 10)
        largest = np.sort(abs(values - median))[::-1][: max_extreme_count + 1]  # distances, in descending order
        # There is a gap at position i if distance i is extreme when compared with distance i + 1.
        gaps = np.flatnonzero(largest[:-1] > np.maximum(EXTREME_DISTANCE, _EXTREME_RATIO * largest[1:]))
        if not len(gaps):
            continue
        smallest_extreme = largest[gaps[-1]]
        largest_ordinary = max(largest[gaps[-1] + 1], 1.0)
        for number, column in zip(readers, columns, strict=True):
            step = int(abs(column - median).argmax())
            value = float(column[step])
            distance = abs(value - median)
            if distance >= smallest_extreme:
                yield Outlier(number, step, dimension, value, float(distance / largest_ordinary))


def find_outliers_and_jumps(readers: TrackReaders, total_steps: int) -> Iterator[tuple[str, Outlier]]:
    """Yield ("outlier", its worst value) and ("jump", its worst change) for each episode that has one.

    Args:
        readers: The functions that read the episodes' state or action.
        total_steps: The number of steps in all the episodes, which decides how many of them are sampled.
    """
    stride = total_steps // _SAMPLED_STEPS + 1
    sampled_episodes = [read() for read in list(readers.values())[::stride]]
    sampled_values = np.concatenate(sampled_episodes)
    if not sampled_values.size:
        return
    median = np.median(sampled_values, axis=0)
    usual_distance = _usual_maximum(abs(sampled_values - median))
    sampled_changes = np.concatenate([abs(np.diff(values, axis=0)) for values in sampled_episodes])
    # However smoothly a dimension moves, a jump must cover at least half of its usual distance from the median.
    smallest_jump = np.where(np.isfinite(usual_distance), usual_distance, 0) / 2
    usual_change = np.maximum(_usual_maximum(sampled_changes), smallest_jump / _JUMP_RATIO)

    for number, read in readers.items():
        values = read()
        outlier = _worst(number, values, ratios=abs(values - median) / usual_distance)
        if outlier.ratio > _OUTLIER_RATIO:
            yield "outlier", outlier
        changes = np.diff(values, axis=0, prepend=values[:1])
        jump = _worst(number, changes, ratios=abs(changes) / usual_change)
        if jump.ratio > _JUMP_RATIO:
            yield "jump", jump


def _usual_maximum(distances: Floats) -> Floats:
    """Return each dimension's largest distance, once the top 1% of (steps, width), or at least a few, are ignored.

    The result is infinite for a dimension that nearly always rests, since any move of it would stand out.
    """
    steps, width = distances.shape
    ignored = max(steps // 100, min(4, steps // 10))
    usual = np.sort(distances, axis=0)[-ignored - 1] if steps else np.zeros(width)
    return np.where(usual > 0, usual, np.inf)


def _worst(episode: int, values: Floats, ratios: Array) -> Outlier:
    """Return the value with the highest ratio. Both arrays are (steps, width)."""
    step, dimension = map(int, np.unravel_index(ratios.argmax(), ratios.shape))
    return Outlier(episode, step, dimension, float(values[step, dimension]), float(ratios[step, dimension]))
