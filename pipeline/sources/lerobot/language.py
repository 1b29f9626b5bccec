"""Turns the ways in which a LeRobot dataset stores instructions into a column with one text for each row (step).

There are three:

- A column of task numbers, such as `task_index`, whose texts are listed in meta/tasks or meta/subtasks.
- A field of the episode's record (its entry in meta/episodes) that lists its tasks.
- A *language column*, in which each row has a list of annotations. Each annotation has a `style` such as "subtask", a
  `content`, and perhaps a `timestamp` and a `role`.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from roboshard.errors import SourceError
from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import BadEpisode, Column
from roboshard.pipeline.sources.json_files import read_object
from roboshard.pipeline.sources.lerobot.layout import Listing
from roboshard.pipeline.sources.lerobot.metadata import Record, find_tasks_file, read_tasks
from roboshard.pipeline.sources.lerobot.rows import EpisodeRows
from roboshard.pipeline.sources.parquet import to_integers
from roboshard.store.storage import Storage

TASK = "task"  # the name of the default instruction's column, and of the list in meta/ that it is looked up in
# The styles that each language column can hold. A persistent annotation applies from its timestamp on, and an event
# only to its own row.
LANGUAGE_STYLES = {
    "language_persistent": ("subtask", "plan", "memory", "motion", "task_aug"),
    "language_events": ("interjection", "vqa", "trace"),
}

_SUBTASK = "subtask"
_ONLY_ITEM = "only"
_MODALITY = "meta/modality.json"  # in which GR00T's datasets name their annotations
_NEVER_TASK_NUMBERS = ("index", "frame_index", "episode_index", "timestamp", "length")
_TIME_TOLERANCE = 0.01  # of a row's duration, since timestamps are rounded to float32


@dataclass(frozen=True)
class TextLookup:
    """How to make a column of text from a column that holds something else.

    Attributes:
        column: A column of the rows, or a field of the episode's record.
        method: "task" or "subtask" to look its numbers up in that list in meta/; "only" to take the only text of a
            record's list; or, for a language column, the style to take.
    """

    column: str
    method: str

    @property
    def name(self) -> str:
        """The name by which `LeRobotSource.read` is asked for the resulting column."""
        return f"{self.column}:{self.method}"


def listed_tasks(record: Record) -> tuple[str, ...]:
    """The tasks that an episode's record lists."""
    listed = record.get("tasks") or record.get(TASK) or []
    if not isinstance(listed, list):
        listed = [listed]
    return tuple(text for text in listed if isinstance(text, str))


class InstructionReader:
    """Finds the instructions that a dataset offers, and reads them for an episode.

    Args:
        storage: Where the dataset is.
        listing: Its files.
        major: The major version of its format.

    Attributes:
        tasks_file: The list of tasks in meta/, if there is one.
        lookups: The text columns that can be made, by `TextLookup.name`. `find_choices` fills it.
        problems: For each optional metadata file that cannot be read, why not. `find_choices` fills it.
    """

    def __init__(self, storage: Storage, listing: Listing, major: int) -> None:
        self._storage = storage
        self._list_files = {kind: find_tasks_file(listing, major, kind) for kind in (TASK, _SUBTASK)}
        self._modality_file = listing.find(_MODALITY)
        self.tasks_file = self._list_files[TASK]
        self.lookups: dict[str, TextLookup] = {}
        self.problems: dict[str, str] = {}

    def find_choices(
        self, columns: dict[str, Column], list_fields: Collection[str], parquet_columns: Collection[str]
    ) -> dict[str, str]:
        """Find what `--instruction` can name besides the plain text columns.

        Args:
            columns: All the dataset's columns, including the fields of its records.
            list_fields: The fields of the records that hold lists.
            parquet_columns: The columns that the parquet files really have.

        Returns:
            For each such name, the column to ask `LeRobotSource.read` for. This is `Description.instructions`.
        """
        lookups = {name: TextLookup(name, _ONLY_ITEM) for name in list_fields}
        for name, column in columns.items():
            kind = _SUBTASK if name == "subtask_index" and self._list_files[_SUBTASK] else TASK
            is_one_number = not column.is_text and column.width in (None, 1)
            if is_one_number and name not in _NEVER_TASK_NUMBERS and self._list_files[kind]:
                lookups[name] = TextLookup(name, kind)
        for name, styles in LANGUAGE_STYLES.items():
            if name in parquet_columns:
                lookups |= {f"{name}.{style}": TextLookup(name, style) for style in styles}
        subtask = lookups.get("subtask_index") or lookups.get("language_persistent.subtask")
        if subtask and _SUBTASK not in columns:
            lookups[_SUBTASK] = subtask
        self.lookups = {lookup.name: lookup for lookup in lookups.values()}

        choices = {name: lookup.name for name, lookup in lookups.items()} | {"task_index": TASK}
        for alias, name in self._groot_aliases().items():
            if name in choices or (name in columns and columns[name].is_text):
                target = choices.get(name, name)
                choices[alias] = target
                choices[f"annotation.{alias}"] = target
        return choices

    def _groot_aliases(self) -> dict[str, str]:
        """The annotations that meta/modality.json names, each with the column that holds it."""
        if not self._modality_file:
            return {}
        try:
            annotations = read_object(self._storage, self._modality_file).get("annotation")
        except SourceError as error:
            self.problems[_MODALITY] = str(error).removeprefix(_MODALITY).strip(" .")
            return {}
        if not isinstance(annotations, dict):
            return {}
        return {
            alias: str(entry.get("original_key") or f"annotation.{alias}")
            for alias, entry in annotations.items()
            if isinstance(entry, dict)
        }

    def read_default(self, rows: EpisodeRows, record: Record) -> Array:
        """The default instruction as (rows,) of str: by `task_index`, else a `task` column, else the record's one task.

        Raises:
            BadEpisode: If a task number is not listed, or only the record tells and it lists several tasks.
        """
        if "task_index" in rows and self.tasks_file:
            return self._texts_of_numbers(rows.integers("task_index"), TASK, rows.file.path)
        if TASK in rows and rows.is_text(TASK):
            return rows.column(TASK)
        lacking = "its rows have no task_index" if self.tasks_file else "meta/ has no tasks file"
        return _repeat_only_text(record.get("tasks") or record.get(TASK), rows.length, f"tasks, and {lacking}")

    def read_lookup(self, lookup: TextLookup, rows: EpisodeRows, record: Record, fps: float) -> Array:
        """The text column that a lookup makes for an episode, as (rows,) of str.

        Raises:
            BadEpisode: If the episode lacks the column, or its values give no text.
        """
        column = lookup.column
        where = f"{column} in {rows.file.path}"
        if lookup.method == _ONLY_ITEM:
            return _repeat_only_text(record.get(column), rows.length, f"texts under {column}, where one is needed")
        if column not in rows and not isinstance(record.get(column), int | float):
            raise BadEpisode("missing column", f"{rows.file.path} has no column {column!r}")
        if column in LANGUAGE_STYLES:
            times = rows.numbers("timestamp")[:, 0] if "timestamp" in rows else np.arange(rows.length) / fps
            texts = []
            for annotations, time in zip(rows.objects(column), times.tolist(), strict=True):
                texts.append(_latest_annotation(annotations, lookup.method, time + _TIME_TOLERANCE / fps, where))
            return np.array(texts, object)
        if column in rows:
            return self._texts_of_numbers(rows.integers(column), lookup.method, where)
        # The record has one task number for the whole episode.
        numbers = to_integers(np.full((rows.length, 1), float(record[column])), where)
        return self._texts_of_numbers(numbers, TASK, where)

    def _texts_of_numbers(self, numbers: Array, kind: str, where: str) -> Array:
        """Look each number up in the list of tasks or of subtasks, as `kind` says."""
        file = self._list_files[kind]
        assert file
        texts = read_tasks(self._storage, file, kind)
        if kind == _SUBTASK:
            texts = texts | {-1: ""}  # -1 marks a step between two subtasks
        row_numbers = numbers.tolist()
        unknown = [number for number in set(row_numbers) if number not in texts]
        if unknown:
            raise BadEpisode("unknown task", f"{where} uses {kind} {min(unknown)}, which {file.path} does not list")
        return np.array([texts[number] for number in row_numbers], object)


def _repeat_only_text(value: Any, length: int, complaint: str) -> Array:
    """Repeat for every row the one text that a record's field holds or lists, or "" if it has none.

    If it lists several, the error reads "its record lists 3 ", followed by `complaint`.
    """
    if value is None:
        value = []
    texts = set(map(str, value)) if isinstance(value, list) else {str(value)}
    if len(texts) > 1:
        raise BadEpisode("unknown task", f"its record lists {len(texts)} {complaint}")
    return np.full(length, texts.pop() if texts else "", object)


def _latest_annotation(annotations: Any, style: str, time: float, where: str) -> str:
    """The text of the latest annotation of a style that has begun by `time`, or "". In a tie, the user's wins."""

    def start_time(annotation: Any) -> Any:
        return annotation.get("timestamp") or 0

    try:
        begun = [each for each in annotations or () if each["style"] == style and start_time(each) <= time]
        if not begun:
            return ""
        latest = max(begun, key=lambda each: (start_time(each), each.get("role") == "user"))
        return str(latest.get("content") or "")
    except (KeyError, TypeError, AttributeError):
        raise BadEpisode("wrong column type", f"{where} does not hold rows with a style and a content") from None
