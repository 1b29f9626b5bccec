"""Finds the arrays of a ReplayBuffer among its files, and sorts them into cameras, columns and everything else.

An array under data/ has a row for each step, with all episodes end to end, and is named without "data/". An array under
meta/ has a row for each episode, and keeps "meta/" in its name.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from roboshard.errors import SourceError
from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.cameras import array_camera, encoded_camera, is_named_like_a_camera, unreadable_camera
from roboshard.pipeline.sources.images import is_image_file
from roboshard.pipeline.sources.json_files import read_object
from roboshard.pipeline.sources.replay_buffer.arrays import METADATA_FILES, ZarrArray
from roboshard.pipeline.sources.still_camera import StillCamera
from roboshard.store.storage import FileInfo, Storage
from roboshard.transforms.depth import UNITS

EPISODE_ENDS = "meta/episode_ends"

# By an array's name, and then by a chunk's index along the steps. Arrays that are also cut along other axes have
# several files for one index.
ChunkFiles = dict[str, dict[int, list[FileInfo]]]

# A chunk's file is named like img/3.0.0.0 in Zarr's format 2, and like img/c/3/0/0/0 in format 3.
_CHUNK_PATH = re.compile(r"(?P<array>.+?)/(?:c[./])?(?P<index>\d+)(?:[./]\d+)*")
_SAMPLED_STEPS = 8  # of an array, if its values must tell what it holds


@dataclass
class BufferContents:
    """What a buffer holds.

    Attributes:
        episode_ends: For each episode, the row after its last.
        arrays: Every other array that can be read, by name, including the cameras'.
        cameras: What is shaped like pictures, by name, whether it can be read or not.
        others: For each other name, a phrase that says why it cannot be used.
    """

    episode_ends: ZarrArray
    arrays: dict[str, ZarrArray] = field(default_factory=dict)
    cameras: dict[str, StillCamera] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)

    @property
    def episode_count(self) -> int:
        return int(self.episode_ends.shape[0])


def is_per_episode(name: str) -> bool:
    """Whether the array of this name has a row for each episode, and not for each step."""
    return name.startswith("meta/")


def read_contents(
    storage: Storage, files: Sequence[FileInfo], root: str, depth_in_mm: Collection[str]
) -> tuple[BufferContents, ChunkFiles]:
    """Open and classify a buffer's arrays.

    Args:
        storage: Where the buffer is.
        files: The storage's files, among which meta/episode_ends must be.
        root: The prefix of the buffer's files.
        depth_in_mm: The names of the arrays that are known to hold depth in millimetres.

    Returns:
        The contents, which are small, and apart from them the chunks' files, which may be millions.
    """
    metadata_files, chunk_files = _group_files(files, root)
    ends_file = metadata_files.pop(EPISODE_ENDS)
    contents = BufferContents(ZarrArray(storage, ends_file, read_object(storage, ends_file)))
    for name in sorted({*metadata_files, *chunk_files} - {"", EPISODE_ENDS}):
        array = _open_array(storage, name, metadata_files.get(name), contents)
        if array is None:
            continue
        if is_per_episode(name) and array.shape[0] != contents.episode_count:
            contents.others[name] = "has not one row for each episode"
            continue
        contents.arrays[name] = array
        camera = _find_camera(name, array)
        if camera and not is_per_episode(name):
            contents.cameras[name] = camera.with_info(depth_unit=UNITS["mm"] if name in depth_in_mm else None)
        # Writers leave out chunks that are all zeros. That is expected of a reward, and of an array that has no chunk
        # at all, unless it is a camera or the action.
        is_all_zeros = name not in chunk_files and name not in contents.cameras and name != "action"
        array.may_be_sparse = name == "reward" or is_all_zeros
    return contents, chunk_files


def _group_files(files: Sequence[FileInfo], root: str) -> tuple[dict[str, FileInfo], ChunkFiles]:
    """Each array's or group's metadata file, by name, and each array's chunk files."""
    metadata_files: dict[str, FileInfo] = {}
    chunk_files: ChunkFiles = defaultdict(lambda: defaultdict(list))
    buffer_files = [file for file in files if file.path.startswith(root)]
    for file in sorted(buffer_files, key=lambda file: file.path):
        path = file.path.removeprefix(root).removeprefix("data/")
        folder, _, file_name = path.rpartition("/")
        if file_name in METADATA_FILES:
            metadata_files.setdefault(folder, file)
        elif chunk := _CHUNK_PATH.fullmatch(path):
            chunk_files[chunk["array"]][int(chunk["index"])].append(file)
    return metadata_files, chunk_files


def _open_array(storage: Storage, name: str, file: FileInfo | None, contents: BufferContents) -> ZarrArray | None:
    """Open an array by its metadata file. None if it is a group, or is unreadable, which is noted in `contents`."""
    metadata: dict[str, Any] = {}
    try:
        if not file:
            raise SourceError(f"data/{name} has chunks, and no .zarray or zarr.json that describes them")
        metadata = read_object(storage, file)
        if metadata.get("node_type") == "group":
            return None
        return ZarrArray(storage, file, metadata)
    except SourceError as error:
        shape = metadata.get("shape")
        may_be_camera = not isinstance(shape, list) or len(shape) == 4 or is_named_like_a_camera(name)
        if may_be_camera and not is_per_episode(name):
            contents.cameras[name] = unreadable_camera(name, name, str(error).rstrip("."))
        else:
            contents.others[name] = f"cannot be read: {error}"
        return None


def _find_camera(name: str, array: ZarrArray) -> StillCamera | None:
    """Describe an array as a camera, if its steps are pixels or image files in padded rows."""
    if len(array.shape) == 2 and array.dtype == np.uint8:
        first_row = next(_sample_steps(array), None)
        if first_row is not None and is_image_file(first_row.tobytes()):
            # No known program writes such arrays, so nothing tells the order of their channels.
            return encoded_camera(name, name, first_row.tobytes()).with_info(is_bgr=None)
    return array_camera(name, name, array.shape[1:], array.dtype, partial(_sample_steps, array))


def _sample_steps(array: ZarrArray) -> Iterator[Array]:
    """A few steps that are spread evenly over the array, without those that cannot be read."""
    for step in np.unique(np.linspace(0, array.shape[0] - 1, _SAMPLED_STEPS, dtype=int)).tolist():
        with contextlib.suppress(BadEpisode):
            yield from array.read(step, step + 1)
