"""The file meta/roboshard.json in a folder that `roboshard lerobot` wrote.

Such a folder looks like a LeRobot dataset, but holds no data. This file points to the version that has the data, and
keeps the options that the folder was written with. roboshard's reader plug-in for LeRobot starts from it.
"""

from dataclasses import dataclass
from pathlib import Path

from roboshard.config.settings import boolean, flagged, flagged_choice, integer, names
from roboshard.errors import DamagedError
from roboshard.format.manifest import MAX_CHUNK, SPLITS
from roboshard.store.sealed import seal, unseal

STORAGE_FORMAT = "roboshard"  # the `storage_format` in the folder's info.json, by which LeRobot chooses its reader
FORMAT = 1  # of the pointer file
_PATH = "meta/roboshard.json"


@dataclass(frozen=True)
class FolderOptions:
    """The flags of `roboshard lerobot`, each explained by the help beside it. The pointer file stores these fields."""

    split: str = flagged_choice("train", (*SPLITS, "all"), "The episodes that LeRobot may read.")
    cameras: tuple[str, ...] | None = flagged(None, names, "A,B", "The cameras that LeRobot gets. Default: all.")
    fps: int | None = flagged(None, integer(1, 10**6), "N", "Steps per second, if the version's source did not say.")
    robot_resizes: bool = flagged(
        False, boolean, None, "Accept a version with resized pictures, since your robot will scale its frames alike."
    )
    relative_chunk: int | None = flagged(
        None, integer(1, MAX_CHUNK), "N", "For --policy.use_relative_actions: give the policy's chunk_size."
    )
    relative_exclude: tuple[str, ...] = flagged(
        ("gripper",), names, "A,B", "With --relative-chunk: give the policy's relative_exclude_joints."
    )


@dataclass(frozen=True)
class Pointer:
    """What the pointer file holds.

    Attributes:
        format: The file's format number.
        ref: The version that the folder stands for, as STORE@ID.
        options: How the version is read.
    """

    format: int
    ref: str
    options: FolderOptions


def write_pointer(folder: Path, ref: str, options: FolderOptions) -> None:
    """Write a folder's pointer file, with a checksum. `ref` is STORE@ID."""
    (folder / _PATH).write_bytes(seal(Pointer(FORMAT, ref, options)))


def read_pointer(folder: Path) -> Pointer:
    """Read a folder's pointer file.

    Raises:
        DamagedError: The file is missing, or does not match its checksum.
    """
    path = folder / _PATH
    pointer = unseal(path.read_bytes(), Pointer, FORMAT, str(path)) if path.is_file() else None
    if pointer is None:
        raise DamagedError(f"{path} is missing or was changed. Write the folder again with `roboshard lerobot`.")
    return pointer
