"""Applying --edits and --trim-idle to scanned episodes.

An edit replaces an episode's instruction, cuts its start or its end, or drops it. Only the build's own copy of the
numbers changes, which is in the spool, a temporary file. The source is never written to.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from roboshard.config.episode_table import as_cell
from roboshard.errors import ConfigError
from roboshard.pipeline.edits import Edit
from roboshard.pipeline.presets.poses import POSES, relative_to_first
from roboshard.pipeline.scan import Kept
from roboshard.pipeline.spool import Spool
from roboshard.store.episode_ranges import format_numbers
from roboshard.store.identity import DROPPED, Identity
from roboshard.store.version import Version
from roboshard.transforms.chunking import Mask
from roboshard.transforms.normalization import IDLE, Floats

_STILL_TOLERANCE = 2 * IDLE  # in standard deviations: how far a dimension may stray while the robot stands still
_MAX_JITTER = 0.01  # the largest standard deviation of sensor noise, as a fraction of the mean, or of 1 if that is more

_log = logging.getLogger("roboshard")


class EditResult(NamedTuple):
    """The outcome of a build's edits.

    Attributes:
        episodes: The episodes that are left, as they were edited.
        applied: The edits in the order of their episodes, each without the parts that changed nothing.
        dropped: The identities of the episodes that were dropped, so that a later append does not bring them back.
    """

    episodes: list[Kept]
    applied: list[Edit]
    dropped: list[Identity]


def apply_edits(episodes: list[Kept], edits: Mapping[int, Edit], spool: Spool) -> EditResult:
    """Apply the user's edits, which are given by episode number.

    Raises:
        ConfigError: An edit was written for another episode than the one that has its number, or all are dropped.
    """
    remaining = []
    # A drop is recorded even if its episode is bad, and so is not among `episodes`.
    applied = {number: Edit(number, drop=True) for number, edit in edits.items() if edit.drop}
    dropped = []
    for episode in episodes:
        edit = edits.get(episode.number)
        if edit is None:
            remaining.append(episode)
            continue
        if edit.check and not episode.identity(spool).has_check(edit.check):
            problem = f"this row was printed for another episode than this build's {edit.episode}"
            raise edit.error(f"{problem}. Are the sources in the same order? If they are, delete the column `check`.")
        if edit.drop:
            dropped.append(episode.identity(spool)._replace(number=DROPPED))
            continue
        edited, change = _apply_edit(episode, edit, spool)
        remaining.append(edited)
        if change:
            applied[edit.episode] = change
    if not remaining:
        raise ConfigError("No episode is left, since the edits drop them all.")
    if edits:
        drop_count = sum(edit.drop for edit in applied.values())
        _log.info("The edits change %s episode(s), and drop %s.", f"{len(applied) - drop_count:,}", f"{drop_count:,}")
    return EditResult(remaining, [applied[number] for number in sorted(applied)], dropped)


def trim_idle(episodes: list[Kept], spool: Spool, stats_version: Version | None) -> list[Kept]:
    """Cut the steps at each episode's start and end in which the robot stands still. One such step stays at each end.

    Args:
        episodes: The episodes to trim. One in which nothing moves is kept whole.
        spool: The spool that holds their arrays.
        stats_version: The version whose standard deviations say what counts as a move. With None they are measured.

    Raises:
        ConfigError: The episodes have no state.
    """
    if not episodes[0].tracks["state"].shape[1]:
        raise ConfigError("--trim-idle needs a state: by its actions alone, a steady motion looks still.")
    tolerances = {track: _still_tolerances(track, episodes, spool, stats_version) for track in ("state", "action")}
    tolerances["reward"] = np.zeros(1, np.float32)  # any change of it counts, so that a late reward is not cut off

    trimmed = []
    motionless = []
    for episode in episodes:
        unlike_first = np.flatnonzero(_differs_from_step(0, episode, tolerances, spool))
        unlike_last = np.flatnonzero(_differs_from_step(-1, episode, tolerances, spool))
        if not len(unlike_first) or not len(unlike_last) or unlike_first[0] > unlike_last[-1] + 1:
            motionless.append(episode.number)
            trimmed.append(episode)
            continue
        last_of_still_start = int(unlike_first[0]) - 1
        first_of_still_end = int(unlike_last[-1]) + 1
        trimmed.append(_cut(episode, last_of_still_start, first_of_still_end + 1, spool))

    steps_before = sum(episode.length for episode in episodes)
    steps_after = sum(episode.length for episode in trimmed)
    _log.info("--trim-idle cuts %s of %s steps.", f"{steps_before - steps_after:,}", f"{steps_before:,}")
    if motionless:
        _log.warning("Nothing moves in episodes %s, which are kept whole.", format_numbers(motionless))
    return trimmed


def restart_composed_poses(episode: Kept, spool: Spool) -> Kept:
    """Make the poses that were summed from the actions begin at the identity again, if the episode was edited."""
    if not episode.original:
        return episode
    poses = relative_to_first(spool.fetch(episode.tracks[POSES]))
    return episode.with_track(POSES, spool.park(poses))


def _apply_edit(episode: Kept, edit: Edit, spool: Spool) -> tuple[Kept, Edit | None]:
    """Return the edited episode, and the part of the edit that changed anything, which is None if no part did."""
    start, stop = episode.steps_kept_by(edit)
    change = Edit(
        edit.episode,
        start=edit.start if start > 0 else None,
        stop=edit.stop if stop < episode.length else None,
    )
    episode = _cut(episode, start, stop, spool)
    # Texts are compared as a table prints them, so that a printed table which is given back changes nothing.
    if edit.instruction and {as_cell(text) for text in episode.texts} != {as_cell(edit.instruction)}:
        episode = _remember_original(episode, spool)
        episode = episode.with_track("instruction", spool.park(np.zeros(episode.length, np.uint32)))
        episode = replace(episode, texts=(edit.instruction,))
        change = replace(change, instruction=edit.instruction)
    if change == Edit(edit.episode):
        return episode, None
    return episode, change


def _remember_original(episode: Kept, spool: Spool) -> Kept:
    """Keep the episode's identity before changing it. Marks, splits and the search for duplicates know it by that."""
    return replace(episode, original=episode.identity(spool))


def _cut(episode: Kept, start: int, stop: int, spool: Spool) -> Kept:
    """Keep only the steps from `start` to `stop` - 1, and only the instructions that those steps have."""
    if stop - start >= episode.length:
        return episode
    episode = _remember_original(episode, spool).sliced(start, stop)
    used_positions, new_positions = np.unique(spool.fetch(episode.tracks["instruction"]), return_inverse=True)
    episode = episode.with_track("instruction", spool.park(new_positions.astype(np.uint32)))
    return replace(episode, texts=tuple(episode.texts[position] for position in used_positions))


def _still_tolerances(track: str, episodes: list[Kept], spool: Spool, stats_version: Version | None) -> Floats:
    """Return how far each dimension may stray while the robot is still. It is infinite for one that is only noise."""
    # The sums are of differences from the first value, which keeps the variance precise where values are large.
    first_value = spool.fetch(episodes[0].tracks[track], 0, 1)[0].astype(np.float64)
    value_sum = np.zeros_like(first_value)
    square_sum = np.zeros_like(first_value)
    square_change_sum = np.zeros_like(first_value)
    for episode in episodes:
        values = spool.fetch(episode.tracks[track]) - first_value
        value_sum += values.sum(axis=0)
        square_sum += np.square(values).sum(axis=0)
        square_change_sum += np.square(np.diff(values, axis=0)).sum(axis=0)
    steps = sum(episode.length for episode in episodes)
    mean_difference = value_sum / steps
    variance = np.maximum(square_sum / steps - np.square(mean_difference), 0)

    std = np.sqrt(variance)
    if stats_version:  # a few new episodes may say little about a dimension's range
        statistics = getattr(stats_version.manifest, track)
        if statistics.width == len(std):
            std = statistics.vector("std")
    # In noise, a step is about as far from the one before as from any other. In a motion it is much nearer.
    is_random = square_change_sum / steps > variance
    is_small = std < _MAX_JITTER * np.maximum(abs(first_value + mean_difference), 1)
    return np.asarray(np.where(is_random & is_small, np.inf, _STILL_TOLERANCE * std), np.float32)


def _differs_from_step(step: int, episode: Kept, tolerances: Mapping[str, Floats], spool: Spool) -> Mask:
    """Return, for each step, whether any dimension differs from its value at `step` by more than its tolerance."""
    differs = np.zeros(episode.length, bool)
    for track in tolerances.keys() & episode.tracks.keys():
        values = spool.fetch(episode.tracks[track])
        differs |= (abs(values - values[step]) > tolerances[track]).any(axis=1)
    return differs
