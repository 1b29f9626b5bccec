"""The `Source` for Diffusion Policy's ReplayBuffer, and the function that recognizes one.

A buffer is a group of Zarr arrays. Those under data/ have all episodes' steps end to end, and meta/episode_ends says
where each episode ends. Cameras are arrays too, or videos beside the buffer. An *export* is a buffer that roboshard
wrote, which also has the episodes' numbers, splits and instructions.

docs/internals/adding-a-source.md uses this file as its example.
"""

import contextlib
import logging
import re
from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from roboshard.errors import SourceError
from roboshard.format.manifest import MAX_WIDTH, Split
from roboshard.format.npy import Array
from roboshard.pipeline.sources import BadEpisode, Column, Description, Episode, Picture, SourceOptions, Steps
from roboshard.pipeline.sources.base import EPISODES_PER_BLOCK, MAX_EPISODES, MAX_STEPS, join_texts, zip_cameras
from roboshard.pipeline.sources.cameras import unpaired_videos
from roboshard.pipeline.sources.pairing import Clip
from roboshard.pipeline.sources.replay_buffer import videos
from roboshard.pipeline.sources.replay_buffer.arrays import ZarrArray
from roboshard.pipeline.sources.replay_buffer.attributes import (
    INSTRUCTION,
    parse_export_attributes,
    read_root_attributes,
)
from roboshard.pipeline.sources.replay_buffer.contents import EPISODE_ENDS, is_per_episode, read_contents
from roboshard.pipeline.sources.still_camera import StillCamera
from roboshard.pipeline.sources.video import VideoReaders
from roboshard.store.storage import FileInfo, Storage, open_storage

_EPISODE_ENDS_METADATA = re.compile(rf"(?P<root>.*/|){EPISODE_ENDS}/(\.zarray|zarr\.json)")
_STATE_NAMES = ("state", "agent_pos", "robot_eef_pose", "obs")  # the first that a buffer has is the default state
_UMI_PARTS = ("eef_pos", "eef_rot_axis_angle", "gripper_width")  # UMI has these for each robot, as in robot0_eef_pos
_SAMPLED_TIMESTAMPS = 1000  # from which the rate is estimated

_log = logging.getLogger("roboshard")


@dataclass(frozen=True, slots=True)
class _ZarrPictures:
    """A reference to one camera's pictures in one episode, if the camera is an array."""

    camera: StillCamera
    start: int  # the array's row for the episode's first step
    chunks: tuple[FileInfo, ...]  # the files with those rows. Their stamps make the reference change when a file does


@dataclass(frozen=True, slots=True)
class _EpisodeSpan:
    """What `read` needs to find an episode, kept in `Episode.place`."""

    position: int  # its row in the arrays under meta/, and its folder under videos/
    start: int  # its first row in the arrays under data/
    stop: int  # the row after its last
    cameras: dict[str, _ZarrPictures | FileInfo | None]  # for each chosen camera: an array, a video, or no video

    @property
    def length(self) -> int:
        return self.stop - self.start


def recognize(storage: Storage, files: Sequence[FileInfo]) -> "ReplayBufferSource | None":
    """Open the ReplayBuffer in a storage, at any depth.

    Args:
        storage: The folder or the zip that was given as the source.
        files: Its files.

    Returns:
        The source, or None if there is no buffer.

    Raises:
        SourceError: If there are several buffers, or the buffer's metadata is unusable.
    """
    matches = (_EPISODE_ENDS_METADATA.fullmatch(file.path) for file in files)
    roots = sorted({match["root"] for match in matches if match})
    if not roots:
        return None
    if len(roots) > 1 and "" not in roots:
        raise SourceError(f"There are several ReplayBuffers here: {', '.join(roots[:10])}. Give one's folder.")
    parent, _, name = storage.location.rpartition("/")
    parent_videos = videos.list_videos_in(parent) if name.endswith((".zarr", ".zip")) else []
    if parent_videos and name == videos.RECORDING_BUFFER:
        # The buffer of a real robot's recording was given. Its cameras lie beside it, so the parent folder is read.
        buffer_files = [replace(file, path=f"{name}/{file.path}") for file in files]
        return ReplayBufferSource(open_storage(parent or "/"), buffer_files + parent_videos, root=f"{name}/")
    return ReplayBufferSource(storage, files, roots[0], parent_videos)


class ReplayBufferSource:
    """Reads a ReplayBuffer. See `Source` for what the methods do.

    Args:
        storage: Where the buffer is.
        files: The storage's files.
        root: The prefix of the buffer's own files: empty, or a folder with a final slash.
        outside_videos: Videos that lie beside the storage. They may be another buffer's, so they are only reported.
    """

    def __init__(
        self, storage: Storage, files: Sequence[FileInfo], root: str, outside_videos: Sequence[FileInfo] = ()
    ) -> None:
        self.storage = storage
        self._options = SourceOptions()
        attributes = read_root_attributes(storage, root)
        self._export = parse_export_attributes(attributes)
        self._text_attributes = {name: value for name, value in attributes.items() if isinstance(value, str)}
        self._contents, self._chunk_files = read_contents(storage, files, root, self._export.millimetres)
        # `episodes` sets these two.
        self._expected_rows = 0  # that each array under data/ should have
        self._fps: float | None = None  # of the steps, by which they are paired with a video's frames

        parent_of_root = re.sub(r"[^/]+/$", "", root)
        self._videos = videos.find_videos(files, parent_of_root)
        paired = set(videos.all_files(self._videos))
        outside = videos.without_cameras(outside_videos, self._contents.cameras)
        unpaired = (file for file in (*files, *outside) if file not in paired)
        self._unpaired_videos, other_videos = unpaired_videos(unpaired, self._contents.episode_count)
        self._contents.others |= other_videos

    def __getstate__(self) -> dict[str, Any]:
        """Workers do without the lists of files, since each episode's `place` names its own."""
        return vars(self) | {"_chunk_files": {}, "_videos": {}}

    def configure(self, options: SourceOptions) -> None:
        self._options = options
        if options.absent_chunks:
            for array in self._contents.arrays.values():
                array.may_be_sparse = True

    def describe(self) -> Description:
        contents = self._contents
        columns = dict.fromkeys(self._text_attributes, Column(is_text=True))
        columns |= {"episode_index": Column(is_text=False), "length": Column(is_text=False)}
        for name, array in contents.arrays.items():
            if name not in contents.cameras or array.width <= MAX_WIDTH:  # a tiny picture can be a column too
                exempt = self._export.exempt if name == "action" else ()
                columns[name] = Column(array.is_text, self._export.names.get(name, ()), exempt=exempt)
        if INSTRUCTION in columns and self._export.instructions:
            columns["instruction"] = Column(is_text=True)

        # UMI records no action. The poses of its grippers serve as both the action and the state.
        umi_columns = () if "action" in columns else _umi_columns(columns)
        states = [name for name in _STATE_NAMES if name in columns and name not in contents.cameras]
        has_instruction = "instruction" in columns and columns["instruction"].is_text
        array_cameras = [camera.info for camera in contents.cameras.values()]
        video_cameras = [videos.video_camera(key) for key in self._videos]
        return Description(
            format="zarr",
            fps=self._export.fps or self._fps_from_timestamps(),
            cameras=(*array_cameras, *video_cameras, *self._unpaired_videos),
            columns=columns,
            action=("action",) if "action" in columns else umi_columns,
            state=(states[0],) if states else umi_columns,
            instruction="instruction" if has_instruction else None,
            reward="reward" if "reward" in columns else None,
            taken=self._export.taken,
            others=contents.others,
        )

    def _fps_from_timestamps(self) -> float | None:
        """The steps per second of a recording with videos, whose timestamps are known to be seconds. Else None."""
        stamps = self._contents.arrays.get(videos.TIMESTAMP)
        if self._videos and stamps and not stamps.is_text:
            with contextlib.suppress(BadEpisode):
                return videos.estimate_fps(stamps.read(0, min(stamps.shape[0], _SAMPLED_TIMESTAMPS)).ravel())
        return None

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        arrays = self._contents.arrays
        ends = self._read_ascending(self._contents.episode_ends)
        exported_numbers = self._exported_array("meta/episode_index")
        numbers = self._read_ascending(exported_numbers) if exported_numbers else range(len(ends))
        if len(set(numbers)) < len(ends):
            raise SourceError("meta/episode_index names an episode twice.")

        # The arrays may all go on past the last episode. The shortest that covers every episode sets the standard.
        lengths = [array.shape[0] for name, array in arrays.items() if not is_per_episode(name)]
        self._expected_rows = min((length for length in lengths if length >= ends[-1]), default=ends[-1])
        for key in arrays.keys() & cameras:
            self._check_not_longer(arrays[key])
        self._warn_of_surplus(ends)
        self._fps = self._export.fps or self._fps_from_timestamps() or self._options.fps

        starts = [0, *ends[:-1]]
        splits = self._read_splits(len(ends))
        episodes = []
        for position, (number, start, stop, split) in enumerate(zip(numbers, starts, ends, splits, strict=True)):
            pictures = {key: self._find_pictures(key, position, start, stop) for key in cameras}
            span = _EpisodeSpan(position, start, stop, pictures)
            episodes.append(Episode(number, str(number), number // EPISODES_PER_BLOCK, span, split))
        return episodes

    def _read_ascending(self, array: ZarrArray) -> list[int]:
        """Read an array that must have a whole number for each episode, none less than the one before."""
        if array.shape != (self._contents.episode_count,) or not 0 < array.shape[0] <= MAX_EPISODES:
            raise SourceError(f"{array.path} has the shape {array.shape}; it must list 1 to {MAX_EPISODES:,} episodes.")
        values = array.read(0, array.shape[0])
        are_whole = not array.is_text and (values >= 0).all() and not (values % 1).any()
        if not are_whole or (values[1:] < values[:-1]).any():
            raise SourceError(f"{array.path} must hold whole numbers that never fall.")
        return [int(value) for value in values]

    def _exported_array(self, name: str) -> ZarrArray | None:
        """An array that roboshard's export adds. None in any other buffer, where the name may mean something else."""
        if not self._export.format:
            return None
        if name in self._contents.others:
            raise SourceError(f"{name} {self._contents.others[name]}.")
        return self._contents.arrays.get(name)

    def _read_splits(self, count: int) -> Sequence[Split | None]:
        is_validation = self._exported_array("meta/is_validation")
        if not is_validation:
            return [None] * count
        return ["val" if flag else "train" for flag in is_validation.read(0, count).ravel()]

    def _check_not_longer(self, array: ZarrArray) -> None:
        """Refuse an array that has more rows than the others.

        It may have an extra row after each episode's last action, and would then drift further off with every episode.
        """
        if array.shape[0] > self._expected_rows and self._options.spare_frames != "end":
            problem = f"{array.path} has {array.shape[0]:,} steps and others {self._expected_rows:,}"
            remedy = "If the surplus is all after the last episode, pass --spare-frames end"
            raise SourceError(f"{problem}, so they may not line up. {remedy}.")

    def _warn_of_surplus(self, ends: list[int]) -> None:
        """Warn of rows and of videos that belong to no episode."""
        longer = [array.path for array in self._contents.arrays.values() if array.shape[0] > max(ends[-1], len(ends))]
        if longer:
            _log.warning("%s goes on after the last episode's end at %d; the rest is ignored.", longer[0], ends[-1])
        surplus_videos = []
        for by_position in self._videos.values():
            surplus_videos += [file.path for position, file in by_position.items() if position >= len(ends)]
        if surplus_videos:
            _log.warning("%s is of an episode that the buffer does not have, and is ignored.", surplus_videos[0])

    def _find_pictures(self, key: str, position: int, start: int, stop: int) -> _ZarrPictures | FileInfo | None:
        """Where a camera's pictures of one episode are: in an array's chunks, in a video, or nowhere."""
        if key in self._videos:
            return self._videos[key].get(position)
        chunk_steps = self._contents.arrays[key].chunk_steps
        stop = min(stop, start + MAX_STEPS)  # `read` refuses a longer episode, and listing its chunks could take ages
        chunks: list[FileInfo] = []
        for index in range(start // chunk_steps, (stop + chunk_steps - 1) // chunk_steps):
            chunks += self._chunk_files[key].get(index, ())
        return _ZarrPictures(self._contents.cameras[key], start, tuple(chunks))

    def read(self, episode: Episode, columns: Sequence[str]) -> Steps:
        span: _EpisodeSpan = episode.place
        if not 0 < span.length <= MAX_STEPS:
            detail = f"{EPISODE_ENDS} gives it {span.length:,} steps, and it must have 1 to {MAX_STEPS:,}"
            raise BadEpisode("wrong length" if span.length else "no rows", detail)
        constants = {"episode_index": episode.number, "length": span.length}
        values = {}
        for name in columns:
            if name in constants:
                values[name] = np.full((span.length, 1), constants[name])
            else:
                values[name] = self._read_column(name, span)

        stamps = None
        has_videos = any(isinstance(pictures, FileInfo) for pictures in span.cameras.values())
        if has_videos and videos.TIMESTAMP in self._contents.arrays:
            stamps = self._read_column(videos.TIMESTAMP, span)[:, 0]
        references: list[_ZarrPictures | Clip | None] = []
        absent = {}
        for key, pictures in span.cameras.items():
            if isinstance(pictures, FileInfo):
                references.append(videos.make_clip(pictures, span.length, stamps, self._fps, self._options))
            else:
                references.append(pictures)
            if pictures is None:
                path = f"videos/{span.position}/{key.removeprefix('videos/')}.mp4"
                absent[key] = BadEpisode("missing video", f"{path} does not exist")
        # The columns come from many chunk files, so their folder stands for them in messages.
        data_folder = FileInfo("data/", size=0, stamp="")
        return Steps(span.length, values, tuple(references), files=(data_folder,), absent=absent, warnings={})

    def _read_column(self, name: str, span: _EpisodeSpan) -> Array:
        """A column as (steps, width) of numbers or (steps,) of str. An episode's one value is repeated at each step."""
        array = self._contents.arrays.get(name)
        if array is None:
            if name == "instruction" and self._export.instructions:
                return self._read_exported_instructions(span)
            return np.full(span.length, self._text_attributes[name], object)
        if array.width > MAX_WIDTH:
            detail = f"{array.path} has {array.width:,} values a step; the limit is {MAX_WIDTH}"
            raise BadEpisode("vector too wide", detail)
        if is_per_episode(name):
            values = array.read(span.position, span.position + 1).reshape(1, array.width)
        else:
            self._check_not_longer(array)
            values = array.read(span.start, span.stop).reshape(span.length, array.width)
        if array.is_text:
            values = join_texts(values)
        return np.broadcast_to(values, (span.length, *values.shape[1:]))

    def _read_exported_instructions(self, span: _EpisodeSpan) -> Array:
        texts = self._export.instructions
        indices = self._read_column(INSTRUCTION, span)[:, 0]
        if not ((indices >= 0) & (indices < len(texts)) & (indices == np.floor(indices))).all():
            raise BadEpisode("unknown task", f"data/{INSTRUCTION} names a text that .zattrs does not list")
        return np.array([texts[int(index)] for index in indices.tolist()], object)

    def frames(
        self, picture_refs: Sequence[_ZarrPictures | Clip | None], start: int, stop: int, threads: int
    ) -> Generator[Sequence["Picture | None"], None, None]:
        with contextlib.closing(VideoReaders(self.storage)) as readers:
            streams: list[Generator[Picture, None, None] | None] = []
            for camera, reference in enumerate(picture_refs):
                if reference is None:
                    streams.append(None)
                elif isinstance(reference, Clip):
                    streams.append(readers.reader(camera, reference.file, threads).frames(reference, start, stop))
                else:
                    streams.append(self._read_pictures(reference, start, stop))
            yield from zip_cameras(streams, stop - start)

    def _read_pictures(self, reference: _ZarrPictures, start: int, stop: int) -> Generator[Picture, None, None]:
        array = self._contents.arrays[reference.camera.info.key]
        return reference.camera.pictures(
            read=partial(array.read, listed_chunks=reference.chunks),
            start=reference.start + start,
            stop=reference.start + stop,
            chunk_steps=array.chunk_steps,
            step_bytes=array.width * array.dtype.itemsize,
            where=array.path,
        )

    def close(self) -> None:
        """Nothing stays open."""


def _umi_columns(columns: Collection[str]) -> tuple[str, ...]:
    """Each robot's position, rotation and gripper width, as UMI names them. Empty if any of them is missing."""
    names = []
    for column in columns:
        match = re.fullmatch(r"(robot\d+)_eef_pos", column)
        if match:
            names += [f"{match[1]}_{part}" for part in _UMI_PARTS]
    return tuple(names) if all(name in columns for name in names) else ()
