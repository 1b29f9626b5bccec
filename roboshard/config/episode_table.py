"""A table of episodes as CSV: printed by `info --episodes` and `doctor --rank`, and read back from a spreadsheet."""

import csv
import io
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from roboshard.config import settings
from roboshard.errors import ConfigError, printable, quoted

MAX_BYTES = 64 << 20
EDITABLE = ("instruction", "start", "stop", "drop")
# What the commands print beside those, and a build therefore passes over.
DESCRIPTIVE = ("weight", "length", "split", "source", "source_episode", "note", "check")
MEASURES = ("score", "worst", "idle", "jerk", "relative_length", "distance", "near_duplicate_of")

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50  # that may stand above the header
_FORMULA = re.compile(r"'*[-=+@]")  # a spreadsheet would run it. With the apostrophes, so that escaping can be undone

Cell = str | int | float | None


@dataclass(frozen=True)
class Row:
    where: str  # the file and the line
    episode: int
    cells: dict[str, str]  # by column, without those that are empty


@dataclass(frozen=True)
class EpisodeTable:
    where: str  # the file and the header's line
    columns: tuple[str, ...]
    rows: list[Row]


def as_cell(text: str) -> str:
    """A text as it comes back from a table."""
    return printable(text.replace("\r\n", "\n")).strip()


def _escaped(value: Cell) -> Cell:
    if not isinstance(value, str):
        return value
    text = as_cell(value)
    return f"'{text}" if _FORMULA.match(text) else text


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def print_table(rows: Sequence[Mapping[str, Cell]]) -> None:
    """To standard output. The first row has every column."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: _escaped(value) for column, value in row.items()} for row in rows)
    # Without the mark, Excel takes a file for the machine's old code page, and saves other letters back.
    mark = "" if text.getvalue().isascii() or sys.stdout.isatty() else "\ufeff"
    sys.stdout.write(mark + text.getvalue())


def column_name(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.strip().lower())
    return "episode" if name == "episode_index" else name


def decimal(cell: str) -> str:
    """With a point, where a spreadsheet wrote 0,5. In 1,000 the comma could mean either, and is left to be refused."""
    return cell if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell) else cell.replace(",", ".")


def _lines(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, and the line on which it begins."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ConfigError(f"line {line}: a quote is not closed, or a cell is too long ({error}).") from None


def _find_header(text: str) -> tuple[str, int]:
    """The separator, and the line. A title may have the word too, so the row with most known columns is taken."""
    found = []
    for separator in _SEPARATORS:
        for line, cells in islice(_lines(text, separator, strict=False), _TITLE_ROWS):
            columns = set(map(column_name, filter(None, cells)))
            if "episode" in columns and len(columns) > 1:
                found.append((-len(columns.intersection(EDITABLE + DESCRIPTIVE)), line, separator))
    if not found:
        raise ConfigError("no row is a header. It needs the column `episode`, and at least one more.")
    _, line, separator = min(found)
    return separator, line


def _read_text(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def read_table(path: str | os.PathLike[str]) -> EpisodeTable:
    """A row for each episode, from a file with any separator and letter case, empty rows and a title."""
    text = _read_text(os.path.expanduser(path))
    try:
        return _parse(text, str(path))
    except ConfigError as error:
        raise ConfigError(f"{path}, {error}") from None


def _parse(text: str, path: str) -> EpisodeTable:
    separator, header_line = _find_header(text)
    columns: list[str] = []
    rows: dict[int, Row] = {}
    for line, cells in _lines(text, separator, strict=True):
        if line == header_line:
            columns = _header(line, cells)
        elif line > header_line:
            row = _row(path, line, columns, cells)
            earlier = rows.setdefault(row.episode, row)
            if earlier.cells != row.cells:
                raise ConfigError(f"line {line}: episode {row.episode} also has another row, in {earlier.where}.")
        elif next(filter(None, cells)).isdecimal() and sum(map(bool, cells)) > 1:
            raise ConfigError(f"line {line}: this row is above the header, which is in line {header_line}.")
    return EpisodeTable(f"{path}, line {header_line}", tuple(filter(None, columns)), list(rows.values()))


def _header(line: int, cells: list[str]) -> list[str]:
    columns = list(map(column_name, cells))
    for place, column in enumerate(columns):
        if column and column in columns[:place]:
            raise ConfigError(f"line {line}: there are two columns {quoted(column)}.")
    return columns


def _row(path: str, line: int, columns: list[str], cells: list[str]) -> Row:
    filled = {}
    for place, cell in enumerate(cells):
        if cell and not (place < len(columns) and columns[place]):
            raise ConfigError(f"line {line}: {quoted(cell)} is in no column. Put quotes around text with a separator.")
        if cell:
            filled[columns[place]] = _unescaped(cell)
    episode = settings.integer(0)(f"line {line}: the episode", filled.pop("episode", ""))
    return Row(f"{path}, line {line}", episode, filled)
