"""Finding an episode's rows in the data files."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.lerobot.places import Pointer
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

_LARGE = 64 << 20  # bytes of a table


class _Table:
    """Some columns of a file. Each becomes numbers once, which is far quicker than once for each episode."""

    def __init__(self, arrow: Any) -> None:
        self.arrow = arrow
        self.is_text = {field.name: is_text(field.type) for field in arrow.schema}
        self._numbers: dict[str, Array | None] = {}

    def numbers(self, name: str) -> Array | None:
        """None if any row is odd, since then each episode must be judged by itself."""
        if name not in self._numbers:
            self._numbers[name] = None
            with contextlib.suppress(BadEpisode):
                values = to_numbers(self.arrow[name], "")
                self._numbers[name] = None if np.isnan(values).any() else values
        return self._numbers[name]


@dataclass(frozen=True)
class Rows:
    file: FileInfo
    positions: range | tuple[int, ...]  # in the file, by frame
    table: _Table

    def __contains__(self, name: str) -> bool:
        return name in self.table.is_text

    def _arrow(self, name: str) -> Any:
        column, rows = self.table.arrow[name], self.positions
        return column.slice(rows.start, len(rows)) if isinstance(rows, range) else column.take(list(rows))

    @property
    def first_index(self) -> int:
        return int(self.numbers("frame_index")[0, 0]) if "frame_index" in self else 0

    def objects(self, name: str) -> list[Any]:
        return list(self._arrow(name).to_pylist())

    def numbers(self, name: str) -> Array:
        whole, rows = self.table.numbers(name), self.positions
        if whole is None:
            return to_numbers(self._arrow(name), f"{name} in {self.file.path}")
        return whole[rows.start : rows.stop] if isinstance(rows, range) else whole[list(rows)]

    def integers(self, name: str) -> Ints:
        return to_integers(self.numbers(name), f"{name} in {self.file.path}")

    def column(self, name: str) -> Array:
        return to_texts(self._arrow(name)) if self.table.is_text[name] else self.numbers(name)


def _by_episode(table: Any, file: FileInfo) -> dict[int, Ints]:
    if "episode_index" not in table.column_names:
        raise BadEpisode("missing column", f"{file.path} has no column 'episode_index'")
    where = f"episode_index in {file.path}"
    owners = to_integers(to_numbers(table["episode_index"], where), where)
    order = np.argsort(owners, kind="stable")
    numbers, starts = np.unique(owners[order], return_index=True)
    return dict(zip(numbers.tolist(), np.split(order, starts[1:]), strict=False))


class RowFinder:
    """Keeps the last file that it read, since neighbouring episodes share one."""

    def __init__(self, storage: Storage, shared: Sequence[Sequence[FileInfo]] | None) -> None:
        """`shared` lists the files to search when a pointer is stale, likeliest group first; None for version 2."""
        self._storage = storage
        self._shared = shared
        self._loaded: tuple[FileInfo, tuple[str, ...]] | None = None
        self._table: Any = None
        self._groups: dict[int, Ints] = {}
        self._holds: dict[FileInfo, set[int]] = {}

    def _load(self, file: FileInfo, columns: Sequence[str]) -> None:
        if self._loaded != (file, tuple(columns)):
            self._loaded = self._table = None
            with open_parquet(self._storage, file) as parquet:
                table = read_columns(parquet, ("episode_index", "frame_index", *columns), file)
            if table.nbytes > _LARGE:
                release_memory()
            self._table, self._groups = _Table(table), {} if self._shared is None else _by_episode(table, file)
            self._loaded = (file, tuple(columns))

    def episodes_in(self, file: FileInfo) -> set[int]:
        if file not in self._holds:
            try:
                with open_parquet(self._storage, file) as parquet:
                    self._holds[file] = set(_by_episode(read_columns(parquet, ["episode_index"], file), file))
            except BadEpisode:
                self._holds[file] = set()
        return self._holds[file]

    def _search(self, number: int, pointer: Pointer) -> FileInfo:
        for files in self._shared or ():
            matches = [file for file in files if number in self.episodes_in(file)]
            if len(matches) == 1:
                return matches[0]
            if matches:
                found = f"its rows are not in {pointer.path}, but in each of {', '.join(f.path for f in matches)}"
                raise BadEpisode("ambiguous rows", found)
        if pointer.file is None:
            raise BadEpisode("missing data file", f"{pointer.path} does not exist")
        raise BadEpisode("no rows", f"neither {pointer.path} nor any other data file has a row of it")

    def find(self, number: int, pointer: Pointer, columns: Sequence[str]) -> Rows:
        file = pointer.file
        if file:
            self._load(file, columns)
        if file is None or (self._shared is not None and number not in self._groups):
            file = self._search(number, pointer)
            self._load(file, columns)
        positions = np.arange(self._table.arrow.num_rows) if self._shared is None else self._groups[number]
        if not len(positions):
            raise BadEpisode("no rows", f"{file.path} is empty")
        rows = self._select(file, positions)
        if "frame_index" not in rows:
            return rows
        frames = rows.integers("frame_index")
        counted = max(0, frames.min()) + np.arange(len(positions))  # a trimmed episode may keep its numbers
        if (frames == counted).all():
            return rows
        order = np.argsort(frames)
        if (frames[order] != counted).any():
            found = f"frame_index in {file.path} does not count {counted[0]} to {counted[-1]}, each once"
            raise BadEpisode("missing or repeated rows", found)
        return self._select(file, positions[order])

    def _select(self, file: FileInfo, positions: Ints) -> Rows:
        listed = positions.tolist()
        run = range(listed[0], listed[0] + len(listed))
        return Rows(file, run if listed == list(run) else tuple(listed), self._table)
