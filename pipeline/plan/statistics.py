"""The statistics with which a build normalizes its state and its action.

They are measured on the training episodes, unless --stats-from or --append-to names a version to take them from. Each
dimension is normalized as (value - offset) / scale.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from roboshard.errors import ConfigError
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.scan import Kept
from roboshard.pipeline.spool import Spool
from roboshard.transforms.normalization import Dimension, Floats, Method, Statistics, is_noise, measure_all

_MAX_NORMALIZED = 100  # the largest normalized value that is accepted in a dimension that barely moved before

_log = logging.getLogger("roboshard")


def measure_track(track: str, names: Sequence[str], episodes: Sequence[Kept], spool: Spool) -> Statistics:
    """Measure each dimension of a track, such as "state", over some episodes. `names` are those of its dimensions."""

    def read_episodes() -> Iterator[Floats]:
        return (spool.fetch(episode.tracks[track]) for episode in episodes)

    return measure_all(names, sum(episode.length for episode in episodes), read_episodes)


def training_statistics(
    track: str, names: Sequence[str], training: Sequence[Kept], spool: Spool, method: Method
) -> Statistics:
    """Measure a track over the training episodes, and set its offsets and scales by a method of normalization.

    Raises:
        ConfigError: There is no training episode.
    """
    if not training:
        problem = "Every episode is held out, so there is nothing to take statistics from"
        raise ConfigError(f"{problem}. Keep one for training: --val-episodes overrules the source's own splits.")
    return measure_track(track, names, training, spool).using(method)


def inherited_statistics(
    earlier: Statistics, track: str, names: list[str], values: Iterable[Floats], recipe: Recipe
) -> Statistics:
    """Adapt the statistics of the version in --stats-from or --append-to to this build's episodes.

    Args:
        earlier: That version's statistics of the track.
        track: "state" or "action", for messages.
        names: The names of the track's dimensions in this build.
        values: The track (steps, width) of each episode. It is read only if a dimension barely moved in that version.
        recipe: The build's settings, which may ask for another method of normalization.

    Raises:
        ConfigError: The dimensions do not match, or one that barely moved in that version moves far in this build.
    """
    flag = "--append-to" if recipe.append_to else "--stats-from"
    statistics = _match_dimensions(earlier, track, names, flag)
    if recipe.normalize and recipe.normalize != statistics.method:
        statistics = statistics.using(recipe.normalize)
    barely_moved = np.flatnonzero(statistics.parked)
    if not len(barely_moved):
        return statistics

    low = statistics.vector("min")
    high = statistics.vector("max")
    for episode_values in values:
        low = np.minimum(low, episode_values.min(axis=0))
        high = np.maximum(high, episode_values.max(axis=0))
    dimensions = list(statistics.dimensions)
    for index in barely_moved:
        dimensions[index] = _adapt_to_range(dimensions[index], float(low[index]), float(high[index]), track, flag)
    return replace(statistics, dimensions=tuple(dimensions))


def with_exempt_dimensions(statistics: Statistics, exempt: Sequence[bool]) -> Statistics:
    """Return statistics that leave each dimension unnormalized for which `exempt` is true."""
    dimensions = []
    for dimension, is_exempt in zip(statistics.dimensions, exempt, strict=True):
        if is_exempt:
            dimension = replace(dimension, exempt=True).using(statistics.method)
        dimensions.append(dimension)
    return replace(statistics, dimensions=tuple(dimensions))


def _match_dimensions(statistics: Statistics, track: str, names: list[str], flag: str) -> Statistics:
    """Put the statistics into the order of `names`. Dimensions that were only renamed are matched by position."""
    earlier_names = statistics.names
    if len(earlier_names) != len(names):
        raise ConfigError(f"The {track} has {len(names)} dimensions here, and {len(earlier_names)} in {flag}.")
    if earlier_names == names:
        return statistics
    by_name = dict(zip(earlier_names, statistics.dimensions, strict=True))
    if len(by_name) == len(names) and by_name.keys() == set(names):
        return replace(statistics, dimensions=tuple(by_name[name] for name in names))
    # Some names are new. If a known name has also changed its position, positions cannot be trusted either.
    if any(name != earlier and name in by_name for name, earlier in zip(names, earlier_names, strict=True)):
        raise ConfigError(f"The {track} is {names} here, and {earlier_names} in {flag}. Pass --{track}.")
    _log.warning("--stats-from names the %s %s, and this dataset %s.", track, earlier_names, names)
    renamed = (replace(dimension, name=name) for dimension, name in zip(statistics.dimensions, names, strict=True))
    return replace(statistics, dimensions=tuple(renamed))


def _adapt_to_range(dimension: Dimension, low: float, high: float, track: str, flag: str) -> Dimension:
    """Adapt a dimension that barely moved in the earlier version, and spans `low` to `high` with the new episodes."""
    is_still_constant = dimension.scale == 0 and is_noise(dimension.offset, (high - low) / 2)
    if is_still_constant:
        return dimension
    # A constant dimension, which has a scale of 0, still normalizes to 0 with a scale of 1. So the earlier version's
    # shards stay right. Any other scale can be replaced only under --stats-from, since an append keeps those shards.
    is_scale_noise = flag == "--stats-from" and is_noise(dimension.offset, dimension.scale)
    if dimension.scale in (0, 1) or is_scale_noise:
        return replace(dimension, scale=1.0, min=low, max=high)
    largest = max(high - dimension.offset, dimension.offset - low) / dimension.scale
    if largest > _MAX_NORMALIZED:
        raise ConfigError(
            f"{dimension.name} of the {track} barely moves in {flag}, whose statistics would make it {largest:,.0f} "
            f"here. Build all the episodes together, without {flag}."
        )
    return dimension
