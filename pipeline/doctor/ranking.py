"""Episodes, worst first, by plain measures of their numbers.

Each measure is turned into how far the episode lies from the others, in their own spread. The largest is its score.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from roboshard.config.episode_table import MEASURES
from roboshard.format.npy import Array
from roboshard.maintenance.episodes import Row, episode_row
from roboshard.pipeline.scan import Findings, Kept
from roboshard.pipeline.spool import Spool
from roboshard.store.origins import Origins
from roboshard.transforms.normalization import IDLE, Floats, measure_all

_POINTS = 12  # of an episode's outline
_DIMENSIONS = 64  # of an outline, at most
_PEERS = 5  # episodes that a task needs to be compared within; those of rarer tasks are compared with all
_NEIGHBOURS = 32  # that are looked at on either side, along one direction
_NEAR = 0.1  # of the usual distance to the nearest episode
_TINY = 1e-6


@dataclass(frozen=True)
class _Shape:
    idle: float  # a share of its steps
    jerk: float  # the root mean square of the third differences, in standard deviations
    outline: Floats  # its values at evenly spaced steps, likewise


def _shapes(episodes: list[Kept], spool: Spool) -> list[_Shape]:
    def values(episode: Kept) -> Floats:
        return np.concatenate([spool.fetch(episode.tracks[track]) for track in ("state", "action")], axis=1)

    steps = sum(episode.length for episode in episodes)
    statistics = measure_all([""] * values(episodes[0]).shape[1], steps, lambda: map(values, episodes))
    varies = ~statistics.using("mean_std").parked & (statistics.vector("std") > 0)
    mean, spread = statistics.vector("mean")[varies], statistics.vector("std")[varies]
    shapes = []
    for episode in episodes:
        scaled = (values(episode)[:, varies] - mean) / spread
        still = (abs(np.diff(scaled, axis=0)) <= IDLE).all(axis=1)
        third = np.diff(scaled, 3, axis=0)
        points = np.linspace(0, episode.length - 1, _POINTS).round().astype(int)
        outline = scaled[points, :: -(-scaled.shape[1] // _DIMENSIONS) or 1].ravel()
        jerk = float(np.sqrt(np.square(third).mean())) if third.size else 0.0
        shapes.append(_Shape(float(still.mean()) if still.size else 1.0, jerk, outline))
    return shapes


def _deviations(values: Array, least_spread: float) -> Array:
    """From the median, in a spread that a few spoiled episodes do not widen."""
    offsets = values - np.median(values)
    return np.asarray(offsets / max(1.48 * float(np.median(abs(offsets))), least_spread))


def _distances(first: Floats, second: Floats) -> Array:
    return np.asarray(np.sqrt(np.square(first - second).sum(axis=-1) / max(first.shape[-1], 1)))


def _against_task(episodes: list[Kept], outlines: Floats) -> tuple[Array, Array]:
    """Each one's length over its task's median, and its distance from the task's median outline."""
    lengths = np.array([episode.length for episode in episodes], float)
    relative = lengths / np.median(lengths)
    distance = _distances(outlines, np.median(outlines, axis=0))
    tasks = defaultdict(list)
    for place, episode in enumerate(episodes):
        tasks[episode.texts[0]].append(place)
    for places in tasks.values():
        if len(places) >= _PEERS:
            relative[places] = lengths[places] / np.median(lengths[places])
            distance[places] = _distances(outlines[places], np.median(outlines[places], axis=0))
    return relative, distance


def _nearest(outlines: Floats) -> tuple[Array, Array]:
    """Each one's nearest other, and the distance. Two that are nearly equal lie side by side along any direction."""
    direction = np.random.default_rng(0).standard_normal(outlines.shape[1], np.float32)
    order = np.argsort(outlines @ direction, kind="stable")
    ordered = outlines[order]
    nearest, least = np.arange(len(order)), np.full(len(order), np.inf)
    for offset in range(1, min(_NEIGHBOURS + 1, len(order))):
        distances = _distances(ordered[:-offset], ordered[offset:])
        for own, other in ((order[:-offset], order[offset:]), (order[offset:], order[:-offset])):
            closer = distances < least[own]
            nearest[own[closer]], least[own[closer]] = other[closer], distances[closer]
    return nearest, least


def _measured(episodes: list[Kept], spool: Spool) -> list[Row]:
    shapes = _shapes(episodes, spool)
    outlines = np.stack([shape.outline for shape in shapes])
    idle, jerk = np.array([(shape.idle, shape.jerk) for shape in shapes]).T
    relative, distance = _against_task(episodes, outlines)
    nearest, gap = _nearest(outlines)
    closeness = (np.minimum(gap, 1e9) + _TINY) / (np.median(np.minimum(gap, 1e9)) + _TINY)
    is_near = (closeness < _NEAR) | (gap == 0)
    scores = {
        "idle": _deviations(idle, 0.03),
        "jerk": _deviations(np.log(jerk + _TINY), 0.1),
        "length": abs(_deviations(np.log(relative), 0.1)),
        "distance": _deviations(np.log(distance + _TINY), 0.1),
        "near-duplicate": is_near * np.clip(-3 * np.log(closeness), 5, 10),
    }
    rows: list[Row] = []
    for place in range(len(episodes)):
        worst = max(scores, key=lambda name: scores[name][place])
        twin = episodes[nearest[place]].source.number if is_near[place] else None
        figures = (float(f"{values[place]:.3g}") for values in (idle, jerk, relative, distance))
        rows.append(dict(zip(MEASURES, (round(float(scores[worst][place]), 1), worst, *figures, twin), strict=True)))
    return rows


def rank(found: Findings, origins: Origins) -> Sequence[Row]:
    """The bad episodes, which no build would take, and then the others by their scores."""
    spool = found.context.spool
    rows = []
    for episode, measures in zip(found.kept, _measured(found.kept, spool), strict=True):
        frames = range(episode.first_frame, episode.first_frame + episode.length)
        rows.append(
            episode_row(episode.identity(spool), episode.texts, frames, episode.source.split, origins) | measures
        )
    rows.sort(key=lambda row: -float(row["score"] or 0))
    bad: list[Row] = []
    for number, fault in sorted(found.faults.items()):
        source, own = origins.find(number) or (None, None)
        known: Row = {"episode": number, "source": source, "source_episode": own}
        bad.append(dict.fromkeys(rows[0]) | known | {"worst": fault.reason, "note": fault.detail})
    return bad + rows
