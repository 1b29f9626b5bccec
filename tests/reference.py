"""A slow and obvious reader of clean LeRobot datasets, which shares no code with the pipeline."""

import io
import json
from itertools import islice

import av
import numpy as np
import pyarrow.parquet as pq
from PIL import Image


def _lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def _video_frames(path, first, count):
    """By counting from the start of the file: no seeking, and no timestamps."""
    with av.open(str(path)) as container:
        yield from islice(container.decode(video=0), first, first + count)


def episodes(root):
    """Each episode's number, rows, instructions and, by camera, a stream of frames."""
    info = json.loads((root / "meta/info.json").read_text())
    v3 = info["codebase_version"] == "v3.0"
    if v3:
        records = pq.read_table(root / "meta/episodes/chunk-000/file-000.parquet").to_pylist()
        tasks = pq.read_table(root / "meta/tasks.parquet").to_pylist()
    else:
        records, tasks = _lines(root / "meta/episodes.jsonl"), _lines(root / "meta/tasks.jsonl")
    texts = {task["task_index"]: task.get("task", task.get("__index_level_0__")) for task in tasks}
    every_row = [row for path in sorted(root.glob("data/*/*.parquet")) for row in pq.read_table(path).to_pylist()]
    for record in records:
        number = record["episode_index"]
        rows = [row for row in every_row if row["episode_index"] == number]
        cameras = {}
        for key, feature in info["features"].items():
            name = key.removeprefix("observation.images.")
            if feature["dtype"] == "image":
                pictures = [Image.open(io.BytesIO(row[key]["bytes"])) for row in rows]
                cameras[name] = map(av.VideoFrame.from_image, pictures)
            elif feature["dtype"] == "video" and v3:
                path = root / f"videos/{key}/chunk-000/file-{record[f'videos/{key}/file_index']:03d}.mp4"
                cameras[name] = _video_frames(
                    path, round(record[f"videos/{key}/from_timestamp"] * info["fps"]), len(rows)
                )
            elif feature["dtype"] == "video" and (root / f"videos/chunk-000/{key}").exists():
                cameras[name] = _video_frames(root / f"videos/chunk-000/{key}/episode_{number:06d}.mp4", 0, len(rows))
        yield number, rows, [texts[row["task_index"]] for row in rows], cameras


def statistics(values):
    values = np.asarray(values, np.float32).astype(np.float64)
    low, high = np.quantile(values, [0.01, 0.99], axis=0)
    constant = values.min(0) == values.max(0)
    spread = np.where(constant, 0, values.std(0))
    return {"mean": values.mean(0), "std": spread, "min": values.min(0), "max": values.max(0), "q01": low, "q99": high}


def z_score(values, stats):
    mean, std = stats["mean"].astype(np.float32), stats["std"].astype(np.float32)
    return np.where(std == 0, 0, (np.asarray(values, np.float32) - mean) / np.where(std == 0, 1, std))


def chunk(actions, step, length, stride=1):
    steps = [step + ahead * stride for ahead in range(length)]
    return np.array([actions[min(s, len(actions) - 1)] for s in steps]), np.array([s >= len(actions) for s in steps])
