"""The global order: a shuffle that gives the dataset and the sample at each position of an epoch.

It does not depend on the batch size or the number of ranks. A position is resolved in two shuffles:

1. An epoch is a list of draws: the first dataset's quota, then the second's, and so on. One shuffle maps positions to
   draws, which mixes the datasets.
2. Each dataset's draws go through one shuffle of its samples after another. One pass over all its samples is a cycle.
   An epoch continues where the previous one stopped, so every sample gets its turn, whatever the quota.

Both shuffles move runs of `run_length` consecutive items as a whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from roboshard.loaders.sampling.episode_weights import WeightedEpisodes
from roboshard.loaders.sampling.permutation import FEISTEL_ROUNDS, derive_key, permute, random_words
from roboshard.transforms.chunking import Ints


def apportion(total: int, weights: Sequence[float]) -> tuple[int, ...]:
    """Split `total` into whole numbers in proportion to `weights`, rounding up those with the largest remainders."""
    weight_sum = sum(map(Fraction, weights))
    exact = [Fraction(weight) / weight_sum * total for weight in weights]
    counts = [int(value) for value in exact]
    largest_remainder_first = sorted(range(len(exact)), key=lambda index: -(exact[index] % 1))
    left_over = total - sum(counts)
    for index in largest_remainder_first[:left_over]:
        counts[index] += 1
    return tuple(counts)


@dataclass(frozen=True)
class GlobalOrder:
    """A shuffle of the samples of one or more datasets. Its length is the number of positions in an epoch.

    Attributes:
        sizes: The number of samples in each dataset. For one with weighted episodes, this must equal its quota.
        quotas: The number of samples that an epoch draws from each dataset.
        key: Seeds the shuffles. With None, the samples stay in sequence.
        run_length: The number of consecutive samples that stay together.
        align_runs: Whether each run of positions must map to a single run of samples. Without it, one can straddle two
            runs where a quota or a dataset's size is not a multiple of `run_length`.
        weighted_episodes: For each dataset, how to draw from its episodes if they have weights. It may be empty.
    """

    sizes: tuple[int, ...]
    quotas: tuple[int, ...]
    key: int | None
    run_length: int = 1
    align_runs: bool = False
    weighted_episodes: tuple[WeightedEpisodes | None, ...] = ()

    def __len__(self) -> int:
        return sum(self.quotas)

    def samples(self, epoch: int, positions: Ints) -> tuple[Ints, Ints]:
        """Look up the samples at some positions.

        Args:
            epoch: The epoch's number.
            positions: (N,), each below `len(self)`.

        Returns:
            Two arrays (N,): the index of each position's dataset, and the index of its sample in that dataset.
        """
        draws = positions
        if len(self.sizes) > 1:
            epochs = np.full(len(positions), epoch)
            draws = self._shuffle_runs(positions, len(self), label="mixture", cycles=epochs, rotate=False)
        datasets = np.searchsorted(np.cumsum(self.quotas), draws, side="right")
        samples = np.empty_like(positions)
        for dataset in np.unique(datasets).tolist():
            in_dataset = datasets == dataset
            samples[in_dataset] = self._dataset_samples(dataset, epoch, draws[in_dataset])
        return datasets, samples

    def _dataset_samples(self, dataset: int, epoch: int, draws: Ints) -> Ints:
        """Map those of an epoch's draws that belong to one dataset to its samples."""
        quota = self.quotas[dataset]
        size = self.sizes[dataset]
        first_draw = sum(self.quotas[:dataset])
        drawn_before_epoch = epoch * quota
        cycles, in_cycle = np.divmod(drawn_before_epoch + draws - first_draw, size)

        if self.align_runs:
            # This epoch takes the range start .. stop of each cycle. Rotating that range keeps the same samples in the
            # epoch, and makes the cycle's runs begin where the runs of draws begin.
            start = np.maximum(drawn_before_epoch - cycles * size, 0)
            stop = np.minimum(drawn_before_epoch + quota - cycles * size, size)
            misalignment = (draws - in_cycle) % self.run_length
            in_cycle = start + (in_cycle - start + misalignment) % (stop - start)

        samples = self._shuffle_runs(in_cycle, size, label=dataset, cycles=cycles, rotate=self.run_length > 1)
        weighted = self.weighted_episodes[dataset] if self.weighted_episodes else None
        if weighted:
            return weighted.samples(derive_key(self.key, dataset), epoch, samples, quota)
        return samples

    def _shuffle_runs(self, indices: Ints, size: int, label: object, cycles: Ints, rotate: bool) -> Ints:
        """Look up `indices` in a shuffle of 0 .. size - 1 that moves whole runs. A last, shorter run is not shuffled.

        Each pair of `label` and cycle has its own shuffle. With `rotate`, a random offset is then added modulo `size`,
        so that each cycle cuts its runs at different samples.
        """
        if self.key is None:
            return indices
        words = random_words(derive_key(self.key, label), cycles, FEISTEL_ROUNDS + 1)
        round_keys = words[:, :FEISTEL_ROUNDS]
        rotation_words = words[:, FEISTEL_ROUNDS]

        runs, offsets_in_run = np.divmod(indices, self.run_length)
        whole_runs = size // self.run_length
        if whole_runs:
            is_whole = runs < whole_runs
            runs[is_whole] = permute(runs[is_whole], whole_runs, round_keys[is_whole])
        shuffled: Ints = runs * self.run_length + offsets_in_run
        if not rotate:
            return shuffled
        rotations = (rotation_words % np.uint64(size)).astype(np.int64)
        return (shuffled + rotations) % size
