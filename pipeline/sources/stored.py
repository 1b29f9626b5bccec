"""A version as a source, so that part of it, or another size or split of it, needs no original recording."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from roboshard.errors import ConfigError
from roboshard.format.layers import record_members
from roboshard.format.manifest import SPLITS, Camera, object_path
from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import BLOCK, POSE_COLUMN, TRACKS, CameraInfo, Column, Description, Episode, Steps
from roboshard.store import Store, lineage
from roboshard.store.playback import Playback, RangeReader
from roboshard.store.storage import FileInfo
from roboshard.store.version import Version
from roboshard.transforms.depth import UNITS


@dataclass(frozen=True, slots=True)
class _Film:
    index: str  # its hash, which stands for the pictures' checksums
    episode: int
    field: int


@lru_cache(maxsize=1)
def _open(location: str, id: str) -> Version:
    return Store(location).open(id)


class StoredSource:
    def __init__(self, version: Version, keep_splits: bool = True) -> None:
        self._keep_splits = keep_splits
        self.storage, self._id = version.storage, version.id  # a manifest is too large to go with every task

    @property
    def version(self) -> Version:
        return _open(self.storage.location, self._id)

    def recipe(self) -> dict[str, Any]:
        """The settings that give this version's samples again."""
        manifest = self.version.manifest
        extra = [name for name in manifest.tracks if name not in TRACKS]
        recorded = {key: manifest.recipe.get(key) for key in ("val_ratio", "shard_mb", "allow_missing_video")}
        return manifest.shape() | recorded | {"extra": extra}

    def check_resize(self, cameras: Sequence[Camera], resize: str) -> None:
        stored = {field.camera.key: field.camera for field in self.version.manifest.fields}
        for new in cameras:
            if obstacle := lineage.obstacle_to_resizing(self.version, stored[new.key], (new.height, new.width), resize):
                raise ConfigError(f"{obstacle}. Keep --resize and the aspect, or build from the recording.")

    def describe(self) -> Description:
        manifest = self.version.manifest
        columns = {name: Column(name == "instruction") for name in (*manifest.tracks, "episode_index", "length")}
        for name, statistics in (("state", manifest.state), ("action", manifest.action)):
            exempt = tuple(place for place, dimension in enumerate(statistics.dimensions) if dimension.exempt)
            columns[name] = Column(False, tuple(statistics.names), exempt=exempt)
        depth: dict[str, Any] = {"is_depth": True, "is_wide": True, "depth_unit": UNITS["mm"]}
        cameras = tuple(
            CameraInfo(field.camera.key, field.camera.name, size=field.size, **depth if field.kind == "depth" else {})
            for field in manifest.fields
        )
        reward = "reward" if "reward" in columns else None
        kind = f"{manifest.source_format.removesuffix(' shards')} shards"
        usual = (("action",), ("state",), "instruction", reward)
        taken = tuple(lineage.taken(self.version).values())
        first = lineage.first_built(self.version)
        preset = Store(first.storage).provenance(first.id).preset
        has_poses = "episode" in manifest.layers and manifest.layers["episode"].pose_method == "measured"
        return Description(
            kind, manifest.fps, cameras, columns, *usual, taken=taken, preset=preset, has_poses=has_poses
        )

    def _poses(self, stored: Playback) -> Array:
        """(steps, 16), from the episode layer. Past its --max-frames the last one repeats."""
        layer = self.version.layer("episode")
        with RangeReader(self.version, layer.shards) as reader:
            data = reader.read(stored.record(layer, 0), len(layer.cameras))
        poses = record_members(data)["extrinsic"].reshape(-1, 16)
        return np.asarray(poses[np.minimum(np.arange(stored.length), len(poses) - 1)])

    def check_poses(self, recipe_is_cut: bool, max_frames: int | None) -> None:
        """Refuse an episode layer that would need poses which the version's own layer has cut off."""
        known = self.version.layer("episode").max_frames
        if known and known < self.version.episodes["length"].max() and (recipe_is_cut or known < (max_frames or 2**62)):
            found = f"{self.version} has the poses of only the first {known} steps of each episode"
            raise ConfigError(f"{found}. Pass --max-frames {known} and cut no start, or build from the recording.")

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        keys = [field.camera.key for field in self.version.manifest.fields]
        places = {key: keys.index(key) if key in keys else None for key in cameras}
        rows = self.version.episodes[["number", "split", "uid"]].tolist()
        return [
            Episode(number, uid.decode(), number // BLOCK, places, SPLITS[split] if self._keep_splits else None)
            for number, split, uid in rows
        ]

    def read(self, episode: Episode, columns: Sequence[str]) -> Steps:
        stored, index = Playback.of(self.version, episode.number), self.version.manifest.index.data
        own = {"episode_index": episode.number, "length": stored.length}
        values = {name: np.full((stored.length, 1), own[name]) for name in columns if name in own}
        values |= {name: np.array(stored.track(name)) for name in columns if name not in (*own, POSE_COLUMN)}
        if POSE_COLUMN in columns:
            values[POSE_COLUMN] = self._poses(stored)
        if "instruction" in columns:
            values["instruction"] = np.array(stored.instructions(), object)
        lengths = self.version.entries(np.array([stored.start]))["length"][0]
        films = {
            key: _Film(index.sha256, episode.number, place) if place is not None and lengths[place] else None
            for key, place in episode.place.items()
        }
        files = (FileInfo(object_path(index, "npy"), index.size, ""),)
        return Steps(stored.length, values, tuple(films.values()), files, {}, {}, stored.first_frame)

    def frames(
        self, footage: Sequence[_Film | None], start: int, stop: int, threads: int
    ) -> Generator[Sequence[Array | None], None, None]:
        if not (film := next(filter(None, footage), None)):
            yield from [[None] * len(footage)] * (stop - start)
            return
        stored = Playback.of(self.version, film.episode)
        # A caller that asks for step 0 to learn the size gets the first that there is.
        first = max(0, start - stored.first_frame)
        for arrays in stored.fields(range(first, first + stop - start), [film.field for film in footage if film]):
            present = iter(arrays)
            yield [next(present) if film else None for film in footage]

    def close(self) -> None:
        """Nothing stays open."""
