"""The `Source` for LeRobot datasets, which ties the other modules of this package together.

An episode has a *record* (its entry in meta/episodes), *rows* (one for each step, in a parquet file), and for each
video camera a *clip* (its part of a video). A field of the record can be read as a column that has the same value at
every step.
"""

import contextlib
import hashlib
import logging
import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from roboshard.format.manifest import Split
from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import (
    EPISODES_PER_BLOCK,
    BadEpisode,
    Column,
    Description,
    Episode,
    Picture,
    SourceOptions,
    Steps,
)
from roboshard.pipeline.sources.lerobot import oddities
from roboshard.pipeline.sources.lerobot.cameras import CameraFinder
from roboshard.pipeline.sources.lerobot.info import read_info
from roboshard.pipeline.sources.lerobot.language import LANGUAGE_STYLES, TASK, InstructionReader, listed_tasks
from roboshard.pipeline.sources.lerobot.layout import INFO, Listing
from roboshard.pipeline.sources.lerobot.metadata import Record, read_episodes
from roboshard.pipeline.sources.lerobot.pictures import (
    DepthClip,
    ImageRows,
    PictureReader,
    PictureReference,
    hash_image_folders,
)
from roboshard.pipeline.sources.lerobot.pointers import FilePointer, existing_files, find_pointers
from roboshard.pipeline.sources.lerobot.rows import EpisodeRows, RowFinder
from roboshard.pipeline.sources.pairing import Clip, irregular_times
from roboshard.pipeline.sources.parquet import is_numeric, is_text, open_parquet, release_memory
from roboshard.pipeline.sources.still_camera import StillCamera
from roboshard.store.storage import FileInfo, Storage

_WALL_CLOCK_SECONDS = 3600  # a first timestamp above this is from a clock that did not start with the episode
_MAX_SCHEMA_ATTEMPTS = 8  # data files that are tried, in case the first ones are damaged
# Fields of a record that begin so say where its rows and videos are. They are not offered as columns.
_POINTER_FIELDS = ("videos/", "data/", "dataset_")

_log = logging.getLogger("roboshard")


@dataclass(frozen=True, slots=True)
class _EpisodeFiles:
    """What `read` needs to find an episode, kept in `Episode.place`. A BadEpisode stands for unusable metadata."""

    record: Record
    data: FilePointer | BadEpisode
    videos: dict[str, FilePointer | BadEpisode | None]  # for each chosen camera; None if its pictures are in the rows


class LeRobotSource:
    """Reads a LeRobot dataset. See `Source` for what the methods do.

    Args:
        storage: Where the dataset is.
        listing: Its files, among which meta/info.json must be.

    Raises:
        SourceError: If the metadata is unusable.
    """

    # Neither group is pickled for workers. The first grows with the dataset, and the second is rebuilt on demand.
    _DRIVER_ONLY = ("_listing", "_records", "_data_pointers", "_camera_finder", "_description")
    _CACHES = ("_row_finder", "_picture_reader")

    def __init__(self, storage: Storage, listing: Listing) -> None:
        self.storage = storage
        self._options = SourceOptions()
        self._listing = listing
        info_file = listing.find(INFO)
        assert info_file
        self._info = read_info(storage, info_file)
        self._records = read_episodes(storage, listing, self._info.major)

        self._data_pointers = find_pointers(self._info, listing, self._records)
        data_files = existing_files(self._data_pointers)
        unreferenced = set(listing.below("data", ".parquet")).difference(data_files)
        # If a record names the wrong data file, the other records' files are searched before any left-overs.
        search_groups = (data_files, sorted(unreferenced, key=lambda file: file.path))
        self._search_groups = search_groups if self._info.major == 3 else None

        self._image_folder_hashes = hash_image_folders(listing.files)
        self._image_files_hash = hashlib.sha256(repr(self._image_folder_hashes).encode()).hexdigest()

        schema = self._first_schema(data_files)
        self._parquet_columns = self._info.columns.keys() | schema.keys()
        self._camera_finder = CameraFinder(storage, self._info, listing, self._records)
        self._cameras = self._camera_finder.find_cameras(data_files, schema, self._picture_reader)
        self._instructions = InstructionReader(storage, listing, self._info.major)
        self._description = self._make_description(schema)
        self._text_columns = {name for name, column in self._description.columns.items() if column.is_text}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._DRIVER_ONLY + self._CACHES}

    @cached_property
    def _row_finder(self) -> RowFinder:
        return RowFinder(self.storage, self._search_groups)

    @cached_property
    def _picture_reader(self) -> PictureReader:
        return PictureReader(self.storage, self._image_folder_hashes)

    def configure(self, options: SourceOptions) -> None:
        self._options = options

    def describe(self) -> Description:
        return self._description

    def _first_schema(self, files: list[FileInfo]) -> dict[str, Any]:
        """The Arrow type of each column that is really there, since info.json sometimes lists fewer."""
        for file in files[:_MAX_SCHEMA_ATTEMPTS]:
            with contextlib.suppress(BadEpisode), open_parquet(self.storage, file) as parquet:
                return {field.name: field.type for field in parquet.schema_arrow}
        return {}

    def _make_description(self, schema: dict[str, Any]) -> Description:
        """Gather the columns from info.json, then from the parquet `schema`, and then from the records' fields."""
        info = self._info
        columns = dict(info.columns)
        others = {name: f"has the dtype {dtype}" for name, dtype in info.others.items()}
        for name, arrow_type in schema.items():
            if name in columns or name in self._cameras:
                continue
            if is_text(arrow_type) or is_numeric(arrow_type):
                columns[name] = Column(is_text(arrow_type))
            else:
                others[name] = f"holds {str(arrow_type)[:40]}, which is neither numbers nor text"
        others |= {name: "holds annotations in several styles" for name in LANGUAGE_STYLES if name in others}
        vectors = [name for name, column in columns.items() if not column.is_text and name not in self._cameras]

        list_fields = []
        for record in self._records.values():
            for key, value in record.items():
                if key in columns or key.startswith(_POINTER_FIELDS) or value is None:
                    continue
                if isinstance(value, int | float):
                    columns[key] = Column(is_text=False)
                elif isinstance(value, str | list):
                    columns[key] = Column(is_text=True)
                    if isinstance(value, list) and key != TASK:
                        list_fields.append(key)
                else:
                    others[key] = "is a field of the records that is neither numbers nor text"
        columns |= {TASK: Column(is_text=True), "length": Column(is_text=False)}

        instructions = self._instructions.find_choices(columns, list_fields, schema)
        return Description(
            format=f"lerobot {info.version}",
            fps=info.fps,
            cameras=tuple(camera.info for camera in self._cameras.values()),
            columns=columns,
            action=_default_columns(vectors, ("action", "actions")),
            state=_default_columns(vectors, ("observation.state", "state")),
            instruction=TASK,
            reward=next((name for name in ("next.reward", "reward") if name in schema), None),
            instructions=instructions,
            others=others | self._instructions.problems,
            robot_type=info.robot_type,
        )

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        self._warn_of_unreferenced_files()
        video_pointers = self._camera_finder.video_pointers
        files_by_episode = {}
        for number, fault in self._episodes_without_records().items():
            files_by_episode[number] = _EpisodeFiles(record={}, data=fault, videos={})
        for number, record in self._records.items():
            fields = {key: value for key, value in record.items() if not key.startswith(_POINTER_FIELDS)}
            videos = {key: video_pointers[key][number] if key in video_pointers else None for key in cameras}
            files_by_episode[number] = _EpisodeFiles(fields, self._data_pointers[number], videos)

        numbers = sorted(files_by_episode)
        held_out = self._info.held_out.mask(np.array(numbers))
        # If the dataset holds no episode out, the build draws its own split.
        default_split: Split | None = "train" if held_out.any() else None
        episodes = []
        for number, is_held_out in zip(numbers, held_out, strict=True):
            files = files_by_episode[number]
            split: Split | None = "val" if is_held_out else default_split
            data_path = files.data.path if isinstance(files.data, FilePointer) else ""
            episodes.append(Episode(number, str(number), number // EPISODES_PER_BLOCK, files, split, data_path))
        return episodes

    def _episodes_without_records(self) -> dict[int, BadEpisode]:
        """Episodes that have rows but no record, if info.json counts them. If it does not, they are left-overs."""
        lengths = [record.get("length") for record in self._records.values()]
        recorded_rows = sum(length if isinstance(length, int) else math.inf for length in lengths)
        if self._info.total_episodes <= len(self._records) and self._info.total_frames <= recorded_rows:
            return {}
        # In version 2 a file that a record names holds that episode alone, so it need not be opened.
        accounted_for = set(existing_files(self._data_pointers)) if self._info.major == 2 else set()
        faults = {}
        for file in self._listing.below("data", ".parquet"):
            if file in accounted_for:
                continue
            for number in self._row_finder.episodes_in(file) - self._records.keys():
                if number >= 0:
                    detail = f"{file.path} has its rows and {INFO} counts them, but meta/ does not list it"
                    faults[number] = BadEpisode("no record", detail)
        return faults

    def _warn_of_unreferenced_files(self) -> None:
        referenced = set(existing_files(self._data_pointers))
        candidates = self._listing.below("data", ".parquet") + self._camera_finder.unreferenced_videos()
        paths = [file.path for file in candidates if file not in referenced]
        if paths:
            finding = f"No episode's record names {len(paths)} file(s), such as {paths[0]}"
            _log.warning("%s; they are ignored.", finding, extra={"kind": "unreferenced files"})

    def oddities(self) -> Iterator[oddities.Oddity]:
        """What is unusual but harmless in the metadata, which `roboshard doctor` prints as notes."""
        yield from oddities.in_info(self.storage, self._listing, self._records)
        yield from oddities.in_records(self._records, self._info.fps)
        yield from oddities.in_files(self._listing)
        if self._instructions.tasks_file:
            yield from oddities.in_tasks(self.storage, self._instructions.tasks_file)
        data_files = existing_files(self._data_pointers)
        if data_files:
            yield from oddities.in_columns(self.storage, data_files[0])

    def read(self, episode: Episode, columns: Sequence[str]) -> Steps:
        files: _EpisodeFiles = episode.place
        if isinstance(files.data, BadEpisode):
            raise files.data
        rows = self._find_rows(episode.number, files.data, files.record, columns)
        warnings = {}
        if rows.file != files.data.file:
            warnings["stale data pointer"] = (
                f"its record names {files.data.path}, but its rows were found in {rows.file.path}"
            )

        # Timestamps serve only to pair rows with a video's frames. They stay None if row i is simply at i / fps.
        fps = self._info.fps
        stamps = None
        if any(files.videos.values()) and "timestamp" in rows:
            stamps = irregular_times(rows.numbers("timestamp")[:, 0], fps)
        drift = 0.0 if stamps is None else _largest_drift(stamps, fps)
        if drift * fps >= 0.5:
            warnings["timestamp drift"] = (
                f"its timestamps are up to {drift:.2f} s away from frame / fps; "
                "rows and frames are paired by position where their counts agree"
            )

        values = {name: self._read_column(name, rows, files.record) for name in columns}
        references, absent = self._find_pictures(files, rows, stamps)
        return Steps(
            length=rows.length,
            columns=values,
            footage=tuple(references),
            files=(rows.file,),
            absent=absent,
            warnings=warnings,
            extents={"timestamp drift": drift},
            listed_tasks=listed_tasks(files.record),
        )

    def _find_rows(self, number: int, pointer: FilePointer, record: Record, columns: Sequence[str]) -> EpisodeRows:
        """An episode's rows, with all that is needed to make `columns`. Their count must agree with the record."""
        recorded_length = record.get("length")
        if recorded_length == 0:
            raise BadEpisode("no rows", "its record gives it a length of 0")
        lookups = self._instructions.lookups
        stored_columns = [lookups[name].column if name in lookups else name for name in columns]
        rows = self._row_finder.find(number, pointer, ("timestamp", "task_index", *stored_columns))
        if recorded_length not in (None, rows.length, str(rows.length)):
            detail = f"{rows.file.path} has {rows.length} rows of it, and its record says {recorded_length}"
            raise BadEpisode("wrong length", detail)
        return rows

    def _read_column(self, name: str, rows: EpisodeRows, record: Record) -> Array:
        if name == TASK:
            return self._instructions.read_default(rows, record)
        if name in self._instructions.lookups:
            return self._instructions.read_lookup(self._instructions.lookups[name], rows, record, self._info.fps)
        # In version 2, the rows' own episode_index may be out of date, so the record's is used.
        if name in rows and name != "episode_index":
            return rows.column(name)

        # What is left is a field of the record, which is repeated for every step.
        value = rows.length if name == "length" else record.get(name)
        if value is None:
            if name in self._parquet_columns:
                raise BadEpisode("missing column", f"{rows.file.path} has no column {name!r}")
            value = "" if name in self._text_columns else np.nan
        if isinstance(value, int | float):
            return np.full((rows.length, 1), value)
        text = "\n".join(map(str, value)) if isinstance(value, list) else str(value)
        return np.full(rows.length, text, object)

    def _find_pictures(
        self, files: _EpisodeFiles, rows: EpisodeRows, stamps: Array | None
    ) -> tuple[list[PictureReference | None], dict[str, BadEpisode]]:
        """A reference to each chosen camera's pictures, and by key an error for each whose video is missing."""
        references: list[PictureReference | None] = []
        absent = {}
        for key, video in files.videos.items():
            camera = self._cameras[key]
            if isinstance(video, BadEpisode):
                raise video
            if isinstance(camera, StillCamera):
                scattered = rows.positions if isinstance(rows.positions, tuple) else None
                references.append(ImageRows(rows.file, camera, rows.positions[0], scattered, self._image_files_hash))
            elif video and video.file:
                clip = self._make_clip(video.file, video, rows, stamps)
                references.append(DepthClip(clip, camera.quantization) if camera.info.is_wide else clip)
            elif video:
                absent[key] = BadEpisode("missing video", f"{video.path} does not exist")
                references.append(None)
        return references, absent

    def _make_clip(self, file: FileInfo, video: FilePointer, rows: EpisodeRows, stamps: Array | None) -> Clip:
        # A clip that the metadata already shows to be too short is refused here, without opening the video.
        if stamps is None and video.end is not None:
            frames = round((video.end - video.start) * self._info.fps)
            if frames < rows.length:
                detail = f"{video.path} has {frames} frames for {rows.length} rows"
                raise BadEpisode("missing frames", detail, rows.length - frames)
        return Clip(
            file=file,
            start=video.start,
            end=video.end,
            length=rows.length,
            fps=self._info.fps,
            stamps=None if stamps is None else stamps.tobytes(),
            spare_at=self._options.spare_frames,
            first_index=rows.first_index,
        )

    def frames(
        self, picture_refs: Sequence[PictureReference | None], start: int, stop: int, threads: int
    ) -> Generator[Sequence["Picture | None"], None, None]:
        return self._picture_reader.frames(picture_refs, start, stop, threads)

    def close(self) -> None:
        self._picture_reader.close()
        for name in self._CACHES:
            vars(self).pop(name, None)
        release_memory()


def _default_columns(available: list[str], usual_names: tuple[str, ...]) -> tuple[str, ...]:
    """The first of the usual names that is available, or else all its parts, such as action.arm and action.gripper."""
    for name in usual_names:
        if name in available:
            return (name,)
    singular = [f"{name}." for name in usual_names]
    plural = [f"{name}s." for name in usual_names]
    return tuple(name for name in available if name.startswith((*singular, *plural)))


def _largest_drift(stamps: Array, fps: float) -> float:
    """How many seconds the rows' timestamps are away from row / fps, at most."""
    origin = stamps[0] if stamps[0] > _WALL_CLOCK_SECONDS else 0.0
    return float(abs(stamps - origin - np.arange(len(stamps)) / fps).max())
