"""Implements `episode_weights`: draws a dataset's samples so that each episode gets a set fraction of every epoch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from roboshard.loaders.sampling.permutation import derive_key, uniform
from roboshard.transforms.chunking import Ints

_DECIMALS = 6  # boundaries between episodes are rounded to these, so that floating-point error cannot move a draw


@dataclass(frozen=True, eq=False)
class WeightedEpisodes:
    """Maps an epoch's draws from one dataset to samples, in proportion to the episodes' weights.

    The draws are numbered from 0, and each episode gets one consecutive block of them. A block's length is the
    episode's exact fraction to within one draw, and which episodes are rounded up changes from epoch to epoch. An
    episode's draws cycle through its samples from a random start. The next epoch continues about where they stopped.

    Attributes:
        first_samples: (E,), the index in the dataset of each episode's first sample. Only the E episodes that have
            samples and a weight above 0 are listed.
        sample_counts: (E,), the number of samples in each.
        cumulative_weights: (E + 1,), rising from 0 to 1. An episode's fraction is the gap between two neighbours.
    """

    first_samples: Ints
    sample_counts: Ints
    cumulative_weights: NDArray[np.float64]

    @classmethod
    def from_weights(cls, counts: Ints, weights: NDArray[np.float64]) -> "WeightedEpisodes":
        """Build it from all of a dataset's episodes.

        Args:
            counts: The number of samples in each episode.
            weights: Each episode's weight, on any scale.
        """
        is_drawn = (counts > 0) & (weights > 0)
        first_samples = np.cumsum(counts) - counts
        cumulative = np.concatenate([[0.0], np.cumsum(weights[is_drawn])])
        return cls(first_samples[is_drawn], counts[is_drawn], cumulative / cumulative[-1])

    def samples(self, key: int, epoch: int, draws: Ints, draws_per_epoch: int) -> Ints:
        """Look up the samples of some draws.

        Args:
            key: Seeds the rounding, and where each episode starts.
            epoch: The epoch's number.
            draws: (N,), each below `draws_per_epoch`.
            draws_per_epoch: The number of samples that an epoch takes from this dataset.

        Returns:
            (N,), the index of each draw's sample in the dataset.
        """
        # Systematic sampling: one random offset for the epoch decides how all the boundaries are rounded.
        rounding_offset = uniform(derive_key(key, "rounding"), np.array([epoch]), 1)[0, 0]
        exact_starts = np.round(self.cumulative_weights * draws_per_epoch, _DECIMALS)
        block_starts = np.ceil(exact_starts - rounding_offset).astype(np.int64)
        episodes = block_starts.searchsorted(draws, side="right") - 1
        offsets_in_block = draws - block_starts[episodes]

        counts = self.sample_counts[episodes]
        random_starts = uniform(derive_key(key, "phases"), episodes, 1)[:, 0] * counts
        fractions = self.cumulative_weights[episodes + 1] - self.cumulative_weights[episodes]
        drawn_before_epoch = np.round(fractions * draws_per_epoch * epoch)
        epoch_starts = (random_starts + drawn_before_epoch).astype(np.int64)
        return np.asarray(self.first_samples[episodes] + (epoch_starts + offsets_in_block) % counts)
