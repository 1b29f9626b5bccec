"""Parses and checks a LeRobot dataset's meta/info.json.

That file gives the format's version, the frame rate, the templates of the files' paths, and the *features*: the dtype
and shape of each camera and each column.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from roboshard.config.settings import ranges
from roboshard.errors import ConfigError, SourceError
from roboshard.pipeline.sources.base import HELD_OUT_NAME, Column
from roboshard.pipeline.sources.json_files import read_object, whole_number
from roboshard.pipeline.sources.lerobot.layout import PathTemplate
from roboshard.store.episode_ranges import Ranges
from roboshard.store.storage import FileInfo, Storage

_VERSION = re.compile(r"[vV]?(?P<major>[23])(?P<minor>\.\d+)?(\.\d+)?")
_EMPTY_RANGE = re.compile(r"\s*(\d+)\s*:\s*\1\s*")  # such as "50:50"
_NUMERIC_DTYPE = re.compile(r"u?int(8|16|32|64)|float(16|32|64)|bool")
_DEFAULT_CHUNKS_SIZE = 1000
# By major version, for an info.json that states none.
_DEFAULT_DATA_PATH = {
    2: "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    3: "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
}
_DEFAULT_VIDEO_PATH = {
    2: "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    3: "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


@dataclass(frozen=True)
class CameraFeature:
    """A feature that holds pictures, or that may.

    Attributes:
        is_video: Whether its pictures are in videos. Otherwise they are in the parquet files.
        is_depth: Whether info.json declares it as depth.
        details: The entries of its `info` or `video_info`, without the prefix "video." on their keys.
        shape: The declared shape of one step.
        array_dtype: Its dtype if it is declared as an array of numbers, which may be no picture at all. Else empty.
    """

    is_video: bool
    is_depth: bool = False
    details: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = ()
    array_dtype: str = ""


@dataclass(frozen=True)
class Info:
    """What info.json says.

    Attributes:
        version: The format's version, such as "v2.1".
        major: 2 or 3.
        fps: Rows per second.
        chunks_size: In version 2, how many episodes are in each chunk-NNN folder.
        data_path: The template of the parquet files' paths.
        video_path: The template of the videos' paths.
        cameras: The features that hold pictures or may, by key.
        columns: The features that hold numbers or text, by key. An array of numbers with two or more dimensions is
            both here and in `cameras`.
        others: The dtype of each feature that is neither, by key.
        held_out: The episodes in its validation and test splits.
        total_episodes: How many episodes it claims to have, or 0 if it does not say.
        total_frames: How many rows it claims to have, or 0 if it does not say.
        robot_type: The kind of robot, or "".
    """

    version: str
    major: int
    fps: float
    chunks_size: int
    data_path: PathTemplate
    video_path: PathTemplate
    cameras: dict[str, CameraFeature]
    columns: dict[str, Column]
    others: dict[str, str]
    held_out: Ranges
    total_episodes: int
    total_frames: int
    robot_type: str


def read_info(storage: Storage, file: FileInfo) -> Info:
    """Read info.json.

    Raises:
        SourceError: If it is malformed, or describes a version or a storage format that roboshard does not read.
    """
    raw = read_object(storage, file)
    version = _VERSION.fullmatch(str(raw.get("codebase_version")).strip())
    if not version:
        problem = f"{file.path}: codebase_version is {raw.get('codebase_version')!r}"
        remedy = "Convert the dataset with LeRobot's tools"
        raise SourceError(f"{problem}, and roboshard reads LeRobot v2 and v3. {remedy}.")
    major = int(version["major"])
    if raw.get("storage_format") not in (None, "parquet", "lerobot"):
        problem = f"{file.path}: storage_format is {raw['storage_format']!r}"
        raise SourceError(f"{problem}, and roboshard reads only parquet with mp4.")
    fps = raw.get("fps")
    if isinstance(fps, bool) or not isinstance(fps, int | float) or not 0 < fps < 1e6:
        raise SourceError(f"{file.path}: fps is {fps!r}, where a positive number is needed.")
    cameras, columns, others = _sort_features(raw.get("features"), file)
    data_path = PathTemplate.parse("data_path", raw.get("data_path") or _DEFAULT_DATA_PATH[major])
    video_path = PathTemplate.parse("video_path", raw.get("video_path") or _DEFAULT_VIDEO_PATH[major])
    chunks_size = whole_number(raw, "chunks_size", file.path) if raw.get("chunks_size") else 0
    return Info(
        version=f"v{major}{version['minor'] or '.0'}",
        major=major,
        fps=float(fps),
        chunks_size=chunks_size or _DEFAULT_CHUNKS_SIZE,
        data_path=data_path,
        video_path=video_path,
        cameras=cameras,
        columns=columns,
        others=others,
        held_out=_held_out_episodes(raw.get("splits"), file),
        total_episodes=_int_or_zero(raw.get("total_episodes")),
        total_frames=_int_or_zero(raw.get("total_frames")),
        robot_type=str(raw.get("robot_type") or "")[:100],
    )


def _int_or_zero(value: Any) -> int:
    return value if isinstance(value, int) else 0


def _sort_features(features: Any, file: FileInfo) -> tuple[dict[str, CameraFeature], dict[str, Column], dict[str, str]]:
    """Sort the features into the `cameras`, `columns` and `others` of `Info`."""
    if not isinstance(features, dict) or not all(isinstance(feature, dict) for feature in features.values()):
        raise SourceError(f"{file.path}: features must map each column's name to its dtype and shape.")
    cameras = {}
    columns = {}
    others = {}
    for key, feature in features.items():
        dtype = str(feature.get("dtype")).strip().lower()
        shape = feature.get("shape")
        if not isinstance(shape, list) or not all(isinstance(side, int) for side in shape):
            shape = []
        if dtype in ("video", "image", "depth"):
            cameras[key] = _camera_feature(feature, dtype, shape)
            continue
        if _NUMERIC_DTYPE.fullmatch(dtype) and len(shape) > 1:
            # It may be a matrix or an array of pixels. So it is listed here, and below as a column too.
            cameras[key] = _camera_feature(feature, dtype, shape)
        elif key.startswith("observation.image") and not re.match("u?int|float|bool|string", dtype):
            raise SourceError(f"{file.path}: the dtype of {key} is {feature.get('dtype')!r}, and not video or image.")
        if dtype in ("language", "audio"):
            others[key] = dtype
        else:
            names = tuple(_dimension_names(feature.get("names")))
            columns[key] = Column(is_text=dtype == "string", names=names, width=math.prod(shape) if shape else None)
    return cameras, columns, others


def _dimension_names(names: Any) -> Iterator[str]:
    """Flatten a feature's `names`. Writers use ["a", "b"], [["a", "b"]], {"motors": ["a", "b"]} or {"a": 0, "b": 1}."""
    if isinstance(names, str):
        yield names
    elif isinstance(names, list):
        for inner in names:
            yield from _dimension_names(inner)
    elif isinstance(names, dict):
        if all(isinstance(position, int) for position in names.values()):
            yield from sorted(names, key=names.__getitem__)
        else:
            yield from _dimension_names(list(names.values()))


def _camera_feature(feature: dict[str, Any], dtype: str, shape: list[int]) -> CameraFeature:
    details: dict[str, Any] = {}
    is_depth = dtype == "depth"
    for section in (feature.get("video_info"), feature.get("info")):
        if isinstance(section, dict):
            details |= {key.removeprefix("video."): value for key, value in section.items()}
            if section.get("is_depth_map") is True or section.get("video.is_depth_map") is True:
                is_depth = True
    return CameraFeature(
        is_video=dtype == "video",
        is_depth=is_depth,
        details=details,
        shape=tuple(shape),
        array_dtype=dtype if _NUMERIC_DTYPE.fullmatch(dtype) else "",
    )


def _held_out_episodes(splits: Any, file: FileInfo) -> Ranges:
    """The episodes of the splits that are not for training. `splits` looks like {"train": "0:40", "val": "40:50"}."""
    if not isinstance(splits, dict):
        splits = {}
    held_out = []
    for name, episodes in splits.items():
        if not HELD_OUT_NAME.match(name.strip()) or episodes is None or _EMPTY_RANGE.fullmatch(str(episodes)):
            continue
        try:
            held_out.append(str(ranges(f"the split {name!r}", episodes)))
        except ConfigError as error:
            raise SourceError(f"{file.path}: {error} Mend that split, or remove it.") from None
    return ranges("", ",".join(held_out))
