"""meta/info.json."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from roboshard.config.settings import ranges
from roboshard.errors import ConfigError, SourceError
from roboshard.pipeline.sources.base import HELD_OUT, Column
from roboshard.pipeline.sources.json_files import read_object, whole_number
from roboshard.pipeline.sources.lerobot.layout import Template
from roboshard.store.episode_ranges import Ranges
from roboshard.store.storage import FileInfo, Storage

_NO_EPISODES = re.compile(r"\s*(\d+)\s*:\s*\1\s*")
_NUMBERS = re.compile(r"u?int(8|16|32|64)|float(16|32|64)|bool")
_TEMPLATES = {
    2: (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    3: (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


@dataclass(frozen=True)
class CameraFeature:
    is_video: bool  # otherwise its pictures are in the parquet
    is_depth: bool = False  # as the metadata has it
    details: dict[str, Any] = field(default_factory=dict)  # its `info`, without the prefix "video."
    shape: tuple[int, ...] = ()
    array_type: str = ""  # if the parquet holds plain numbers, which may be no picture at all


@dataclass(frozen=True)
class Info:
    version: str
    major: int
    fps: float
    chunks_size: int
    data_path: Template
    video_path: Template
    cameras: dict[str, CameraFeature]
    columns: dict[str, Column]
    others: dict[str, str]  # the dtypes of the features that are neither
    held_out: Ranges  # the episodes of its validation and test splits
    total_episodes: int  # as it claims, or 0
    total_frames: int
    robot_type: str


def _labels(names: Any) -> Iterator[str]:
    """Names come as a list, a list in a list, or a mapping that holds a list or gives positions."""
    if isinstance(names, dict) and all(isinstance(place, int) for place in names.values()):
        yield from sorted(names, key=names.__getitem__)
    elif isinstance(names, dict | list):
        for inner in names.values() if isinstance(names, dict) else names:
            yield from _labels(inner)
    elif isinstance(names, str):
        yield names


def _camera(feature: dict[str, Any], dtype: str, shape: list[int]) -> CameraFeature:
    parts = [feature[name] for name in ("video_info", "info") if isinstance(feature.get(name), dict)]
    details = {key.removeprefix("video."): value for part in parts for key, value in part.items()}
    flags = (part.get(flag) for part in parts for flag in ("is_depth_map", "video.is_depth_map"))
    is_depth = dtype == "depth" or any(flag is True for flag in flags)
    return CameraFeature(dtype == "video", is_depth, details, tuple(shape), dtype if _NUMBERS.fullmatch(dtype) else "")


def _held_out(record: dict[str, Any], file: FileInfo) -> Ranges:
    splits, spans = record.get("splits"), []
    for name, given in splits.items() if isinstance(splits, dict) else ():
        if HELD_OUT.match(name.strip()) and given is not None and not _NO_EPISODES.fullmatch(str(given)):
            try:
                spans.append(str(ranges(f"the split {name!r}", given)))
            except ConfigError as error:
                raise SourceError(f"{file.path}: {error} Mend that split, or remove it.") from None
    return ranges("", ",".join(spans))


def read_info(storage: Storage, file: FileInfo) -> Info:
    record = read_object(storage, file)
    version = re.fullmatch(r"[vV]?([23])(\.\d+)?(\.\d+)?", str(record.get("codebase_version")).strip())
    if not version:
        found = f"{file.path}: codebase_version is {record.get('codebase_version')!r}"
        raise SourceError(f"{found}, and roboshard reads LeRobot v2 and v3. Convert the dataset with LeRobot's tools.")
    if record.get("storage_format") not in (None, "parquet", "lerobot"):
        found = f"{file.path}: storage_format is {record['storage_format']!r}"
        raise SourceError(f"{found}, and roboshard reads only parquet with mp4.")
    fps, features = record.get("fps"), record.get("features")
    if isinstance(fps, bool) or not isinstance(fps, int | float) or not 0 < fps < 1e6:
        raise SourceError(f"{file.path}: fps is {fps!r}, where a positive number is needed.")
    if not isinstance(features, dict) or not all(isinstance(feature, dict) for feature in features.values()):
        raise SourceError(f"{file.path}: features must map each column's name to its dtype and shape.")
    cameras, columns, others = {}, {}, {}
    for key, feature in features.items():
        dtype, shape = str(feature.get("dtype")).strip().lower(), feature.get("shape")
        shape = shape if isinstance(shape, list) and all(isinstance(side, int) for side in shape) else []
        is_array = bool(_NUMBERS.fullmatch(dtype)) and len(shape) > 1
        if dtype in ("video", "image", "depth") or is_array:
            cameras[key] = _camera(feature, dtype, shape)
        elif key.startswith("observation.image") and not re.match("u?int|float|bool|string", dtype):
            raise SourceError(f"{file.path}: the dtype of {key} is {feature.get('dtype')!r}, and not video or image.")
        if dtype in ("language", "audio"):
            others[key] = dtype
        elif is_array or key not in cameras:
            width = math.prod(shape) if shape else None
            columns[key] = Column(dtype == "string", tuple(_labels(feature.get("names"))), width)
    major = int(version[1])
    data_path, video_path = (
        Template.parse(key, record.get(key) or default)
        for key, default in zip(("data_path", "video_path"), _TEMPLATES[major], strict=True)
    )
    chunks_size = whole_number(record, "chunks_size", file.path) if record.get("chunks_size") else 1000
    name = f"v{major}{version[2] or '.0'}"
    episodes, frames = (n if isinstance(n := record.get(key), int) else 0 for key in ("total_episodes", "total_frames"))
    layout = (chunks_size or 1000, data_path, video_path)
    counts = (_held_out(record, file), episodes, frames)
    robot_type = str(record.get("robot_type") or "")[:100]
    return Info(name, major, float(fps), *layout, cameras, columns, others, *counts, robot_type)
