"""Writes the folder through which LeRobot reads a dataset version: LeRobot's meta/ files, and a pointer to the version.

`roboshard lerobot` calls this, and so does the reader when LeRobot is given a store's URI.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from roboshard.atomic import new_folder
from roboshard.errors import ConfigError
from roboshard.format.manifest import Camera
from roboshard.loaders.integrations.lerobot_folder.features import Features
from roboshard.loaders.integrations.lerobot_folder.pointer import STORAGE_FORMAT, FolderOptions, write_pointer
from roboshard.loaders.integrations.lerobot_folder.statistics import measure_features
from roboshard.loaders.integrations.recorded import RecordedSteps, in_split
from roboshard.store import lineage
from roboshard.store.version import Version

MAX_EPISODE_NUMBER = 10_000_000


def write_folder(version: Version, folder: Path, options: FolderOptions) -> None:
    """Write the folder, which appears whole or not at all.

    Args:
        version: The dataset version that it stands for.
        folder: A folder that is empty or does not exist.
        options: The flags of `roboshard lerobot`. They are saved in the pointer, for the reader.

    Raises:
        ConfigError: The folder is not empty, or LeRobot could not train correctly on the version with these options.
    """
    steps = RecordedSteps(version, in_split(version, options.split))
    features = Features.of(steps, options)
    cameras = list(features.cameras.values())
    if not options.robot_resizes:
        _refuse_resized_pictures(version, cameras)
    steps.check_cameras(cameras, "Name the others in `roboshard lerobot --cameras`, or --exclude those from the build.")
    last_episode_number = int(version.episodes["number"][-1])
    if last_episode_number > MAX_EPISODE_NUMBER:
        raise ConfigError(
            f"{version} has an episode numbered {last_episode_number:,}. "
            f"LeRobot lists every number before it, and the limit is {MAX_EPISODE_NUMBER:,}."
        )

    instructions = version.instructions()
    tasks = {"task_index": np.arange(len(instructions)), "task": instructions}
    info = {
        "codebase_version": "v3.0",
        "storage_format": STORAGE_FORMAT,
        "fps": features.fps,
        "total_episodes": last_episode_number + 1,
        "total_frames": version.samples,
        "total_tasks": len(instructions),
        "features": features.to_info_json(version),
    }
    with new_folder(folder) as draft:
        meta = draft / "meta"
        _write_parquet(meta / "episodes/chunk-000/file-000.parquet", _episode_columns(version))
        _write_parquet(meta / "tasks.parquet", tasks, pandas_index="task")
        (meta / "info.json").write_text(json.dumps(info, indent=1))
        (meta / "stats.json").write_text(json.dumps(measure_features(steps, features, options), indent=1))
        write_pointer(draft, str(version), options)


def _refuse_resized_pictures(version: Version, cameras: list[Camera]) -> None:
    if cameras and not lineage.has_recorded_size(version):
        size = f"{cameras[0].height}x{cameras[0].width}"
        raise ConfigError(
            f"The pictures of {version} were built at {size} by {version.manifest.resize}, and on a robot LeRobot "
            "would give the policy full-size frames. Build with --image-size native. Or, if the robot's frames have "
            "that size or your own code scales them the same way, pass --robot-resizes to `roboshard lerobot`."
        )


def _episode_columns(version: Version) -> dict[str, Any]:
    """Return LeRobot's episode table, by column.

    LeRobot takes an episode's number for its position in this table. So each number that the version lacks is listed
    too, as an episode with no steps.
    """
    numbers = np.arange(version.episodes["number"][-1] + 1)
    lengths = np.zeros_like(numbers)
    lengths[version.episodes["number"]] = version.episodes["length"]
    stop_rows = np.cumsum(lengths)
    start_rows = stop_rows - lengths

    instructions = version.instructions()
    instruction_track = version.track("instruction")  # for each step, a position in `instructions`
    tasks = []
    for start, stop in zip(start_rows.tolist(), stop_rows.tolist(), strict=True):
        positions = instruction_track.span(start, stop).tolist() if stop > start else []
        tasks.append([instructions[position] for position in dict.fromkeys(positions)])  # without repeats
    return {
        "episode_index": numbers,
        "tasks": tasks,
        "length": lengths,
        "dataset_from_index": start_rows,
        "dataset_to_index": stop_rows,
    }


def _write_parquet(path: Path, columns: dict[str, Any], pandas_index: str | None = None) -> None:
    """Write a table. `pandas_index` names a text column that pandas is to make the index when LeRobot reads it."""
    import pyarrow as pa  # LeRobot's environment has it, and roboshard's base install does not
    import pyarrow.parquet as pq

    table = pa.table(columns)
    if pandas_index:
        index_column = {
            "name": pandas_index,
            "field_name": pandas_index,
            "pandas_type": "unicode",
            "numpy_type": "object",
            "metadata": None,
        }
        pandas_metadata = {"index_columns": [pandas_index], "columns": [index_column]}
        table = table.replace_schema_metadata({"pandas": json.dumps(pandas_metadata)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
