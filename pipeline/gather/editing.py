"""Applying a recipe's edits, and --trim-idle, to episodes that were scanned. No source is changed."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from roboshard.config.episode_table import as_cell
from roboshard.errors import ConfigError
from roboshard.pipeline.edits import Edit
from roboshard.pipeline.presets.poses import POSES, from_first
from roboshard.pipeline.scan import Kept
from roboshard.pipeline.spool import Spool
from roboshard.store.episode_ranges import Ranges
from roboshard.store.identity import Identity
from roboshard.store.version import Version
from roboshard.transforms.chunking import Mask
from roboshard.transforms.normalization import IDLE, Floats

_STILL = 2 * IDLE  # standard deviations from where an episode begins or ends
_JITTER = 0.01  # of a dimension's value, or of 1

_log = logging.getLogger("roboshard")


def _remembering(episode: Kept, spool: Spool) -> Kept:
    """So that marks, splits and the search for duplicates know it again after it has been changed."""
    return replace(episode, original=episode.identity(spool))


def _cut(episode: Kept, start: int, stop: int, spool: Spool) -> Kept:
    """With only those steps, and the instructions that they have."""
    episode = _remembering(episode, spool).steps(start, stop)
    used, said = np.unique(spool.fetch(episode.tracks["instruction"]), return_inverse=True)
    tracks = episode.tracks | {"instruction": spool.park(said.astype(np.uint32))}
    return replace(episode, tracks=tracks, texts=tuple(episode.texts[place] for place in used))


def check_is_for(edit: Edit, episode: Identity) -> None:
    if edit.check and not episode.has_check(edit.check):
        found = f"this row was printed for another episode than this build's {edit.episode}"
        raise edit.refusal(f"{found}. Are the sources in the same order? If they are, delete the column `check`.")


def apply_edit(episode: Kept, edit: Edit, spool: Spool) -> tuple[Kept, Edit | None]:
    """The episode as it is edited, and the part of the edit that changed anything."""
    start, stop = episode.span(edit.start, edit.stop)
    done = Edit(edit.episode, start=edit.start if start else None, stop=edit.stop if stop < episode.length else None)
    if stop - start < episode.length:
        episode = _cut(episode, start, stop, spool)
    if edit.instruction and {as_cell(text) for text in episode.texts} != {as_cell(edit.instruction)}:
        tracks = episode.tracks | {"instruction": spool.park(np.zeros(episode.length, np.uint32))}
        episode = replace(_remembering(episode, spool), tracks=tracks, texts=(edit.instruction,))
        done = replace(done, instruction=edit.instruction)
    return episode, None if done == Edit(edit.episode) else done


def with_poses_from_start(episode: Kept, spool: Spool) -> Kept:
    """Composed poses begin at the identity, also in an episode whose start was cut."""
    return replace(episode, tracks=episode.tracks | {POSES: spool.park(from_first(spool.fetch(episode.tracks[POSES])))})


def _tolerances(track: str, episodes: list[Kept], spool: Spool, pinned: Version | None) -> Floats:
    """How far each dimension may stray while nothing moves. One that only ever jitters may go anywhere."""
    origin = spool.fetch(episodes[0].tracks[track], 0, 1).astype(np.float64)
    sums = np.zeros((3, origin.shape[1]))
    for episode in episodes:
        values = spool.fetch(episode.tracks[track]) - origin
        sums += [values.sum(axis=0), np.square(values).sum(axis=0), np.square(np.diff(values, axis=0)).sum(axis=0)]
    mean, mean_square, mean_square_change = sums / sum(episode.length for episode in episodes)
    variance = np.maximum(mean_square - np.square(mean), 0)
    spread = np.sqrt(variance)
    if pinned and getattr(pinned.manifest, track).width == len(spread):
        spread = getattr(pinned.manifest, track).vector("std")  # one day alone may say little of it
    is_random = mean_square_change > variance  # each step is about as far from the last as from any other
    is_jitter = is_random & (spread < _JITTER * np.maximum(abs(origin[0] + mean), 1))
    return np.asarray(np.where(is_jitter, np.inf, _STILL * spread), np.float32)


def _away_from(step: int, episode: Kept, tolerances: Mapping[str, Floats], spool: Spool) -> Mask:
    """For each step, whether anything differs from that one. A reward counts, so that a late one is not cut."""
    away = np.zeros(episode.length, bool)
    for track in tolerances.keys() & episode.tracks.keys():
        values = spool.fetch(episode.tracks[track])
        away |= (abs(values - values[step]) > tolerances[track]).any(axis=1)
    return away


def trim_idle(episodes: list[Kept], spool: Spool, pinned: Version | None) -> list[Kept]:
    """Each from the last step of its still start to the first of its still end."""
    if not episodes[0].tracks["state"].shape[1]:
        raise ConfigError("--trim-idle needs a state: by its actions alone, a steady motion looks still.")
    tolerances = {track: _tolerances(track, episodes, spool, pinned) for track in ("state", "action")}
    tolerances["reward"] = np.zeros(1, np.float32)
    trimmed, still = [], []
    for episode in episodes:
        after_start = np.flatnonzero(_away_from(0, episode, tolerances, spool))
        before_end = np.flatnonzero(_away_from(-1, episode, tolerances, spool))
        start, stop = 0, episode.length
        if len(after_start) and len(before_end) and after_start[0] <= before_end[-1] + 1:
            start, stop = int(after_start[0]) - 1, int(before_end[-1]) + 2
        else:
            still.append(episode.source.number)
        trimmed.append(_cut(episode, start, stop, spool) if stop - start < episode.length else episode)
    before, after = (sum(episode.length for episode in each) for each in (episodes, trimmed))
    _log.info("--trim-idle cuts %s of %s steps.", f"{before - after:,}", f"{before:,}")
    if still:
        _log.warning("Nothing moves in episodes %s, which are kept whole.", str(Ranges.of(still))[:200])
    return trimmed
