"""Sorts the arrays of HDF5 episodes into cameras, columns (numbers or text for each step) and everything else.

HDF5 files have no schema, so this goes by each array's name, shape and values. An array's *key* is its path within the
episode, such as "obs/agentview_image". h5py has no type hints, so its groups and arrays are typed as Any.
"""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import h5py
import numpy as np

from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import MAX_STEPS, NUMERIC_KINDS, BadEpisode, Column
from roboshard.pipeline.sources.cameras import array_camera, encoded_camera, unreadable_camera
from roboshard.pipeline.sources.hdf5 import conventions
from roboshard.pipeline.sources.hdf5.files import Attributes, Hdf5File
from roboshard.pipeline.sources.images import is_image_file, rows_as_bytes
from roboshard.pipeline.sources.still_camera import StillCamera

DEMO_NAME = re.compile(r"(?:demo|traj|trajectory|episode)_?\d{1,9}", re.IGNORECASE)  # of a group that is an episode

_MIN_IMAGE_FILE_BYTES = 64
_SAMPLED_STEPS = 4  # of an array, if its values must tell what it holds
# A renderer's depth buffer is not linear: all but the nearest centimetres lie between this value and 1.
_DEPTH_BUFFER_MIN = 0.8


@dataclass(frozen=True)
class OpenEpisode:
    """An episode whose file is open. Use it only inside `file.reading()`.

    Attributes:
        file: The file.
        arrays: The episode's h5py datasets, by key.
        length: Its number of steps.
        attributes: Its single numbers and texts, as `Hdf5File.episode_attributes` returns them.
    """

    file: Hdf5File
    arrays: dict[str, Any]
    length: int
    attributes: Attributes


def count_steps(file: Hdf5File, group: Any, arrays: dict[str, Any]) -> int:
    """The length of the episode in `group`: that of its actions, or else the most common among its `arrays`.

    Raises:
        BadEpisode: If that is 0, or over the limit.
    """
    lengths = {key: int(array.shape[0]) for key, array in arrays.items() if array.ndim}
    if "actions" in lengths:
        length = lengths["actions"]
    elif "action" in lengths:
        length = lengths["action"]
    elif lengths:
        length, _ = Counter(lengths.values()).most_common(1)[0]
    else:
        length = 0
    if not 0 < length <= MAX_STEPS:
        detail = f"{file.where(group)} has {length:,} steps, and the limits are 1 and {MAX_STEPS:,}"
        raise BadEpisode("wrong length" if length else "no rows", detail)
    return length


def find_episode_divider(file: Hdf5File) -> str | None:
    """The name of an array which shows that the file has several episodes end to end, as D4RL's do. Else None."""
    for name in ("terminals", "timeouts", "episode_ends"):
        array = file.find(file.root, name)
        if not isinstance(array, h5py.Dataset) or not array.ndim or array.dtype.kind not in NUMERIC_KINDS:
            continue
        file.check_array(array, may_be_sparse=True)
        flags = array[:MAX_STEPS].ravel().astype(bool)
        continues_after_end = (flags[:-1] & ~flags[1:]).any()  # an ordinary step follows a final one
        has_several_episodes = len(flags) > 1 if name == "episode_ends" else continues_after_end
        if has_several_episodes:
            return name
    return None


@dataclass
class Contents:
    """What has been found in the episodes that were added so far.

    Attributes:
        cameras: The arrays that are shaped like pictures, by key.
        encoded: The keys of the cameras whose steps are image files.
        columns: The arrays and attributes that can be read as columns, by key. An array may be a camera as well.
        others: For each other key, a phrase that says why it cannot be used.
    """

    cameras: dict[str, StillCamera] = field(default_factory=dict)
    encoded: set[str] = field(default_factory=set)
    columns: dict[str, Column] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)

    def knows(self, key: str) -> bool:
        """Whether a key is already a camera or a column."""
        return key in self.cameras or key in self.columns

    def add_episode(self, episode: OpenEpisode, is_wanted: Callable[[str], bool] | None = None) -> None:
        """Add what an episode has that no earlier one had. With `is_wanted`, only the arrays whose keys it accepts."""
        for key in episode.arrays:
            if is_wanted and not is_wanted(key):
                continue
            # A camera that has been black so far is judged again, since its scale was only a guess.
            is_unlit = key in self.cameras and self.cameras[key].is_unlit
            if self.knows(key) and not is_unlit:
                continue
            self.others.pop(key, None)
            self._add_array(episode, key)
            if key in self.cameras:
                camera = self.cameras[key]
                info = conventions.apply_to_camera(camera.info, key in self.encoded, episode.arrays, episode.attributes)
                self.cameras[key] = replace(camera, info=info)
        for name, value in episode.attributes.items():
            if not self.knows(name):
                self.columns[name] = Column(is_text=isinstance(value, str))

    def add_outside_episodes(self, file: Hdf5File, path: str) -> None:
        """Account for a group or an array that lies beside a file's demos. Pictures in it make an unreadable camera."""
        self.others[path] = "is outside the episodes, which are named as demo_0 is"
        with contextlib.suppress(BadEpisode):
            node = file.find(file.root, path)
            if isinstance(node, h5py.Group):
                # If it has a member for each demo, looking at the first is enough.
                first_demo = next(filter(DEMO_NAME.fullmatch, file.member_names(node)), None)
                if first_demo:
                    node = file.find(node, first_demo)
            arrays = file.arrays_below(node).values() if isinstance(node, h5py.Group) else [node]
            if any(getattr(array, "ndim", 0) >= 4 for array in arrays):
                problem = f"{path} in {file.info.path} holds pictures outside the episodes' own groups"
                self.cameras[path] = unreadable_camera(path, path, problem)

    def _add_array(self, episode: OpenEpisode, key: str) -> None:
        array = episode.arrays[key]
        episode.file.check_array(array, may_be_sparse=True)
        name = conventions.camera_name(key)
        has_steps = array.ndim > 0 and len(array) >= min(episode.length, 2)
        if has_steps:
            first_file = _first_image_file(key, array)
            if first_file is not None:
                self.cameras[key] = encoded_camera(key, name, first_file)
                self.encoded.add(key)
                return
            camera = _pixel_camera(key, name, array)
            if camera:
                self.cameras[key] = camera

        is_text = bool(h5py.check_string_dtype(array.dtype))
        if not is_text and array.dtype.kind not in NUMERIC_KINDS:
            self.others[key] = "is neither numbers nor text"
        elif array.size == 1 or (array.ndim and len(array) == episode.length):
            self.columns[key] = Column(is_text, width=math.prod(array.shape[1:]))
        elif key not in self.cameras:
            self.others[key] = f"has the shape {array.shape}, in an episode of {episode.length:,} steps"


def _first_image_file(key: str, array: Any) -> bytes | None:
    """The first step's bytes if each step is an image file, and otherwise None."""
    has_padded_rows = array.ndim == 2 and array.dtype == np.uint8 and array.shape[1] >= _MIN_IMAGE_FILE_BYTES
    has_byte_strings = array.ndim == 1 and (h5py.check_vlen_dtype(array.dtype) == np.uint8 or array.dtype.kind in "SV")
    if not (has_padded_rows or has_byte_strings) or not len(array):
        return None
    first: bytes = rows_as_bytes(array[:1])[0]
    # ALOHA's cameras are known by their path, even if the first picture is damaged.
    return first if is_image_file(first) or key.startswith(conventions.ALOHA_CAMERAS) else None


def _pixel_camera(key: str, name: str, array: Any) -> StillCamera | None:
    """Describe an array of pixels as a camera. None if it is not shaped like pictures."""

    def sample() -> Iterator[Array]:
        steps = np.unique(np.linspace(0, len(array) - 1, _SAMPLED_STEPS, dtype=int))
        return (array[step] for step in steps)

    camera = array_camera(key, name, array.shape[1:], array.dtype, sample)
    if camera and camera.info.is_depth and array.dtype.kind == "f" and all(map(_is_depth_buffer, sample())):
        problem = f"{key} runs from {_DEPTH_BUFFER_MIN} to 1, as a renderer's buffer does, and holds no distances"
        return camera.with_info(problem=problem)
    return camera


def _is_depth_buffer(values: Array) -> bool:
    return bool(((values > _DEPTH_BUFFER_MIN) & (values <= 1)).all())
