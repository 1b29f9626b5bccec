"""Advantage-weighted imitation, for `--advantage-temperature`: samples that led to a higher return weigh more.

A sample's advantage is its discounted return to go, in standard deviations from the mean of its dataset's training
split. The trainer multiplies the sample's loss by exp(advantage / temperature), scaled to average 1.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from roboshard.loaders.views.rewards import returns_to_go
from roboshard.store.version import Version
from roboshard.train.policies.base import Batch

_MAX_EXPONENT = 3.0  # No sample weighs more than exp(3), about 20, times as much as one with the mean return.


class AdvantageWeights:
    """Called with a batch that has `return_to_go`, it returns each sample's loss weight, float32 (B,).

    The weights average 1 over a dataset's training split, not over a batch, so they do not depend on the batch.

    Args:
        versions: The datasets, in the order of the batches' `dataset_index`.
        gamma: The discount of the returns.
        temperature: The lower it is, the more the weights favour high returns.
        device: The device of the batches.
    """

    def __init__(self, versions: Sequence[Version], gamma: float, temperature: float, device: torch.device) -> None:
        rows = []
        for version in versions:
            is_training_episode = version.in_split("train")
            is_training_step = is_training_episode.repeat(version.episodes["length"])
            returns = returns_to_go(version, is_training_episode, gamma).array[is_training_step]
            mean_return = returns.mean(dtype=np.float64)
            scale = temperature * (returns.std(dtype=np.float64) or 1)
            exponents = np.minimum((returns - mean_return) / scale, _MAX_EXPONENT)
            mean_weight = np.exp(exponents).mean()
            rows.append((mean_return, scale, mean_weight))
        self._statistics = torch.tensor(rows, dtype=torch.float32, device=device)  # (datasets, 3)

    def __call__(self, batch: Batch) -> Tensor:
        mean_return, scale, mean_weight = self._statistics[batch["dataset_index"]].T
        exponents = ((batch["return_to_go"] - mean_return) / scale).clamp(max=_MAX_EXPONENT)
        weights: Tensor = exponents.exp() / mean_weight
        return weights
