"""`roboshard.open_version`, the public way to see what a dataset version holds: cameras, episodes and statistics.

It is a small, stable view of the internal class `Version`. It reads the manifest and the tables, and never a shard.
A track is a table of numbers with one row for each step, such as the state, the action or the reward.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from roboshard.format.manifest import SPLITS, Camera, Split
from roboshard.store.store import load_version
from roboshard.store.version import Version
from roboshard.transforms.normalization import Dimension, Statistics, measure


def open_version(ref: object) -> "VersionInfo":
    """Describe a dataset version, without reading any of its shards.

    Args:
        ref: STORE, STORE@tag or STORE@id-prefix, where STORE is a folder or a URL. STORE alone means STORE@latest. A
            path, or the result of `roboshard.build`, also works.

    Returns:
        The version's cameras, dimensions, statistics and episodes.

    Raises:
        ConfigError: The reference is malformed.
        StoreError: There is no such store, tag or version, or its manifest is damaged.
        StorageError: The disk or the server failed.
    """
    return VersionInfo(load_version(ref))


@dataclass(frozen=True)
class EpisodeInfo:
    """One episode of a version.

    Attributes:
        number: The episode's number, which a batch has as `episode_index`. It is the source's, unless the build
            renumbered the episodes.
        length: Its number of steps.
        split: "train" or "val".
        instruction: The instruction at its first step.
    """

    number: int
    length: int
    split: Split
    instruction: str


class VersionInfo:
    """A description of one version, from `open_version`. Its `str` is `ref`, so a loader takes it as a reference.

    Attributes:
        id: The SHA-256 of the version's manifest.
        ref: STORE@ID, which names this version even after its tags have moved.
        fps: Steps per second, or None if the source did not say.
        cameras: The RGB cameras. Each has `name`, `key` (its name in the source), `height` and `width`.
        depth: The depth cameras, with the same fields.
        state_names: The names of the state's dimensions, in order.
        action_names: The names of the action's dimensions, in order.
        statistics: The statistics of the training episodes, by track: "state", "action", and any reward and extra
            tracks. Those of the reward and extra tracks are computed when first asked for.
        recipe: The settings that the version was built with.
    """

    def __init__(self, version: Version) -> None:
        manifest = version.manifest
        self._version = version
        self.id: str = version.id
        self.ref: str = str(version)
        self.fps: float | None = manifest.fps
        self.cameras: tuple[Camera, ...] = manifest.cameras
        self.depth: tuple[Camera, ...] = manifest.depth
        self.state_names: list[str] = manifest.state.names
        self.action_names: list[str] = manifest.action.names
        self.statistics: Mapping[str, Statistics] = _TrackStatistics(version)
        self.recipe: dict[str, Any] = copy.deepcopy(manifest.recipe)

    @cached_property
    def episodes(self) -> list[EpisodeInfo]:
        """Every episode of both splits, sorted by number."""
        table = self._version.episodes
        rows = table[["number", "length", "split"]].tolist()
        instructions = self._version.instructions_at(np.ascontiguousarray(table["start"]))
        return [
            EpisodeInfo(number, length, SPLITS[split], instruction)
            for (number, length, split), instruction in zip(rows, instructions, strict=True)
        ]

    def __str__(self) -> str:
        return self.ref

    def __repr__(self) -> str:
        return f"open_version({self.ref!r})"


class _TrackStatistics(Mapping[str, Statistics]):
    """Statistics by track. The manifest has those of the state and the action; the others are computed on first use."""

    def __init__(self, version: Version) -> None:
        self._version = version
        self._names = [name for name in version.manifest.tracks if name != "instruction"]
        self._cache = {"state": version.manifest.state, "action": version.manifest.action}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Statistics:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._cache:
            self._cache[name] = self._compute(name)
        return self._cache[name]

    def _compute(self, name: str) -> Statistics:
        """Measure a track over the training steps at which it is finite. If there are none, each statistic is NaN."""
        version = self._version
        track = version.track(name).span(0, version.samples)  # (steps, width)
        is_training = np.repeat(version.in_split("train"), version.episodes["length"])
        is_counted = is_training & np.isfinite(track).all(axis=1)

        dimensions = []
        for index, column in enumerate(track.T):
            label = name if track.shape[1] == 1 else f"{name}[{index}]"
            values = column[is_counted].astype(np.float32)
            dimensions.append(measure(label, values) if len(values) else _unknown_dimension(label))
        return Statistics("none", int(is_counted.sum()), tuple(dimensions))


def _unknown_dimension(name: str) -> Dimension:
    return Dimension(name, mean=np.nan, std=np.nan, min=np.nan, max=np.nan, q01=np.nan, q99=np.nan)
