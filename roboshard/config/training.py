"""Parsing the YAML file that configures a user's own trainer, with the sections `data`, `model` and `training`.

`roboshard build --config FILE` builds a store for each dataset that the file lists, and `build_dataloader` makes a
loader over those stores. The file also holds the trainer's own settings, so keys that roboshard does not know are
allowed. The settings of `roboshard train` are another matter, and are in train/loop/config.py.
"""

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

# Keys of the section `data` that may stand in the section `model` instead.
_ALSO_UNDER_MODEL = ("action_chunk_size", "action_dim", "state_dim")

# How alike an unknown key and a known one must be, as difflib's ratio, for the unknown one to count as a typo.
_TYPO_SIMILARITY = 0.85

# A backslash, a NUL or an @, or a part of the path that is empty, "." or "..".
_UNSAFE_FOLDER_NAME = re.compile(r"[\\\0@]|(^|/)\.{0,2}(/|$)")

_log = logging.getLogger("roboshard")


def _as_given(_: str, value: Any) -> Any:
    """The parser for a value that the loader checks by itself, or that is ignored."""
    return value


def _path(name: str, value: Any) -> str:
    return expand_path(name, settings.text(name, value))


@dataclass(frozen=True)
class DatasetEntry:
    """One item of the list `data.datasets`.

    Attributes:
        name: The dataset's name, which is also its store's folder below `data.shard_root`. By default, the last part
            of `dir`.
        dir: The folder or URL of the source dataset, or a reference to a version that is built already.
        weight: Its weight in the mixture of all the datasets.
        camera_keys: The cameras to take. By default, those of `data.camera_keys`.
    """

    name: str = setting("", settings.text)
    dir: str = setting("", _path)
    weight: float = setting(1.0, real(0))
    camera_keys: tuple[str, ...] | None = setting(None, settings.names)

    @property
    def is_store(self) -> bool:
        """Whether `dir` names a roboshard store. A location that cannot be listed, as over HTTP, is taken for one."""
        if self.dir.startswith("hf://"):
            return False
        location, _ = split_reference(self.dir)
        storage = open_storage(location)
        return not storage.can_list or any(storage.list("versions"))


@dataclass(frozen=True)
class DataSection:
    """The keys of the section `data`, other than `datasets`. docs/reference/training-config.md explains each."""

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
    """What roboshard reads of a training YAML.

    Attributes:
        seed: The top-level key `seed`.
        batch_size: `training.batch_size`, if the file has it.
        use_processor: `model.use_processor`.
        datasets: The items of `data.datasets`, or the one dataset that the top-level key `data_dir` names.
        data: The other keys of the section `data`.
    """

    seed: int
    batch_size: int | None
    use_processor: bool
    datasets: tuple[DatasetEntry, ...]
    data: DataSection

    def store(self, dataset: DatasetEntry) -> str:
        """The location of the store that is built from this dataset."""
        return f"{self.data.shard_root.rstrip('/')}/{dataset.name}"

    def source(self, dataset: DatasetEntry) -> tuple[Storage, list[FileInfo]] | None:
        """The storage at a dataset's `dir` and the files in it, or None if this machine cannot list any."""
        if dataset.dir.startswith("hf://"):
            return None
        storage = open_storage(dataset.dir)
        try:
            files = source_files(storage, open_storage(self.data.shard_root).location)
        except (StorageError, OSError):
            return None
        return (storage, files) if files else None


def is_training_config(given: Mapping[str, Any]) -> bool:
    """Whether a YAML file's mapping is a training configuration, as opposed to a build's recipe."""
    return "data" in given or "data_dir" in given


def parse_training_config(config: Mapping[str, Any] | str | os.PathLike[str]) -> TrainingConfig:
    """Check a training configuration.

    Args:
        config: The path of a YAML file, or the mapping that such a file holds.

    Raises:
        ConfigError: A value is wrong, a key looks like a typo, or no dataset is named.
    """
    if isinstance(config, str | os.PathLike):
        config = read_yaml(config)
    top_level = _section("The configuration", config)
    data_keys = _section("data", top_level.get("data"))
    model_keys = _section("model", top_level.get("model"))
    training_keys = _section("training", top_level.get("training"))
    _check_keys("data.", data_keys, ["datasets", *settings.keys(DataSection)])
    _check_keys("model.", model_keys, ["use_processor"])

    for key in _ALSO_UNDER_MODEL:
        if key not in model_keys:
            continue
        data_keys.setdefault(key, model_keys[key])
        if str(data_keys[key]) != str(model_keys[key]):
            raise ConfigError(f"data.{key} is {data_keys[key]} and model.{key} is {model_keys[key]}. Make them agree.")
    data = settings.parse(DataSection, data_keys, lambda key: f"data.{key}")

    listed = data_keys.get("datasets")
    if not listed:
        listed = [{"dir": top_level["data_dir"]}] if "data_dir" in top_level else None
    datasets = _parse_datasets(listed, data)

    seed = integer(0)("seed", top_level.get("seed", 0))
    batch_size = None
    if "batch_size" in training_keys:
        batch_size = integer(1)("training.batch_size", training_keys["batch_size"])
    use_processor = boolean("model.use_processor", model_keys.get("use_processor", True))
    return TrainingConfig(seed=seed, batch_size=batch_size, use_processor=use_processor, datasets=datasets, data=data)


def _section(name: str, value: Any) -> dict[str, Any]:
    """A section's keys that have a value. An absent section is empty."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must hold `key: value` lines, not {value!r}.")
    return {key: entry for key, entry in value.items() if entry is not None}


def _check_keys(prefix: str, given: Mapping[str, Any], known: list[str]) -> None:
    """Refuse an unknown key only if it looks like a typo, since the file also serves the user's trainer."""
    for key in given.keys() - set(known):
        similar = difflib.get_close_matches(str(key), known, n=1, cutoff=_TYPO_SIMILARITY)
        if similar:
            raise ConfigError(f"There is no key {prefix}{key}. Did you mean {similar[0]!r}?")
        if prefix.startswith("data."):
            _log.warning("The key %s%s means nothing to roboshard.", prefix, key)


def _parse_datasets(listed: Any, data: DataSection) -> tuple[DatasetEntry, ...]:
    if isinstance(listed, str) or not isinstance(listed, Sequence):
        raise ConfigError("The configuration needs data_dir, or a list under data.datasets.")
    datasets = tuple(_parse_dataset(f"data.datasets[{index}]", item, data) for index, item in enumerate(listed))
    settings.names("data.datasets", [dataset.name for dataset in datasets])  # refuses a name that comes twice
    return datasets


def _parse_dataset(where: str, item: Any, data: DataSection) -> DatasetEntry:
    """`where` is the item's path in the file, such as "data.datasets[0]"."""
    given = _section(where, item)
    _check_keys(f"{where}.", given, settings.keys(DatasetEntry))
    if "dir" not in given:
        raise ConfigError(f"{where} has no dir.")
    location, _ = split_reference(_path(f"{where}.dir", given["dir"]))
    defaults = {"name": os.path.basename(os.path.abspath(location)), "camera_keys": data.camera_keys}
    entry = settings.parse(DatasetEntry, defaults | given, lambda key: f"{where}.{key}")
    if _UNSAFE_FOLDER_NAME.search(entry.name):
        raise ConfigError(f"{where}.name is {entry.name!r}, which cannot name a folder below data.shard_root.")
    return entry
