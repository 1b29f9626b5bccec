"""An RLDS dataset as a source."""

import contextlib
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from roboshard.errors import SourceError
from roboshard.format.manifest import Split
from roboshard.pipeline.sources.base import (
    HELD_OUT,
    MAX_EPISODES,
    BadEpisode,
    Column,
    Description,
    Episode,
    Picture,
    Skimmable,
    Steps,
)
from roboshard.pipeline.sources.cameras import StillCamera
from roboshard.pipeline.sources.json_files import read_object, whole_number
from roboshard.pipeline.sources.rlds.cameras import find_camera, is_stand_in, read_picture
from roboshard.pipeline.sources.rlds.example import Example
from roboshard.pipeline.sources.rlds.features import Field, read_fields
from roboshard.pipeline.sources.rlds.records import RECORD_FILES, ArrayRecordFile, TFRecordFile
from roboshard.pipeline.sources.rlds.skim import without_pictures
from roboshard.store.storage import FileInfo, Storage

INFO, FEATURES = "dataset_info.json", "features.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_NUMBERED = re.compile(r"(.+)-\d+-of-\d+")
_WORTH_SKIMMING = 2 << 20  # bytes of a record. A smaller one is downloaded sooner than a skim's requests are answered
_INSTRUCTIONS = ("language_instruction", "observation/natural_language_instruction", "natural_language_instruction")


@dataclass(frozen=True, slots=True)
class _Place:
    path: str
    file: FileInfo | None
    record: int
    records: int  # in the file
    cameras: Sequence[str]


@dataclass(frozen=True, slots=True)
class Pictures:
    """One camera's field in one record."""

    file: FileInfo
    record: int
    offset: int
    camera: StillCamera
    steps: int


def find_dataset(files: Sequence[FileInfo]) -> str | None:
    """The folder with the dataset, as a prefix: the source's own, or its newest version's."""
    paths = {file.path for file in files}
    folders = [path.removesuffix(INFO) for path in paths if path.rpartition("/")[2] == INFO]
    folders = [folder for folder in folders if folder + FEATURES in paths]
    if "" in folders or len(folders) == 1:
        return min(folders)
    if folders and all(re.fullmatch(r"\d+(\.\d+)*/", folder) for folder in folders):
        return max(folders, key=lambda folder: list(map(int, folder[:-1].split("."))))
    if folders:
        raise SourceError(
            f"There are several RLDS datasets here: {', '.join(sorted(folders)[:10])}. Give one's folder."
        )
    return None


def _check_length(example: Example, field: Field, length: int) -> None:
    count = example.count(field)
    if count != (length if field.per_step else 1):
        raise BadEpisode("wrong length", f"{field.key} in {example.where} has {count} of {length} steps")


class RldsSource(Skimmable):
    def __init__(self, storage: Storage, files: Sequence[FileInfo], folder: str) -> None:
        self.storage = storage
        self._files = {file.path.removeprefix(folder): file for file in files if file.path.startswith(folder)}
        self._info = read_object(storage, self._files[INFO])
        self._fields = read_fields(read_object(storage, self._files[FEATURES]))
        self._format = str(self._info.get("fileFormat") or "tfrecord")
        if self._format not in RECORD_FILES:
            raise SourceError(f"{INFO}: fileFormat is {self._format!r}; roboshard reads {' and '.join(RECORD_FILES)}.")
        self._open: TFRecordFile | ArrayRecordFile | None = None
        with contextlib.closing(self):
            found = {name: find_camera(name, field, self._first_records) for name, field in self._fields.items()}
        self._cameras = {name: camera for name, camera in found.items() if camera}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_files": {}, "_info": {}, "_open": None}

    def describe(self) -> Description:
        columns = {"episode_index": Column(False), "length": Column(False)} | {
            name: Column(field.kind == "text", width=field.width)
            for name, field in self._fields.items()
            if field.kind == "number" or (field.kind == "text" and name not in self._cameras)
        }
        others = {
            name: "is one picture for the whole episode" if field.kind == "image" else "is neither numbers nor text"
            for name, field in self._fields.items()
            if name not in columns and name not in self._cameras
        }
        numeric = [name for name, column in columns.items() if not column.is_text and name not in self._cameras]
        action = ["action"] if "action" in numeric else [name for name in numeric if name.startswith("action/")]
        state = [name for name in numeric if name == "observation/state"]
        instruction = next((name for name in _INSTRUCTIONS if name in columns and columns[name].is_text), None)
        reward = "reward" if "reward" in numeric else None
        name = str(self._info.get("name", ""))
        cameras = tuple(camera.info for camera in self._cameras.values())
        usual = (tuple(action), tuple(state), instruction, reward)
        return Description("rlds", None, cameras, columns, *usual, name, needs_preset=True, others=others)

    def _first_records(self) -> Iterator[Example]:
        """One of each of a few files."""
        files = [self._files[path] for _, _, path, count in self._shards() if count and path in self._files]
        for file in files[:: max(1, len(files) // 3)][:3]:
            yield self._example(file, 0, self._records(file).locate(0))

    def _shards(self) -> Iterator[tuple[str, int, str, int]]:
        """Each file's split, number, path and records, training first. Folders often hold other files too."""
        splits = self._info.get("splits")
        if not isinstance(splits, list) or not all(
            isinstance(s, dict) and isinstance(s.get("shardLengths", []), list) for s in splits
        ):
            raise SourceError(f"{INFO} must list the splits, each with its shardLengths.")
        for split in sorted(splits, key=lambda split: split.get("name") != "train"):
            name, lengths = str(split.get("name")), split.get("shardLengths", [])
            for number, length in enumerate(lengths):
                place, count = f"{number:05d}", f"{len(lengths):05d}"
                values = {"DATASET": self._info.get("name"), "SPLIT": name, "FILEFORMAT": self._format}
                values |= {"SHARD_INDEX": place, "NUM_SHARDS": count, "SHARD_X_OF_Y": f"{place}-of-{count}"}
                path = str(split.get("filepathTemplate") or _TEMPLATE)
                for placeholder, value in values.items():
                    path = path.replace(f"{{{placeholder}}}", str(value))
                yield name, number, path, whole_number({"a shard's length": length}, "a shard's length", INFO)

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        shards = list(self._shards())
        if not 0 < sum(count for *_, count in shards) <= MAX_EPISODES:
            raise SourceError(f"{INFO} must list from 1 to {MAX_EPISODES:,} episodes.")
        self._check_shard_count([path for _, _, path, _ in shards])
        has_validation = any(HELD_OUT.match(name) for name, *_ in shards)
        episodes: list[Episode] = []
        for block, (name, number, path, count) in enumerate(shards):
            split: Split | None = "val" if HELD_OUT.match(name) else "train" if has_validation else None
            label = re.sub(r"[^A-Za-z0-9_]", "_", name)[:24]
            for record in range(count):
                place = _Place(path, self._files.get(path), record, count, cameras)
                episodes.append(Episode(len(episodes), f"{label}-{number}-{record}", block, place, split))
        return episodes

    def _check_shard_count(self, listed: list[str]) -> None:
        """A list that was written for other files says nothing about these."""
        unlisted = sorted(self._files.keys() - set(listed))
        others = {match[1]: path for path in reversed(unlisted) if (match := _NUMBERED.fullmatch(path))}
        for stem, paths in groupby(listed, lambda path: (match := _NUMBERED.fullmatch(path)) and match[1]):
            expected = list(paths)
            if stem in others and self._files.keys().isdisjoint(expected):
                found = f"{INFO} lists {len(expected)} file(s) such as {expected[0]}, but those here are named"
                raise SourceError(f"{found} like {others[stem]}. Fetch the {INFO} that was written with them.")

    def _records(self, file: FileInfo) -> TFRecordFile | ArrayRecordFile:
        if self._open is None or self._open.info != file:
            self.close()
            self._open = RECORD_FILES[self._format](self.storage, file)
        return self._open

    def _example(self, file: FileInfo, record: int, offset: int) -> Example:
        return Example(self._records(file).read(record, offset), f"record {record} of {file.path}")

    def read(self, episode: Episode, columns: Sequence[str]) -> Steps:
        place: _Place = episode.place
        if place.file is None:
            raise BadEpisode("missing data file", f"{place.path} does not exist")
        offset = self._records(place.file).locate(place.record)
        return self._steps(episode, columns, self._example(place.file, place.record, offset), skipped=())

    def skim(self, episode: Episode, columns: Sequence[str]) -> Steps | None:
        place: _Place = episode.place
        # A camera of plain numbers shows that it is not black only when it is read.
        encoded = [key for key in place.cameras if self._fields[key].kind != "number"]
        if place.file is None or not encoded or self._format != "tfrecord":
            return None
        if place.file.size < place.records * _WORTH_SKIMMING:
            return None
        records = self._records(place.file)
        assert isinstance(records, TFRecordFile)
        unused = [key for key in self._cameras if key not in place.cameras]
        length, read = records.unchecked(place.record)
        payload, left_out = without_pictures(length, read, self._stored_keys(encoded), self._stored_keys(unused))
        skipped = [key for key in encoded if self._fields[key].key in left_out]
        if not skipped:  # then the record might never be read whole
            return None
        return self._steps(episode, columns, Example(payload, f"record {place.record} of {place.path}"), skipped)

    def _stored_keys(self, names: Sequence[str]) -> set[str]:
        return {self._fields[name].key for name in names}

    def _steps(self, episode: Episode, columns: Sequence[str], example: Example, skipped: Sequence[str]) -> Steps:
        """`skipped` names the cameras that the example lacks, which are known not to be black."""
        place: _Place = episode.place
        assert place.file
        present = [key for key in place.cameras if key not in skipped]
        used = [self._fields[name] for name in (*columns, *present) if name in self._fields]
        if not any(field.per_step for field in used):  # then any other field tells the length
            used += [field for field in self._fields.values() if field.per_step and field.kind != "other"][:1]
        counts = [example.count(field) for field in used]
        length = max((count for field, count in zip(used, counts, strict=True) if field.per_step), default=0)
        if not length:
            raise BadEpisode("no rows", f"{example.where} has no steps")
        for field in used:
            _check_length(example, field, length)
        own = {"episode_index": episode.number, "length": length}
        values = {n: example.column(self._fields[n]) if n in self._fields else np.full((1, 1), own[n]) for n in columns}
        values = {name: np.broadcast_to(column, (length, *column.shape[1:])) for name, column in values.items()}
        warnings = {}
        if place.record == place.records - 1 and not self._records(place.file).ends_after(place.record):
            warnings["surplus"] = f"{place.path} goes on after the last record that {INFO} lists; the rest is ignored"
        black = [key for key in present if is_stand_in(example, self._fields[key], self._cameras[key], length)]
        if black:
            warnings["black camera"] = f"{', '.join(black)} is black throughout, so it is masked"
        offset = self._records(place.file).locate(place.record)
        footage = tuple(
            None if key in black else Pictures(place.file, place.record, offset, self._cameras[key], length)
            for key in place.cameras
        )
        steps = Steps(length, values, footage, (place.file,), {}, warnings)
        return replace(steps, ends_without_action=self._is_last(example), is_skimmed=bool(skipped))

    def _is_last(self, example: Example) -> bool:
        """Whether the final step is flagged as an episode's last, whose action RLDS leaves undefined."""
        field = self._fields.get("is_last")
        with contextlib.suppress(BadEpisode, IndexError):
            return bool(field and field.kind == "number" and example.column(field)[-1].any())
        return False

    def frames(
        self, footage: Sequence[Pictures | None], start: int, stop: int, threads: int
    ) -> Generator[Sequence["Picture | None"], None, None]:
        if not (first := next(filter(None, footage), None)):
            yield from [[None] * len(footage)] * (stop - start)
            return
        example = self._example(first.file, first.record, first.offset)
        for pictures in filter(None, footage):  # a skim has not counted them
            _check_length(example, self._fields[pictures.camera.info.key], pictures.steps)
        cameras = [pictures and pictures.camera for pictures in footage]
        for step in range(start, stop):
            yield [read_picture(example, self._fields[c.info.key], c, step) if c else None for c in cameras]

    def close(self) -> None:
        if self._open:
            self._open.close()
            self._open = None
