"""From a loader's options and data to the inputs of its order, with the interleaved order's defaults."""

import hashlib
from collections.abc import Sequence

import numpy as np

from roboshard.errors import ConfigError
from roboshard.loaders.options import OrderOptions, ViewOptions
from roboshard.loaders.sampling.order import apportion
from roboshard.loaders.sampling.state import MAX_LANES, OrderInputs
from roboshard.loaders.views.mixture import Mixture

_LEAST_LANES = 240  # for each rank; many world sizes divide it, and so can resume without more requests
_LONGEST_RUN = 16
_RUN_BYTES = 4_000_000


def order_inputs(
    mixture: Mixture, view: ViewOptions, options: OrderOptions, batch_size: int, world_size: int
) -> OrderInputs:
    lanes, run_length = None, options.run_length or 1
    if options.is_interleaved:
        lanes = options.lanes or min(max(_LEAST_LANES, batch_size) * world_size, MAX_LANES)
        samples = sum(quotas(mixture, view.split, options.samples_per_epoch))
        run_length = options.run_length or _default_run_length(mixture, samples // lanes)
    return OrderInputs(
        ids=[version.id for version in mixture.versions],
        weights=_shares(mixture.weights),
        split=view.split,
        layer=view.layer,
        shuffle=options.shuffle,
        seed=options.seed,
        samples_per_epoch=options.samples_per_epoch,
        selection=_selection_digest(mixture),
        order="interleaved" if options.is_interleaved else "global",
        run_length=run_length,
        lanes=lanes,
    )


def _default_run_length(mixture: Mixture, lane_length: int) -> int:
    """The largest power of two that keeps a run small. One that spanned lanes would come twice in a batch."""
    most = min(_LONGEST_RUN, _RUN_BYTES // max(1, mixture.stored_bytes), lane_length)
    return 1 << max(0, most.bit_length() - 1)


def _shares(weights: Sequence[float]) -> list[float]:
    return [float(f"{weight / sum(weights):.12g}") for weight in weights]


def _selection_digest(mixture: Mixture) -> str:
    digest = hashlib.sha256()
    for selection in (view.selection for view in mixture.views):
        for array in (selection.starts, selection.lengths, selection.counts):
            digest.update(array.data)
        digest.update(selection.moving.array.data if selection.moving else b"|")
    for shares in filter(None, (view.shares for view in mixture.views)):
        digest.update(shares.firsts.tobytes() + np.round(shares.bounds, 12).tobytes())
    return digest.hexdigest()[:16]


def quotas(mixture: Mixture, split: str, samples_per_epoch: int | None) -> tuple[int, ...]:
    """How many samples an epoch takes from each dataset."""
    sizes = tuple(len(view.selection) for view in mixture.views)
    weights = sizes if split == "val" else _shares(mixture.weights)
    for view, size, weight in zip(mixture.views, sizes, weights, strict=True):
        if not size and (weight or not any(sizes)):
            raise ConfigError(f"{view.aliases[0]} has no {split} samples, with the options given.")
    if split == "val":
        return sizes
    total = samples_per_epoch or sum(size for size, weight in zip(sizes, weights, strict=True) if weight)
    shares = apportion(total, weights)
    for view, quota, weight in zip(mixture.views, shares, weights, strict=True):
        if weight and not quota:
            found = f"{view.aliases[0]} would get none of an epoch's {total} samples"
            raise ConfigError(f"{found}. Raise samples_per_epoch.")
    return shares
