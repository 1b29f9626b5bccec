"""The training YAML of `build_dataloader`, whose datasets `roboshard build --config` builds."""

import difflib
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from roboshard.config import settings
from roboshard.config.settings import boolean, choice, integer, real, setting
from roboshard.errors import ConfigError, StorageError
from roboshard.format.manifest import MAX_CHUNK, MAX_WIDTH
from roboshard.store import split_reference
from roboshard.store.fingerprint import source_files
from roboshard.store.storage import FileInfo, Storage, open_storage
from roboshard.transforms.geometry import Size
from roboshard.yaml_file import expand_path, read_yaml

_ALSO_UNDER_MODEL = ("action_chunk_size", "action_dim", "state_dim")

_log = logging.getLogger("roboshard")


def _as_given(_: str, value: Any) -> Any:
    return value


def _path(name: str, value: Any) -> str:
    return expand_path(name, settings.text(name, value))


@dataclass(frozen=True)
class DatasetEntry:
    name: str = setting("", settings.text)
    dir: str = setting("", _path)
    weight: float = setting(1.0, real(0))
    camera_keys: tuple[str, ...] | None = setting(None, settings.names)

    @property
    def is_store(self) -> bool:
        if self.dir.startswith("hf://"):
            return False
        location, _ = split_reference(self.dir)
        storage = open_storage(location)
        return not storage.can_list or any(storage.list("versions"))


@dataclass(frozen=True)
class DataSection:
    """The keys under `data`, but for `datasets`."""

    shard_root: str = setting("./shards", _path)
    camera_keys: tuple[str, ...] | None = setting(None, settings.names)
    val_ratio: float = setting(0.0, real(0, 1))
    action_chunk_size: int = setting(16, integer(1, MAX_CHUNK))
    action_dim: int | None = setting(None, integer(1, MAX_WIDTH))
    state_dim: int | None = setting(None, integer(0, MAX_WIDTH))
    truncate: bool = setting(False, boolean)
    image_size: Size = setting((224, 224), settings.picture_size)
    action_normalize: bool = setting(True, boolean)
    state_normalize: bool = setting(True, boolean)
    domain_randomization: bool = setting(True, boolean)
    frame_sampling: str = setting("all", choice("uniform", "all"))
    max_frames_per_episode: int = setting(0, integer(0))
    samples_per_epoch: int = setting(0, integer(0))
    num_workers: int = setting(0, integer(0, 256))
    order: str | None = setting(None, choice("global", "interleaved"))
    read_ahead: Any = setting(None, _as_given)
    pin_memory: bool = setting(False, boolean)
    max_cache_episodes: Any = setting(None, _as_given)  # ignored: nothing is decoded at load, so nothing needs a cache
    dummy_image_on_missing_video: bool = setting(False, boolean)
    action_adapter: Any = setting(None, _as_given)
    state_adapter: Any = setting(None, _as_given)


@dataclass(frozen=True)
class TrainingConfig:
    seed: int
    batch_size: int | None
    use_processor: bool
    datasets: tuple[DatasetEntry, ...]
    data: DataSection

    def store(self, dataset: DatasetEntry) -> str:
        return f"{self.data.shard_root.rstrip('/')}/{dataset.name}"

    def source(self, dataset: DatasetEntry) -> tuple[Storage, list[FileInfo]] | None:
        """A dataset's `dir` and its files, or None if this machine cannot list any."""
        if dataset.dir.startswith("hf://"):
            return None
        storage = open_storage(dataset.dir)
        try:
            files = source_files(storage, open_storage(self.data.shard_root).location)
        except (StorageError, OSError):
            return None
        return (storage, files) if files else None


def is_training_config(given: Mapping[str, Any]) -> bool:
    return "data" in given or "data_dir" in given


def _section(where: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ConfigError(f"{where} must hold `key: value` lines, not {value!r}.")
    return {key: entry for key, entry in (value or {}).items() if entry is not None}


def _check_keys(where: str, given: Mapping[str, Any], known: list[str]) -> None:
    """The file also serves the user's trainer, so a strange key is refused only if it looks like a slip."""
    for key in given.keys() - set(known):
        if near := difflib.get_close_matches(str(key), known, n=1, cutoff=0.85):
            raise ConfigError(f"There is no key {where}{key}. Did you mean {near[0]!r}?")
        if where.startswith("data."):
            _log.warning("The key %s%s means nothing to roboshard.", where, key)


def _dataset(where: str, value: Any, data: DataSection) -> DatasetEntry:
    given = _section(where, value)
    _check_keys(f"{where}.", given, settings.keys(DatasetEntry))
    if "dir" not in given:
        raise ConfigError(f"{where} has no dir.")
    folder = _path(f"{where}.dir", given["dir"])
    name = os.path.basename(os.path.abspath(split_reference(folder)[0]))
    entry = settings.parse(
        DatasetEntry, {"name": name, "camera_keys": data.camera_keys} | given, f"{where}.{{}}".format
    )
    if re.search(r"[\\\0@]|(^|/)\.{0,2}(/|$)", entry.name):
        raise ConfigError(f"{where}.name is {entry.name!r}, which cannot name a folder below data.shard_root.")
    return entry


def parse_training_config(config: Mapping[str, Any] | str | os.PathLike[str]) -> TrainingConfig:
    top = _section("The configuration", read_yaml(config) if isinstance(config, str | os.PathLike) else config)
    given, model, training = (_section(name, top.get(name)) for name in ("data", "model", "training"))
    _check_keys("data.", given, ["datasets", *settings.keys(DataSection)])
    _check_keys("model.", model, ["use_processor"])
    for key in _ALSO_UNDER_MODEL:
        if key in model and str(given.setdefault(key, model[key])) != str(model[key]):
            raise ConfigError(f"data.{key} is {given[key]} and model.{key} is {model[key]}. Make them agree.")
    data = settings.parse(DataSection, given, "data.{}".format)
    listed = given.get("datasets") or ([{"dir": top["data_dir"]}] if "data_dir" in top else None)
    if isinstance(listed, str) or not isinstance(listed, Sequence):
        raise ConfigError("The configuration needs data_dir, or a list under data.datasets.")
    datasets = tuple(_dataset(f"data.datasets[{place}]", entry, data) for place, entry in enumerate(listed))
    settings.names("data.datasets", [entry.name for entry in datasets])
    return TrainingConfig(
        seed=integer(0)("seed", top.get("seed", 0)),
        batch_size=integer(1)("training.batch_size", training["batch_size"]) if "batch_size" in training else None,
        use_processor=boolean("model.use_processor", model.get("use_processor", True)),
        datasets=datasets,
        data=data,
    )
