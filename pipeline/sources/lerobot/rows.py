"""Finds an episode's rows (one for each step) in a LeRobot dataset's parquet files, and reads their columns.

In version 2 an episode has a file of its own. In version 3 episodes share files, and rows are found by their
`episode_index`, because the row offsets in the metadata are often wrong.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.lerobot.pointers import FilePointer
from roboshard.pipeline.sources.parquet import (
    is_text,
    open_parquet,
    read_columns,
    release_memory,
    to_integers,
    to_numbers,
    to_texts,
)
from roboshard.store.storage import FileInfo, Storage
from roboshard.transforms.chunking import Ints

_LARGE_TABLE_BYTES = 64 << 20  # after reading more than this, it is worth releasing the decoder's memory


class _LoadedTable:
    """Some columns of one file. Each is converted to NumPy once, which is far faster than once for each episode."""

    def __init__(self, arrow: Any) -> None:
        self.arrow = arrow
        self.is_text = {field.name: is_text(field.type) for field in arrow.schema}
        self._numbers: dict[str, Array | None] = {}

    def numbers(self, name: str) -> Array | None:
        """A whole column as (rows, width). None if any row is malformed or NaN, so that each episode is read alone."""
        if name not in self._numbers:
            self._numbers[name] = None
            with contextlib.suppress(BadEpisode):
                values = to_numbers(self.arrow[name], where="")
                self._numbers[name] = None if np.isnan(values).any() else values
        return self._numbers[name]


@dataclass(frozen=True)
class EpisodeRows:
    """One episode's rows in a data file. `name in rows` tells whether a column was read.

    Attributes:
        file: The parquet file.
        positions: Each step's row number in the file. It is a range if the rows are consecutive.
        table: The columns that were read, for the whole file.
    """

    file: FileInfo
    positions: range | tuple[int, ...]
    table: _LoadedTable

    def __contains__(self, name: str) -> bool:
        return name in self.table.is_text

    @property
    def length(self) -> int:
        return len(self.positions)

    @property
    def first_index(self) -> int:
        """The first row's `frame_index`, which is above 0 if earlier rows were removed and the rest not renumbered."""
        return int(self.numbers("frame_index")[0, 0]) if "frame_index" in self else 0

    def is_text(self, name: str) -> bool:
        return self.table.is_text[name]

    def objects(self, name: str) -> list[Any]:
        """A column as one Python object for each step."""
        return list(self._arrow_column(name).to_pylist())

    def numbers(self, name: str) -> Array:
        """A column as (steps, width)."""
        whole_file = self.table.numbers(name)
        if whole_file is None:
            return to_numbers(self._arrow_column(name), f"{name} in {self.file.path}")
        if isinstance(self.positions, range):
            return whole_file[self.positions.start : self.positions.stop]
        return whole_file[list(self.positions)]

    def integers(self, name: str) -> Ints:
        """A column as (steps,) of int64."""
        return to_integers(self.numbers(name), f"{name} in {self.file.path}")

    def column(self, name: str) -> Array:
        """A column as (steps,) of str if it holds text, and otherwise as (steps, width)."""
        return to_texts(self._arrow_column(name)) if self.is_text(name) else self.numbers(name)

    def _arrow_column(self, name: str) -> Any:
        column = self.table.arrow[name]
        if isinstance(self.positions, range):
            return column.slice(self.positions.start, self.length)
        return column.take(list(self.positions))


def _rows_by_episode(table: Any, file: FileInfo) -> dict[int, Ints]:
    """For each episode number in an Arrow table, the numbers of its rows."""
    if "episode_index" not in table.column_names:
        raise BadEpisode("missing column", f"{file.path} has no column 'episode_index'")
    where = f"episode_index in {file.path}"
    episode_of_row = to_integers(to_numbers(table["episode_index"], where), where)
    order = np.argsort(episode_of_row, kind="stable")
    episodes, starts = np.unique(episode_of_row[order], return_index=True)
    return dict(zip(episodes.tolist(), np.split(order, starts[1:]), strict=False))


class RowFinder:
    """Finds episodes' rows. It keeps the last file's columns in memory, since neighbouring episodes share a file.

    Args:
        storage: Where the dataset is.
        search_groups: The data files to search if an episode is not in the one that its metadata names. A group is
            searched only if those before it lack the episode. None for version 2, where a file is one episode.
    """

    def __init__(self, storage: Storage, search_groups: Sequence[Sequence[FileInfo]] | None) -> None:
        self._storage = storage
        self._files_are_shared = search_groups is not None
        self._search_groups = search_groups or ()
        self._loaded: tuple[FileInfo, tuple[str, ...]] | None = None  # the file and the columns that are in `_table`
        self._table: Any = None
        self._rows_by_episode: dict[int, Ints] = {}  # in `_table`, if files are shared
        self._episodes_by_file: dict[FileInfo, set[int]] = {}

    def find(self, number: int, pointer: FilePointer, columns: Sequence[str]) -> EpisodeRows:
        """Find an episode's rows, in the order of their `frame_index`.

        Args:
            number: The episode's number.
            pointer: The data file that its metadata names.
            columns: The columns to read. Those that the file does not have are left out.

        Raises:
            BadEpisode: If the file is missing or damaged, or the rows are missing, repeated or in several files.
        """
        file = pointer.file
        if file:
            self._load(file, columns)
        if file is None or (self._files_are_shared and number not in self._rows_by_episode):
            file = self._search(number, pointer)
            self._load(file, columns)
        positions = self._rows_by_episode[number] if self._files_are_shared else np.arange(self._table.arrow.num_rows)
        if not len(positions):
            raise BadEpisode("no rows", f"{file.path} is empty")

        rows = self._select(file, positions)
        if "frame_index" not in rows:
            return rows
        frame_indices = rows.integers("frame_index")
        # An episode whose start was trimmed may keep its numbers, so they need not begin at 0.
        expected = max(0, frame_indices.min()) + np.arange(len(positions))
        if (frame_indices == expected).all():
            return rows
        order = np.argsort(frame_indices)
        if (frame_indices[order] != expected).any():
            detail = f"frame_index in {file.path} does not count {expected[0]} to {expected[-1]}, each once"
            raise BadEpisode("missing or repeated rows", detail)
        return self._select(file, positions[order])

    def episodes_in(self, file: FileInfo) -> set[int]:
        """The numbers of the episodes that have rows in a data file. A damaged file has none."""
        if file not in self._episodes_by_file:
            try:
                with open_parquet(self._storage, file) as parquet:
                    table = read_columns(parquet, ["episode_index"], file)
                    self._episodes_by_file[file] = set(_rows_by_episode(table, file))
            except BadEpisode:
                self._episodes_by_file[file] = set()
        return self._episodes_by_file[file]

    def _load(self, file: FileInfo, columns: Sequence[str]) -> None:
        if self._loaded == (file, tuple(columns)):
            return
        # The old table is dropped first, so that two are never in memory together.
        self._loaded = None
        self._table = None
        with open_parquet(self._storage, file) as parquet:
            table = read_columns(parquet, ("episode_index", "frame_index", *columns), file)
        if table.nbytes > _LARGE_TABLE_BYTES:
            release_memory()
        self._rows_by_episode = _rows_by_episode(table, file) if self._files_are_shared else {}
        self._table = _LoadedTable(table)
        self._loaded = (file, tuple(columns))

    def _search(self, number: int, pointer: FilePointer) -> FileInfo:
        """The one other data file that has an episode's rows."""
        for files in self._search_groups:
            matches = [file for file in files if number in self.episodes_in(file)]
            if len(matches) == 1:
                return matches[0]
            if matches:
                paths = ", ".join(file.path for file in matches)
                raise BadEpisode("ambiguous rows", f"its rows are not in {pointer.path}, but in each of {paths}")
        if pointer.file is None:
            raise BadEpisode("missing data file", f"{pointer.path} does not exist")
        raise BadEpisode("no rows", f"neither {pointer.path} nor any other data file has a row of it")

    def _select(self, file: FileInfo, positions: Ints) -> EpisodeRows:
        rows = positions.tolist()
        consecutive = range(rows[0], rows[0] + len(rows))
        return EpisodeRows(file, consecutive if rows == list(consecutive) else tuple(rows), self._table)
