"""Checks the loader's `episode_weights=` against a dataset version, and turns them into the form the sampler draws by.

`open_view` (view.py) calls this for each dataset that has weights.
"""

import numpy as np

from roboshard.errors import ConfigError
from roboshard.loaders.options import EpisodeWeightTable
from roboshard.loaders.sampling.episode_weights import WeightedEpisodes
from roboshard.loaders.views.selection import Selection
from roboshard.store.episode_ranges import format_numbers
from roboshard.store.identity import identities
from roboshard.store.version import Version
from roboshard.transforms.chunking import Mask


def weigh_episodes(
    version: Version, episode_mask: Mask, selection: Selection, weights: EpisodeWeightTable
) -> WeightedEpisodes:
    """Work out the fraction of the dataset's draws that each episode gets.

    Args:
        version: The dataset version.
        episode_mask: (episodes,), true for the episodes that the loader reads. Each of them needs a weight.
        selection: The samples of those episodes.
        weights: The user's weights, by episode number.
    """
    chosen_numbers = version.episodes["number"][episode_mask].tolist()
    _check_episode_numbers(version, chosen_numbers, weights)
    if weights.checks:
        _check_table_matches(version, weights)

    episode_weights = np.array([weights.by_episode[number] for number in chosen_numbers], np.float64)
    has_samples = selection.counts > 0
    if not episode_weights[has_samples].any():
        raise ConfigError(f"episode_weights= gives no episode of {version} that has samples a weight above 0.")
    return WeightedEpisodes.from_weights(selection.counts, episode_weights)


def _check_episode_numbers(version: Version, chosen_numbers: list[int], weights: EpisodeWeightTable) -> None:
    """Refuse a weight for an episode that does not exist, and a chosen episode that has no weight."""
    unknown = weights.by_episode.keys() - set(version.episodes["number"].tolist())
    if unknown:
        raise ConfigError(f"episode_weights= names {format_numbers(unknown)}, which {version} does not have.")
    unweighted = set(chosen_numbers) - weights.by_episode.keys()
    if unweighted:
        raise ConfigError(
            f"episode_weights= has no weight for episodes {format_numbers(unweighted)} of {version}. "
            "Give them one, 0 if they are not to be drawn, or choose with episodes=."
        )


def _check_table_matches(version: Version, weights: EpisodeWeightTable) -> None:
    """Refuse a table of weights that was written for other episodes with the same numbers.

    `roboshard info --episodes` writes a hash of each episode's content into the table's `check` column.
    """
    for identity in identities(version):
        if identity.number in weights.checks and not identity.has_check(weights.checks[identity.number]):
            raise ConfigError(
                f"The table of episode_weights= is about another episode {identity.number} than {version}."
            )
