"""Logs advice when a loader's options are valid but wasteful. A process logs each hint once."""

import logging
import re
from collections import Counter
from functools import cache

from roboshard.loaders.options import OrderOptions, ViewOptions
from roboshard.loaders.views.mixture import Mixture

_WRIST_CAMERA_NAME = re.compile("wrist|hand|gripper")


@cache  # so that a message is logged only the first time
def _hint(message: str) -> None:
    logging.getLogger("roboshard").warning(message)


def suggest_interleaved_order(mixture: Mixture, options: OrderOptions) -> None:
    """Suggest the interleaved order to a user who reads from an object store and has not chosen an order."""
    is_default_order = options.order is None and options.run_length is None and options.shuffle
    reads_shards = mixture.stored_bytes > 0
    if is_default_order and mixture.is_remote and reads_shards:
        _hint(
            "From an object store the default order makes one request for each sample. order='interleaved' reads "
            "several steps with each, and mixes as well; order='global' keeps this order without this hint."
        )


def suggest_camera_pairs(mixture: Mixture, options: ViewOptions) -> None:
    """Suggest a value for `cameras` if the datasets of a mixture name their cameras differently.

    By default a batch has one camera for every distinct name, which is black in the datasets that lack that name.
    """
    if options.cameras is not None or len(mixture.views) == 1:
        return
    pairs = _pair_cameras(mixture)
    if len(pairs) >= len(mixture.slots):
        return
    weighted_cameras = sum(
        weight * len(dataset.cameras) for weight, dataset in zip(mixture.weights, mixture.datasets, strict=True)
    )
    cameras_per_sample = weighted_cameras / sum(mixture.weights)
    black_fraction = 1 - cameras_per_sample / len(mixture.slots)
    _hint(
        f"These datasets name their cameras differently, so {black_fraction:.0%} of a batch's pictures are black and "
        f"masked. If they show like views, pair them: cameras={pairs!r}"
    )


def _pair_cameras(mixture: Mixture) -> dict[str, dict[str, str]]:
    """Pair the datasets' wrist cameras in order, and likewise the others: `{"wrist_0": {dataset: camera}, ...}`."""
    pairs: dict[str, dict[str, str]] = {}
    names = [view.name for view in mixture.views]
    for view in mixture.views:
        reference = view.aliases[0]
        dataset = view.name if names.count(view.name) == 1 else reference
        seen: Counter[str] = Counter()
        for camera in view.version.manifest.cameras:
            kind = "wrist" if _WRIST_CAMERA_NAME.search(camera.name) else "scene"
            pairs.setdefault(f"{kind}_{seen[kind]}", {})[dataset] = camera.name
            seen[kind] += 1
    return pairs
