"""The statistics that a build applies: measured on its training episodes, or taken from an earlier version."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from roboshard.errors import ConfigError
from roboshard.pipeline.recipe import Recipe
from roboshard.transforms.normalization import Dimension, Floats, Statistics, is_noise

_FAR = 100  # scales from the offset

_log = logging.getLogger("roboshard")


def exempting(statistics: Statistics, exempt: list[bool]) -> Statistics:
    """With these dimensions left as they are recorded."""
    dimensions = (
        replace(dimension, exempt=True).using(statistics.method) if own else dimension
        for dimension, own in zip(statistics.dimensions, exempt, strict=True)
    )
    return replace(statistics, dimensions=tuple(dimensions))


def carried_over(
    pinned: Statistics, track: str, names: list[str], episodes: Callable[[], Iterable[Floats]], recipe: Recipe
) -> Statistics:
    """The statistics of --stats-from or --append-to, for episodes whose dimensions have these names."""
    flag = "--append-to" if recipe.append_to else "--stats-from"
    statistics = _paired(pinned, track, names, flag)
    if recipe.normalize and recipe.normalize != statistics.method:
        statistics = statistics.using(recipe.normalize)
    if not statistics.parked.any():
        return statistics
    low, high = statistics.vector("min"), statistics.vector("max")
    for values in episodes():
        low = np.minimum(low, values.min(axis=0))
        high = np.maximum(high, values.max(axis=0))
    dimensions = list(statistics.dimensions)
    for place in np.flatnonzero(statistics.parked):
        dimensions[place] = _unparked(dimensions[place], float(low[place]), float(high[place]), track, flag)
    return replace(statistics, dimensions=tuple(dimensions))


def _paired(statistics: Statistics, track: str, names: list[str], flag: str) -> Statistics:
    """By name. Dimensions that were only renamed keep their places."""
    theirs = statistics.names
    if len(theirs) != len(names):
        raise ConfigError(f"The {track} has {len(names)} dimensions here, and {len(theirs)} in {flag}.")
    if theirs == names:
        return statistics
    by_name = dict(zip(theirs, statistics.dimensions, strict=True))
    if len(by_name) == len(names) and by_name.keys() == set(names):
        return replace(statistics, dimensions=tuple(by_name[name] for name in names))
    is_misplaced = any(ours != old and ours in by_name for ours, old in zip(names, theirs, strict=True))
    if is_misplaced:
        raise ConfigError(f"The {track} is {names} here, and {theirs} in {flag}. Pass --{track}.")
    _log.warning("--stats-from names the %s %s, and this dataset %s.", track, theirs, names)
    renamed = (replace(dimension, name=name) for dimension, name in zip(statistics.dimensions, names, strict=True))
    return replace(statistics, dimensions=tuple(renamed))


def _unparked(dimension: Dimension, low: float, high: float, track: str, flag: str) -> Dimension:
    """A dimension that barely moved in the earlier version, and goes from `low` to `high` in both together."""
    if dimension.scale == 0 and is_noise(dimension.offset, (high - low) / 2):
        return dimension
    # With a scale of 1 the earlier version's constant is still 0, so its shards stay right.
    is_amplified = flag == "--stats-from" and is_noise(dimension.offset, dimension.scale)
    if dimension.scale in (0, 1) or is_amplified:
        return replace(dimension, scale=1.0, min=low, max=high)
    if (furthest := max(high - dimension.offset, dimension.offset - low) / dimension.scale) > _FAR:
        found = (
            f"{dimension.name} of the {track} barely moves in {flag}, whose statistics would make it {furthest:,.0f}"
        )
        raise ConfigError(f"{found} here. Build all the episodes together, without {flag}.")
    return dimension
