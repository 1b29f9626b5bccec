"""`build_dataloader`: loaders from a training YAML, with the batches that its users' models expect."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from loaders.assemble import Batch
from loaders.loader import ShardLoader
from loaders.preprocessor import Preprocessor
from roboshard.errors import ConfigError, DamagedError, StoreError
from roboshard.manifest import Manifest
from roboshard.normalization import Floats, Statistics, padded
from roboshard.store import Store, open_version
from roboshard.training_config import DatasetEntry, TrainingConfig, parse_training_config
from roboshard.version import Version

_IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
_IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class DatasetSummary:
    """Statistics of the training episodes, as wide as a batch's vectors. Padding has mean 0 and deviation 1."""

    samples: int  # in an epoch
    per_dataset_stats: dict[str, dict[str, Floats]]
    action_mean: Floats  # pooled over every step of the datasets that have the dimension
    action_std: Floats
    state_mean: Floats
    state_std: Floats

    def __len__(self) -> int:
        return self.samples


def _pooled(track: str, parts: list[Statistics], width: int) -> dict[str, Floats]:
    counts = np.array([padded(np.full(part.width, part.count), width) for part in parts])
    means, stds = (np.array([padded(p.vector(field), width) for p in parts], np.float64) for field in ("mean", "std"))
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    mean = (shares * means).sum(axis=0)
    std = np.where(counts.any(axis=0), np.sqrt((shares * (stds**2 + (means - mean) ** 2)).sum(axis=0)), 1)
    return {f"{track}_mean": mean.astype(np.float32), f"{track}_std": std.astype(np.float32)}


class ConfigLoader:
    """A ShardLoader, `loader`, whose batches are put into the configuration's form."""

    def __init__(self, loader: ShardLoader, config: TrainingConfig) -> None:
        self.loader, self.batch_size = loader, loader.batch_size
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict
        self.set_epoch, self.close = loader.set_epoch, loader.close
        self._config, names = config, [entry.name for entry in config.datasets]
        robots = [loader.preprocessor(place) for place in range(len(names))]

        def statistics(chosen: slice) -> dict[str, Floats]:
            actions = _pooled("action", [robot.action for robot in robots[chosen]], robots[0].action_dim)
            return actions | _pooled("state", [robot.state for robot in robots[chosen]], robots[0].state_dim)

        each = {name: statistics(slice(place, place + 1)) for place, name in enumerate(names)}
        self.dataset = DatasetSummary(loader.samples, each, **statistics(slice(None)))

    def preprocessor(self, dataset: int | str | None = None) -> Preprocessor:
        return replace(self.loader.preprocessor(dataset), clip_state=self._config.data.state_normalize)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._convert, self.loader)

    def _convert(self, batch: Batch) -> Batch:
        data = self._config.data
        if self._config.use_processor:
            batch["image"] = [list(map(Image.fromarray, cameras)) for cameras in batch["image"].movedim(2, 4).numpy()]
        else:
            pixels = batch["image"].flatten(0, 1).to(torch.float32, memory_format=torch.contiguous_format)
            batch["image"] = pixels.div_(255).sub_(_IMAGENET_MEAN).div_(_IMAGENET_STD)
        for key in ["action", "action_chunk"] * data.action_normalize + ["state"] * data.state_normalize:
            batch[key].clamp_(-1, 1)
        batch["frame_index"], batch["episode_index"] = batch["frame_index"].tolist(), batch["episode_index"].tolist()
        if data.pin_memory and torch.cuda.is_available():
            return {key: value.pin_memory() if torch.is_tensor(value) else value for key, value in batch.items()}
        return batch


def _open(config: TrainingConfig, entry: DatasetEntry) -> Version:
    if entry.is_store:
        return open_version(entry.dir)
    remedy = "Run `roboshard build --config FILE` with this configuration."
    try:
        version = open_version(config.store(entry))
    except DamagedError:
        raise
    except StoreError:
        raise StoreError(
            f"The dataset {entry.name!r} has not been built into {config.store(entry)}. {remedy}"
        ) from None
    manifest, data = version.manifest, config.data
    built = {name for camera in manifest.cameras for name in (camera.name, camera.key)}
    stale = {
        "camera_keys": not built.issuperset(entry.camera_keys or ()),
        "val_ratio": manifest.recipe["val_ratio"] != data.val_ratio,
        "image_size": any((camera.height, camera.width) != data.image_size for camera in manifest.cameras),
        "dummy_image_on_missing_video": manifest.recipe["allow_missing_video"]
        and not data.dummy_image_on_missing_video,
    }
    if changed := [key for key, differs in stale.items() if differs]:
        raise ConfigError(f"The dataset {entry.name!r} was built with another {' and '.join(changed)}. {remedy}")
    # Only warnings: a dataset may have been copied, or be absent from the machine that trains.
    provenance = Store(version.storage.location).provenance(version.id)
    source = entry.dir.rstrip("/") if "://" in entry.dir else os.path.abspath(os.path.expanduser(entry.dir))
    if provenance.get("source", source) != source:
        _log.warning(
            "%r was first built from %s. If %s holds other data: %s", entry.name, provenance["source"], source, remedy
        )
    if entry.camera_keys is None and (unused := provenance.get("unused_cameras")):
        _log.warning("%r was built without the cameras %s. To get them: %s", entry.name, ", ".join(unused), remedy)
    return version


def _camera_keys(entry: DatasetEntry, manifest: Manifest) -> tuple[str, ...]:
    return tuple(camera.name for camera in manifest.cameras) if entry.camera_keys is None else entry.camera_keys


def build_dataloader(config: Mapping[str, Any] | str | os.PathLike[str]) -> tuple[ConfigLoader, ConfigLoader | None]:
    """Training and validation loaders for a configuration, or its YAML file. docs/training-config.md lists the keys."""
    parsed = parse_training_config(config)
    data = parsed.data
    if parsed.batch_size is None:
        raise ConfigError("The configuration needs training.batch_size.")
    versions = {entry: _open(parsed, entry) for entry in parsed.datasets}
    names = {str(version): entry.name for entry, version in versions.items()}
    if len(names) < len(versions):
        raise ConfigError("Two entries of data.datasets are the same version. List it once, with their summed weight.")
    cameras = {str(version): _camera_keys(entry, version.manifest) for entry, version in versions.items()}
    slots = {  # a dataset's first camera goes into the first slot, whatever its name
        f"camera_{slot}": {ref: keys[slot : slot + 1] for ref, keys in cameras.items()}
        for slot in range(max(map(len, cameras.values())))
    }
    options: dict[str, Any] = {
        "ref": {str(version): entry.weight for entry, version in versions.items()},
        "names": names,
        "batch_size": parsed.batch_size,
        "seed": parsed.seed,
        "cameras": slots,
        "chunk": data.action_chunk_size,
        "normalize": "mean_std" if data.action_normalize else "none",
        "normalize_state": "mean_std" if data.state_normalize else "none",
        "max_steps_per_episode": data.max_frames_per_episode or None if data.frame_sampling == "uniform" else None,
        "num_workers": data.num_workers or None,
        **{
            key: getattr(data, key)
            for key in ("action_dim", "state_dim", "truncate", "action_adapter", "state_adapter")
        },
    }
    train = ShardLoader(samples_per_epoch=data.samples_per_epoch or None, augment=data.domain_randomization, **options)
    val = ConfigLoader(ShardLoader(split="val", shuffle=False, **options), parsed) if data.val_ratio else None
    return ConfigLoader(train, parsed), val
