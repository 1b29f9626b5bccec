"""`build_dataloader`: loaders from a training YAML, with the batches that its users' models expect."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np
from PIL import Image

from roboshard.config.training import DatasetEntry, TrainingConfig, parse_training_config
from roboshard.errors import ConfigError, DamagedError, StoreError
from roboshard.format.manifest import Manifest
from roboshard.loaders.augment import Augment
from roboshard.loaders.batching.assemble import Processing
from roboshard.loaders.batching.collate import Batch
from roboshard.loaders.batching.layout import PictureForm
from roboshard.loaders.loader import ShardLoader
from roboshard.loaders.preprocessor import Preprocessor
from roboshard.store import Store, lineage, load_version
from roboshard.store.fingerprint import fingerprint, sampled
from roboshard.store.provenance import Provenance
from roboshard.store.version import Version
from roboshard.transforms.normalization import Floats, Statistics, is_noise, padded


@dataclass(frozen=True)
class DatasetSummary:
    """Statistics of the training episodes, as wide as a batch's vectors.

    Padding and a gripper that is left alone have mean 0 and deviation 1, and a constant dimension has deviation 1.
    """

    samples: int  # in an epoch
    per_dataset_stats: dict[str, dict[str, Floats]]  # the offset and scale that batches are normalized with
    action_mean: Floats  # pooled over every step of the datasets that have the dimension
    action_std: Floats
    state_mean: Floats
    state_std: Floats

    def __len__(self) -> int:
        return self.samples


def _applied(track: str, statistics: Statistics, width: int) -> dict[str, Floats]:
    offset, scale = (padded(statistics.vector(field), width) for field in ("offset", "scale"))
    return {f"{track}_mean": offset, f"{track}_std": np.where(scale == 0, np.float32(1), scale)}


def _pooled(track: str, parts: list[Statistics], width: int) -> dict[str, Floats]:
    def table(field: str) -> Any:
        return np.array([padded(part.vector(field), width) for part in parts], np.float64)

    counts = np.array([padded(np.full(part.width, part.count), width) for part in parts]) * (1 - table("exempt"))
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    mean = (shares * table("mean")).sum(axis=0)
    spread = np.sqrt((shares * (table("std") ** 2 + (table("mean") - mean) ** 2)).sum(axis=0))
    std = np.where(list(map(is_noise, mean, spread)), 1, spread)
    return {f"{track}_mean": mean.astype(np.float32), f"{track}_std": std.astype(np.float32)}


class ConfigLoader:
    """A ShardLoader, `loader`, whose batches are put into the configuration's form."""

    def __init__(self, loader: ShardLoader, config: TrainingConfig, augment: Augment | None) -> None:
        self.loader, self.batch_size = loader, loader.batch_size
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict
        self.set_epoch, self.close, self.stats = loader.set_epoch, loader.close, loader.stats
        self._config = config
        robots = [loader.preprocessor(place) for place in range(len(config.datasets))]
        # These trainers read no mask, so a dataset with fewer cameras repeats its first.
        repeats_camera = not all(names for robot in robots for names in robot.cameras.values())
        form: PictureForm = "uint8" if config.use_processor else "imagenet"
        self._processing = Processing(augment, form=form, repeats_camera=repeats_camera)
        action_dim, state_dim = robots[0].action_dim, robots[0].state_dim
        each = {
            entry.name: _applied("action", robot.action, action_dim) | _applied("state", robot.state, state_dim)
            for entry, robot in zip(config.datasets, robots, strict=True)
        }
        actions = _pooled("action", [robot.action for robot in robots], action_dim)
        states = _pooled("state", [robot.state for robot in robots], state_dim)
        self.dataset = DatasetSummary(loader.samples, each, **actions, **states)

    def preprocessor(self, dataset: int | str | None = None) -> Preprocessor:
        robot = self.loader.preprocessor(dataset)
        repeats = not all(robot.cameras.values())
        return replace(robot, clip_state=self._config.data.state_normalize, repeat_camera=repeats)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._convert, self.loader.iterate(self._processing))

    def _convert(self, batch: Batch) -> Batch:
        import torch  # not before a loader has said clearly that it is missing

        data = self._config.data
        if self._config.use_processor:
            batch["image"] = [list(map(Image.fromarray, cameras)) for cameras in batch["image"].movedim(2, 4).numpy()]
        else:
            batch["image"] = batch["image"].flatten(0, 1)
        if data.state_normalize:
            batch["state"].clamp_(-1, 1)
        batch["frame_index"], batch["episode_index"] = batch["frame_index"].tolist(), batch["episode_index"].tolist()
        if data.pin_memory and torch.cuda.is_available():
            return {key: value.pin_memory() if torch.is_tensor(value) else value for key, value in batch.items()}
        return batch


def _is_built_from(config: TrainingConfig, entry: DatasetEntry, provenance: Provenance) -> bool:
    """Whether `dir` holds what the version was built from. A machine that trains need not be able to see it."""
    origin = provenance.source
    if entry.dir.startswith("hf://") and origin.startswith("hf://"):
        return re.sub("@[^/]*", "", entry.dir).rstrip("/") == re.sub("@[^/]*", "", origin)
    if not (found := config.source(entry)):
        return True
    storage, files = found
    if provenance.fingerprints:
        return fingerprint(storage, files) in provenance.fingerprints
    # Only `build --config` takes a fingerprint. After another build it must be the same folder, untouched since.
    if not provenance.created or not storage.is_at(origin):
        return False
    changed = storage.last_change([file.path for file in sampled(files)])
    return changed <= datetime.fromisoformat(provenance.created).timestamp()


def _open(config: TrainingConfig, entry: DatasetEntry) -> Version:
    if entry.is_store:
        return load_version(entry.dir)
    remedy = "Run `roboshard build --config FILE` with this configuration."
    try:
        version = load_version(config.store(entry))
    except DamagedError:
        raise
    except StoreError:
        raise StoreError(
            f"The dataset {entry.name!r} has not been built into {config.store(entry)}. {remedy}"
        ) from None
    manifest, data = version.manifest, config.data
    provenance = Store(version.storage.location).provenance(version.id)
    by_preset = provenance.preset or lineage.taken(version)  # which leaves some cameras out by default
    has_default_cameras = by_preset if provenance.default_cameras is None else provenance.default_cameras
    left_out = provenance.unused_cameras and not has_default_cameras
    built = {name for camera in manifest.cameras for name in (camera.name, camera.key)}
    stale = {
        "camera_keys": left_out if entry.camera_keys is None else not built.issuperset(entry.camera_keys),
        "val_ratio": manifest.recipe["val_ratio"] != data.val_ratio,
        "image_size": any((camera.height, camera.width) != data.image_size for camera in manifest.cameras),
        "dummy_image_on_missing_video": manifest.recipe["allow_missing_video"]
        and not data.dummy_image_on_missing_video,
    }
    if changed := [key for key, differs in stale.items() if differs]:
        raise ConfigError(f"The dataset {entry.name!r} was built with another {' and '.join(changed)}. {remedy}")
    if not _is_built_from(config, entry, provenance):
        raise ConfigError(f"{entry.dir} does not hold the data that {version} was built from. {remedy}")
    return version


def _camera_keys(entry: DatasetEntry, manifest: Manifest) -> tuple[str, ...]:
    return tuple(camera.name for camera in manifest.cameras) if entry.camera_keys is None else entry.camera_keys


def build_dataloader(config: Mapping[str, Any] | str | os.PathLike[str]) -> tuple[ConfigLoader, ConfigLoader | None]:
    """Training and validation loaders for a configuration. docs/reference/training-config.md lists the keys."""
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
        "depth": [],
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
    options |= {"order": data.order, "read_ahead": data.read_ahead}
    augment = Augment() if data.domain_randomization else None
    train = ShardLoader(samples_per_epoch=data.samples_per_epoch or None, augment=augment or False, **options)
    validates = data.val_ratio or any(version.in_split("val").any() for version in versions.values())
    val = ConfigLoader(ShardLoader(split="val", shuffle=False, **options), parsed, None) if validates else None
    return ConfigLoader(train, parsed, augment), val
