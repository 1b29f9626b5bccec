"""A version's steps as they were recorded, for trainers that normalize, pad and resize by themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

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
    """Some adjacent dimensions of a track."""

    track: str
    start: int
    stop: int

    @property
    def width(self) -> int:
        return self.stop - self.start


class RecordedSteps:
    """Reads the steps of some episodes. A row is a step's place among all of the version's, whichever are chosen."""

    def __init__(self, version: Version, chosen: Mask) -> None:
        """`chosen` has an entry for each episode."""
        if not version.manifest.shards:
            raise ConfigError(f"{version} was built with --no-frames, and this trainer reads no latents.")
        self.version = version
        self.selection: Selection = select(version, chosen)
        self._gripper = lineage.recorded_gripper(version)
        self._starts = np.ascontiguousarray(version.episodes["start"])
        self._datasets: dict[tuple[Camera, ...], ShardDataset] = {}

    def whole(self, track: str) -> Column:
        return Column(track, 0, self.version.track(track).shape[1])

    def check_cameras(self, cameras: Sequence[Camera], remedy: str) -> None:
        """These trainers read no mask, so they would take an absent camera's black picture for a real one."""
        entries = self.version.entries(self.selection.starts)
        for camera in cameras:
            lacks = entries["length"][:, self.version.manifest.cameras.index(camera)] == 0
            if lacks.any():
                numbers = Ranges.of(self.version.episodes["number"][entries["episode"][lacks]])
                found = f"Episodes {str(numbers)[:200]} of {self.version.name} have no pictures from {camera.name}"
                raise ConfigError(f"{found}, and this trainer reads no mask. {remedy}")

    def rows(self, indices: Sequence[SupportsIndex]) -> Ints:
        """Of the steps at these positions among the chosen episodes' steps. A negative one counts from the end."""
        positions = range(len(self.selection))
        return self.selection.rows(np.array([positions[index] for index in indices], np.int64))

    def episodes(self, rows: Ints) -> Array:
        """The record of each row's episode."""
        return np.asarray(self.version.episodes[self._starts.searchsorted(rows, side="right") - 1])

    def window(self, rows: Ints, offsets: Sequence[int]) -> tuple[Ints, Mask]:
        episodes = self.episodes(rows)
        return chunking.window(rows, episodes["start"], episodes["start"] + episodes["length"] - 1, offsets)

    def numbers(self, column: Column, rows: Ints) -> Array:
        """(*rows.shape, width), in a new array. A gripper that a preset changed is as it was recorded."""
        values = self.version.track(column.track).take(rows)
        if column.track == "action" and self._gripper:
            place, (at_0, at_1) = self.version.manifest.action.names.index("gripper"), self._gripper
            values[..., place] = at_0 + (at_1 - at_0) * values[..., place]
        return values[..., column.start : column.stop]

    def pictures(self, cameras: Sequence[Camera], rows: Ints) -> list[Array]:
        """For each camera, uint8 (*rows.shape, H, W, 3). Cameras of one size are read together."""
        by_size: dict[tuple[int, int], list[Camera]] = {}
        for camera in dict.fromkeys(cameras):
            by_size.setdefault((camera.height, camera.width), []).append(camera)
        found: dict[Camera, Array] = {}
        for group in by_size.values():
            image = self._dataset(tuple(group)).batch(rows.ravel().tolist())["image"]
            for slot, camera in enumerate(group):
                found[camera] = image[:, slot].transpose(0, 2, 3, 1).reshape(*rows.shape, camera.height, -1, 3)
        return [found[camera] for camera in cameras]

    def _dataset(self, cameras: tuple[Camera, ...]) -> ShardDataset:
        """One whose samples are numbered as rows are."""
        if cameras not in self._datasets:
            options: dict[str, Any] = {"cameras": [camera.name for camera in cameras], "chunk": 1, "normalize": "none"}
            self._datasets[cameras] = ShardDataset(
                str(self.version), split="all", depth=[], framework="numpy", **options
            )
        return self._datasets[cameras]


def in_split(version: Version, split: str) -> Mask:
    """For each episode. `split` is "train", "val" or "all"."""
    chosen = version.in_split(split)
    if not chosen.any():
        raise ConfigError(f"{version} has no episode in its {split} split.")
    return chosen


def describe_split(version: Version, split: str) -> str:
    count, total = in_split(version, split).sum(), len(version.episodes)
    if count == total:
        return f"all {total:,} episodes of {version}"
    return f"the {count:,} {split} episodes of {version}; --split all adds the other {total - count:,}"


def without_single_axis(values: Array) -> Array:
    """LeRobot gives a column of one value as a scalar."""
    return values[..., 0] if values.shape[-1] == 1 else values
