"""Parsing --edits: a user's corrections to single episodes, from a CSV table or from a list in a recipe file.

An edit replaces an episode's instruction, cuts its start or its end, or drops it. `gather/editing.py` applies them.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from roboshard.config import settings
from roboshard.config.episode_table import DESCRIPTIVE, EDITABLE, MEASURES, read_table
from roboshard.errors import ConfigError, quoted, suggest
from roboshard.format.sample import MAX_INSTRUCTION

_TICK_MARKS = ("x", "y", "drop")  # what people write in the column `drop` to mean yes


@dataclass(frozen=True)
class Edit:
    """The corrections to one episode. A field that is None changes nothing.

    Attributes:
        episode: The episode's number in the version that is built.
        instruction: The text that replaces the instruction of every step.
        start: The first frame to keep, by its number in the recording.
        stop: The first frame to cut off at the end, by its number in the recording.
        drop: Whether to leave the episode out.
        check: A short hash of the episode for which the table's row was printed. It shows if the row has come to
            name another episode.
        where: The line or the entry that the edit comes from, for error messages.
    """

    episode: int
    instruction: str | None = None
    start: int | None = None
    stop: int | None = None
    drop: bool = False
    check: str | None = field(default=None, compare=False)
    where: str = field(default="", compare=False)

    def record(self) -> dict[str, Any]:
        """Return the edit as a manifest and a recipe file store it, without the fields that change nothing."""
        values = {key: getattr(self, key) for key in ("episode", *EDITABLE)}
        return {key: value for key, value in values.items() if value is not None and value is not False}

    def error(self, problem: str) -> ConfigError:
        """Make an error that says where this edit was written."""
        return ConfigError(f"{self.where}: {problem}")


def parse_edits(name: str, value: Any) -> dict[int, Edit]:
    """Parse the value of the setting `edits`.

    Args:
        name: The setting's name, for error messages.
        value: The path of a CSV file, or a list of mappings such as `{"episode": 3, "stop": 120}`.

    Returns:
        The edits, by episode number.

    Raises:
        ConfigError: A column is unknown, a value is invalid, or an episode has two edits.
    """
    if isinstance(value, str | os.PathLike):
        table = read_table(settings.text(name, value))
        _check_columns(table.where, table.columns)
        return {row.episode: _parse_edit(row.where, row.episode, row.cells) for row in table.rows}
    if not isinstance(value, list | tuple) or not all(isinstance(entry, Mapping) for entry in value):
        raise ConfigError(f"{name} must be a CSV file, or a list of `episode: N` with changes, not {quoted(value)}.")
    edits: dict[int, Edit] = {}
    for position, entry in enumerate(value, 1):
        where = f"{name}, entry {position}"
        _check_columns(where, tuple(entry))
        episode = settings.integer(0)(f"{where}: the episode", entry.get("episode"))
        if episode in edits:
            raise ConfigError(f"{where}: episode {episode} also has {edits[episode].where}.")
        cells = {key: cell for key, cell in entry.items() if cell is not None}
        edits[episode] = _parse_edit(where, episode, cells)
    return edits


def _check_columns(where: str, columns: tuple[str, ...]) -> None:
    """Allow every column that `info --episodes` or `doctor --rank` prints, so that their tables can be given back."""
    for column in columns:
        if column not in ("episode", *EDITABLE, *DESCRIPTIVE, *MEASURES):
            choices = suggest(str(column), ("episode", *EDITABLE, "note"))
            raise ConfigError(f"{where}: there can be no column {quoted(column)}. {choices}")


def _parse_frame_number(where: str, cells: Mapping[str, Any], key: str) -> int | None:
    if key not in cells:
        return None
    return settings.integer(0)(f"{where}: {key}", cells[key])


def _parse_edit(where: str, episode: int, cells: Mapping[str, Any]) -> Edit:
    start = _parse_frame_number(where, cells, "start")
    stop = _parse_frame_number(where, cells, "stop")
    drop = str(cells.get("drop", False)).lower()
    if drop in _TICK_MARKS or settings.boolean(f"{where}: drop", drop):
        return Edit(episode, drop=True, check=cells.get("check"), where=where)
    if stop is not None and stop <= (start or 0):
        raise ConfigError(f"{where}: no step is left from {start or 0} to {stop}. To drop the episode, set drop.")
    instruction = str(cells.get("instruction", "")).strip() or None
    if instruction and len(instruction) > MAX_INSTRUCTION:
        raise ConfigError(f"{where}: the instruction is longer than the limit of {MAX_INSTRUCTION:,} characters.")
    return Edit(episode, instruction, start, stop, check=cells.get("check"), where=where)
