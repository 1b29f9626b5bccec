"""Diffusion Policy's ReplayBuffer as a source: arrays under data/, cut into episodes by meta/episode_ends.

docs/internals/adding-a-source.md walks through this file.
"""

import contextlib
import logging
import math
import re
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from roboshard.errors import SourceError
from roboshard.format.manifest import MAX_WIDTH, Split
from roboshard.format.npy import Array
from roboshard.pipeline.sources import BadEpisode, Column, Description, Episode, Picture, SourceOptions, Steps
from roboshard.pipeline.sources.base import BLOCK, MAX_EPISODES, MAX_STEPS, side_by_side, texts_of
from roboshard.pipeline.sources.cameras import (
    StillCamera,
    array_camera,
    encoded_camera,
    is_named_like_a_camera,
    named_camera,
    unpaired_videos,
)
from roboshard.pipeline.sources.images import is_image_file
from roboshard.pipeline.sources.json_files import read_object
from roboshard.pipeline.sources.pairing import Clip
from roboshard.pipeline.sources.replay_buffer import videos
from roboshard.pipeline.sources.replay_buffer.arrays import METADATA, ZarrArray
from roboshard.pipeline.sources.replay_buffer.attributes import own_attributes, root_attributes
from roboshard.pipeline.sources.video import VideoReaders
from roboshard.store.storage import FileInfo, Storage, open_storage
from roboshard.transforms.depth import UNITS

INSTRUCTION = "instruction_index"
_ENDS = "meta/episode_ends"
_STATES = ("state", "agent_pos", "robot_eef_pose", "obs")
_UMI = ("eef_pos", "eef_rot_axis_angle", "gripper_width")  # of each robot

_log = logging.getLogger("roboshard")


@dataclass(frozen=True, slots=True)
class _Film:
    """One camera's array in one episode."""

    camera: StillCamera
    start: int
    chunks: tuple[FileInfo, ...]  # as listed, so that a change in one voids the receipts


@dataclass(frozen=True, slots=True)
class _Place:
    position: int
    start: int
    stop: int
    cameras: dict[str, _Film | FileInfo | None]  # an array, a video, or a video that is absent


def recognize(storage: Storage, files: Sequence[FileInfo]) -> "ReplayBufferSource | None":
    marks = (re.fullmatch(rf"(.*/|){_ENDS}/(\.zarray|zarr\.json)", file.path) for file in files)
    roots = sorted({mark[1] for mark in marks if mark})
    if not roots:
        return None
    if len(roots) > 1 and roots[0]:
        raise SourceError(f"There are several ReplayBuffers here: {', '.join(roots[:10])}. Give one's folder.")
    folder, _, name = storage.location.rpartition("/")
    beside = videos.beside(folder) if name.endswith((".zarr", ".zip")) else []
    if beside and name == videos.BUFFER:
        own = [replace(file, path=f"{name}/{file.path}") for file in files]
        return ReplayBufferSource(open_storage(folder or "/"), own + beside, f"{name}/")
    return ReplayBufferSource(storage, files, roots[0], beside)


class ReplayBufferSource:
    def __init__(self, storage: Storage, files: Sequence[FileInfo], root: str, beside: Sequence[FileInfo] = ()) -> None:
        """`root` is the prefix of the buffer's own files. The videos `beside` the storage may be another buffer's."""
        self.storage = storage
        self._options = SourceOptions()
        stated = root_attributes(storage, root)
        self._own = own_attributes(stated.get("roboshard", {}))
        self._texts = {name: value for name, value in stated.items() if isinstance(value, str)}
        self._steps = 0  # that every array has
        self._fps: float | None = None  # by which videos are paired
        self._videos = videos.find_videos(files, re.sub(r"[^/]+/$", "", root))

        described: dict[str, FileInfo] = {}
        self._chunks: dict[str, dict[int, list[FileInfo]]] = defaultdict(lambda: defaultdict(list))
        for file in sorted((file for file in files if file.path.startswith(root)), key=lambda file: file.path):
            name = file.path.removeprefix(root).removeprefix("data/")
            if name.rpartition("/")[2] in METADATA:
                described.setdefault(name.rpartition("/")[0], file)
            elif match := re.fullmatch(r"(.+?)/(?:c[./])?(\d+)(?:[./]\d+)*", name):
                self._chunks[match[1]][int(match[2])].append(file)

        ends = described.pop(_ENDS)
        self._ends = ZarrArray(storage, ends, read_object(storage, ends))
        self._arrays: dict[str, ZarrArray] = {}
        self._cameras: dict[str, StillCamera] = {}
        self._others: dict[str, str] = {}
        for name in sorted({*described, *self._chunks} - {"", _ENDS}):
            self._add(name, described.get(name))

        paired = {file for own in self._videos.values() for file in own.values()}
        foreign = videos.not_among(beside, self._cameras)
        unpaired = (file for file in (*files, *foreign) if file not in paired)
        self._unpaired, others = unpaired_videos(unpaired, self._ends.shape[0])
        self._others |= others

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_chunks": {}, "_videos": {}}

    def configure(self, options: SourceOptions) -> None:
        self._options = options
        for array in self._arrays.values():
            array.may_be_sparse |= bool(options.absent_chunks)

    def _add(self, name: str, file: FileInfo | None) -> None:
        """Make an array a camera or a column, or note why it is neither."""
        record: dict[str, Any] = {}
        try:
            if not file:
                raise SourceError(f"data/{name} has chunks, and no .zarray or zarr.json that describes them")
            record = read_object(self.storage, file)
            if record.get("node_type") == "group":
                return
            array = ZarrArray(self.storage, file, record)
        except SourceError as error:
            shape = record.get("shape")
            may_be_camera = not isinstance(shape, list) or len(shape) == 4 or is_named_like_a_camera(name)
            if may_be_camera and not name.startswith("meta/"):
                self._cameras[name] = StillCamera(replace(named_camera(name, name), problem=str(error).rstrip(".")))
            else:
                self._others[name] = f"cannot be read: {error}"
            return
        if name.startswith("meta/") and array.shape[0] != self._ends.shape[0]:
            self._others[name] = "has not one row for each episode"
            return
        self._arrays[name] = array
        camera = _encoded(name, array) or array_camera(
            name, name, array.shape[1:], array.dtype, partial(_sample, array)
        )
        if camera and not name.startswith("meta/"):
            unit = UNITS["mm"] if name in self._own.millimetres else None
            self._cameras[name] = camera.with_info(depth_unit=unit)
        # Writers leave out chunks of zeros. A reward is mostly that, and an array with no chunk at all is wholly so.
        is_empty = name not in self._chunks and name not in self._cameras and name != "action"
        array.may_be_sparse = name == "reward" or is_empty

    def describe(self) -> Description:
        own = self._own
        columns = {"episode_index": Column(False), "length": Column(False)} | {
            name: Column(array.is_text, own.names.get(name, ()), exempt=own.exempt * (name == "action"))
            for name, array in self._arrays.items()
            if name not in self._cameras or math.prod(array.shape[1:]) <= MAX_WIDTH
        }
        columns = dict.fromkeys(self._texts, Column(True)) | columns
        if INSTRUCTION in columns and own.instructions:
            columns["instruction"] = Column(True)
        said = "instruction" if "instruction" in columns and columns["instruction"].is_text else None
        robots = (match[1] for name in columns if (match := re.fullmatch(r"(robot\d+)_eef_pos", name)))
        umi = tuple(f"{robot}_{part}" for robot in robots for part in _UMI)
        umi = umi if "action" not in columns and set(umi) <= columns.keys() else ()
        action = ("action",) if "action" in columns else umi
        state = tuple(name for name in _STATES if name in columns and name not in self._cameras)[:1] or umi
        reward = "reward" if "reward" in columns else None
        cameras = (*(camera.info for camera in self._cameras.values()), *map(videos.video_camera, self._videos))
        cameras += tuple(self._unpaired)
        usual = (action, state, said, reward)
        return Description(
            "zarr", own.fps or self._rate(), cameras, columns, *usual, taken=own.taken, others=self._others
        )

    def _rate(self) -> float | None:
        stamps = self._arrays.get(videos.TIMESTAMP)
        if self._videos and stamps and not stamps.is_text:
            with contextlib.suppress(BadEpisode):
                return videos.rate_of(stamps.read(0, min(stamps.shape[0], 1000)).ravel())
        return None

    def _meta(self, array: ZarrArray) -> list[int]:
        if array.shape != self._ends.shape[:1] or not 0 < array.shape[0] <= MAX_EPISODES:
            raise SourceError(f"{array.path} has the shape {array.shape}; it must list 1 to {MAX_EPISODES:,} episodes.")
        values = array.read(0, array.shape[0])
        if array.is_text or not (values >= 0).all() or (values % 1).any() or (values[1:] < values[:-1]).any():
            raise SourceError(f"{array.path} must hold whole numbers that never fall.")
        return [int(value) for value in values]

    def _exported(self, name: str) -> ZarrArray | None:
        """One of the arrays that our export adds under meta/."""
        if self._own.format and f"meta/{name}" in self._others:
            raise SourceError(f"meta/{name} {self._others[f'meta/{name}']}.")
        return self._arrays.get(f"meta/{name}") if self._own.format else None

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        ends, numbered = self._meta(self._ends), self._exported("episode_index")
        numbers = self._meta(numbered) if numbered else range(len(ends))
        if len(set(numbers)) < len(ends):
            raise SourceError("meta/episode_index names an episode twice.")
        lengths = (array.shape[0] for name, array in self._arrays.items() if not name.startswith("meta/"))
        self._steps = min((length for length in lengths if length >= ends[-1]), default=ends[-1])
        for key in self._arrays.keys() & cameras:
            self._check_length(self._arrays[key])
        if longer := [array for array in self._arrays.values() if array.shape[0] > max(ends[-1], len(ends))]:
            _log.warning(
                "%s goes on after the last episode's end at %d; the rest is ignored.", longer[0].path, ends[-1]
            )
        if surplus := [file for own in self._videos.values() for at, file in own.items() if at >= len(ends)]:
            _log.warning("%s is of an episode that the buffer does not have, and is ignored.", surplus[0].path)
        self._fps = self._own.fps or self._rate() or self._options.fps
        rows = zip(numbers, [0, *ends[:-1]], ends, self._splits(len(ends)), strict=True)
        return [
            Episode(number, str(number), number // BLOCK, self._place(position, start, stop, cameras), split)
            for position, (number, start, stop, split) in enumerate(rows)
        ]

    def _check_length(self, array: ZarrArray) -> None:
        """An array that also has what follows each episode's last action drifts further from the actions with each."""
        if array.shape[0] > self._steps and self._options.spare_frames != "end":
            found = f"{array.path} has {array.shape[0]:,} steps and others {self._steps:,}, so they may not line up"
            raise SourceError(f"{found}. If the surplus is all after the last episode, pass --spare-frames end.")

    def _splits(self, count: int) -> Sequence[Split | None]:
        if not (held_out := self._exported("is_validation")):
            return [None] * count
        return ["val" if is_held_out else "train" for is_held_out in held_out.read(0, count).ravel()]

    def _place(self, position: int, start: int, stop: int, cameras: Sequence[str]) -> _Place:
        found: dict[str, _Film | FileInfo | None] = {}
        for key in cameras:
            if key in self._videos:
                found[key] = self._videos[key].get(position)
            else:
                size, chunks = self._arrays[key].chunk_steps, self._chunks[key]
                places = range(start // size, -(-min(stop, start + MAX_STEPS) // size))
                found[key] = _Film(self._cameras[key], start, tuple(f for at in places for f in chunks.get(at, ())))
        return _Place(position, start, stop, found)

    def read(self, episode: Episode, columns: Sequence[str]) -> Steps:
        place: _Place = episode.place
        length = place.stop - place.start
        if not 0 < length <= MAX_STEPS:
            found = f"{_ENDS} gives it {length:,} steps, and it must have 1 to {MAX_STEPS:,}"
            raise BadEpisode("wrong length" if length else "no rows", found)
        own = {"episode_index": episode.number, "length": length}
        values = {
            name: np.full((length, 1), own[name]) if name in own else self._column(name, place) for name in columns
        }

        has_videos = any(isinstance(stored, FileInfo) for stored in place.cameras.values())
        is_stamped = has_videos and videos.TIMESTAMP in self._arrays
        stamps = self._column(videos.TIMESTAMP, place)[:, 0] if is_stamped else None
        footage: list[_Film | Clip | None] = []
        absent = {}
        for key, stored in place.cameras.items():
            if isinstance(stored, FileInfo):
                footage.append(videos.clip(stored, length, stamps, self._fps, self._options))
                continue
            footage.append(stored)
            if stored is None:
                found = f"videos/{place.position}/{key.removeprefix('videos/')}.mp4 does not exist"
                absent[key] = BadEpisode("missing video", found)
        return Steps(length, values, tuple(footage), (FileInfo("data/", 0, ""),), absent, {})

    def _column(self, name: str, place: _Place) -> Array:
        if name == "instruction" and name not in self._arrays and self._own.instructions:
            numbers, texts = self._column(INSTRUCTION, place)[:, 0], self._own.instructions
            if not ((numbers >= 0) & (numbers < len(texts)) & (numbers == np.floor(numbers))).all():
                raise BadEpisode("unknown task", f"data/{INSTRUCTION} names a text that .zattrs does not list")
            return np.array([texts[int(number)] for number in numbers.tolist()], object)
        if name not in self._arrays:
            return np.full(place.stop - place.start, self._texts[name], object)
        array = self._arrays[name]
        if (width := math.prod(array.shape[1:])) > MAX_WIDTH:
            raise BadEpisode("vector too wide", f"{array.path} has {width:,} values a step; the limit is {MAX_WIDTH}")
        start, stop = place.position, place.position + 1
        if not name.startswith("meta/"):
            self._check_length(array)
            start, stop = place.start, place.stop
        values = array.read(start, stop).reshape(stop - start, width)
        values = texts_of(values) if array.is_text else values
        return np.broadcast_to(values, (place.stop - place.start, *values.shape[1:]))

    def frames(
        self, footage: Sequence[_Film | Clip | None], start: int, stop: int, threads: int
    ) -> Generator[Sequence["Picture | None"], None, None]:
        def stream(camera: int, film: _Film | Clip) -> Generator[Picture, None, None]:
            if isinstance(film, Clip):
                return readers.reader(camera, film.file, threads).frames(film, start, stop)
            array = self._arrays[film.camera.info.key]
            sizes = (array.chunk_steps, math.prod(array.shape[1:]) * array.dtype.itemsize)
            read = partial(array.read, listed=film.chunks)
            return film.camera.pictures(read, film.start + start, film.start + stop, *sizes, array.path)

        with contextlib.closing(VideoReaders(self.storage)) as readers:
            streams = (stream(camera, film) if film else None for camera, film in enumerate(footage))
            yield from side_by_side(streams, stop - start)

    def close(self) -> None:
        """Nothing stays open."""


def _encoded(name: str, array: ZarrArray) -> StillCamera | None:
    """A camera whose steps are image files in padded rows. No writer of those is known, nor its order of channels."""
    first = next(_sample(array), None) if len(array.shape) == 2 and array.dtype == np.uint8 else None
    if first is None or not is_image_file(first.tobytes()):
        return None
    camera = encoded_camera(name, name, first.tobytes())
    return camera.with_info(is_bgr=None)


def _sample(array: ZarrArray) -> Iterator[Array]:
    for step in np.unique(np.linspace(0, array.shape[0] - 1, 8, dtype=int)).tolist():
        with contextlib.suppress(BadEpisode):
            yield from array.read(step, step + 1)
