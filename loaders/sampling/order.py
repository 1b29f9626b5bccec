"""The global order: which sample stands at each position of an epoch. World and batch size play no part."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from roboshard.loaders.sampling.permutation import ROUNDS, derive_key, draw, permute
from roboshard.loaders.sampling.shares import EpisodeShares
from roboshard.transforms.chunking import Ints


def apportion(total: int, weights: Sequence[float]) -> tuple[int, ...]:
    """Whole shares of `total`, each within one of exact. The largest remainders are rounded up."""
    exact = [Fraction(weight) / sum(map(Fraction, weights)) * total for weight in weights]
    shares = [int(share) for share in exact]
    for place in sorted(range(len(exact)), key=lambda place: -(exact[place] % 1))[: total - sum(shares)]:
        shares[place] += 1
    return tuple(shares)


@dataclass(frozen=True)
class Order:
    sizes: tuple[int, ...]  # samples in each dataset
    quotas: tuple[int, ...]  # how many of them an epoch draws
    key: int | None  # None leaves everything in sequence
    run_length: int = 1
    aligned: bool = False  # whether a run of positions is kept to one run of samples, in a mixture and in every cycle
    shares: tuple[EpisodeShares | None, ...] = ()  # for each dataset. With them, its size must be its quota

    def __len__(self) -> int:
        return sum(self.quotas)

    def samples(self, epoch: int, positions: Ints) -> tuple[Ints, Ints]:
        """The dataset at each position, and the sample's number within it."""
        slots = positions
        if len(self.sizes) > 1:
            slots = self._shuffle(positions, len(self), "mixture", np.full(len(positions), epoch), turn=False)
        ends = np.cumsum(self.quotas)
        datasets = np.searchsorted(ends, slots, side="right")
        samples = np.empty_like(positions)
        for dataset in np.unique(datasets).tolist():
            # A dataset goes through one permutation after another, and an epoch takes up where the last one stopped.
            own, quota, size = datasets == dataset, self.quotas[dataset], self.sizes[dataset]
            cycles, places = np.divmod(epoch * quota + slots[own] - (ends[dataset] - quota), size)
            if self.aligned:
                # Rotate what this epoch takes of each cycle, until its runs begin where the runs of slots do.
                first = np.maximum(epoch * quota - cycles * size, 0)
                stop = np.minimum((epoch + 1) * quota - cycles * size, size)
                shift = (slots[own] - places) % self.run_length
                places = first + (places - first + shift) % (stop - first)
            samples[own] = self._shuffle(places, size, dataset, cycles, turn=self.run_length > 1)
            if self.shares and (shares := self.shares[dataset]):
                samples[own] = shares.samples(derive_key(self.key, dataset), epoch, samples[own], quota)
        return datasets, samples

    def _shuffle(self, places: Ints, size: int, label: object, cycles: Ints, turn: bool) -> Ints:
        """Shuffle whole runs. `turn` rotates the result, so that each cycle cuts its runs at other places."""
        if self.key is None:
            return places
        words = draw(derive_key(self.key, label), cycles, ROUNDS + 1)
        runs, within = np.divmod(places, self.run_length)
        if whole := size // self.run_length:
            inside = runs < whole
            runs[inside] = permute(runs[inside], whole, words[inside, :ROUNDS])
        shuffled: Ints = runs * self.run_length + within
        return (shuffled + (words[:, ROUNDS] % np.uint64(size)).astype(np.int64)) % size if turn else shuffled
