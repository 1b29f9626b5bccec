"""The plug-in through which a `LeRobotDataset` reads a roboshard store.

LeRobot looks up two names here. `DATASET_READER` gives the dataset's items. `localize_root` gives a local `meta/`
folder when `--dataset.root` is a store's URI, and not a folder that `roboshard lerobot` wrote.

A "row" is a step's position among all of the version's steps, which LeRobot calls its absolute index.
"""

import hashlib
import logging
from bisect import bisect_right
from collections import defaultdict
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
from roboshard.loaders.integrations.lerobot_folder.features import DEFAULT_FEATURES, Features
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
    """Gives the items that LeRobot's own reader would give for the dataset that the store was built from.

    `LeRobotDataset` makes the reader, and passes its own arguments on.

    Args:
        meta: LeRobot's metadata. Its `root` is the folder that `roboshard lerobot` wrote.
        episodes: The numbers of the episodes to read, or None for all in the folder's split.
        delta_timestamps: For some features, the times in seconds from an item's step at which to read them.
        image_transforms: Applied to each item's pictures.
        tolerance_s: How far those times may be from a whole number of steps.
        return_uint8: Whether pictures stay uint8, and do not become floats from 0 to 1.
        storage_options: It must be empty. Keys and endpoints come from the environment.
        **for_other_formats: The arguments of LeRobot's other readers, which are ignored.

    Raises:
        ConfigError: An episode or a feature is not in the folder, or an episode lacks one of the cameras.
    """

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
        episode_mask = _choose_episodes(version, pointer.options.split, episodes)
        self._steps = RecordedSteps(version, episode_mask)
        self._features = Features.of(self._steps, pointer.options)
        remedy = "Add them to --dataset.exclude_episodes, or write the folder with other --cameras."
        self._steps.check_cameras(list(self._features.cameras.values()), remedy)

        numbers = version.episodes["number"][episode_mask] if episodes is None else dict.fromkeys(episodes)
        self.episodes = [int(number) for number in numbers]
        self._position_by_row = _PositionByRow(self._steps.selection)
        self._return_uint8 = return_uint8
        self.set_image_transforms(image_transforms)
        check_delta_timestamps(delta_timestamps or {}, meta.fps, tolerance_s)
        self._offsets_by_key: dict[str, list[int]] = get_delta_indices(delta_timestamps or {}, meta.fps)
        refuse_unknown("feature for delta_timestamps", self._offsets_by_key, meta.features)
        logging.info("Reading %d of the %d episodes of %s", len(self.episodes), len(version.episodes), version)

    @property
    def num_frames(self) -> int:
        return len(self._steps.selection)

    @property
    def num_episodes(self) -> int:
        return len(self.episodes)

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int]:
        return self._position_by_row

    def get_item(self, idx: int) -> Item:
        return self.get_items([idx])[0]

    def get_items(self, indices: list[int]) -> list[Item]:
        """Return the items at these positions among the chosen episodes' steps. Their pictures are read together."""
        if not len(indices):
            return []
        rows = self._steps.rows(indices)
        arrays: dict[str, Array] = {}
        window_rows = {}
        for key, offsets in self._offsets_by_key.items():
            window_rows[key], arrays[f"{key}_is_pad"] = self._steps.window(rows, offsets)
        for key in (*DEFAULT_FEATURES, *self._features.columns):
            arrays[key] = self._numbers(key, window_rows.get(key, rows))

        # Each column has one entry for each item.
        columns: dict[str, Sequence[Any]] = {key: torch.from_numpy(array).unbind() for key, array in arrays.items()}
        columns |= self._pictures(rows)
        columns["task"] = self._steps.version.instructions_at(rows)
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def _numbers(self, key: str, rows: Ints) -> Array:
        """Read a feature that the version stores, or compute one of LeRobot's DEFAULT_FEATURES."""
        if key in self._features.columns:
            return without_single_axis(self._steps.numbers(self._features.columns[key], rows))
        if key == "index":
            return rows
        if key == "task_index":
            return self._steps.version.track("instruction").take(rows).astype(np.int64)
        episodes = self._steps.episodes(rows)
        if key == "episode_index":
            return episodes["number"].copy()  # torch needs it apart from the records' other fields
        frame_indices: Array = episodes["first_frame"] + rows - episodes["start"]
        if key == "frame_index":
            return frame_indices
        return (frame_indices / self._features.fps).astype(np.float32)  # the timestamp, in seconds

    def _pictures(self, rows: Ints) -> dict[str, list[torch.Tensor]]:
        """Return each item's pictures, by the camera's key. Cameras that have the same offsets are read together."""
        cameras_by_offsets: defaultdict[tuple[int, ...], dict[str, Camera]] = defaultdict(dict)
        for key, camera in self._features.cameras.items():
            offsets = tuple(self._offsets_by_key.get(key, [0]))
            cameras_by_offsets[offsets][key] = camera

        columns = {}
        for offsets, cameras in cameras_by_offsets.items():
            window_rows, _ = self._steps.window(rows, offsets)
            pictures_by_camera = self._steps.pictures(list(cameras.values()), window_rows)
            for key, pictures in zip(cameras, pictures_by_camera, strict=True):
                columns[key] = self._to_item_tensors(pictures)
        return columns

    def _to_item_tensors(self, pictures: Array) -> list[torch.Tensor]:
        """Turn (N, T, H, W, 3) into N tensors (T, 3, H, W). As in LeRobot's own reader, T is dropped if it is 1."""
        tensor = torch.from_numpy(_to_channels_first(pictures)).squeeze(1)
        if not self._return_uint8:
            tensor = tensor.float() / 255
        if self._image_transforms:
            return [self._image_transforms(item) for item in tensor.unbind()]
        return list(tensor.unbind())


def _to_channels_first(pictures: Array) -> Array:
    """Copy (N, T, H, W, 3) to a contiguous (N, T, 3, H, W).

    A permuted view would leave the copy to the DataLoader's collation, where torch takes several times as long.
    """
    count, steps, height, width, _ = pictures.shape
    planes = np.empty((count, steps, 3, height, width), np.uint8)
    for index in np.ndindex(count, steps):
        cv2.split(pictures[index], list(planes[index]))
    return planes


class _PositionByRow(Mapping[int, int]):
    """Maps a row of the version to its position among the chosen episodes' steps, with no stored entry per step."""

    def __init__(self, selection: Selection) -> None:
        self._first_rows: list[int] = selection.starts.tolist()
        self._lengths: list[int] = selection.lengths.tolist()
        self._first_positions: list[int] = (np.cumsum(selection.lengths) - selection.lengths).tolist()

    def __getitem__(self, row: int) -> int:
        episode = bisect_right(self._first_rows, row) - 1
        step_in_episode = row - self._first_rows[episode]
        if not 0 <= step_in_episode < self._lengths[episode]:
            raise KeyError(row)
        return self._first_positions[episode] + step_in_episode

    def __iter__(self) -> Iterator[int]:
        for first_row, length in zip(self._first_rows, self._lengths, strict=True):
            yield from range(first_row, first_row + length)

    def __len__(self) -> int:
        return sum(self._lengths)


def _choose_episodes(version: Version, split: str, requested: Sequence[int] | None) -> Mask:
    """Return a mask over the version's episodes: the requested numbers, or by default the folder's whole split.

    A requested episode outside the split is refused. LeRobot turns --dataset.exclude_episodes into a request for all
    other numbers, so accepting it would silently train on the validation episodes.
    """
    is_in_split = in_split(version, split)
    if requested is None:
        return is_in_split
    if not len(requested):
        raise ConfigError("--dataset.episodes and --dataset.exclude_episodes leave no episode.")
    numbers = version.episodes["number"]
    refused = np.setdiff1d(requested, numbers[is_in_split])
    if len(refused):
        raise _refused_episodes_error(version, split, refused)
    return np.isin(numbers, requested)


def _refused_episodes_error(version: Version, split: str, refused: Ints) -> ConfigError:
    is_in_version = np.isin(refused, version.episodes["number"])
    problems = []
    remedy = f"Leave them out, as with --dataset.exclude_episodes='{refused.tolist()}'"
    if not is_in_version.all():
        problems.append(f"{Ranges.of(refused[~is_in_version])} are not in the version")
    if is_in_version.any():
        problems.append(f"{Ranges.of(refused[is_in_version])} are not in its {split} split")
        remedy += ", or write the folder with `roboshard lerobot --split all`"
    return ConfigError(f"Of the episodes that are asked for from {version}, {' and '.join(problems)}. {remedy}.")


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
    """Write the folder that `roboshard lerobot` would write for the store at a URI, unless an earlier run did.

    Args:
        repo_id: LeRobot's name for the dataset, which is ignored.
        root: The store's URI, optionally with @ID.
        revision: It must be None, since `root` names the version.
        storage_options: It must be empty. Keys and endpoints come from the environment.
        **for_other_formats: The arguments of LeRobot's other readers, which are ignored.

    Returns:
        The folder, which lies in roboshard's cache.

    Raises:
        FileNotFoundError: There is no store at `root`. This tells LeRobot to try its other formats.
    """
    if str(root).startswith("hf://"):
        raise FileNotFoundError("no store is read from the hub")
    _refuse_storage_options(storage_options)
    if revision:
        raise ConfigError(f"Name a store's version in --dataset.root, as in {root}@{revision}, and no revision.")
    try:
        version = load_version(root)
    except DamagedError:  # a kind of StoreError, but here there is a store, and the user must see what is wrong with it
        raise
    except StoreError as error:
        raise FileNotFoundError(str(error)) from None

    # Another release of roboshard may write the folder differently, so it gets a folder of its own.
    cache_key = f"{version} {metadata.version('roboshard')}"
    folder = Path(home_folder(), "lerobot", hashlib.sha256(cache_key.encode()).hexdigest()[:32])
    with writing_to(folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # one rank writes the folder, and the machine's other ranks wait
            if not folder.exists():
                write_folder(version, folder, FolderOptions())
    return folder


DATASET_READER = StoreReader
