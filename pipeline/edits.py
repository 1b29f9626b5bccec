"""Corrections to episodes, as a recipe has them: from a table, or from a list in a recipe file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from roboshard.config import settings
from roboshard.config.episode_table import DESCRIPTIVE, EDITABLE, MEASURES, read_table
from roboshard.errors import ConfigError, quoted, suggest
from roboshard.format.sample import MAX_INSTRUCTION

_TICKS = ("x", "y", "drop")  # that people put for yes


@dataclass(frozen=True)
class Edit:
    """`start` and `stop` are the recording's frame numbers; `stop` is the first to be cut. None changes nothing."""

    episode: int
    instruction: str | None = None
    start: int | None = None
    stop: int | None = None
    drop: bool = False
    check: str | None = field(default=None, compare=False)  # of the episode that the row was printed for
    where: str = field(default="", compare=False)

    def record(self) -> dict[str, Any]:
        """As a manifest and a recipe file have it."""
        given = {key: getattr(self, key) for key in ("episode", *EDITABLE)}
        return {key: value for key, value in given.items() if value is not None and value is not False}

    def refusal(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.where}: {problem}")


def parse_edits(name: str, value: Any) -> dict[int, Edit]:
    """By episode, from a table's path or from a list of mappings."""
    if isinstance(value, str | os.PathLike):
        table = read_table(settings.text(name, value))
        _check_columns(table.where, table.columns)
        return {row.episode: _edit(row.where, row.episode, row.cells) for row in table.rows}
    if not isinstance(value, list | tuple) or not all(isinstance(entry, Mapping) for entry in value):
        raise ConfigError(f"{name} must be a CSV file, or a list of `episode: N` with changes, not {quoted(value)}.")
    edits: dict[int, Edit] = {}
    for place, entry in enumerate(value, 1):
        where = f"{name}, entry {place}"
        _check_columns(where, tuple(entry))
        episode = settings.integer(0)(f"{where}: the episode", entry.get("episode"))
        if episode in edits:
            raise ConfigError(f"{where}: episode {episode} also has {edits[episode].where}.")
        edits[episode] = _edit(where, episode, {key: cell for key, cell in entry.items() if cell is not None})
    return edits


def _check_columns(where: str, columns: tuple[str, ...]) -> None:
    for column in columns:
        if column not in ("episode", *EDITABLE, *DESCRIPTIVE, *MEASURES):
            choices = suggest(str(column), ("episode", *EDITABLE, "note"))
            raise ConfigError(f"{where}: there can be no column {quoted(column)}. {choices}")


def _edit(where: str, episode: int, cells: Mapping[str, Any]) -> Edit:
    start, stop = (
        settings.integer(0)(f"{where}: {key}", cells[key]) if key in cells else None for key in ("start", "stop")
    )
    drop = str(cells.get("drop", False)).lower()
    if drop in _TICKS or settings.boolean(f"{where}: drop", drop):
        return Edit(episode, drop=True, check=cells.get("check"), where=where)
    if stop is not None and stop <= (start or 0):
        raise ConfigError(f"{where}: no step is left from {start or 0} to {stop}. To drop the episode, set drop.")
    instruction = str(cells.get("instruction", "")).strip() or None
    if instruction and len(instruction) > MAX_INSTRUCTION:
        raise ConfigError(f"{where}: the instruction is longer than the limit of {MAX_INSTRUCTION:,} characters.")
    return Edit(episode, instruction, start, stop, check=cells.get("check"), where=where)
