"""Reads a version that roboshard built as the source of another build.

A subset of the version, or another image size or split of it, can then be built without the original recording. A
*version* is one immutable set of shards in a store, and its *manifest* describes it. In a manifest, a *field* is a
camera or a depth map, a *track* is a value for each step, and a *layer* is extra data in shards of its own.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from roboshard.errors import ConfigError
from roboshard.format.layers import record_members
from roboshard.format.manifest import SPLITS, Camera, object_path
from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import (
    EPISODES_PER_BLOCK,
    POSE_COLUMN,
    TRACKS,
    CameraInfo,
    Column,
    Description,
    Episode,
    Steps,
)
from roboshard.store import Store, lineage
from roboshard.store.playback import Playback, ShardReader
from roboshard.store.storage import FileInfo
from roboshard.store.version import Version
from roboshard.transforms.depth import UNITS


@dataclass(frozen=True, slots=True)
class _StoredPictures:
    """A reference to one camera's pictures in one episode of the version."""

    index: str  # the hash of the version's index. That holds each picture's checksum, so it changes if a picture does
    episode: int  # the episode's number
    field: int  # the camera's position among the manifest's fields


@lru_cache(maxsize=1)
def _open_version(location: str, version_id: str) -> Version:
    return Store(location).open(version_id)


class StoredSource:
    """A `Source` that reads a version's shards.

    Args:
        version: The version to read.
        keep_splits: Whether each episode stays in the split that it has in the version.
    """

    def __init__(self, version: Version, keep_splits: bool = True) -> None:
        self._keep_splits = keep_splits
        # Only the version's id is kept, because its manifest is too large to be pickled with every task.
        self.storage = version.storage
        self._version_id = version.id

    @property
    def version(self) -> Version:
        return _open_version(self.storage.location, self._version_id)

    def recipe(self) -> dict[str, Any]:
        """The build settings that would give this version's samples again."""
        manifest = self.version.manifest
        extra = [name for name in manifest.tracks if name not in TRACKS]
        recorded = {key: manifest.recipe.get(key) for key in ("val_ratio", "shard_mb", "allow_missing_video")}
        return manifest.build_options() | recorded | {"extra": extra}

    def check_resize(self, cameras: Sequence[Camera], resize: str) -> None:
        """Refuse to resize the stored pictures in a way that a robot, which resizes only once, could not reproduce.

        Args:
            cameras: The cameras of the new build, with their new sizes and this version's keys.
            resize: The new build's `--resize`.

        Raises:
            ConfigError: If a camera cannot be resized so.
        """
        stored = {field.camera.key: field.camera for field in self.version.manifest.fields}
        for new in cameras:
            obstacle = lineage.obstacle_to_resizing(self.version, stored[new.key], (new.height, new.width), resize)
            if obstacle:
                raise ConfigError(f"{obstacle}. Keep --resize and the aspect, or build from the recording.")

    def check_poses(self, recipe_is_cut: bool, max_frames: int | None) -> None:
        """Refuse to build an episode layer that needs poses which this version's own episode layer has cut off.

        Args:
            recipe_is_cut: Whether the new build removes steps from the start of any episode.
            max_frames: How many steps of each episode the new layer covers, or None for all.

        Raises:
            ConfigError: If the new layer would reach past the stored poses.
        """
        stored_steps = self.version.layer("episode").max_frames
        if not stored_steps or stored_steps >= self.version.episodes["length"].max():
            return
        if recipe_is_cut or not max_frames or max_frames > stored_steps:
            problem = f"{self.version} has the poses of only the first {stored_steps} steps of each episode"
            remedy = f"Pass --max-frames {stored_steps} and cut no start, or build from the recording"
            raise ConfigError(f"{problem}. {remedy}.")

    def describe(self) -> Description:
        manifest = self.version.manifest
        names = (*manifest.tracks, "episode_index", "length")
        columns = {name: Column(is_text=name == "instruction") for name in names}
        for name, statistics in (("state", manifest.state), ("action", manifest.action)):
            exempt = tuple(index for index, dimension in enumerate(statistics.dimensions) if dimension.exempt)
            columns[name] = Column(is_text=False, names=tuple(statistics.names), exempt=exempt)

        cameras = []
        for field in manifest.fields:
            camera = CameraInfo(field.camera.key, field.camera.name, size=field.size)
            if field.kind == "depth":
                camera = replace(camera, is_depth=True, is_wide=True, depth_unit=UNITS["mm"])
            cameras.append(camera)

        taken = tuple(lineage.taken(self.version).values())
        original = lineage.first_built(self.version)
        return Description(
            format=f"{manifest.source_format.removesuffix(' shards')} shards",
            fps=manifest.fps,
            cameras=tuple(cameras),
            columns=columns,
            action=("action",),
            state=("state",),
            instruction="instruction",
            reward="reward" if "reward" in columns else None,
            taken=taken,
            preset=Store(original.storage).provenance(original.id).preset,
            has_poses="episode" in manifest.layers and manifest.layers["episode"].pose_method == "measured",
        )

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        """Each episode's `place` maps a camera's key to its position among the manifest's fields, or to None."""
        keys = [field.camera.key for field in self.version.manifest.fields]
        field_positions = {key: keys.index(key) if key in keys else None for key in cameras}
        episodes = []
        for number, split_index, uid in self.version.episodes[["number", "split", "uid"]].tolist():
            split = SPLITS[split_index] if self._keep_splits else None
            episodes.append(Episode(number, uid.decode(), number // EPISODES_PER_BLOCK, field_positions, split))
        return episodes

    def read(self, episode: Episode, columns: Sequence[str]) -> Steps:
        playback = Playback.of(self.version, episode.number)
        constants = {"episode_index": episode.number, "length": playback.length}
        values = {}
        for name in columns:
            if name in constants:
                values[name] = np.full((playback.length, 1), constants[name])
            elif name == POSE_COLUMN:
                values[name] = self._read_poses(playback)
            elif name == "instruction":
                values[name] = np.array(playback.instructions(), object)
            else:
                values[name] = np.array(playback.track(name))

        # A camera that an episode lacks is stored with 0 bytes at every step, so the first step tells.
        index = self.version.manifest.index.data
        picture_bytes = self.version.entries(np.array([playback.start]))["length"][0]
        references = []
        for position in episode.place.values():
            is_present = position is not None and picture_bytes[position] > 0
            references.append(_StoredPictures(index.sha256, episode.number, position) if is_present else None)
        return Steps(
            length=playback.length,
            columns=values,
            footage=tuple(references),
            files=(FileInfo(object_path(index, "npy"), index.size, stamp=""),),
            absent={},
            warnings={},
            first_frame=playback.first_frame,
        )

    def _read_poses(self, playback: Playback) -> Array:
        """An episode's poses from the episode layer, as (steps, 16). Past the layer's --max-frames the last repeats."""
        layer = self.version.layer("episode")
        with ShardReader(self.version, layer.shards) as reader:
            # In a layer's record, the arrays that belong to no camera come after each camera's latents.
            data = reader.read(playback.record(layer, 0), len(layer.cameras))
        poses = record_members(data)["extrinsic"].reshape(-1, 16)
        return np.asarray(poses[np.minimum(np.arange(playback.length), len(poses) - 1)])

    def frames(
        self, picture_refs: Sequence[_StoredPictures | None], start: int, stop: int, threads: int
    ) -> Generator[Sequence[Array | None], None, None]:
        present = [reference for reference in picture_refs if reference]
        if not present:
            yield from [[None] * len(picture_refs)] * (stop - start)
            return
        playback = Playback.of(self.version, present[0].episode)
        # A caller may ask for step 0 only to learn the pictures' size. If that step was cut, it gets the first one.
        first = max(0, start - playback.first_frame)
        steps = range(first, first + stop - start)
        for arrays in playback.fields(steps, [reference.field for reference in present]):
            pictures = iter(arrays)
            yield [next(pictures) if reference else None for reference in picture_refs]

    def close(self) -> None:
        """Nothing stays open."""
