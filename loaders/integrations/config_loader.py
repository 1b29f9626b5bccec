"""Provides `build_dataloader`, for trainers that are configured by one YAML file and expect a function of that name.

It translates the file's keys into options of `ShardLoader`, and wraps that loader so that its batches have the form
which those trainers' models read. docs/reference/training-config.md lists the keys.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from PIL import Image

from roboshard.config.training import DatasetEntry, TrainingConfig, parse_training_config
from roboshard.errors import ConfigError
from roboshard.loaders.augment import Augment
from roboshard.loaders.batching.assemble import Processing
from roboshard.loaders.batching.collate import Batch
from roboshard.loaders.batching.layout import PictureForm
from roboshard.loaders.integrations.config_stores import open_configured_version
from roboshard.loaders.integrations.config_summary import summarize_datasets
from roboshard.loaders.loader import ShardLoader
from roboshard.loaders.preprocessor import Preprocessor
from roboshard.store.version import Version


class ConfigLoader:
    """A loader from `build_dataloader`. Iterating over it gives one epoch of batches, and `len()` is their number.

    A batch has the keys of `ShardLoader`'s. But `frame_index` and `episode_index` are lists, and `image` is a list, for
    each sample, of a PIL image for each camera. With `model.use_processor: false`, `image` is instead an
    ImageNet-normalized float tensor (B * cameras, 3, H, W).

    Attributes:
        loader: The `ShardLoader` that it wraps. `state_dict`, `load_state_dict`, `set_epoch`, `stats` and `close` are
            that loader's methods.
        batch_size: The samples in a batch, on each rank.
        dataset: A `DatasetSummary`, with the means and standard deviations of the actions and the states.
    """

    def __init__(self, loader: ShardLoader, config: TrainingConfig, augment: Augment | None) -> None:
        self.loader = loader
        self.batch_size = loader.batch_size
        self.state_dict = loader.state_dict
        self.load_state_dict = loader.load_state_dict
        self.set_epoch = loader.set_epoch
        self.stats = loader.stats
        self.close = loader.close
        self._config = config

        preprocessors = {entry.name: loader.preprocessor(index) for index, entry in enumerate(config.datasets)}
        self.dataset = summarize_datasets(loader.samples, preprocessors)
        # These trainers ignore `image_mask`, so a dataset with fewer cameras repeats its first one in the empty slots.
        repeats_camera = any(_has_empty_camera_slot(preprocessor) for preprocessor in preprocessors.values())
        form: PictureForm = "uint8" if config.use_processor else "imagenet"
        self._processing = Processing(augment, form=form, repeats_camera=repeats_camera)

    def preprocessor(self, dataset: int | str | None = None) -> Preprocessor:
        """Return the Preprocessor for a robot, which clips the state and repeats cameras as these batches do.

        Args:
            dataset: The dataset's position or name. It is needed only if there are several.
        """
        preprocessor = self.loader.preprocessor(dataset)
        return replace(
            preprocessor,
            clip_state=self._config.data.state_normalize,
            repeat_camera=_has_empty_camera_slot(preprocessor),
        )

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._convert_batch, self.loader.iterate(self._processing))

    def _convert_batch(self, batch: Batch) -> Batch:
        import torch  # imported late, so that if it is missing, the user sees ShardLoader's clearer error

        if self._config.use_processor:
            channels_last = batch["image"].movedim(2, 4).numpy()  # (B, cameras, H, W, 3)
            batch["image"] = [[Image.fromarray(picture) for picture in sample] for sample in channels_last]
        else:
            batch["image"] = batch["image"].flatten(0, 1)
        if self._config.data.state_normalize:
            batch["state"].clamp_(-1, 1)
        batch["frame_index"] = batch["frame_index"].tolist()
        batch["episode_index"] = batch["episode_index"].tolist()
        if self._config.data.pin_memory and torch.cuda.is_available():
            return {key: value.pin_memory() if torch.is_tensor(value) else value for key, value in batch.items()}
        return batch


def _has_empty_camera_slot(preprocessor: Preprocessor) -> bool:
    return any(not camera_names for camera_names in preprocessor.cameras.values())


def build_dataloader(config: Mapping[str, Any] | str | os.PathLike[str]) -> tuple[ConfigLoader, ConfigLoader | None]:
    """Make the training and validation loaders that a training configuration describes.

    Its datasets must have been built already, by `roboshard build --config FILE` or by `build_datasets`.

    Args:
        config: The configuration, or the path of its YAML file. docs/reference/training-config.md lists the keys.

    Returns:
        The training loader and the validation loader. The latter is None if `data.val_ratio` is 0 and no dataset holds
        an episode out.

    Raises:
        ConfigError: The configuration is invalid, or a dataset was built with other settings or from other data.
        StoreError: A dataset has not been built.
    """
    parsed = parse_training_config(config)
    if parsed.batch_size is None:
        raise ConfigError("The configuration needs training.batch_size.")
    versions = {entry: open_configured_version(parsed, entry) for entry in parsed.datasets}
    if len({str(version) for version in versions.values()}) < len(versions):
        raise ConfigError("Two entries of data.datasets are the same version. List it once, with their summed weight.")
    options = _loader_options(parsed, versions)

    data = parsed.data
    augment = Augment() if data.domain_randomization else None
    train_loader = ShardLoader(samples_per_epoch=data.samples_per_epoch or None, augment=augment or False, **options)
    val_loader = None
    if data.val_ratio or any(version.in_split("val").any() for version in versions.values()):
        val_loader = ConfigLoader(ShardLoader(split="val", shuffle=False, **options), parsed, augment=None)
    return ConfigLoader(train_loader, parsed, augment), val_loader


def _loader_options(config: TrainingConfig, versions: dict[DatasetEntry, Version]) -> dict[str, Any]:
    """Return the arguments that both ShardLoaders get. Where the YAML has 0 for "not set", the loader takes None."""
    data = config.data
    max_steps_per_episode = None
    if data.frame_sampling == "uniform":
        max_steps_per_episode = data.max_frames_per_episode or None
    return {
        "ref": {str(version): entry.weight for entry, version in versions.items()},
        "names": {str(version): entry.name for entry, version in versions.items()},
        "batch_size": config.batch_size,
        "seed": config.seed,
        "cameras": _camera_slots(versions),
        "depth": [],
        "chunk": data.action_chunk_size,
        "normalize": "mean_std" if data.action_normalize else "none",
        "normalize_state": "mean_std" if data.state_normalize else "none",
        "max_steps_per_episode": max_steps_per_episode,
        "num_workers": data.num_workers or None,
        "action_dim": data.action_dim,
        "state_dim": data.state_dim,
        "truncate": data.truncate,
        "action_adapter": data.action_adapter,
        "state_adapter": data.state_adapter,
        "order": data.order,
        "read_ahead": data.read_ahead,
    }


def _camera_slots(versions: dict[DatasetEntry, Version]) -> dict[str, dict[str, tuple[str, ...]]]:
    """Return the loader's `cameras=`, which puts each dataset's i-th camera into slot i, whatever its name."""
    cameras_by_reference = {}
    for entry, version in versions.items():
        all_cameras = tuple(camera.name for camera in version.manifest.cameras)
        cameras_by_reference[str(version)] = all_cameras if entry.camera_keys is None else entry.camera_keys

    slot_count = max(len(cameras) for cameras in cameras_by_reference.values())
    slots = {}
    for slot in range(slot_count):
        # The slice is empty for a dataset that has fewer cameras, which leaves its slot empty.
        slots[f"camera_{slot}"] = {
            reference: cameras[slot : slot + 1] for reference, cameras in cameras_by_reference.items()
        }
    return slots
