"""Drawing a dataset's samples so that each episode has a given share of every epoch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from roboshard.loaders.sampling.permutation import derive_key, uniform
from roboshard.transforms.chunking import Ints


@dataclass(frozen=True, eq=False)
class EpisodeShares:
    """Of the episodes that have a share. An epoch's draws are dealt out to them in order.

    An episode gets its share to within one draw, and those that are rounded up change from epoch to epoch. It goes
    round its samples from a random one on, and the next epoch takes up where that stopped.
    """

    firsts: Ints  # each one's first sample
    counts: Ints  # and how many it has
    bounds: NDArray[np.float64]  # the sum of the shares before each, and then 1

    @classmethod
    def of(cls, counts: Ints, weights: NDArray[np.float64]) -> "EpisodeShares":
        """From every episode's number of samples, and its weight."""
        drawn = (counts > 0) & (weights > 0)
        sums = np.concatenate([[0.0], np.cumsum(weights[drawn])])
        return cls((np.cumsum(counts) - counts)[drawn], counts[drawn], sums / sums[-1])

    def samples(self, key: int, epoch: int, draws: Ints, total: int) -> Ints:
        """The sample for each of these among an epoch's `total` draws."""
        offset = uniform(derive_key(key, "rounding"), np.array([epoch]), 1)[0, 0]
        starts = np.ceil(np.round(self.bounds * total, 6) - offset).astype(np.int64)
        episodes = starts.searchsorted(draws, side="right") - 1
        counts = self.counts[episodes]
        phases = uniform(derive_key(key, "phases"), episodes, 1)[:, 0] * counts
        earlier = np.round((self.bounds[episodes + 1] - self.bounds[episodes]) * total * epoch)
        return np.asarray(
            self.firsts[episodes] + (draws - starts[episodes] + (phases + earlier).astype(np.int64)) % counts
        )
