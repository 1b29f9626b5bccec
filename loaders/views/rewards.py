"""Computes the discounted return of every step of a dataset version from its reward track.

The loader's `gamma=` option puts these into batches as `return_to_go`, and the trainer weights samples by them.
"""

import numpy as np

from roboshard.errors import ConfigError
from roboshard.loaders.shared_memory import SharedArray
from roboshard.store.episode_ranges import format_numbers
from roboshard.store.version import Version
from roboshard.transforms.chunking import Mask
from roboshard.transforms.returns import discounted_returns

_ROWS_AT_ONCE = 1 << 16


def returns_to_go(version: Version, episode_mask: Mask, gamma: float) -> SharedArray:
    """Return float32 (steps of the version,): each step's reward plus the discounted rewards after it in its episode.

    `episode_mask` is true for the episodes that will be read, and these need a finite reward at every step. In the
    other episodes a missing (NaN) reward counts as 0.
    """
    if "reward" not in version.manifest.tracks or version.track("reward").shape[1:] != (1,):
        raise ConfigError(f"gamma needs a reward for each step, and the source of {version.name} had no such column.")
    episodes = version.episodes
    returns = SharedArray((version.samples,), np.float32)

    # Whole episodes are taken in groups of about _ROWS_AT_ONCE rows, which bounds the temporary arrays.
    group_of_episode = episodes["start"] // _ROWS_AT_ONCE
    group_boundaries = np.flatnonzero(np.diff(group_of_episode)) + 1
    is_complete_by_group = []
    for group in np.split(episodes, group_boundaries):
        first_row = int(group["start"][0])
        stop_row = first_row + int(group["length"].sum())
        rewards = version.track("reward").span(first_row, stop_row)[:, 0]
        has_reward = np.isfinite(rewards)

        episode_offsets = group["start"] - first_row
        done = np.zeros(len(rewards), bool)
        done[episode_offsets + group["length"] - 1] = True
        returns.array[first_row:stop_row] = discounted_returns(np.where(has_reward, rewards, 0), done, gamma)
        is_complete_by_group.append(np.logical_and.reduceat(has_reward, episode_offsets))

    is_complete = np.concatenate(is_complete_by_group)  # for each episode, whether all its steps have a reward
    incomplete = episodes["number"][episode_mask & ~is_complete]
    if len(incomplete):
        raise ConfigError(
            f"gamma needs a reward for each step, and episodes {format_numbers(incomplete)} of {version.name} "
            "lack some. Leave them out."
        )
    return returns
