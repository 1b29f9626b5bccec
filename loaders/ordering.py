"""Derives what determines a loader's order of samples from its options and its datasets.

That is each dataset's number of samples in an epoch, the defaults of the interleaved order, and the record that a saved
state is compared with. The interleaved order takes samples in turn from many lanes, each of which goes through a run
of consecutive samples that one request fetches.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from roboshard.errors import ConfigError
from roboshard.loaders.options import OrderOptions, ViewOptions
from roboshard.loaders.sampling.order import apportion
from roboshard.loaders.sampling.state import MAX_LANES, OrderInputs
from roboshard.loaders.views.mixture import Mixture

# Many numbers divide 240, so a run can resume on many other world sizes and still keep each lane on one rank.
_MIN_DEFAULT_LANES_PER_RANK = 240
_MAX_DEFAULT_RUN_LENGTH = 16
_MAX_DEFAULT_RUN_BYTES = 4_000_000

_WEIGHT_DIGITS = 12  # weights are rounded to these, so that floating-point noise does not change the order


def make_order_inputs(
    mixture: Mixture, view_options: ViewOptions, options: OrderOptions, batch_size: int, world_size: int
) -> OrderInputs:
    """Collect all that the order depends on, with defaults filled in.

    Args:
        mixture: The datasets.
        view_options: Give the split and the layer.
        options: The user's options for the order.
        batch_size: The samples in one rank's batch. It only affects the default of `lanes`.
        world_size: The number of ranks. It too only affects that default.
    """
    if options.is_interleaved:
        lanes_per_rank = max(_MIN_DEFAULT_LANES_PER_RANK, batch_size)
        lanes = options.lanes or min(lanes_per_rank * world_size, MAX_LANES)
        epoch_length = sum(epoch_quotas(mixture, view_options.split, options.samples_per_epoch))
        run_length = options.run_length or _default_run_length(mixture, lane_length=epoch_length // lanes)
    else:
        lanes = None
        run_length = options.run_length or 1
    return OrderInputs(
        ids=[version.id for version in mixture.versions],
        weights=_normalized(mixture.weights),
        split=view_options.split,
        layer=view_options.layer,
        shuffle=options.shuffle,
        seed=options.seed,
        samples_per_epoch=options.samples_per_epoch,
        selection=_selection_digest(mixture),
        order="interleaved" if options.is_interleaved else "global",
        run_length=run_length,
        lanes=lanes,
    )


def epoch_quotas(mixture: Mixture, split: str, samples_per_epoch: int | None) -> tuple[int, ...]:
    """Count the samples that an epoch takes from each dataset.

    Args:
        mixture: The datasets and their weights.
        split: The loader's split. "val" takes every sample once, whatever the weights and `samples_per_epoch`.
        samples_per_epoch: The total. By default, the summed sizes of the datasets whose weight is above 0.

    Raises:
        ConfigError: No dataset has samples, or one whose weight is above 0 has none or would give none.
    """
    sizes = tuple(len(view.selection) for view in mixture.views)
    weights = sizes if split == "val" else _normalized(mixture.weights)
    all_are_empty = not any(sizes)
    for view, size, weight in zip(mixture.views, sizes, weights, strict=True):
        if size == 0 and (weight > 0 or all_are_empty):
            raise ConfigError(f"{view.aliases[0]} has no {split} samples, with the options given.")
    if split == "val":
        return sizes

    total = samples_per_epoch or sum(size for size, weight in zip(sizes, weights, strict=True) if weight > 0)
    quotas = apportion(total, weights)
    for view, quota, weight in zip(mixture.views, quotas, weights, strict=True):
        if weight > 0 and quota == 0:
            problem = f"{view.aliases[0]} would get none of an epoch's {total} samples"
            raise ConfigError(f"{problem}. Raise samples_per_epoch.")
    return quotas


def _default_run_length(mixture: Mixture, lane_length: int) -> int:
    """Return the largest power of two within the limits on a run's length and bytes, and at least 1.

    A run must also fit in a lane, or one batch could get several of its nearly equal samples.
    """
    steps_within_byte_limit = _MAX_DEFAULT_RUN_BYTES // max(1, mixture.stored_bytes)
    limit = min(_MAX_DEFAULT_RUN_LENGTH, steps_within_byte_limit, lane_length)
    run_length = 1
    while run_length * 2 <= limit:
        run_length *= 2
    return run_length


def _normalized(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [float(f"{weight / total:.{_WEIGHT_DIGITS}g}") for weight in weights]


def _selection_digest(mixture: Mixture) -> str:
    """Hash which steps are samples, and any episode weights. Saved states hold it, so its bytes must not change."""
    digest = hashlib.sha256()
    for view in mixture.views:
        selection = view.selection
        for array in (selection.starts, selection.lengths, selection.counts):
            digest.update(array.data)
        digest.update(selection.moving.array.data if selection.moving else b"|")  # the steps that `drop_idle` keeps
    for view in mixture.views:
        weighted_episodes = view.weighted_episodes
        if weighted_episodes:
            digest.update(weighted_episodes.first_samples.tobytes())
            digest.update(np.round(weighted_episodes.cumulative_weights, _WEIGHT_DIGITS).tobytes())
    return digest.hexdigest()[:16]
