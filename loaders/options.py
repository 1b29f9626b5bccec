"""The loader's keyword arguments, checked and in groups. `ShardLoader`'s docstring explains each."""

import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from roboshard.config import settings
from roboshard.config.episode_table import column_name, decimal, read_table
from roboshard.config.settings import Parser, boolean, choice, flagged, flagged_choice, integer, real, setting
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

# The forms in which callers give some of the options. Most can also be a mapping from datasets to these.
SlotNames = str | Sequence[str] | Mapping[str, str | Sequence[str] | Mapping[str, str | Sequence[str]]]
Episodes = str | int | Iterable[int | str]
EpisodeWeights = Mapping[int, float] | str | os.PathLike[str] | tuple[str | os.PathLike[str], str]
Windows = Mapping[str, Iterable[int]]
Relative = bool | Sequence[int | str] | Mapping[Any, int | str]

Dimensions = tuple[int | str, ...]  # by position or by name


@dataclass(frozen=True)
class PerDataset(Generic[T]):
    """One value for all datasets, or values by a dataset's name or reference."""

    common: T | None
    named: dict[str, T]

    def get(self, *aliases: str) -> T | None:
        return next((self.named[alias] for alias in aliases if alias in self.named), self.common)


Slots = dict[str, PerDataset[tuple[str, ...]]]


def per_dataset(parse: Parser[T]) -> Parser[PerDataset[T]]:
    def parse_each(name: str, value: Any) -> PerDataset[T]:
        if isinstance(value, Mapping) and not any(isinstance(key, int) for key in value):
            return PerDataset(None, {str(key): parse(name, entry) for key, entry in value.items()})
        return PerDataset(parse(name, value), {})

    return parse_each


def dimensions(name: str, value: Any) -> Dimensions:
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise ConfigError(f"{name} must be a list of dimensions, by position or name, not {value!r}.")
    return tuple(item if isinstance(item, str) else integer(0, MAX_WIDTH)(name, item) for item in value)


def _relative(name: str, value: Any) -> bool | dict[int | str, int | str]:
    if isinstance(value, bool):
        return value
    pairs = (list(value), list(value.values())) if isinstance(value, Mapping) else (value, value)
    return dict(zip(*(dimensions(name, side) for side in pairs), strict=True))


def _slots(name: str, value: Any) -> Slots:
    """For each slot, the names of the cameras or dimensions that may fill it."""
    if not isinstance(value, Mapping):
        value = {slot: [slot] for slot in settings.names(name, value)}
    return {settings.text(name, slot): per_dataset(settings.names)(name, names) for slot, names in value.items()}


def _dimension_slots(name: str, value: Any) -> Slots:
    slots = _slots(name, value)
    if not 0 < len(slots) <= MAX_WIDTH:
        raise ConfigError(f"{name} must have from 1 to {MAX_WIDTH} slots, and has {len(slots)}.")
    return slots


def _windows(name: str, value: Any) -> dict[str, Offsets]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must give offsets by key, as in {{'image': [-1, 0]}}, not {value!r}.")
    return {settings.text(name, key): _offsets(f"{name}[{key!r}]", offsets) for key, offsets in value.items()}


def _offsets(name: str, value: Any) -> Offsets:
    if isinstance(value, str | Mapping | set | frozenset) or not isinstance(value, Iterable):
        raise ConfigError(f"{name} must be a list or a range of offsets in steps, not {value!r}.")
    offsets = list(islice(value, MAX_CHUNK + 1))
    if not 0 < len(offsets) <= MAX_CHUNK:
        raise ConfigError(f"{name} must have from 1 to {MAX_CHUNK:,} offsets.")
    return tuple(integer(-MAX_OFFSET, MAX_OFFSET)(f"Each offset of {name}, in steps,", each) for each in offsets)


class Weights(NamedTuple):
    by_episode: dict[int, float]
    checks: dict[int, str]  # of a table's rows, which tell whether it is about this version


def _weights(name: str, value: Any) -> Weights:
    if isinstance(value, Mapping):
        episodes = (integer(0)(f"An episode of {name}", number) for number in value)
        return Weights({n: real(0)(f"{name}[{n}]", w) for n, w in zip(episodes, value.values(), strict=True)}, {})
    path, column = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "weight")
    table = read_table(settings.text(name, path))
    column = column_name(settings.text(name, column))
    settings.refuse_unknown(f"column in {path} named", [column], table.columns)
    rows = [row for row in table.rows if column in row.cells]
    weights = {row.episode: real(0)(f"{row.where}: {column}", decimal(row.cells[column])) for row in rows}
    return Weights(weights, {row.episode: row.cells["check"] for row in rows if "check" in row.cells})


def _episode_weights(name: str, value: Any) -> PerDataset[Weights]:
    """The keys of episodes may be text, as from JSON, so it is the values that tell a mapping of datasets."""
    if isinstance(value, Mapping) and value and not any(isinstance(each, numbers.Real) for each in value.values()):
        return PerDataset(None, {str(key): _weights(name, entry) for key, entry in value.items()})
    return PerDataset(_weights(name, value), {})


def _reference(name: str, value: Any) -> str:
    return settings.text(name, value if isinstance(value, os.PathLike) else str(value))


def _idle(name: str, value: Any) -> float | None:
    return (IDLE if value else None) if isinstance(value, bool) else real(0)(name, value)


def _callable(name: str, value: Any) -> Any:
    if not callable(value):
        raise ConfigError(f"{name} must be a function (vector, dataset_name) -> vector, not {value!r}.")
    return value


def _preprocessors(name: str, value: Any) -> tuple[Preprocessor, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(each, Preprocessor) for each in value):
        raise ConfigError(f"{name} must be a list with a Preprocessor for each dataset.")
    return tuple(value)


def byte_count(name: str, value: Any) -> int:
    match = (
        re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt]?)(i?)b?\s*", value, re.IGNORECASE) if isinstance(value, str) else None
    )
    if match:
        return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2].lower() or " "))
    return int(real(0)(f"{name}, in bytes or like '200GB',", value))


@dataclass(frozen=True)
class ViewOptions:
    """Which samples there are, and what each holds."""

    names: PerDataset[str] | None = setting(None, per_dataset(settings.text))
    split: str = flagged_choice("train", (*SPLITS, "all"), "default: train")
    episodes: PerDataset[Ranges] | None = setting(None, per_dataset(settings.ranges))
    episode_weights: PerDataset[Weights] | None = setting(None, _episode_weights)
    drop_idle: float | None = setting(None, _idle)
    max_steps_per_episode: int | None = setting(None, integer(1))
    cameras: Slots | None = flagged(None, _slots, "A,B", "default: all")
    depth: Slots | None = flagged(None, _slots, "A,B", "depth maps, or none; default: all")
    image_size: Size | None = flagged(None, settings.picture_size, "N|HxW", "scale pictures; default: as stored")
    layer: str | None = flagged_choice(None, ("clip", "episode"), "add this layer's latents")
    latent_cameras: Slots | None = setting(None, _slots)
    chunk: int | None = flagged(None, integer(1, MAX_CHUNK), "16", "actions in a sample; default: the store's")
    history: int = flagged(0, integer(0, MAX_CHUNK), "N", "earlier steps in a sample")
    windows: dict[str, Offsets] | None = setting(None, _windows)
    whole_windows: bool = setting(False, boolean)
    stride: PerDataset[int] | None = setting(None, per_dataset(integer(1, 1_000_000)))
    normalize: Method | None = setting(None, choice(*METHODS))
    normalize_state: Method | None = setting(None, choice(*METHODS))
    statistics: str | None = setting(None, _reference)
    relative: PerDataset[bool | dict[int | str, int | str]] | None = setting(None, per_dataset(_relative))
    action_kind: PerDataset[str] | None = setting(None, per_dataset(choice("position", "velocity")))
    state_slots: Slots | None = setting(None, _dimension_slots)
    action_slots: Slots | None = setting(None, _dimension_slots)
    state_dim: int | None = setting(None, integer(0, MAX_WIDTH))
    action_dim: int | None = setting(None, integer(1, MAX_WIDTH))
    truncate: bool = setting(False, boolean)
    state_adapter: Adapter | None = setting(None, _callable)
    action_adapter: Adapter | None = setting(None, _callable)
    gamma: float | None = setting(None, real(0, 1))
    extra: tuple[str, ...] = setting((), settings.names)
    preprocessors: tuple[Preprocessor, ...] | None = setting(None, _preprocessors)

    def asked_windows(self, has_depth: bool = False) -> list[Window]:
        """Those of `history` and `windows`. The chunk is each dataset's own until they are compared."""
        return history_windows(self.history, has_depth) + named_windows(self.windows or {})


def parse_view(given: Mapping[str, Any], keys: str) -> ViewOptions:
    """LeRobot's processors normalize by themselves, so its keys come with the recorded values unless told otherwise."""
    view = settings.parse(ViewOptions, given)
    if keys == "lerobot" and view.history and {"image", "state"}.intersection(view.windows or ()):
        raise ConfigError("LeRobot's keys have one time axis each. Give history= or windows= for them, not both.")
    return replace(view, normalize="none") if keys == "lerobot" and not view.normalize else view


@dataclass(frozen=True)
class OrderOptions:
    """The order of the samples. None stands for a default that depends on the data."""

    shuffle: bool = flagged(True, boolean, "true|false", "default: true")
    seed: int = setting(0, integer(-(2**63), 2**64))
    samples_per_epoch: int | None = flagged(None, integer(1), "N", "default: the dataset's size")
    order: str | None = flagged_choice(None, ORDERS, "default: global")
    run_length: int | None = flagged(None, integer(1, MAX_RUN_LENGTH), "N", "adjacent steps in one request")
    lanes: int | None = flagged(None, integer(1, MAX_LANES), "240", "runs that the interleaved order goes round")

    def __post_init__(self) -> None:
        if self.lanes and self.order != "interleaved":
            raise ConfigError("lanes needs order='interleaved'.")

    @property
    def is_interleaved(self) -> bool:
        """Without shuffling, samples are in sequence, which needs no interleaving to make few requests."""
        return self.order == "interleaved" and self.shuffle


@dataclass(frozen=True)
class ReadOptions:
    """How bytes are fetched. None of these changes a batch."""

    num_workers: int | None = flagged(None, integer(1, 256), "N", "worker processes; default: up to 4, or 8")
    read_ahead: int | None = flagged(None, byte_count, "1GB", "memory for batches and reads that are ahead")
    direct_io: bool | None = flagged(None, boolean, "true|false", "bypass the page cache; default: for large data")
    in_flight: int = flagged(256, integer(1, 4096), "256", "requests at a time")
    deadline: float | None = flagged(None, real(0.001), "120", "seconds for which a request is retried")
    cache_dir: str | None = flagged(
        None, settings.optional_folder, "DIR", "keep what is read from an object store here"
    )
    cache_limit: int | None = flagged(None, byte_count, "200GB", "the most that the cache holds")

    def __post_init__(self) -> None:
        if self.cache_limit is not None and not self.cache_dir:
            raise ConfigError("cache_limit needs a cache_dir.")
