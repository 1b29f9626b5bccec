"""Checks the keyword arguments of `ShardLoader` and `ShardDataset`, and groups them into frozen records.

Each field of a record names its parser: a function of (the option's name, the user's value) that returns the value in
one fixed form, or raises `ConfigError`. It is declared as `setting(default, parser)`.
`ShardLoader`'s docstring explains what each option means, and `flags.py` has the help for those that are flags.
"""

import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from roboshard.config import settings
from roboshard.config.episode_table import column_name, decimal, read_table
from roboshard.config.settings import Parser, boolean, choice, integer, real, setting
from roboshard.errors import ConfigError
from roboshard.format.manifest import MAX_CHUNK, MAX_WIDTH, SPLITS
from roboshard.loaders.preprocessor import Adapter, Preprocessor
from roboshard.loaders.sampling.state import MAX_LANES, MAX_RUN_LENGTH
from roboshard.loaders.windows import Offsets, Window, history_windows, named_windows
from roboshard.store.episode_ranges import Ranges
from roboshard.transforms.geometry import Size
from roboshard.transforms.normalization import IDLE, METHODS, Method

T = TypeVar("T")

ORDERS = ("global", "interleaved")
MAX_OFFSET = 1_000_000  # of a window, in either direction

# The forms in which users give some of the options.
# A slot is one entry along a batch's axis of cameras or dimensions, which each dataset fills with one of its own. Slots
# are given as names, as `{slot: names}`, or as `{slot: {dataset: names}}`.
SlotNames = str | Sequence[str] | Mapping[str, str | Sequence[str] | Mapping[str, str | Sequence[str]]]
Episodes = str | int | Iterable[int | str]
EpisodeWeights = Mapping[int, float] | str | os.PathLike[str] | tuple[str | os.PathLike[str], str]
Windows = Mapping[str, Iterable[int]]
Relative = bool | Sequence[int | str] | Mapping[Any, int | str]

Dimensions = tuple[int | str, ...]  # of the state or the action, each by position or by name

_BYTE_COUNT = re.compile(r"\s*(?P<number>\d+\.?\d*)\s*(?P<prefix>[kmgt]?)(?P<binary>i?)b?\s*", re.IGNORECASE)
_PREFIX_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class PerDataset(Generic[T]):
    """An option that was given either as one value for all datasets, or as `{dataset: value}`.

    Attributes:
        common: The one value, or None.
        named: The values by a dataset's name or reference. It is empty if there is one value.
    """

    common: T | None
    named: dict[str, T]

    def get(self, *aliases: str) -> T | None:
        """Return the value for the dataset that goes by these names, or None if it has none."""
        for alias in aliases:
            if alias in self.named:
                return self.named[alias]
        return self.common


Slots = dict[str, PerDataset[tuple[str, ...]]]  # for each slot, the names of the cameras or dimensions that may fill it


class EpisodeWeightTable(NamedTuple):
    """The option `episode_weights` for one dataset.

    Attributes:
        by_episode: Each episode's weight, by its number.
        checks: If the weights come from a table, its column `check` by episode number. These values identify the
            episodes, and so show whether the table was made for this dataset.
    """

    by_episode: dict[int, float]
    checks: dict[int, str]


def per_dataset(parse: Parser[T]) -> Parser[PerDataset[T]]:
    """Extend a parser of one value so that it also takes `{dataset: value}`.

    A mapping that has an integer key is one value, such as the `{action dimension: state dimension}` of `relative`.
    """

    def parse_each(name: str, value: Any) -> PerDataset[T]:
        if isinstance(value, Mapping) and not any(isinstance(key, int) for key in value):
            return PerDataset(None, {str(dataset): parse(name, entry) for dataset, entry in value.items()})
        return PerDataset(parse(name, value), {})

    return parse_each


def parse_dimensions(name: str, value: Any) -> Dimensions:
    """Parse a list of dimensions, each given by its position or its name."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise ConfigError(f"{name} must be a list of dimensions, by position or name, not {value!r}.")
    return tuple(item if isinstance(item, str) else integer(0, MAX_WIDTH)(name, item) for item in value)


def byte_count(name: str, value: Any) -> int:
    """Parse a size in bytes from a number, or from text such as "200GB" (powers of 1000) or "1.5GiB" (of 1024)."""
    match = _BYTE_COUNT.fullmatch(value) if isinstance(value, str) else None
    if not match:
        return int(real(0)(f"{name}, in bytes or like '200GB',", value))
    base = 1024 if match["binary"] else 1000
    return int(float(match["number"]) * base ** _PREFIX_POWERS[match["prefix"].lower()])


def _parse_relative(name: str, value: Any) -> bool | dict[int | str, int | str]:
    """Return a bool, or a map from action dimensions to state dimensions. A list maps each dimension to itself."""
    if isinstance(value, bool):
        return value
    if isinstance(value, Mapping):
        action_dimensions = parse_dimensions(name, list(value))
        state_dimensions = parse_dimensions(name, list(value.values()))
        return dict(zip(action_dimensions, state_dimensions, strict=True))
    return {dimension: dimension for dimension in parse_dimensions(name, value)}


def _parse_slots(name: str, value: Any) -> Slots:
    if not isinstance(value, Mapping):
        value = {slot: [slot] for slot in settings.names(name, value)}
    parse_names = per_dataset(settings.names)
    return {settings.text(name, slot): parse_names(name, names) for slot, names in value.items()}


def _parse_dimension_slots(name: str, value: Any) -> Slots:
    slots = _parse_slots(name, value)
    if not 0 < len(slots) <= MAX_WIDTH:
        raise ConfigError(f"{name} must have from 1 to {MAX_WIDTH} slots, and has {len(slots)}.")
    return slots


def _parse_windows(name: str, value: Any) -> dict[str, Offsets]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must give offsets by key, as in {{'image': [-1, 0]}}, not {value!r}.")
    return {settings.text(name, key): _parse_offsets(f"{name}[{key!r}]", offsets) for key, offsets in value.items()}


def _parse_offsets(name: str, value: Any) -> Offsets:
    if isinstance(value, str | Mapping | set | frozenset) or not isinstance(value, Iterable):
        raise ConfigError(f"{name} must be a list or a range of offsets in steps, not {value!r}.")
    offsets = list(islice(value, MAX_CHUNK + 1))  # the value may be a huge range, or endless
    if not 0 < len(offsets) <= MAX_CHUNK:
        raise ConfigError(f"{name} must have from 1 to {MAX_CHUNK:,} offsets.")
    parse_offset = integer(-MAX_OFFSET, MAX_OFFSET)
    return tuple(parse_offset(f"Each offset of {name}, in steps,", offset) for offset in offsets)


def _parse_episode_weights(name: str, value: Any) -> PerDataset[EpisodeWeightTable]:
    if isinstance(value, Mapping) and value:
        # Episode numbers that come from JSON are text, like the names of datasets, so only the values tell which it is.
        is_by_episode = any(isinstance(entry, numbers.Real) for entry in value.values())
        if not is_by_episode:
            return PerDataset(None, {str(dataset): _parse_weights(name, entry) for dataset, entry in value.items()})
    return PerDataset(_parse_weights(name, value), {})


def _parse_weights(name: str, value: Any) -> EpisodeWeightTable:
    """Parse one dataset's weights from `{episode: weight}`, the path of a table, or (path, column)."""
    if isinstance(value, Mapping):
        by_episode = {}
        for key, weight in value.items():
            episode = integer(0)(f"An episode of {name}", key)
            by_episode[episode] = real(0)(f"{name}[{episode}]", weight)
        return EpisodeWeightTable(by_episode, checks={})
    if isinstance(value, tuple | list) and len(value) == 2:
        path, column = value
        return _read_weights(name, path, column)
    return _read_weights(name, path=value, column="weight")


def _read_weights(name: str, path: Any, column: Any) -> EpisodeWeightTable:
    table = read_table(settings.text(name, path))
    column = column_name(settings.text(name, column))
    settings.refuse_unknown(f"column in {path} named", [column], table.columns)
    rows = [row for row in table.rows if column in row.cells]
    by_episode = {row.episode: real(0)(f"{row.where}: {column}", decimal(row.cells[column])) for row in rows}
    checks = {row.episode: row.cells["check"] for row in rows if "check" in row.cells}
    return EpisodeWeightTable(by_episode, checks)


def _parse_reference(name: str, value: Any) -> str:
    """Parse STORE or STORE@ID from text, a path, or any object that prints as one, such as a version."""
    return settings.text(name, value if isinstance(value, os.PathLike) else str(value))


def _parse_idle_threshold(name: str, value: Any) -> float | None:
    """Return a threshold in standard deviations, or None if idle steps are kept."""
    if isinstance(value, bool):
        return IDLE if value else None
    return real(0)(name, value)


def _parse_adapter(name: str, value: Any) -> Any:
    if not callable(value):
        raise ConfigError(f"{name} must be a function (vector, dataset_name) -> vector, not {value!r}.")
    return value


def _parse_preprocessors(name: str, value: Any) -> tuple[Preprocessor, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(entry, Preprocessor) for entry in value):
        raise ConfigError(f"{name} must be a list with a Preprocessor for each dataset.")
    return tuple(value)


@dataclass(frozen=True)
class ViewOptions:
    """The options that say which steps are samples, and what each sample holds."""

    names: PerDataset[str] | None = setting(None, per_dataset(settings.text))
    split: str = setting("train", choice(*SPLITS, "all"))
    episodes: PerDataset[Ranges] | None = setting(None, per_dataset(settings.ranges))
    episode_weights: PerDataset[EpisodeWeightTable] | None = setting(None, _parse_episode_weights)
    drop_idle: float | None = setting(None, _parse_idle_threshold)
    max_steps_per_episode: int | None = setting(None, integer(1))
    cameras: Slots | None = setting(None, _parse_slots)
    depth: Slots | None = setting(None, _parse_slots)
    image_size: Size | None = setting(None, settings.picture_size)
    layer: str | None = setting(None, choice("clip", "episode"))  # which stored video latents to add
    latent_cameras: Slots | None = setting(None, _parse_slots)
    chunk: int | None = setting(None, integer(1, MAX_CHUNK))
    history: int = setting(0, integer(0, MAX_CHUNK))
    windows: dict[str, Offsets] | None = setting(None, _parse_windows)
    whole_windows: bool = setting(False, boolean)
    stride: PerDataset[int] | None = setting(None, per_dataset(integer(1, 1_000_000)))
    normalize: Method | None = setting(None, choice(*METHODS))
    normalize_state: Method | None = setting(None, choice(*METHODS))
    statistics: str | None = setting(None, _parse_reference)
    relative: PerDataset[bool | dict[int | str, int | str]] | None = setting(None, per_dataset(_parse_relative))
    action_kind: PerDataset[str] | None = setting(None, per_dataset(choice("position", "velocity")))
    state_slots: Slots | None = setting(None, _parse_dimension_slots)
    action_slots: Slots | None = setting(None, _parse_dimension_slots)
    state_dim: int | None = setting(None, integer(0, MAX_WIDTH))
    action_dim: int | None = setting(None, integer(1, MAX_WIDTH))
    truncate: bool = setting(False, boolean)
    state_adapter: Adapter | None = setting(None, _parse_adapter)
    action_adapter: Adapter | None = setting(None, _parse_adapter)
    gamma: float | None = setting(None, real(0, 1))
    extra: tuple[str, ...] = setting((), settings.names)
    preprocessors: tuple[Preprocessor, ...] | None = setting(None, _parse_preprocessors)

    def asked_windows(self, has_depth: bool = False) -> list[Window]:
        """Return the windows of `history` and `windows`. The action chunk is not among them."""
        return history_windows(self.history, has_depth) + named_windows(self.windows or {})


def parse_view_options(given: Mapping[str, Any], keys: str) -> ViewOptions:
    """Parse the options that say which samples there are, and adjust them to the batch's keys.

    Args:
        given: A loader's keyword arguments. Those of other groups are ignored.
        keys: "roboshard" or "lerobot".

    Raises:
        ConfigError: A value is invalid, or the options ask for more than LeRobot's keys can hold.
    """
    options = settings.parse(ViewOptions, given)
    if keys != "lerobot":
        return options
    windows = options.windows or {}
    if options.history and ("image" in windows or "state" in windows):
        raise ConfigError("LeRobot's keys have one time axis each. Give history= or windows= for them, not both.")
    if not options.normalize:
        # LeRobot's own processors normalize, so by default its keys hold the recorded values.
        return replace(options, normalize="none")
    return options


@dataclass(frozen=True)
class OrderOptions:
    """The options for the order of the samples. None stands for a default that is worked out from the data.

    The interleaved order cuts the data into runs of `run_length` adjacent steps, which one request can fetch. It has
    `lanes` runs open at a time, and takes one step from each in turn.
    """

    shuffle: bool = setting(True, boolean)
    seed: int = setting(0, integer(-(2**63), 2**64))
    samples_per_epoch: int | None = setting(None, integer(1))
    order: str | None = setting(None, choice(*ORDERS))
    run_length: int | None = setting(None, integer(1, MAX_RUN_LENGTH))
    lanes: int | None = setting(None, integer(1, MAX_LANES))

    def __post_init__(self) -> None:
        if self.lanes and self.order != "interleaved":
            raise ConfigError("lanes needs order='interleaved'.")

    @property
    def is_interleaved(self) -> bool:
        """Whether the interleaved order is used. It is ignored without shuffling, which makes few requests anyway."""
        return self.order == "interleaved" and self.shuffle


@dataclass(frozen=True)
class ReadOptions:
    """The options for how shards are read. They affect speed and memory, and never what a batch holds."""

    num_workers: int | None = setting(None, integer(1, 256))
    read_ahead: int | None = setting(None, byte_count)
    direct_io: bool | None = setting(None, boolean)
    in_flight: int = setting(256, integer(1, 4096))
    deadline: float | None = setting(None, real(0.001))
    cache_dir: str | None = setting(None, settings.optional_folder)
    cache_limit: int | None = setting(None, byte_count)

    def __post_init__(self) -> None:
        if self.cache_limit is not None and not self.cache_dir:
            raise ConfigError("cache_limit needs a cache_dir.")
