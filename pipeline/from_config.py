"""Building all the datasets that a training configuration lists, each with the settings that it gives."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from roboshard.config.training import parse_training_config
from roboshard.errors import ConfigError
from roboshard.pipeline.build import build
from roboshard.pipeline.outcome import Built, Estimate
from roboshard.store import Store, load_version
from roboshard.store.fingerprint import fingerprint

_SET_BY_CONFIG = ("source", "store", "image_size", "val_ratio", "allow_missing_video", "tag")

_log = logging.getLogger("roboshard")


def build_datasets(config: Mapping[str, Any] | str | os.PathLike[str], **options: Any) -> list[Built | Estimate]:
    """Build each dataset of a training configuration into the store in which `build_dataloader` looks for it.

    A dataset whose `dir` is already a store is left as it is.

    Args:
        config: The training configuration, or the path of its YAML file.
        **options: Keyword arguments that are passed on to `build` for every dataset, such as `workers=8`. `cameras`
            and `chunk` override the configuration. `source`, `store`, `image_size`, `val_ratio`,
            `allow_missing_video` and `tag` cannot be given.

    Returns:
        The result of `build` for each dataset that is not a store already, in the configuration's order.

    Raises:
        ConfigError: The configuration or an option is invalid, or an option is one that the configuration sets.
    """
    training_config = parse_training_config(config)
    data = training_config.data
    given = {key: value for key, value in options.items() if value is not None}
    forbidden = [key for key in _SET_BY_CONFIG if key in given]
    if forbidden:
        raise ConfigError(f"With a training configuration, {min(forbidden)} comes from the file. Change it there.")

    results: list[Built | Estimate] = []
    for dataset in training_config.datasets:
        if dataset.is_store:
            _log.info("%s is a store already: %s", dataset.name, load_version(dataset.dir))
            continue
        _log.info("Building %s.", dataset.name)
        dataset_options: dict[str, Any] = {"cameras": dataset.camera_keys, "chunk": data.action_chunk_size, **given}
        # The loader compares this fingerprint with the source's, to notice a store that is out of date. It is taken
        # before the build, so that a change during the build is noticed too.
        source = training_config.source(dataset)
        source_fingerprint = fingerprint(*source) if source else None
        result = build(
            dataset.dir,
            training_config.store(dataset),
            image_size=data.image_size,
            val_ratio=data.val_ratio,
            allow_missing_video=data.dummy_image_on_missing_video,
            **dataset_options,
        )
        if isinstance(result, Built):
            has_default_cameras = dataset_options["cameras"] is None
            Store(result.store).note_source(result.id, source_fingerprint, default_cameras=has_default_cameras)
        results.append(result)
    return results
