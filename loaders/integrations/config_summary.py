"""Computes `train_loader.dataset` for `build_dataloader`: the statistics that its users' trainers read from there."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from roboshard.loaders.preprocessor import Preprocessor
from roboshard.transforms.normalization import Floats, Statistics, is_noise, padded


@dataclass(frozen=True)
class DatasetSummary:
    """The size of an epoch, and the statistics of the training episodes.

    Every array is float32, and as wide as a batch's action or state. A padding dimension, or a gripper that is not
    normalized, has mean 0 and standard deviation 1. A constant dimension also has standard deviation 1.

    Attributes:
        samples: The number of samples in an epoch, which `len()` also gives.
        per_dataset_stats: By dataset name, the offsets and scales that its samples are normalized with, under the keys
            "action_mean", "action_std", "state_mean" and "state_std".
        action_mean: Each dimension's mean over all training steps of the datasets that have the dimension.
        action_std: Each dimension's standard deviation over the same steps.
        state_mean: The same for the state.
        state_std: The same for the state.
    """

    samples: int
    per_dataset_stats: dict[str, dict[str, Floats]]
    action_mean: Floats
    action_std: Floats
    state_mean: Floats
    state_std: Floats

    def __len__(self) -> int:
        return self.samples


def summarize_datasets(samples: int, preprocessors: Mapping[str, Preprocessor]) -> DatasetSummary:
    """Summarize a loader that has `samples` in an epoch, from each dataset's Preprocessor by the dataset's name."""
    per_dataset_stats = {name: _normalization_of(preprocessor) for name, preprocessor in preprocessors.items()}
    first = next(iter(preprocessors.values()))  # all have the batch's widths
    action_mean, action_std = _pooled_mean_and_std([each.action for each in preprocessors.values()], first.action_dim)
    state_mean, state_std = _pooled_mean_and_std([each.state for each in preprocessors.values()], first.state_dim)
    return DatasetSummary(samples, per_dataset_stats, action_mean, action_std, state_mean, state_std)


def _normalization_of(preprocessor: Preprocessor) -> dict[str, Floats]:
    """Return one dataset's entry of `per_dataset_stats`."""
    stats = {}
    for track, statistics, width in (
        ("action", preprocessor.action, preprocessor.action_dim),
        ("state", preprocessor.state, preprocessor.state_dim),
    ):
        scale = padded(statistics.vector("scale"), width)
        stats[f"{track}_mean"] = padded(statistics.vector("offset"), width)
        stats[f"{track}_std"] = np.where(scale == 0, np.float32(1), scale)  # so that a trainer can divide by it
    return stats


def _pooled_mean_and_std(datasets: list[Statistics], width: int) -> tuple[Floats, Floats]:
    """Combine the datasets' statistics into those of all their steps together, without reading any step."""

    def by_dataset(field: str) -> NDArray[np.float64]:
        """(datasets, width)."""
        return np.array([padded(statistics.vector(field), width) for statistics in datasets], np.float64)

    # A dataset counts by its steps, and not at all in a dimension that it lacks or leaves unnormalized.
    step_counts = np.array([padded(np.full(statistics.width, statistics.count), width) for statistics in datasets])
    step_counts = np.where(by_dataset("exempt"), 0, step_counts)
    weights = step_counts / np.maximum(step_counts.sum(axis=0), 1)

    means = by_dataset("mean")
    pooled_mean = (weights * means).sum(axis=0)
    variance_within = by_dataset("std") ** 2
    variance_between = (means - pooled_mean) ** 2
    pooled_std = np.sqrt((weights * (variance_within + variance_between)).sum(axis=0))
    is_constant = [is_noise(mean, std) for mean, std in zip(pooled_mean, pooled_std, strict=True)]
    return pooled_mean.astype(np.float32), np.where(is_constant, 1, pooled_std).astype(np.float32)
