"""Exporting a version as Diffusion Policy's ReplayBuffer.

That is a Zarr group. data/ has one array for the state, the action, each other column and each camera, with all
episodes concatenated, and meta/episode_ends says where each one ends. It is written in Zarr format 2, which is what the
zarr release that Diffusion Policy pins can read.
"""

import os
import re
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numcodecs import Blosc

from roboshard.atomic import new_folder
from roboshard.cli.progress import Progress
from roboshard.errors import ConfigError
from roboshard.format.tables import MappedTable
from roboshard.pipeline.sources.replay_buffer import FORMAT, INSTRUCTION
from roboshard.store import lineage, load_version
from roboshard.store.playback import Playback
from roboshard.store.version import Version

_CHUNK_BYTES = 2_000_000  # the chunk size that ReplayBuffer itself chooses for arrays of numbers
_STEPS_PER_WRITE = 64  # of images
_UNSAFE_IN_A_NAME = re.compile(r"^\.|[/\\\x00-\x1f\x7f-\x9f]")  # a leading dot, a slash or a control character


def export_zarr(ref: object, folder: str | os.PathLike[str]) -> int:
    """Write every episode of a version, with raw values, as a ReplayBuffer.

    Args:
        ref: The version to export.
        folder: The folder to create, which must be empty or absent. It appears complete or not at all.

    Returns:
        The number of episodes.

    Raises:
        ConfigError: The folder is not empty, two arrays would have the same name, or an episode lacks a camera's video.
    """
    version = load_version(ref)
    with new_folder(Path(folder)) as draft:
        root: Any = zarr.open_group(draft, mode="w-", zarr_format=2)
        data = root.create_group("data")
        _write_episode_table(version, root.create_group("meta"))
        _check_names_are_unique(version)
        for name in version.manifest.tracks:
            _write_track(version.track(name), data, _array_name(name))
        _write_images(version, data)
        root.attrs["roboshard"] = _attributes(version)
    return len(version.episodes)


def _array_name(track_name: str) -> str:
    """Return the name in data/ for one of the version's tracks, which are its tables of per-step numbers."""
    return INSTRUCTION if track_name == "instruction" else _UNSAFE_IN_A_NAME.sub("_", track_name)


def _check_names_are_unique(version: Version) -> None:
    manifest = version.manifest
    names = [_array_name(name) for name in manifest.tracks] + [field.camera.name for field in manifest.fields]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"Two cameras or columns would both be data/{name}. Build without one of them.")


def _create_array(group: Any, name: str, shape: tuple[int, ...], dtype: Any, chunk_rows: int | None = None) -> Any:
    if chunk_rows is None:
        row_bytes = np.dtype(dtype).itemsize * int(np.prod(shape[1:]))
        chunk_rows = max(1, _CHUNK_BYTES // row_bytes)
    return group.create_array(
        name,
        shape=shape,
        dtype=dtype,
        chunks=(min(chunk_rows, shape[0]), *shape[1:]),
        compressors=Blosc("lz4", 5, Blosc.NOSHUFFLE),
        config={"write_empty_chunks": True},  # so that a reader knows an absent chunk to be lost, and not all zeros
    )


def _write_episode_table(version: Version, meta: Any) -> None:
    episodes = version.episodes
    columns = {
        "episode_ends": episodes["start"] + episodes["length"],
        "episode_index": episodes["number"],
        "is_validation": episodes["split"].astype(bool),  # 0 is train and 1 is val
    }
    for name, values in columns.items():
        array = _create_array(meta, name, values.shape, values.dtype)
        array[:] = values


def _write_track(track: MappedTable, data: Any, name: str) -> None:
    if 0 in track.shape:  # such as the state of a dataset that has none
        return
    array = _create_array(data, name, track.shape, track.dtype)
    chunk_rows = array.chunks[0]
    for start in range(0, len(track), chunk_rows):
        array[start : start + chunk_rows] = track.span(start, start + chunk_rows)


def _write_images(version: Version, data: Any) -> None:
    """Write an array for each RGB and depth camera, with each image in a chunk of its own."""
    total_steps = len(version.index)
    arrays = [
        _create_array(data, field.camera.name, (total_steps, *field.shape), field.dtype, chunk_rows=1)
        for field in version.manifest.fields
    ]
    with Progress("exporting", total_steps, "samples") as progress:
        for number in version.episodes["number"].tolist():
            episode = Playback.of(version, number)
            images_by_step = episode.fields(range(episode.length), range(len(arrays)))
            row = episode.start
            while batch := list(islice(images_by_step, _STEPS_PER_WRITE)):
                images_by_camera = zip(*batch, strict=True)
                for array, images in zip(arrays, images_by_camera, strict=True):
                    if any(image is None for image in images):
                        raise ConfigError(
                            f"Episode {number} has no video of {array.basename}, and a ReplayBuffer has no mask. "
                            "Build without that episode or camera."
                        )
                    array[row : row + len(batch)] = np.stack(images)
                row += len(batch)
                progress.advance(len(batch))


def _attributes(version: Version) -> dict[str, Any]:
    """Return what a build from this export needs to know, and a ReplayBuffer has no array for."""
    manifest = version.manifest
    return {
        "format": FORMAT,
        "version": version.id,
        "fps": manifest.fps,
        "names": {"state": manifest.state.names, "action": manifest.action.names},
        # The action's dimensions that are never normalized.
        "exempt": [index for index, dimension in enumerate(manifest.action.dimensions) if dimension.exempt],
        # The arrays that are depth maps.
        "millimetres": [camera.name for camera in manifest.depth],
        # How a dataset preset made the action's columns.
        "taken": list(lineage.taken(version).values()),
        "instructions": version.instructions(),
    }
