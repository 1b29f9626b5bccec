"""Maps a version's cameras and tracks (its tables of per-step numbers) to LeRobot's features, the keys of its items.

The folder's writer lists these in meta/info.json, and the reader fills its items by the same mapping.
"""

from dataclasses import dataclass
from typing import Any

from roboshard.errors import ConfigError, suggest
from roboshard.format.manifest import Camera, Manifest
from roboshard.loaders.integrations.lerobot_folder.pointer import FolderOptions
from roboshard.loaders.integrations.recorded import Column, RecordedSteps
from roboshard.loaders.lerobot_keys import camera_key
from roboshard.store.version import Version

# The features that every LeRobot dataset has, with their dtypes. The reader computes them from a step's position.
DEFAULT_FEATURES = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}

# LeRobot's keys for the standard tracks. Its policies look for these, whatever the source's columns were called.
_KEYS_BY_TRACK = {
    "state": ["observation.state"],
    "action": ["action"],
    "reward": ["next.reward", "reward"],  # a version does not record which of the two its source used
    "instruction": [],  # the reader gives it as `task` and `task_index`
}


@dataclass(frozen=True)
class Features:
    """What LeRobot reads of one version.

    Attributes:
        fps: The steps per second, as an int if it is whole.
        cameras: The cameras, by LeRobot's key.
        columns: The numeric features that are read from tracks, by LeRobot's key.
    """

    fps: float
    cameras: dict[str, Camera]
    columns: dict[str, Column]

    @classmethod
    def of(cls, steps: RecordedSteps, options: FolderOptions) -> "Features":
        """Work out the features for the options of `roboshard lerobot`, or raise a ConfigError if those do not fit."""
        fps = _choose_fps(steps.version, options.fps)
        cameras = _choose_cameras(steps.version.manifest, options.cameras)
        return cls(fps, {_lerobot_camera_key(camera): camera for camera in cameras}, _columns_by_key(steps))

    def to_info_json(self, version: Version) -> dict[str, Any]:
        """Return the value of `features` in meta/info.json."""
        features: dict[str, Any] = {}
        for key, camera in self.cameras.items():
            shape = [camera.height, camera.width, 3]
            features[key] = {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"]}
        for key, column in self.columns.items():
            features[key] = {
                "dtype": version.track(column.track).dtype.name,
                "shape": [column.width],
                "names": dimension_names(version.manifest, column.track),
            }
        for key, dtype in DEFAULT_FEATURES.items():
            features[key] = {"dtype": dtype, "shape": [1], "names": None}
        return features


def _choose_fps(version: Version, requested: int | None) -> float:
    fps = version.manifest.fps or requested
    if not fps:
        raise ConfigError(f"LeRobot needs a rate, and {version} has none. Give `roboshard lerobot` --fps.")
    if requested is not None and requested != fps:
        raise ConfigError(f"{version} was recorded at {fps:g} steps a second. Leave out --fps.")
    return int(fps) if fps == int(fps) else fps


def _choose_cameras(manifest: Manifest, names: tuple[str, ...] | None) -> list[Camera]:
    """Return the cameras that `--cameras` gives by their names or their source's keys, or by default all."""
    if names is None:
        return list(manifest.cameras)
    camera_by_name = {name: camera for camera in manifest.cameras for name in (camera.key, camera.name)}
    for name in names:
        if name not in camera_by_name:
            choices = [camera.name for camera in manifest.cameras]
            raise ConfigError(f"There is no camera {name!r}. {suggest(name, choices)}")
    return [camera_by_name[name] for name in names]


def _lerobot_camera_key(camera: Camera) -> str:
    """A camera from a LeRobot dataset keeps the key that it had there."""
    return camera.key if camera.key.startswith("observation.") else camera_key(camera.name)


def _columns_by_key(steps: RecordedSteps) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for track in steps.version.manifest.tracks:
        # An extra track keeps its name, but with no "/", at which LeRobot would split the keys of its statistics.
        keys = _KEYS_BY_TRACK.get(track, [track.replace("/", ".")])
        for key in keys:
            if key in columns:
                _refuse_clash_with_state_or_action(key, track, columns[key].track)
                if key != track:  # of two tracks with one key, the track that has that very name wins
                    continue
            if key in DEFAULT_FEATURES and key != "timestamp":  # a recorded timestamp is kept, but not the counters
                continue
            column = steps.whole(track)
            if column.width:
                columns[key] = column
    return columns


def _refuse_clash_with_state_or_action(key: str, track: str, other_track: str) -> None:
    if track in ("state", "action") or other_track in ("state", "action"):
        raise ConfigError(
            f"LeRobot's {key} is the version's own, and --extra kept another column of that name. "
            "Build it without that one."
        )


def dimension_names(manifest: Manifest, track: str) -> list[str] | None:
    """Return the names of the state's or the action's dimensions. Other tracks, and unnamed ones, give None."""
    if track not in ("state", "action"):
        return None
    names: list[str] = getattr(manifest, track).names
    # Where the source gave no names, the build numbered the column's dimensions: "action[0]", "action[1]" and so on.
    column = names[0].removesuffix("[0]")
    numbered = [f"{column}[{index}]" for index in range(len(names))]
    return None if names == numbered else names
