"""A LeRobot dataset as a source."""

import contextlib
import hashlib
import logging
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from roboshard.format.manifest import Split
from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import (
    BLOCK,
    BadEpisode,
    Column,
    Description,
    Episode,
    Picture,
    SourceOptions,
    Steps,
)
from roboshard.pipeline.sources.cameras import StillCamera
from roboshard.pipeline.sources.lerobot import oddities
from roboshard.pipeline.sources.lerobot.cameras import Cameras
from roboshard.pipeline.sources.lerobot.footage import DepthClip, Footage, FootageReader, ImageRows, folder_digests
from roboshard.pipeline.sources.lerobot.info import read_info
from roboshard.pipeline.sources.lerobot.language import STYLES, TASK, Language, listed_tasks
from roboshard.pipeline.sources.lerobot.layout import INFO, Listing
from roboshard.pipeline.sources.lerobot.metadata import Record, read_episodes
from roboshard.pipeline.sources.lerobot.places import Pointer, locate
from roboshard.pipeline.sources.lerobot.rows import RowFinder, Rows
from roboshard.pipeline.sources.pairing import Clip, irregular_times
from roboshard.pipeline.sources.parquet import is_numeric, is_text, open_parquet, release_memory
from roboshard.store.storage import FileInfo, Storage

_HOUR = 3600

_log = logging.getLogger("roboshard")


@dataclass(frozen=True, slots=True)
class _Place:
    record: Record
    data: Pointer | BadEpisode
    cameras: dict[str, Pointer | BadEpisode | None]  # None where the pictures are in the parquet

    @property
    def data_path(self) -> str:
        return self.data.path if isinstance(self.data, Pointer) else ""


def _is_pointer(key: str) -> bool:
    return key.startswith(("videos/", "data/", "dataset_"))


def _conventional(columns: dict[str, Column], *usual: str) -> tuple[str, ...]:
    """The column with a usual name, or else all the parts that it was split into."""
    numeric = [name for name, column in columns.items() if not column.is_text]
    whole = [name for name in usual if name in numeric]
    parts = [name for name in numeric if name.startswith(tuple(f"{stem}{s}." for stem in usual for s in ("", "s")))]
    return tuple(whole[:1] or parts)


class LeRobotSource:
    _DRIVER_ONLY = ("_listing", "_records", "_data", "_survey", "_description")
    _CACHES = ("_rows", "_footage")

    def __init__(self, storage: Storage, listing: Listing) -> None:
        self.storage = storage
        self._options = SourceOptions()
        self._listing = listing
        info_file = listing.find(INFO)
        assert info_file
        self._info = info = read_info(storage, info_file)
        self._records = read_episodes(storage, listing, info.major)
        self._data = locate(info, listing, self._records)
        named = list(dict.fromkeys(p.file for p in self._data.values() if isinstance(p, Pointer) and p.file))
        unnamed = sorted(set(listing.below("data", ".parquet")).difference(named), key=lambda file: file.path)
        self._shared = (named, unnamed) if info.major == 3 else None
        self._image_folders = folder_digests(listing.files)
        self._loose_files = hashlib.sha256(repr(self._image_folders).encode()).hexdigest()

        schema = self._first_schema(named)
        self._column_names = info.columns.keys() | schema.keys()
        self._survey = Cameras(storage, info, listing, self._records)
        self._survey.examine(named, schema, self._footage)
        self._cameras = self._survey.found
        self._language = Language(storage, listing, info.major)
        self._description = self._describe(schema)
        self._text_fields = {name for name, column in self._description.columns.items() if column.is_text}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._DRIVER_ONLY + self._CACHES}

    def configure(self, options: SourceOptions) -> None:
        self._options = options

    def _first_schema(self, files: list[FileInfo]) -> dict[str, Any]:
        """The Arrow types of the columns that are really there, since info.json sometimes lists fewer."""
        for file in files[:8]:
            with contextlib.suppress(BadEpisode), open_parquet(self.storage, file) as parquet:
                return {field.name: field.type for field in parquet.schema_arrow}
        return {}

    def describe(self) -> Description:
        return self._description

    def _describe(self, schema: dict[str, Any]) -> Description:
        info = self._info
        columns = dict(info.columns)
        others = {name: f"has the dtype {dtype}" for name, dtype in info.others.items()}
        for name, kind in schema.items():
            if name in columns or name in self._cameras:
                continue
            if is_text(kind) or is_numeric(kind):
                columns[name] = Column(is_text(kind))
            else:
                others[name] = f"holds {str(kind)[:40]}, which is neither numbers nor text"
        others |= {name: "holds annotations in several styles" for name in STYLES if name in others}
        vectors = {name: column for name, column in columns.items() if name not in self._cameras}
        action = _conventional(vectors, "action", "actions")
        state = _conventional(vectors, "observation.state", "state")

        lists = []
        for record in self._records.values():
            for key, value in record.items():
                if key in columns or _is_pointer(key):
                    continue
                if isinstance(value, str | int | float | list):
                    columns[key] = Column(not isinstance(value, int | float))
                    lists += [key] if isinstance(value, list) else []
                elif value is not None:
                    others[key] = "is a field of the records that is neither numbers nor text"
        columns |= {TASK: Column(True), "length": Column(False)}
        return Description(
            f"lerobot {info.version}",
            info.fps,
            tuple(camera.info for camera in self._cameras.values()),
            columns,
            action,
            state,
            TASK,
            reward=next((name for name in ("next.reward", "reward") if name in schema), None),
            instructions=self._language.choices(columns, [key for key in lists if key != TASK], schema),
            others=others | self._language.problems,
            robot_type=info.robot_type,
        )

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        self._warn_of_orphans()
        located = self._survey.videos
        places = {number: _Place({}, fault, {}) for number, fault in self._without_records().items()}
        for number, record in self._records.items():
            own = {key: value for key, value in record.items() if not _is_pointer(key)}
            videos = {key: located[key][number] if key in located else None for key in cameras}
            places[number] = _Place(own, self._data[number], videos)
        numbers = sorted(places)
        held_out = self._info.held_out.mask(np.array(numbers))
        others: Split | None = "train" if held_out.any() else None
        splits: list[Split | None] = ["val" if is_held_out else others for is_held_out in held_out]
        return [
            Episode(number, str(number), number // BLOCK, places[number], split, places[number].data_path)
            for number, split in zip(numbers, splits, strict=True)
        ]

    def _without_records(self) -> dict[int, BadEpisode]:
        """Episodes that have rows and no record. They are left-overs unless info.json counts more than the records."""
        info, lengths = self._info, [record.get("length") for record in self._records.values()]
        listed = sum(length if isinstance(length, int) else math.inf for length in lengths)
        if info.total_episodes <= len(lengths) and info.total_frames <= listed:
            return {}
        own = {place.file for place in self._data.values() if isinstance(place, Pointer)} if info.major == 2 else set()
        return {
            number: BadEpisode(
                "no record", f"{file.path} has its rows and {INFO} counts them, but meta/ does not list it"
            )
            for file in self._listing.below("data", ".parquet")
            if file not in own
            for number in self._rows.episodes_in(file) - self._records.keys()
            if number >= 0
        }

    def _warn_of_orphans(self) -> None:
        named = {place.file for place in self._data.values() if isinstance(place, Pointer)}
        stored = self._listing.below("data", ".parquet") + self._survey.unreferenced
        if orphans := [file.path for file in stored if file not in named]:
            found = f"No episode's record names {len(orphans)} file(s), such as {orphans[0]}"
            _log.warning("%s; they are ignored.", found, extra={"kind": "unreferenced files"})

    def oddities(self) -> oddities.Remarks:
        yield from oddities.in_info(self.storage, self._listing, self._records)
        yield from oddities.in_records(self._records, self._info.fps)
        yield from oddities.in_files(self._listing)
        if self._language.tasks_file:
            yield from oddities.in_tasks(self.storage, self._language.tasks_file)
        if file := next((p.file for p in self._data.values() if isinstance(p, Pointer) and p.file), None):
            yield from oddities.in_columns(self.storage, file)

    @cached_property
    def _rows(self) -> RowFinder:
        return RowFinder(self.storage, self._shared)

    @cached_property
    def _footage(self) -> FootageReader:
        return FootageReader(self.storage, self._image_folders)

    def read(self, episode: Episode, columns: Sequence[str]) -> Steps:
        place: _Place = episode.place
        if isinstance(place.data, BadEpisode):
            raise place.data
        listed = place.record.get("length")
        if listed == 0:
            raise BadEpisode("no rows", "its record gives it a length of 0")
        lookups = self._language.lookups
        needed = (lookups[name].column if name in lookups else name for name in columns)
        rows = self._rows.find(episode.number, place.data, ("timestamp", "task_index", *needed))
        length = len(rows.positions)
        warnings = {}
        if listed is not None and listed not in (length, str(length)):
            raise BadEpisode("wrong length", f"{rows.file.path} has {length} rows of it, and its record says {listed}")
        if rows.file != place.data.file:
            warnings["stale data pointer"] = (
                f"its record names {place.data.path}, but its rows were found in {rows.file.path}"
            )
        stamps, fps = None, self._info.fps
        if any(place.cameras.values()) and "timestamp" in rows:
            stamps = irregular_times(rows.numbers("timestamp")[:, 0], fps)
        drift = 0.0
        if stamps is not None:
            origin = stamps[0] if stamps[0] > _HOUR else 0.0  # a clock that did not start with the episode
            drift = float(abs(stamps - origin - np.arange(length) / fps).max())
        if drift * fps >= 0.5:
            warnings["timestamp drift"] = (
                f"its timestamps are up to {drift:.2f} s away from frame / fps; "
                "rows and frames are paired by position where their counts agree"
            )
        values = {name: self._column(name, rows, place.record) for name in columns}
        footage, absent = self._find_footage(place, rows, stamps)
        extents, tasks = {"timestamp drift": drift}, listed_tasks(place.record)
        return Steps(length, values, footage, (rows.file,), absent, warnings, extents=extents, listed_tasks=tasks)

    def _column(self, name: str, rows: Rows, record: Record) -> Array:
        length = len(rows.positions)
        if name == TASK:
            return self._language.default(rows, record)
        if name in self._language.lookups:
            return self._language.look_up(self._language.lookups[name], rows, record, self._info.fps)
        if name in rows and name != "episode_index":
            return rows.column(name)
        value = length if name == "length" else record.get(name)
        if value is None and name in self._column_names:
            raise BadEpisode("missing column", f"{rows.file.path} has no column {name!r}")
        if value is None and name in self._text_fields:
            return np.full(length, "", object)
        if isinstance(value, int | float | None):
            return np.full((length, 1), np.nan if value is None else value)
        return np.full(length, "\n".join(map(str, value)) if isinstance(value, list) else str(value), object)

    def _find_footage(self, place: _Place, rows: Rows, stamps: Array | None) -> tuple[Footage, dict[str, BadEpisode]]:
        footage: list[Clip | DepthClip | ImageRows | None] = []
        absent = {}
        for key, video in place.cameras.items():
            camera = self._cameras[key]
            if isinstance(video, BadEpisode):
                raise video
            if isinstance(camera, StillCamera):
                scattered = rows.positions if isinstance(rows.positions, tuple) else None
                footage.append(ImageRows(rows.file, camera, rows.positions[0], scattered, self._loose_files))
            elif video and video.file:
                clip = self._clip(video.file, video, rows, stamps)
                footage.append(DepthClip(clip, camera.quantization) if camera.info.is_wide else clip)
            elif video:
                absent[key] = BadEpisode("missing video", f"{video.path} does not exist")
                footage.append(None)
        return tuple(footage), absent

    def _clip(self, file: FileInfo, video: Pointer, rows: Rows, stamps: Array | None) -> Clip:
        length, fps = len(rows.positions), self._info.fps
        if stamps is None and video.end is not None and (count := round((video.end - video.start) * fps)) < length:
            raise BadEpisode("missing frames", f"{video.path} has {count} frames for {length} rows", length - count)
        packed = None if stamps is None else stamps.tobytes()
        return Clip(file, video.start, video.end, length, fps, packed, self._options.spare_frames, rows.first_index)

    def frames(
        self, footage: Footage, start: int, stop: int, threads: int
    ) -> Generator[Sequence["Picture | None"], None, None]:
        return self._footage.frames(footage, start, stop, threads)

    def close(self) -> None:
        self._footage.close()
        for name in self._CACHES:
            vars(self).pop(name, None)
        release_memory()
