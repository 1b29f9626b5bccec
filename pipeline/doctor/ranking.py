"""Ranking episodes by how unusual their state and action are, for `roboshard doctor --rank`.

Each episode gets five measures: how idle it is, how jerky, how long, how far from the typical path of its task, and how
near to another episode. Each measure becomes a score, which says how many standard deviations the episode lies from the
median episode. An episode's highest score decides its rank.

Paths are compared by their outlines. An episode's outline is its standardized state and action at a few evenly spaced
steps, as one flat vector, so that episodes of any length can be compared.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from roboshard.format.npy import Array
from roboshard.maintenance.episodes import Row, episode_row
from roboshard.pipeline.scan import Kept, SourceScan
from roboshard.pipeline.spool import Spool
from roboshard.store.origins import Origins
from roboshard.transforms.normalization import IDLE, Floats, measure_all

_OUTLINE_STEPS = 12
_MAX_OUTLINE_DIMENSIONS = 64  # of a wider state and action, only evenly spaced dimensions are used
_MIN_EPISODES_PER_TASK = 5  # an episode of a rarer task is compared with all episodes, and not with its task's
_NEIGHBOURS = 32  # how many episodes on each side are tried in the search for the nearest
_NEAR_DUPLICATE_RATIO = 0.1  # of the median distance from an episode to its nearest
_MAD_TO_STD = 1.48  # turns the median absolute deviation of normally distributed values into their standard deviation
# Where nearly all episodes are alike, these lower limits on the standard deviation keep the scores small.
_MIN_IDLE_STD = 0.03  # as a fraction of the steps
_MIN_LOG_STD = 0.1  # for the measures that are compared by their logarithms
_EPSILON = 1e-6  # keeps logarithms and ratios finite
_MAX_DISTANCE = 1e9  # stands in for the infinite distance of an episode that has no other to be near to


@dataclass(frozen=True)
class _Motion:
    idle: float  # the fraction of steps after which nothing moves
    jerk: float  # the root mean square of the third differences, in standard deviations
    outline: Floats


def rank_episodes(scan: SourceScan, origins: Origins) -> Sequence[Row]:
    """Return a table row for each episode: first the bad ones, and then the good ones from the highest score down.

    Args:
        scan: The scanned episodes, of which at least one must be good.
        origins: The source that each episode was recorded in, and its number there.
    """
    spool = scan.context.spool
    good_rows = []
    for episode, measures in zip(scan.episodes, _measure_episodes(scan.episodes, spool), strict=True):
        frames = range(episode.first_frame, episode.first_frame + episode.length)
        row = episode_row(episode.identity(spool), episode.texts, frames, episode.source.split, origins)
        good_rows.append(row | measures)
    good_rows.sort(key=lambda row: -float(row["score"] or 0))

    bad_rows = []
    for number, fault in sorted(scan.faults.items()):
        source, source_episode = origins.find(number) or (None, None)
        row = dict.fromkeys(good_rows[0])  # the same columns, all empty
        row.update(episode=number, source=source, source_episode=source_episode, worst=fault.reason, note=fault.detail)
        bad_rows.append(row)
    return bad_rows + good_rows


def _measure_episodes(episodes: list[Kept], spool: Spool) -> list[Row]:
    """Return the cells with each episode's score and measures."""
    motions = _measure_motions(episodes, spool)
    idle = np.array([motion.idle for motion in motions])
    jerk = np.array([motion.jerk for motion in motions])
    outlines = np.stack([motion.outline for motion in motions])
    relative_length, distance = _compare_within_tasks(episodes, outlines)

    nearest, nearest_distance = _find_nearest(outlines)
    nearest_distance = np.minimum(nearest_distance, _MAX_DISTANCE)
    nearest_ratio = (nearest_distance + _EPSILON) / (np.median(nearest_distance) + _EPSILON)
    is_near_duplicate = (nearest_ratio < _NEAR_DUPLICATE_RATIO) | (nearest_distance == 0)
    # A near-duplicate scores from 5 to 10, and the nearer the higher, which puts it above the ordinary episodes.
    duplicate_score = np.clip(-3 * np.log(nearest_ratio), 5, 10)

    scores = {
        "idle": _robust_z_scores(idle, _MIN_IDLE_STD),
        "jerk": _robust_z_scores(np.log(jerk + _EPSILON), _MIN_LOG_STD),
        "length": abs(_robust_z_scores(np.log(relative_length), _MIN_LOG_STD)),  # too short counts as too long does
        "distance": _robust_z_scores(np.log(distance + _EPSILON), _MIN_LOG_STD),
        "near-duplicate": np.where(is_near_duplicate, duplicate_score, 0.0),
    }
    rows: list[Row] = []
    for index in range(len(episodes)):
        worst = max(scores, key=lambda name: scores[name][index])
        row: Row = {
            "score": round(float(scores[worst][index]), 1),
            "worst": worst,
            "idle": _to_three_digits(idle[index]),
            "jerk": _to_three_digits(jerk[index]),
            "relative_length": _to_three_digits(relative_length[index]),
            "distance": _to_three_digits(distance[index]),
            "near_duplicate_of": episodes[nearest[index]].number if is_near_duplicate[index] else None,
        }
        rows.append(row)
    return rows


def _measure_motions(episodes: list[Kept], spool: Spool) -> list[_Motion]:
    """Measure each episode on its standardized state and action, without the dimensions that barely move."""

    def state_and_action(episode: Kept) -> Floats:
        return np.concatenate([spool.fetch(episode.tracks[track]) for track in ("state", "action")], axis=1)

    total_steps = sum(episode.length for episode in episodes)
    blank_names = [""] * state_and_action(episodes[0]).shape[1]
    statistics = measure_all(blank_names, total_steps, lambda: map(state_and_action, episodes))
    barely_moves = statistics.using("mean_std").parked
    varies = ~barely_moves & (statistics.vector("std") > 0)
    mean = statistics.vector("mean")[varies]
    std = statistics.vector("std")[varies]
    dimension_stride = max(1, math.ceil(len(mean) / _MAX_OUTLINE_DIMENSIONS))

    motions = []
    for episode in episodes:
        standardized = (state_and_action(episode)[:, varies] - mean) / std
        is_idle = (abs(np.diff(standardized, axis=0)) <= IDLE).all(axis=1)
        third_differences = np.diff(standardized, 3, axis=0)
        outline_steps = np.linspace(0, episode.length - 1, _OUTLINE_STEPS).round().astype(int)
        motion = _Motion(
            idle=float(is_idle.mean()) if is_idle.size else 1.0,
            jerk=float(np.sqrt(np.square(third_differences).mean())) if third_differences.size else 0.0,
            outline=standardized[outline_steps, ::dimension_stride].ravel(),
        )
        motions.append(motion)
    return motions


def _compare_within_tasks(episodes: list[Kept], outlines: Floats) -> tuple[Array, Array]:
    """Compare each episode with the others of its task, which are those with the same first instruction.

    Returns:
        Each episode's length divided by their median length, and its distance from their median outline.
    """
    lengths = np.array([episode.length for episode in episodes], float)
    relative_length = lengths / np.median(lengths)
    distance = _rms_distance(outlines, np.median(outlines, axis=0))
    indices_by_task = defaultdict(list)
    for index, episode in enumerate(episodes):
        indices_by_task[episode.texts[0]].append(index)
    for indices in indices_by_task.values():
        if len(indices) >= _MIN_EPISODES_PER_TASK:
            relative_length[indices] = lengths[indices] / np.median(lengths[indices])
            distance[indices] = _rms_distance(outlines[indices], np.median(outlines[indices], axis=0))
    return relative_length, distance


def _find_nearest(outlines: Floats) -> tuple[Array, Array]:
    """Return, for each outline, the index of about the nearest other one, and the distance to it.

    Comparing all pairs would take too long. So the outlines are sorted along one random direction, and each is compared
    with its neighbours in that order. Two that are nearly equal lie side by side along any direction.
    """
    count = len(outlines)
    direction = np.random.default_rng(0).standard_normal(outlines.shape[1], np.float32)
    order = np.argsort(outlines @ direction, kind="stable")
    sorted_outlines = outlines[order]
    nearest = np.arange(count)
    nearest_distance = np.full(count, np.inf)
    for offset in range(1, min(_NEIGHBOURS + 1, count)):
        left = order[:-offset]
        right = order[offset:]
        distances = _rms_distance(sorted_outlines[:-offset], sorted_outlines[offset:])
        for indices, neighbours in ((left, right), (right, left)):
            is_nearer = distances < nearest_distance[indices]
            nearest[indices[is_nearer]] = neighbours[is_nearer]
            nearest_distance[indices[is_nearer]] = distances[is_nearer]
    return nearest, nearest_distance


def _rms_distance(first: Floats, second: Floats) -> Array:
    """Return the root mean square of the differences along the last axis."""
    return np.asarray(np.sqrt(np.square(first - second).sum(axis=-1) / max(first.shape[-1], 1)))


def _robust_z_scores(values: Array, min_std: float) -> Array:
    """Return each value's distance above the median, in a standard deviation that a few outliers do not widen."""
    offsets = values - np.median(values)
    std = _MAD_TO_STD * float(np.median(abs(offsets)))
    return np.asarray(offsets / max(std, min_std))


def _to_three_digits(value: float) -> float:
    return float(f"{value:.3g}")
