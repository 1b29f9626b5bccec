"""The `Source` for HDF5 files. An episode is a *demo*, which is a numbered group such as data/demo_3, or a whole file.

The files have no schema, so a few sampled episodes decide which cameras and columns the dataset has. Every episode is
checked against those when it is read.
"""

import contextlib
import math
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import h5py
import numpy as np
import xxhash

from roboshard.errors import SourceError
from roboshard.format.manifest import MAX_WIDTH, Split
from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import (
    EPISODES_PER_BLOCK,
    HELD_OUT_NAME,
    MAX_EPISODES,
    NUMERIC_KINDS,
    BadEpisode,
    CameraInfo,
    Column,
    Description,
    Episode,
    Picture,
    SourceOptions,
    Steps,
    join_texts,
    zip_cameras,
)
from roboshard.pipeline.sources.cameras import unpaired_videos
from roboshard.pipeline.sources.hdf5 import conventions
from roboshard.pipeline.sources.hdf5.contents import DEMO_NAME, Contents, OpenEpisode, count_steps, find_episode_divider
from roboshard.pipeline.sources.hdf5.files import Hdf5File
from roboshard.pipeline.sources.pairing import frames_to_skip
from roboshard.pipeline.sources.still_camera import StillCamera
from roboshard.store.storage import FileInfo, Storage

_SAMPLED_EPISODES = 8
_MAX_LAYOUT_ATTEMPTS = 8  # files that are tried to learn whether they hold demos, in case the first ones are damaged
_ASSUMED_IMAGE_FILE_BYTES = 1 << 18  # for sizing the reads of an array whose steps vary in length
_WHOLE_FILE = "/"  # the group of an episode that is a whole file


@dataclass(frozen=True, slots=True)
class _EpisodeGroup:
    """What `read` needs to find an episode, kept in `Episode.place`."""

    file: FileInfo
    path: str  # the group's absolute path in the file
    split: Split | None = None
    cameras: Sequence[str] = ()  # the keys of the chosen cameras

    @property
    def where(self) -> str:
        """Names the episode in messages."""
        return self.file.path if self.path == _WHOLE_FILE else f"{self.path[1:]} in {self.file.path}"

    @property
    def number_in_name(self) -> int | None:
        """The number that ends the name of the demo or of the file, if there is one."""
        name = self.file.path.rpartition(".")[0] if self.path == _WHOLE_FILE else self.path
        match = re.search(r"(?<![0-9])[0-9]{1,9}$", name)
        return int(match[0]) if match else None


@dataclass(frozen=True, slots=True)
class _Hdf5Pictures:
    """A reference to one camera's pictures in one episode."""

    file: FileInfo
    array: str  # the array's absolute path in the file
    camera: StillCamera
    first: int  # the index in the array of the first step's picture


class Hdf5Source:
    """Reads a dataset of HDF5 files. See `Source` for what the methods do.

    Args:
        storage: Where the dataset is.
        files: Its HDF5 files.
        all_files: Everything in its folder. Videos among them are reported, since they may be cameras.

    Raises:
        SourceError: If the episodes cannot be listed, or none of the sampled ones can be read.
    """

    def __init__(self, storage: Storage, files: Sequence[FileInfo], all_files: Sequence[FileInfo]) -> None:
        self.storage = storage
        self._options = SourceOptions()
        self._last_file: Hdf5File | None = None
        self._contents = Contents()
        self._fps: float | None = None
        with contextlib.closing(self):
            self._groups = self._list_episodes(sorted(files, key=lambda file: _natural_order(file.path)))
            self._sample_episodes()
        self._unpaired_videos, other_videos = unpaired_videos(all_files, len(self._groups))
        self._contents.others |= other_videos

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_groups": [], "_last_file": None}

    def configure(self, options: SourceOptions) -> None:
        self._options = options

    def _open_file(self, file: FileInfo) -> Hdf5File:
        """The last file stays open, since neighbouring episodes may share it."""
        if self._last_file is None or self._last_file.info != file:
            self.close()
            self._last_file = Hdf5File(self.storage, file)
        return self._last_file

    def _list_episodes(self, files: list[FileInfo]) -> list[_EpisodeGroup]:
        # If the first readable file has no demos, every file is taken for one episode, and none need be opened.
        for file in files[:_MAX_LAYOUT_ATTEMPTS]:
            with contextlib.suppress(BadEpisode):
                if not self._list_demos(file):
                    return [_EpisodeGroup(each, _WHOLE_FILE) for each in files]
                break
        groups = []
        for file in files:
            try:
                demos = self._list_demos(file)
            except BadEpisode as error:
                raise SourceError(f"{error.detail}, so its episodes cannot be listed.") from None
            if not demos:
                raise SourceError(f"{file.path} has no data/demo_N, as the other files have. Move it away.")
            groups += demos
        if len(groups) > MAX_EPISODES:
            raise SourceError(f"There are {len(groups):,} episodes, and the limit is {MAX_EPISODES:,}.")
        return groups

    def _list_demos(self, info: FileInfo) -> list[_EpisodeGroup]:
        """The demos in a file's group "data", or else in its root. What lies beside them is added to the contents."""
        file = self._open_file(info)
        with file.reading():
            parent = file.find(file.root, "data")
            prefix = "data/"
            if not isinstance(parent, h5py.Group):
                parent = file.root
                prefix = ""
            members = file.member_names(parent)
            demos = sorted(filter(DEMO_NAME.fullmatch, members), key=_natural_order)
            divider = None if demos else find_episode_divider(file)
            if divider:
                problem = f"{info.path} has its episodes one after the other, divided by {divider}"
                raise SourceError(f"{problem}. roboshard reads data/demo_N, or a file for each episode.")
            beside_demos = {prefix + name for name in set(members) - set(demos)} | set(file.member_names(file.root))
            if demos:
                for path in beside_demos - {"data", "mask", *demos, *self._contents.others}:
                    self._contents.add_outside_episodes(file, path)
            held_out = _held_out_demos(file)
        default_split: Split | None = "train" if held_out else None
        return [_EpisodeGroup(info, f"/{prefix}{name}", "val" if name in held_out else default_split) for name in demos]

    @contextlib.contextmanager
    def _open_episode(self, group: _EpisodeGroup) -> Iterator[OpenEpisode]:
        try:
            file = self._open_file(group.file)
            with file.reading():
                node = file.find(file.root, group.path)
                if not isinstance(node, h5py.Group):
                    raise BadEpisode("no rows", f"{group.where} is no group")
                arrays = file.arrays_below(node)
                parent = file.find(file.root, group.path.rpartition("/")[0])
                length = count_steps(file, node, arrays)
                attributes = file.episode_attributes(node, parent, conventions.INSTRUCTIONS)
                yield OpenEpisode(file, arrays, length, attributes)
        except BaseException:
            self.close()  # a file that failed is not trusted with the next episode
            raise

    def _sample_episodes(self) -> None:
        """Learn the cameras, the columns and the rate from episodes that are spread evenly over the dataset."""
        faults = []
        positions = np.unique(np.linspace(0, len(self._groups) - 1, _SAMPLED_EPISODES, dtype=int)).tolist()
        for position in positions:
            try:
                with self._open_episode(self._groups[position]) as opened:
                    self._contents.add_episode(opened)
                    self._fps = self._fps or conventions.stated_fps(opened.attributes)
            except BadEpisode as error:
                faults.append(error)
        if len(faults) == len(positions):
            raise SourceError(f"None of the {len(faults)} episode(s) that were tried can be read: {faults[0].detail}.")

    def describe(self) -> Description:
        contents = self._contents
        columns = contents.columns | {"episode_index": Column(is_text=False), "length": Column(is_text=False)}
        texts = [name for name, column in columns.items() if column.is_text]
        numeric = columns.keys() - texts - contents.cameras.keys()
        defaults = conventions.default_columns(numeric, texts)
        cameras = [contents.cameras[key].info for key in sorted(contents.cameras)]
        return Description(
            format="hdf5",
            fps=self._fps,
            cameras=(*cameras, *self._unpaired_videos),
            columns=columns,
            action=defaults.action,
            state=defaults.state,
            instruction=defaults.instruction,
            reward=defaults.reward,
            others=dict(sorted(contents.others.items())),
        )

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        """Episodes keep the numbers in their names if those all differ, and otherwise count from 0."""
        numbers_in_names = [group.number_in_name for group in self._groups]
        are_distinct = None not in numbers_in_names and len(set(numbers_in_names)) == len(numbers_in_names)
        default_split: Split | None = "train" if any(group.split == "val" for group in self._groups) else None
        episodes = []
        for position, (group, number) in enumerate(zip(self._groups, numbers_in_names, strict=True)):
            if are_distinct and number is not None:
                uid = str(number)
            else:
                number = position
                # The uid decides a random split, so unlike the position it must not change when a file is added.
                uid = xxhash.xxh3_64_hexdigest(ascii(group.file.path + group.path).encode())
            block = number // EPISODES_PER_BLOCK
            episodes.append(Episode(number, uid, block, replace(group, cameras=cameras), group.split or default_split))
        return sorted(episodes, key=lambda episode: episode.number)

    def read(self, episode: Episode, columns: Sequence[str]) -> Steps:
        group: _EpisodeGroup = episode.place
        with self._open_episode(group) as opened:
            fps = conventions.stated_fps(opened.attributes) if self._fps else None
            if fps not in (None, self._fps):
                raise BadEpisode("other rate", f"{group.where} has {fps:g} fps, and others {self._fps:g}")

            constants = opened.attributes | {"episode_index": episode.number, "length": opened.length}
            values = {}
            for name in columns:
                if name in opened.arrays:
                    values[name] = self._read_column(opened, name)
                elif name not in constants:
                    raise BadEpisode("missing column", f"{group.where} has no {name}")
                elif isinstance(constants[name], str):
                    values[name] = np.full(opened.length, constants[name], object)
                else:
                    values[name] = np.full((opened.length, 1), constants[name])

            # Files from several writers can share a folder, so the chosen cameras are judged anew in each episode.
            # So are arrays that the sampled episodes lacked, since they may be further cameras.
            episode_contents = Contents()
            episode_contents.add_episode(opened, lambda key: key in group.cameras or not self._contents.knows(key))
            references: list[_Hdf5Pictures | None] = []
            absent = {}
            for key in group.cameras:
                if key in opened.arrays:
                    references.append(self._find_pictures(opened, key, episode_contents.cameras.get(key)))
                else:
                    references.append(None)
                    absent[key] = BadEpisode("missing video", f"{group.where} has no {key}")

        colour_cameras = [key for key, camera in episode_contents.cameras.items() if camera.info.is_colour]
        return Steps(
            length=opened.length,
            columns=values,
            footage=tuple(references),
            files=(group.file,),
            absent=absent,
            warnings={},
            other_cameras=tuple(key for key in colour_cameras if key not in self._contents.cameras),
        )

    def _read_column(self, opened: OpenEpisode, key: str) -> Array:
        """An array as (steps, width) of numbers or (steps,) of str. A single value is repeated for every step."""
        array = opened.arrays[key]
        length = opened.length
        where = opened.file.where(array)
        width = math.prod(array.shape[1:])
        is_text = h5py.check_string_dtype(array.dtype)
        if not is_text and array.dtype.kind not in NUMERIC_KINDS:
            raise BadEpisode("wrong column type", f"{where} is neither numbers nor text")
        if width > MAX_WIDTH:
            raise BadEpisode("vector too wide", f"{where} has {width:,} values a step; the limit is {MAX_WIDTH}")
        if array.size != 1 and array.shape[:1] != (length,):
            raise BadEpisode("wrong length", f"{where} has the shape {array.shape}, and there are {length:,} steps")
        opened.file.check_array(array, may_be_sparse=bool(self._options.absent_chunks))
        values = np.asarray(array[()]).reshape(1 if array.size == 1 else length, width)
        values = join_texts(values) if is_text else values.astype(values.dtype.newbyteorder("="))
        return np.broadcast_to(values, (length, *values.shape[1:]))

    def _find_pictures(self, opened: OpenEpisode, key: str, camera: StillCamera | None) -> _Hdf5Pictures:
        """Check a camera's array, and refer to it. `camera` is what this episode's array alone was judged to be."""
        array = opened.arrays[key]
        where = opened.file.where(array)
        frames = len(array) if array.ndim else 0
        if frames < opened.length:
            detail = f"{where} has {frames} frames for {opened.length} rows"
            raise BadEpisode("missing frames", detail, opened.length - frames)
        opened.file.check_array(array, may_be_sparse=bool(self._options.absent_chunks))
        if not camera or not _are_stored_alike(camera.info, self._contents.cameras[key].info):
            raise BadEpisode("other kind of picture", f"{where} is not stored as it is in the other episodes")
        # The scale of floats is the dataset's, since one dark episode could suggest the wrong one.
        camera = replace(camera, scale=self._contents.cameras[key].scale)
        first = frames_to_skip(frames - opened.length, self._options.spare_frames, where)
        return _Hdf5Pictures(opened.file.info, array.name, camera, first)

    def frames(
        self, picture_refs: Sequence[_Hdf5Pictures | None], start: int, stop: int, threads: int
    ) -> Generator[Sequence["Picture | None"], None, None]:
        try:
            streams = (self._read_pictures(reference, start, stop) if reference else None for reference in picture_refs)
            yield from zip_cameras(streams, stop - start)
        except BaseException:
            self.close()  # a file that failed is not trusted with the next episode
            raise

    def _read_pictures(self, reference: _Hdf5Pictures, start: int, stop: int) -> Generator[Picture, None, None]:
        file = self._open_file(reference.file)
        with file.reading():
            array = file.find(file.root, reference.array)
            where = file.where(array)
            chunk_steps = array.chunks[0] if array.chunks else 1
            if array.dtype.hasobject:
                step_bytes = _ASSUMED_IMAGE_FILE_BYTES
            else:
                step_bytes = max(1, math.prod(array.shape[1:]) * array.dtype.itemsize)
        read = partial(file.read_steps, array)
        first = reference.first
        yield from reference.camera.pictures(read, first + start, first + stop, chunk_steps, step_bytes, where)

    def close(self) -> None:
        if self._last_file:
            self._last_file.close()
            self._last_file = None


def _natural_order(text: str) -> list[str]:
    """A sort key by which demo_2 comes before demo_10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", text)]


def _are_stored_alike(one: CameraInfo, other: CameraInfo) -> bool:
    return one.is_wide == other.is_wide and one.is_upside_down == other.is_upside_down and one.is_bgr == other.is_bgr


def _held_out_demos(file: Hdf5File) -> set[str]:
    """The names of the demos that robomimic lists in mask/valid, or in another mask that is not for training."""
    masks = file.find(file.root, "mask")
    if not isinstance(masks, h5py.Group):
        return set()
    demos: set[str] = set()
    for name, array in file.arrays_below(masks).items():
        if HELD_OUT_NAME.fullmatch(name) and h5py.check_string_dtype(array.dtype) and array.size <= MAX_EPISODES:
            demos.update(join_texts(array[()].reshape(-1, 1)))
    return demos
