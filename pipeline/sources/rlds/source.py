"""The `Source` for RLDS datasets.

Each episode is one *record* in a TFRecord or ArrayRecord file, with its numbers and its pictures under one checksum. So
`read` and `frames` each read the whole record. For large records there is also `skim`, which jumps over the pictures.

A field's *name* is its path below "steps/", as in "observation/image". Columns and cameras are known by those names.
"""

import contextlib
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from roboshard.errors import SourceError
from roboshard.format.manifest import Split
from roboshard.pipeline.sources.base import (
    HELD_OUT_NAME,
    MAX_EPISODES,
    BadEpisode,
    Column,
    Description,
    Episode,
    Picture,
    Skimmable,
    Steps,
)
from roboshard.pipeline.sources.json_files import read_object
from roboshard.pipeline.sources.rlds.cameras import find_camera, is_black_throughout, read_picture
from roboshard.pipeline.sources.rlds.example import Example
from roboshard.pipeline.sources.rlds.features import RecordField, read_fields
from roboshard.pipeline.sources.rlds.layout import FEATURES, INFO, check_info_matches_files, list_record_files
from roboshard.pipeline.sources.rlds.records import RECORD_FILES, ArrayRecordFile, TFRecordFile
from roboshard.pipeline.sources.rlds.skim import without_pictures
from roboshard.pipeline.sources.still_camera import StillCamera
from roboshard.store.storage import FileInfo, Storage

# The mean size of a file's records, in bytes, from which they are skimmed. A smaller record is downloaded whole sooner
# than the several requests of a skim are answered.
_WORTH_SKIMMING = 2 << 20
_SAMPLED_FILES = 3  # whose first records are read, if the schema does not tell whether a field is a camera
# The first of these that a dataset has as text is the default instruction.
_INSTRUCTIONS = ("language_instruction", "observation/natural_language_instruction", "natural_language_instruction")


@dataclass(frozen=True, slots=True)
class _EpisodeRecord:
    """What `read` needs to find an episode, kept in `Episode.place`."""

    path: str  # of its file, as dataset_info.json lists it
    file: FileInfo | None  # None if that file does not exist
    number: int  # of the record in the file
    records_in_file: int
    cameras: Sequence[str]  # the names of the chosen cameras


@dataclass(frozen=True, slots=True)
class _RldsPictures:
    """A reference to one camera's pictures in one episode."""

    file: FileInfo
    record: int  # its number in the file
    offset: int  # where the record is in the file
    camera: StillCamera
    steps: int  # how many pictures there must be


class RldsSource(Skimmable):
    """Reads an RLDS dataset. See `Source` and `Skimmable` for what the methods do.

    Args:
        storage: Where the dataset is.
        files: The storage's files.
        folder: The prefix of the dataset's own files, as `layout.find_dataset` returns it.

    Raises:
        SourceError: If features.json or dataset_info.json is unusable.
    """

    def __init__(self, storage: Storage, files: Sequence[FileInfo], folder: str) -> None:
        self.storage = storage
        self._files = {file.path.removeprefix(folder): file for file in files if file.path.startswith(folder)}
        self._info = read_object(storage, self._files[INFO])
        self._fields = read_fields(read_object(storage, self._files[FEATURES]))
        self._format = str(self._info.get("fileFormat") or "tfrecord")
        if self._format not in RECORD_FILES:
            raise SourceError(f"{INFO}: fileFormat is {self._format!r}; roboshard reads {' and '.join(RECORD_FILES)}.")
        self._last_file: TFRecordFile | ArrayRecordFile | None = None
        self._cameras: dict[str, StillCamera] = {}
        with contextlib.closing(self):
            for name, field in self._fields.items():
                camera = find_camera(name, field, self._sample_examples)
                if camera:
                    self._cameras[name] = camera

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_files": {}, "_info": {}, "_last_file": None}

    def _open_file(self, file: FileInfo) -> TFRecordFile | ArrayRecordFile:
        """The last file stays open, since neighbouring episodes share it."""
        if self._last_file is None or self._last_file.info != file:
            self.close()
            self._last_file = RECORD_FILES[self._format](self.storage, file)
        return self._last_file

    def _read_example(self, file: FileInfo, record: int, offset: int) -> Example:
        return Example(self._open_file(file).read(record, offset), f"record {record} of {file.path}")

    def _sample_examples(self) -> Iterator[Example]:
        """The first episode of a few files that are spread over the dataset."""
        listed = list_record_files(self._info, self._format)
        files = [self._files[each.path] for each in listed if each.records and each.path in self._files]
        stride = max(1, len(files) // _SAMPLED_FILES)
        for file in files[::stride][:_SAMPLED_FILES]:
            yield self._read_example(file, record=0, offset=self._open_file(file).locate(0))

    def describe(self) -> Description:
        columns = {"episode_index": Column(is_text=False), "length": Column(is_text=False)}
        others = {}
        for name, field in self._fields.items():
            if field.kind == "number" or (field.kind == "text" and name not in self._cameras):
                columns[name] = Column(is_text=field.kind == "text", width=field.width)
            elif name in columns or name in self._cameras:
                continue
            elif field.kind == "image":
                others[name] = "is one picture for the whole episode"
            else:
                others[name] = "is neither numbers nor text"
        numeric = [name for name, column in columns.items() if not column.is_text and name not in self._cameras]
        action_parts = tuple(name for name in numeric if name.startswith("action/"))
        return Description(
            format="rlds",
            fps=None,
            cameras=tuple(camera.info for camera in self._cameras.values()),
            columns=columns,
            action=("action",) if "action" in numeric else action_parts,
            state=("observation/state",) if "observation/state" in numeric else (),
            instruction=next((name for name in _INSTRUCTIONS if name in columns and columns[name].is_text), None),
            reward="reward" if "reward" in numeric else None,
            name=str(self._info.get("name", "")),
            needs_preset=True,
            others=others,
        )

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        """Episodes are numbered in the order of the files, with the training split first. Each file is a block."""
        listed_files = list_record_files(self._info, self._format)
        if not 0 < sum(listed.records for listed in listed_files) <= MAX_EPISODES:
            raise SourceError(f"{INFO} must list from 1 to {MAX_EPISODES:,} episodes.")
        check_info_matches_files([listed.path for listed in listed_files], self._files)
        has_validation = any(HELD_OUT_NAME.match(listed.split) for listed in listed_files)
        default_split: Split | None = "train" if has_validation else None
        episodes: list[Episode] = []
        for block, listed in enumerate(listed_files):
            split: Split | None = "val" if HELD_OUT_NAME.match(listed.split) else default_split
            split_label = re.sub(r"[^A-Za-z0-9_]", "_", listed.split)[:24]
            for number in range(listed.records):
                uid = f"{split_label}-{listed.number}-{number}"
                record = _EpisodeRecord(listed.path, self._files.get(listed.path), number, listed.records, cameras)
                episodes.append(Episode(len(episodes), uid, block, record, split))
        return episodes

    def read(self, episode: Episode, columns: Sequence[str]) -> Steps:
        record: _EpisodeRecord = episode.place
        if record.file is None:
            raise BadEpisode("missing data file", f"{record.path} does not exist")
        offset = self._open_file(record.file).locate(record.number)
        example = self._read_example(record.file, record.number, offset)
        return self._make_steps(episode, columns, example, skipped_cameras=())

    def skim(self, episode: Episode, columns: Sequence[str]) -> Steps | None:
        record: _EpisodeRecord = episode.place
        # Only image files can be skipped. Their sizes show that a camera is not all black, and a tensor's do not.
        encoded_cameras = [name for name in record.cameras if self._fields[name].kind != "number"]
        if record.file is None or not encoded_cameras or self._format != "tfrecord":
            return None
        if record.file.size < record.records_in_file * _WORTH_SKIMMING:
            return None
        file = self._open_file(record.file)
        assert isinstance(file, TFRecordFile)
        length, read_bytes = file.open_unverified(record.number)
        encoded_keys = {self._fields[name].key for name in encoded_cameras}
        unused_keys = {self._fields[name].key for name in self._cameras if name not in record.cameras}
        payload, left_out = without_pictures(length, read_bytes, encoded_keys, unused_keys)
        skipped_cameras = [name for name in encoded_cameras if self._fields[name].key in left_out]
        if not skipped_cameras:  # they may all be black, and then `frames` would never verify the record's checksum
            return None
        example = Example(payload, f"record {record.number} of {record.path}")
        return self._make_steps(episode, columns, example, skipped_cameras)

    def _make_steps(
        self, episode: Episode, columns: Sequence[str], example: Example, skipped_cameras: Sequence[str]
    ) -> Steps:
        """Take the columns from an example. It lacks the `skipped_cameras`, which are known not to be black."""
        record: _EpisodeRecord = episode.place
        assert record.file
        cameras_in_example = [name for name in record.cameras if name not in skipped_cameras]
        length = self._count_steps(example, (*columns, *cameras_in_example))
        constants = {"episode_index": episode.number, "length": length}
        values = {}
        for name in columns:
            column = example.column(self._fields[name]) if name in self._fields else np.full((1, 1), constants[name])
            values[name] = np.broadcast_to(column, (length, *column.shape[1:]))  # repeats an episode's single value

        warnings = {}
        file = self._open_file(record.file)
        is_last_listed = record.number == record.records_in_file - 1
        if is_last_listed and not file.ends_after(record.number):
            warnings["surplus"] = f"{record.path} goes on after the last record that {INFO} lists; the rest is ignored"
        black_cameras = [
            name
            for name in cameras_in_example
            if is_black_throughout(example, self._fields[name], self._cameras[name], length)
        ]
        if black_cameras:
            warnings["black camera"] = f"{', '.join(black_cameras)} is black throughout, so it is masked"

        offset = file.locate(record.number)
        references: list[_RldsPictures | None] = []
        for name in record.cameras:
            if name in black_cameras:
                references.append(None)
            else:
                references.append(_RldsPictures(record.file, record.number, offset, self._cameras[name], length))
        return Steps(
            length=length,
            columns=values,
            footage=tuple(references),
            files=(record.file,),
            absent={},
            warnings=warnings,
            ends_without_action=self._final_step_is_flagged_last(example),
            is_skimmed=bool(skipped_cameras),
        )

    def _count_steps(self, example: Example, names: Sequence[str]) -> int:
        """An episode's length, on which the fields with these names must agree."""
        fields = [self._fields[name] for name in names if name in self._fields]
        if not any(field.per_step for field in fields):  # then any readable field of the steps tells the length
            fields += [field for field in self._fields.values() if field.per_step and field.kind != "other"][:1]
        counts = [example.count_steps(field) for field in fields]
        length = max((count for field, count in zip(fields, counts, strict=True) if field.per_step), default=0)
        if not length:
            raise BadEpisode("no rows", f"{example.where} has no steps")
        for field in fields:
            _check_length(example, field, length)
        return length

    def _final_step_is_flagged_last(self, example: Example) -> bool:
        """Whether the final step has `is_last` set. RLDS leaves the action of such a step undefined."""
        field = self._fields.get("is_last")
        with contextlib.suppress(BadEpisode, IndexError):
            return bool(field and field.kind == "number" and example.column(field)[-1].any())
        return False

    def frames(
        self, picture_refs: Sequence[_RldsPictures | None], start: int, stop: int, threads: int
    ) -> Generator[Sequence["Picture | None"], None, None]:
        present = [reference for reference in picture_refs if reference]
        if not present:
            yield from [[None] * len(picture_refs)] * (stop - start)
            return
        example = self._read_example(present[0].file, present[0].record, present[0].offset)
        for reference in present:  # if the episode was skimmed, its pictures have not been counted yet
            _check_length(example, self._fields[reference.camera.info.key], reference.steps)
        cameras = [reference.camera if reference else None for reference in picture_refs]
        for step in range(start, stop):
            yield [
                read_picture(example, self._fields[camera.info.key], camera, step) if camera else None
                for camera in cameras
            ]

    def close(self) -> None:
        if self._last_file:
            self._last_file.close()
            self._last_file = None


def _check_length(example: Example, field: RecordField, length: int) -> None:
    count = example.count_steps(field)
    expected = length if field.per_step else 1
    if count != expected:
        raise BadEpisode("wrong length", f"{field.key} in {example.where} has {count} of {length} steps")
