"""Writes episodes that were played in a simulator as a LeRobot v3.0 dataset, from which a store can then be built.

`roboshard demo` records its scripted expert with this, and `roboshard collect` a policy's rollouts. All episodes go
into one Parquet file, and into one video for each camera.
"""

import contextlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from roboshard.video_file import VideoFile

# LeRobot's path templates. Only chunk 0 and file 0 are written.
_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"

_Row = dict[str, Any]  # one row of a Parquet table, by column name


class Step(NamedTuple):
    """One step of an episode in a Gymnasium environment."""

    observation: Any  # what the policy saw before it chose the action
    action: Any
    reward: float
    terminated: bool  # whether the task ended here; false if only a time limit cut the episode off
    success: bool | None  # None if the environment does not report success


@dataclass(frozen=True)
class Layout:
    """The robot that a dataset is of."""

    cameras: Sequence[str]  # the keys of an observation's `images`
    state: Sequence[str]  # the name of each dimension of the state; empty if there is no state
    action: Sequence[str]  # the name of each dimension of the action
    fps: float


class _Column(NamedTuple):
    dtype: str
    dimension_names: Sequence[str] | None = None  # None for a column of single values


def write_dataset(root: Path, layout: Layout, episodes: Iterable[Iterable[Step]], first_number: int = 0) -> int:
    """Write a dataset. Images are encoded as they come, so the episodes can be played while they are written.

    Args:
        root: The dataset's folder.
        layout: The cameras, the dimensions' names and the frame rate.
        episodes: Each episode's steps. An observation is a dict with `images`, `state` and `instruction`.
        first_number: The first episode's number. The others follow on from it.

    Returns:
        The number of steps. If that is 0, the folder does not hold a valid dataset.
    """
    step_rows: list[_Row] = []
    episode_rows: list[_Row] = []
    task_indices: dict[str, int] = {}  # LeRobot calls an instruction a task.
    image_shapes: dict[str, tuple[int, ...]] = {}
    with contextlib.ExitStack() as stack:
        videos = {}
        for camera in layout.cameras:
            path = root / _VIDEO_PATH.format(video_key=_video_key(camera), chunk_index=0, file_index=0)
            videos[camera] = stack.enter_context(VideoFile(path, layout.fps))

        for episode_number, steps in enumerate(episodes, first_number):
            first_row = len(step_rows)
            episode_tasks = []
            for frame, step in enumerate(steps):
                task = str(step.observation.get("instruction", ""))
                if task not in episode_tasks:
                    episode_tasks.append(task)
                row = {
                    "observation.state": np.array(step.observation.get("state", ())),
                    "action": step.action,
                    "next.reward": step.reward,
                    "next.done": step.terminated,
                    "timestamp": frame / layout.fps,
                    "frame_index": frame,
                    "episode_index": episode_number,
                    "index": len(step_rows),
                    "task_index": task_indices.setdefault(task, len(task_indices)),
                }
                step_rows.append(row)
                for camera, video in videos.items():
                    image = np.asarray(step.observation["images"][camera])
                    video.add(image)
                    image_shapes[camera] = image.shape
            episode_rows.append(_episode_row(layout, episode_number, range(first_row, len(step_rows)), episode_tasks))

    if not step_rows:
        return 0
    _write_table(_steps_table(layout, step_rows), root / _DATA_PATH.format(chunk_index=0, file_index=0))
    _write_table(pa.Table.from_pylist(episode_rows), root / "meta/episodes/chunk-000/file-000.parquet")
    _write_table(_tasks_table(list(task_indices)), root / "meta/tasks.parquet")
    info = _info(layout, image_shapes, episodes=len(episode_rows), steps=len(step_rows), tasks=len(task_indices))
    (root / "meta/info.json").write_text(json.dumps(info, indent=2))
    return len(step_rows)


def _video_key(camera: str) -> str:
    return f"observation.images.{camera}"


def _columns(layout: Layout) -> dict[str, _Column]:
    """The columns of the table of steps."""
    columns = {
        "observation.state": _Column("float32", layout.state),
        "action": _Column("float32", layout.action),
        "next.reward": _Column("float32"),
        "next.done": _Column("bool"),
        "timestamp": _Column("float32"),
        "frame_index": _Column("int64"),
        "episode_index": _Column("int64"),
        "index": _Column("int64"),
        "task_index": _Column("int64"),
    }
    if not layout.state:
        del columns["observation.state"]
    return columns


def _write_table(table: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def _steps_table(layout: Layout, rows: list[_Row]) -> Any:
    arrays = {}
    for name, column in _columns(layout).items():
        values = np.array([row[name] for row in rows], column.dtype)
        is_vector = values.ndim > 1
        arrays[name] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if is_vector else values
    return pa.table(arrays)


def _tasks_table(tasks: list[str]) -> Any:
    """LeRobot reads this table with pandas, and expects the text to be the index, which pandas' metadata declares."""
    column = {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    pandas_metadata = {"index_columns": ["task"], "column_indexes": [], "columns": [column]}
    return pa.table({"task_index": range(len(tasks)), "task": tasks}, metadata={"pandas": json.dumps(pandas_metadata)})


def _episode_row(layout: Layout, number: int, step_rows: range, tasks: list[str]) -> _Row:
    """An episode's row in `meta/episodes`, which says where its steps are in the table and in each video."""
    row: _Row = {
        "episode_index": number,
        "tasks": tasks,
        "length": len(step_rows),
        "dataset_from_index": step_rows.start,
        "dataset_to_index": step_rows.stop,
    }
    video_folders = [f"videos/{_video_key(camera)}" for camera in layout.cameras]
    for folder in ("data", "meta/episodes", *video_folders):
        row[f"{folder}/chunk_index"] = 0
        row[f"{folder}/file_index"] = 0
    for folder in video_folders:
        row[f"{folder}/from_timestamp"] = step_rows.start / layout.fps
        row[f"{folder}/to_timestamp"] = step_rows.stop / layout.fps
    return row


def _info(
    layout: Layout, image_shapes: dict[str, tuple[int, ...]], episodes: int, steps: int, tasks: int
) -> dict[str, Any]:
    """The content of `meta/info.json`."""
    features: dict[str, Any] = {}
    for camera, shape in image_shapes.items():
        features[_video_key(camera)] = {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"]}
    for name, column in _columns(layout).items():
        width = len(column.dimension_names) if column.dimension_names else 1
        features[name] = {"dtype": column.dtype, "shape": [width], "names": column.dimension_names}
    return {
        "codebase_version": "v3.0",
        "robot_type": "simulated",
        "fps": layout.fps,
        "total_episodes": episodes,
        "total_frames": steps,
        "total_tasks": tasks,
        "chunks_size": 1000,
        "splits": {"train": f"0:{episodes}"},
        "data_path": _DATA_PATH,
        "video_path": _VIDEO_PATH,
        "features": features,
    }
