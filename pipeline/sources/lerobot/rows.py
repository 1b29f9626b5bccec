"""Finding an episode's rows in the data files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.sources.base import BadEpisode
from pipeline.sources.lerobot.places import Pointer
from pipeline.sources.parquet import open_parquet, read_columns, to_integers
from roboshard.chunking import Ints
from roboshard.storage import FileInfo, Storage


@dataclass(frozen=True)
class Rows:
    file: FileInfo
    positions: range | tuple[int, ...]  # in the file, by frame
    table: Any


def _by_episode(table: Any, file: FileInfo) -> dict[int, Ints]:
    if "episode_index" not in table.column_names:
        raise BadEpisode("missing column", f"{file.path} has no column 'episode_index'")
    owners = to_integers(table["episode_index"], f"episode_index in {file.path}")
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
                self._table = read_columns(parquet, ("episode_index", "frame_index", *columns), file).combine_chunks()
            self._groups = {} if self._shared is None else _by_episode(self._table, file)
            self._loaded = (file, tuple(columns))

    def _episodes_in(self, file: FileInfo) -> set[int]:
        if file not in self._holds:
            try:
                with open_parquet(self._storage, file) as parquet:
                    self._holds[file] = set(_by_episode(read_columns(parquet, ["episode_index"], file), file))
            except BadEpisode:
                self._holds[file] = set()
        return self._holds[file]

    def _search(self, number: int, pointer: Pointer) -> FileInfo:
        for files in self._shared or ():
            matches = [file for file in files if number in self._episodes_in(file)]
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
        positions = np.arange(self._table.num_rows) if self._shared is None else self._groups[number]
        if not len(positions):
            raise BadEpisode("no rows", f"{file.path} is empty")
        rows = self._select(file, positions)
        if "frame_index" not in rows.table.column_names:
            return rows
        frames = to_integers(rows.table["frame_index"], f"frame_index in {file.path}")
        order = np.argsort(frames)
        if (frames[order] != np.arange(len(frames))).any():
            found = f"frame_index in {file.path} does not count 0 to {len(frames) - 1}, each once"
            raise BadEpisode("missing or repeated rows", found)
        return rows if (frames == frames[order]).all() else self._select(file, positions[order])

    def _select(self, file: FileInfo, positions: Ints) -> Rows:
        first, count = int(positions[0]), len(positions)
        if (np.diff(positions) == 1).all():
            return Rows(file, range(first, first + count), self._table.slice(first, count))
        return Rows(file, tuple(positions.tolist()), self._table.take(positions))
