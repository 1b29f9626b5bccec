"""Reads a dataset version's steps in their recorded form, for the LeRobot and openpi integrations.

Those trainers normalize, pad and resize by themselves, and ask for samples by index. A "row" is a step's position in
the version's tables, where all episodes lie one after another. A "track" is one such table, such as the states.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import SupportsIndex

import numpy as np

from roboshard.errors import ConfigError
from roboshard.format.manifest import Camera
from roboshard.format.npy import Array
from roboshard.loaders.dataset import ShardDataset
from roboshard.loaders.views.selection import Selection, select
from roboshard.store import lineage
from roboshard.store.episode_ranges import Ranges
from roboshard.store.version import Version
from roboshard.transforms import chunking
from roboshard.transforms.chunking import Ints, Mask


@dataclass(frozen=True)
class Column:
    """Dimensions `start` to `stop - 1` of a track, which the other trainer reads under one key."""

    track: str
    start: int
    stop: int

    @property
    def width(self) -> int:
        return self.stop - self.start


class RecordedSteps:
    """Reads the raw numbers and the pictures of some of a version's episodes.

    The trainer numbers the chosen episodes' steps from 0. `rows` turns those numbers into rows of the whole version,
    which the other methods take.

    Args:
        version: The dataset version.
        chosen: bool (episodes,), true for the episodes to read.

    Attributes:
        selection: The steps of the chosen episodes.

    Raises:
        ConfigError: The version holds only latents.
    """

    def __init__(self, version: Version, chosen: Mask) -> None:
        if not version.manifest.shards:
            raise ConfigError(f"{version} was built with --no-frames, and this trainer reads no latents.")
        self.version = version
        self.selection: Selection = select(version, chosen)
        self._recorded_gripper = lineage.recorded_gripper(version)
        self._picture_datasets: dict[tuple[Camera, ...], ShardDataset] = {}

    def whole(self, track: str) -> Column:
        """Return the column that has all of a track's dimensions."""
        return Column(track, 0, self.version.track(track).shape[1])

    def check_cameras(self, cameras: Sequence[Camera], remedy: str) -> None:
        """Raise a ConfigError that ends with `remedy` if a chosen episode lacks one of these cameras.

        These trainers read no mask, so they would take the black picture of an absent camera for a real one.
        """
        first_steps = self.version.entries(self.selection.starts)  # the index's row for each episode's first step
        for camera in cameras:
            field = self.version.manifest.cameras.index(camera)
            is_absent = first_steps["length"][:, field] == 0
            if is_absent.any():
                numbers = Ranges.of(self.version.episodes["number"][first_steps["episode"][is_absent]])
                raise ConfigError(
                    f"Episodes {str(numbers)[:200]} of {self.version.name} have no pictures from {camera.name}, "
                    f"and this trainer reads no mask. {remedy}"
                )

    def rows(self, indices: Sequence[SupportsIndex]) -> Ints:
        """Return the rows of the steps at these positions among the chosen episodes' steps.

        As in a list, a negative position counts from the end, and one that is out of range raises an IndexError.
        """
        positions = range(len(self.selection))
        return self.selection.rows(np.array([positions[index] for index in indices], np.int64))

    def episodes(self, rows: Ints) -> Array:
        """Return the episode table's record for each row's episode."""
        return np.asarray(self.version.episodes[self.version.episode_indices(rows)])

    def window(self, rows: Ints, offsets: Sequence[int]) -> tuple[Ints, Mask]:
        """Return the rows (N, K) at these offsets from each row, and a mask (N, K) that is true outside the episode."""
        first_rows, last_rows = self.version.episode_bounds(rows)
        return chunking.window(rows, first_rows, last_rows, offsets)

    def numbers(self, column: Column, rows: Ints) -> Array:
        """Return a column's raw values as a new array (*rows.shape, width).

        If a build preset rescaled the action's gripper to 0 .. 1, it is put back on its recorded scale.
        """
        values = self.version.track(column.track).take(rows)
        if column.track == "action" and self._recorded_gripper:
            index = self.version.manifest.action.names.index("gripper")
            closed, opened = self._recorded_gripper
            values[..., index] = closed + (opened - closed) * values[..., index]
        return values[..., column.start : column.stop]

    def pictures(self, cameras: Sequence[Camera], rows: Ints) -> list[Array]:
        """Return uint8 (*rows.shape, H, W, 3) for each camera."""
        # A ShardDataset gives pictures of one size, so the cameras of each size are read together.
        cameras_by_size: defaultdict[tuple[int, int], list[Camera]] = defaultdict(list)
        for camera in dict.fromkeys(cameras):
            cameras_by_size[camera.height, camera.width].append(camera)

        pictures_by_camera: dict[Camera, Array] = {}
        for group in cameras_by_size.values():
            batch = self._picture_dataset(tuple(group)).batch(rows.ravel().tolist())
            for slot, camera in enumerate(group):
                channels_last = batch["image"][:, slot].transpose(0, 2, 3, 1)
                pictures_by_camera[camera] = channels_last.reshape(*rows.shape, camera.height, camera.width, 3)
        return [pictures_by_camera[camera] for camera in cameras]

    def _picture_dataset(self, cameras: tuple[Camera, ...]) -> ShardDataset:
        """Return a dataset of these cameras. It has every episode, so its sample numbers are the version's rows."""
        if cameras not in self._picture_datasets:
            self._picture_datasets[cameras] = ShardDataset(
                str(self.version),
                split="all",
                cameras=[camera.name for camera in cameras],
                depth=[],
                chunk=1,
                normalize="none",
                framework="numpy",
            )
        return self._picture_datasets[cameras]


def in_split(version: Version, split: str) -> Mask:
    """Return bool (episodes,), true for those in "train", "val" or "all". An empty split is a ConfigError."""
    episode_mask = version.in_split(split)
    if not episode_mask.any():
        raise ConfigError(f"{version} has no episode in its {split} split.")
    return episode_mask


def describe_split(version: Version, split: str) -> str:
    """Return a phrase for a message, such as "all 50 episodes of STORE@ID"."""
    count = in_split(version, split).sum()
    total = len(version.episodes)
    if count == total:
        return f"all {total:,} episodes of {version}"
    return f"the {count:,} {split} episodes of {version}; --split all adds the other {total - count:,}"


def without_single_axis(values: Array) -> Array:
    """Drop the last axis if its length is 1, since LeRobot gives a column of one value as a scalar."""
    return values[..., 0] if values.shape[-1] == 1 else values
