"""Recording the scripted expert as a LeRobot v3.0 dataset."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from roboshard.video_file import VideoFile
from train.tabletop import BLOCKS, CAMERAS, FPS, MAX_STEPS, SIDE, TabletopEnv

_DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_KEYS = {camera: f"observation.images.{camera}" for camera in CAMERAS}
_COLUMNS: dict[str, tuple[str, list[str] | None]] = {
    "observation.state": ("float32", ["x", "y", "closed"]),
    "action": ("float32", ["dx", "dy", "grip"]),
    "next.reward": ("float32", None),
    "next.done": ("bool", None),
    "timestamp": ("float32", None),
    **dict.fromkeys(("frame_index", "episode_index", "index", "task_index"), ("int64", None)),
}


def _play(env: TabletopEnv, seed: int) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each observation of an episode, with the columns of its row."""
    observation, _ = env.reset(seed=seed)
    for frame in range(MAX_STEPS):
        action = env.expert_action()
        following, reward, done, _, _ = env.step(action)
        row = {"observation.state": observation["state"], "action": action, "next.reward": reward, "next.done": done}
        yield observation, row | {"timestamp": frame / FPS, "frame_index": frame}
        if done:
            return
        observation = following


def _place(root: Path, name: str) -> Path:
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    return root / name


def record(root: Path, episodes: int, seed: int = 0) -> int:
    """Write episodes that start from the seeds `seed`, `seed + 1`, ..., and return the number of steps."""
    env, tasks = TabletopEnv(), [f"pick up the {colour} block" for colour in BLOCKS]
    rows: list[dict[str, Any]] = []
    records = []
    with contextlib.ExitStack() as stack:
        paths = {c: _place(root, _VIDEO.format(video_key=key, chunk_index=0, file_index=0)) for c, key in _KEYS.items()}
        videos = {camera: stack.enter_context(VideoFile(path, FPS)) for camera, path in paths.items()}
        for episode in range(episodes):
            first = len(rows)
            for observation, row in _play(env, seed + episode):
                task = tasks.index(observation["instruction"])
                rows.append(row | {"episode_index": episode, "index": len(rows), "task_index": task})
                for camera, video in videos.items():
                    video.add(observation["images"][camera])
            records.append(_episode_record(episode, first, len(rows), tasks[task]))

    columns = {name: np.array([row[name] for row in rows], dtype) for name, (dtype, _) in _COLUMNS.items()}
    table = {
        n: pa.FixedSizeListArray.from_arrays(v.ravel(), v.shape[1]) if v.ndim > 1 else v for n, v in columns.items()
    }
    pq.write_table(pa.table(table), _place(root, _DATA.format(chunk_index=0, file_index=0)))
    pq.write_table(pa.Table.from_pylist(records), _place(root, "meta/episodes/chunk-000/file-000.parquet"))
    # LeRobot reads this file with pandas, and expects the text as the index.
    text = {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object", "metadata": None}
    as_index = {"index_columns": ["task"], "column_indexes": [], "columns": [text]}
    listed = pa.table({"task_index": range(len(tasks)), "task": tasks}, metadata={"pandas": json.dumps(as_index)})
    pq.write_table(listed, root / "meta/tasks.parquet")
    (root / "meta/info.json").write_text(json.dumps(_info(episodes, len(rows), len(tasks)), indent=2))
    return len(rows)


def _episode_record(episode: int, first: int, stop: int, task: str) -> dict[str, Any]:
    entry = {"episode_index": episode, "tasks": [task], "length": stop - first}
    entry |= {"dataset_from_index": first, "dataset_to_index": stop}
    for folder in ("data", "meta/episodes", *(f"videos/{key}" for key in _KEYS.values())):
        entry |= {f"{folder}/chunk_index": 0, f"{folder}/file_index": 0}
    for key in _KEYS.values():
        entry |= {f"videos/{key}/from_timestamp": first / FPS, f"videos/{key}/to_timestamp": stop / FPS}
    return entry


def _info(episodes: int, steps: int, tasks: int) -> dict[str, Any]:
    camera = {"dtype": "video", "shape": [SIDE, SIDE, 3], "names": ["height", "width", "channels"]}
    columns = {
        n: {"dtype": dtype, "shape": [len(names) if names else 1], "names": names}
        for n, (dtype, names) in _COLUMNS.items()
    }
    return {
        "codebase_version": "v3.0",
        "robot_type": "tabletop",
        "fps": FPS,
        "total_episodes": episodes,
        "total_frames": steps,
        "total_tasks": tasks,
        "chunks_size": 1000,
        "splits": {"train": f"0:{episodes}"},
        "data_path": _DATA,
        "video_path": _VIDEO,
        "features": dict.fromkeys(_KEYS.values(), camera) | columns,
    }
