"""The module that LeRobot asks for a store's items, and for the `meta/` of a store that is named by a URI."""

import hashlib
import logging
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from filelock import FileLock
from lerobot.datasets.dataset_reader import BaseDatasetReader
from lerobot.datasets.feature_utils import check_delta_timestamps, get_delta_indices

from roboshard.config.settings import refuse_unknown
from roboshard.disk import home_folder, writing_to
from roboshard.errors import ConfigError, DamagedError, StoreError
from roboshard.format.manifest import Camera
from roboshard.format.npy import Array
from roboshard.loaders.integrations.lerobot_folder.features import COUNTERS, Features
from roboshard.loaders.integrations.lerobot_folder.pointer import FolderOptions, read_pointer
from roboshard.loaders.integrations.lerobot_folder.writer import write_folder
from roboshard.loaders.integrations.recorded import RecordedSteps, in_split, without_single_axis
from roboshard.loaders.views.selection import Selection
from roboshard.store import load_version
from roboshard.store.episode_ranges import Ranges
from roboshard.store.version import Version
from roboshard.transforms.chunking import Ints, Mask

Item = dict[str, Any]


class StoreReader(BaseDatasetReader):  # type: ignore[misc]
    """Gives the items that LeRobot's own reader gives for the source. The arguments are `LeRobotDataset`'s."""

    def __init__(
        self,
        *,
        meta: Any,
        episodes: Sequence[int] | None,
        delta_timestamps: dict[str, list[float]] | None,
        image_transforms: Callable[[torch.Tensor], torch.Tensor] | None,
        tolerance_s: float,
        return_uint8: bool,
        storage_options: Mapping[str, str] | None = None,
        **for_other_formats: object,
    ) -> None:
        _refuse_storage_options(storage_options)
        pointer = read_pointer(Path(meta.root))
        version = load_version(pointer.ref)
        chosen = _chosen(version, pointer.options.split, episodes)
        self._steps = RecordedSteps(version, chosen)
        self._features = Features.of(self._steps, pointer.options)
        remedy = "Add them to --dataset.exclude_episodes, or write the folder with other --cameras."
        self._steps.check_cameras(list(self._features.cameras.values()), remedy)

        listed = version.episodes["number"][chosen] if episodes is None else dict.fromkeys(episodes)
        self.episodes = list(map(int, listed))
        self._positions = _Positions(self._steps.selection)
        self._return_uint8 = return_uint8
        self.set_image_transforms(image_transforms)
        check_delta_timestamps(delta_timestamps or {}, meta.fps, tolerance_s)
        self._offsets: dict[str, list[int]] = get_delta_indices(delta_timestamps or {}, meta.fps)
        refuse_unknown("feature for delta_timestamps", self._offsets, meta.features)
        logging.info("Reading %d of the %d episodes of %s", len(self.episodes), len(chosen), version)

    @property
    def num_frames(self) -> int:
        return len(self._steps.selection)

    @property
    def num_episodes(self) -> int:
        return len(self.episodes)

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int]:
        return self._positions

    def get_item(self, idx: int) -> Item:
        return self.get_items([idx])[0]

    def get_items(self, indices: list[int]) -> list[Item]:
        """A whole batch's reads go out together."""
        if not len(indices):
            return []
        rows = self._steps.rows(indices)
        windows = {key: self._steps.window(rows, offsets) for key, offsets in self._offsets.items()}
        arrays = {f"{key}_is_pad": is_pad for key, (_, is_pad) in windows.items()}
        for key in (*COUNTERS, *self._features.columns):
            arrays[key] = self._numbers(key, windows[key][0] if key in windows else rows)
        columns: dict[str, Sequence[Any]] = {key: torch.from_numpy(array).unbind() for key, array in arrays.items()}
        columns |= self._pictures(rows)
        columns["task"] = self._steps.version.instructions_at(rows)
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def _numbers(self, key: str, rows: Ints) -> Array:
        if key in self._features.columns:
            return without_single_axis(self._steps.numbers(self._features.columns[key], rows))
        if key == "index":
            return rows
        if key == "task_index":
            return self._steps.version.track("instruction").take(rows).astype(np.int64)
        episodes = self._steps.episodes(rows)
        if key == "episode_index":
            return episodes["number"].copy()
        frames: Array = episodes["first_frame"] + rows - episodes["start"]
        return frames if key == "frame_index" else (frames / self._features.fps).astype(np.float32)

    def _pictures(self, rows: Ints) -> dict[str, list[torch.Tensor]]:
        by_offsets: dict[tuple[int, ...], dict[str, Camera]] = {}
        for key, camera in self._features.cameras.items():
            by_offsets.setdefault(tuple(self._offsets.get(key, [0])), {})[key] = camera
        columns = {}
        for offsets, cameras in by_offsets.items():
            steps, _ = self._steps.window(rows, offsets)
            for key, pictures in zip(cameras, self._steps.pictures(list(cameras.values()), steps), strict=True):
                columns[key] = self._finished(pictures)
        return columns

    def _finished(self, pictures: Array) -> list[torch.Tensor]:
        """From (N, T, H, W, 3), each item's (T, 3, H, W). As from LeRobot's videos, one frame has no time axis."""
        tensor = torch.from_numpy(_to_channels_first(pictures)).squeeze(1)
        if not self._return_uint8:
            tensor = tensor.float() / 255
        items = tensor.unbind()
        return list(map(self._image_transforms, items) if self._image_transforms else items)


def _to_channels_first(pictures: Array) -> Array:
    """A DataLoader stacks items into contiguous memory, and torch separates channels several times as slowly."""
    count, steps, height, width, _ = pictures.shape
    planes = np.empty((count, steps, 3, height, width), np.uint8)
    for index in np.ndindex(count, steps):
        cv2.split(pictures[index], list(planes[index]))
    return planes


class _Positions(Mapping[int, int]):
    """From a row of the version to its position among the chosen episodes' steps, without an entry for each."""

    def __init__(self, selection: Selection) -> None:
        self._starts: list[int] = selection.starts.tolist()
        self._lengths: list[int] = selection.lengths.tolist()
        self._firsts: list[int] = (np.cumsum(selection.lengths) - selection.lengths).tolist()

    def __getitem__(self, row: int) -> int:
        episode = bisect_right(self._starts, row) - 1
        within = row - self._starts[episode]
        if not 0 <= within < self._lengths[episode]:
            raise KeyError(row)
        return self._firsts[episode] + within

    def __iter__(self) -> Iterator[int]:
        for start, length in zip(self._starts, self._lengths, strict=True):
            yield from range(start, start + length)

    def __len__(self) -> int:
        return sum(self._lengths)


def _chosen(version: Version, split: str, episodes: Sequence[int] | None) -> Mask:
    """LeRobot makes a list of all other numbers from --dataset.exclude_episodes, so a list opens no other split."""
    allowed, numbers = in_split(version, split), version.episodes["number"]
    if episodes is None:
        return allowed
    if not len(episodes):
        raise ConfigError("--dataset.episodes and --dataset.exclude_episodes leave no episode.")
    if len(refused := np.setdiff1d(episodes, numbers[allowed])):
        is_held = np.isin(refused, numbers)
        reasons = {"are not in the version": refused[~is_held], f"are not in its {split} split": refused[is_held]}
        found = " and ".join(f"{Ranges.of(own)} {reason}" for reason, own in reasons.items() if len(own))
        remedy = f"Leave them out, as with --dataset.exclude_episodes='{refused.tolist()}'"
        other = ", or write the folder with `roboshard lerobot --split all`" if is_held.any() else ""
        raise ConfigError(f"Of the episodes that are asked for from {version}, {found}. {remedy}{other}.")
    return np.isin(numbers, episodes)


def _refuse_storage_options(options: Mapping[str, str] | None) -> None:
    if options:
        raise ConfigError("roboshard takes no storage_options. Give keys and endpoints in the provider's variables.")


def localize_root(
    repo_id: str | None,
    root: str | Path,
    revision: str | None = None,
    storage_options: Mapping[str, str] | None = None,
    **for_other_formats: object,
) -> Path:
    """The folder that `roboshard lerobot` would write for the store at a URI. It is kept for the next run."""
    if str(root).startswith("hf://"):
        raise FileNotFoundError("no store is read from the hub")
    _refuse_storage_options(storage_options)
    if revision:
        raise ConfigError(f"Name a store's version in --dataset.root, as in {root}@{revision}, and no revision.")
    try:
        version = load_version(root)
    except DamagedError:
        raise
    except StoreError as error:
        raise FileNotFoundError(str(error)) from None
    name = hashlib.sha256(f"{version} {metadata.version('roboshard')}".encode()).hexdigest()[:32]
    folder = Path(home_folder(), "lerobot", name)
    with writing_to(folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # one rank writes it while the machine's others wait
            if not folder.exists():
                write_folder(version, folder, FolderOptions())
    return folder


DATASET_READER = StoreReader
