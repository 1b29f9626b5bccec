"""Writing and reading a CSV table that has one row for each episode.

`roboshard info --episodes` and `roboshard doctor --rank` print such a table. A user edits it in a spreadsheet, and
gives it back to `roboshard build --edits` or to the loader's `episode_weights`. So the reader accepts what spreadsheets
do to a file: another separator or letter case, a byte order mark, empty rows, and a title above the header.
"""

import csv
import io
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from roboshard.config import settings
from roboshard.errors import ConfigError, printable, quoted

MAX_BYTES = 64 << 20

# The columns that a build applies as edits.
EDITABLE = ("instruction", "start", "stop", "drop")
# The other columns that both commands print. They change nothing in a build.
DESCRIPTIVE = ("weight", "length", "split", "source", "source_episode", "note", "check")
# The columns that only `doctor --rank` prints. A build ignores them too.
MEASURES = ("score", "worst", "idle", "jerk", "relative_length", "distance", "near_duplicate_of")

_SEPARATORS = ",;\t|"
_ROWS_SEARCHED_FOR_HEADER = 50
_BYTE_ORDER_MARK = "\ufeff"

# Text that a spreadsheet would run as a formula. It is escaped with an apostrophe. Text that already has apostrophes
# before such a sign gets one more, so that taking one off always gives back the original.
_FORMULA = re.compile(r"'*[-=+@]")

Cell = str | int | float | None


@dataclass(frozen=True)
class TableRow:
    """One episode's row of a table that was read.

    Attributes:
        where: The file and the line, for messages.
        episode: The number in the column `episode`.
        cells: The text of each other cell that is not empty, by column name.
    """

    where: str
    episode: int
    cells: dict[str, str]


@dataclass(frozen=True)
class EpisodeTable:
    """A table that was read.

    Attributes:
        where: The file and the header's line, for messages.
        columns: The header's names, as `column_name` spells them.
        rows: One row for each episode, in the file's order.
    """

    where: str
    columns: tuple[str, ...]
    rows: list[TableRow]


class _HeaderPosition(NamedTuple):
    line: int  # counted from 1
    separator: str


def as_cell(text: str) -> str:
    """What a text becomes when it is printed in a table and read back."""
    return printable(text.replace("\r\n", "\n")).strip()


def column_name(cell: str) -> str:
    """A header cell in lower case with underscores. LeRobot's name `episode_index` becomes `episode`."""
    name = re.sub(r"[\s-]+", "_", cell.strip().lower())
    return "episode" if name == "episode_index" else name


def decimal(cell: str) -> str:
    """A number's text with a decimal point, where a spreadsheet wrote a comma, as in 0,5.

    In 1,000 the comma could also separate thousands. Such text is left as it is, so that parsing it fails.
    """
    is_ambiguous = re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell)
    return cell if is_ambiguous else cell.replace(",", ".")


def print_table(rows: Sequence[Mapping[str, Cell]]) -> None:
    """Print a table as CSV on standard output.

    Args:
        rows: Each row's cells, by column name. The first row must have every column.
    """
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({column: _escape_formula(value) for column, value in row.items()})
    text = buffer.getvalue()
    if not text.isascii() and not sys.stdout.isatty():
        # Without the mark, Excel reads the file in the machine's legacy code page, and garbles it on saving.
        text = _BYTE_ORDER_MARK + text
    sys.stdout.write(text)


def _escape_formula(value: Cell) -> Cell:
    if not isinstance(value, str):
        return value
    text = as_cell(value)
    return f"'{text}" if _FORMULA.match(text) else text


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def read_table(path: str | os.PathLike[str]) -> EpisodeTable:
    """Read a table of episodes.

    Args:
        path: A UTF-8 CSV file whose header has the column `episode` and at least one more.

    Raises:
        ConfigError: The file cannot be read, is too large, or is no such table. The message names the line.
    """
    text = _read_text(os.path.expanduser(path))
    try:
        return _parse_table(text, str(path))
    except ConfigError as error:
        raise ConfigError(f"{path}, {error}") from None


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


def _parse_table(text: str, path: str) -> EpisodeTable:
    header = _find_header(text)
    columns: list[str] = []
    rows: dict[int, TableRow] = {}
    for line, cells in _csv_rows(text, header.separator, strict=True):
        if line == header.line:
            columns = _parse_header(line, cells)
        elif line > header.line:
            row = _parse_row(path, line, columns, cells)
            earlier = rows.setdefault(row.episode, row)
            if earlier.cells != row.cells:
                raise ConfigError(f"line {line}: episode {row.episode} also has another row, in {earlier.where}.")
        elif _looks_like_an_episode(cells):  # as when a spreadsheet has sorted the header in among the rows
            raise ConfigError(f"line {line}: this row is above the header, which is in line {header.line}.")
    named_columns = tuple(column for column in columns if column)
    return EpisodeTable(f"{path}, line {header.line}", named_columns, list(rows.values()))


def _csv_rows(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield (first line, cells) for each row that is not empty. Broken CSV raises if `strict`, and else ends them."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ConfigError(f"line {line}: a quote is not closed, or a cell is too long ({error}).") from None


def _find_header(text: str) -> _HeaderPosition:
    """Try each separator. A title may have the word "episode" too, so the row with most known columns is taken."""
    known_columns: dict[_HeaderPosition, int] = {}
    for separator in _SEPARATORS:
        for line, cells in islice(_csv_rows(text, separator, strict=False), _ROWS_SEARCHED_FOR_HEADER):
            columns = {column_name(cell) for cell in cells if cell}
            if "episode" in columns and len(columns) > 1:
                known_columns[_HeaderPosition(line, separator)] = len(columns.intersection(EDITABLE + DESCRIPTIVE))
    if not known_columns:
        raise ConfigError("no row is a header. It needs the column `episode`, and at least one more.")
    candidates = sorted(known_columns)  # so that the earliest line wins a tie
    return max(candidates, key=lambda candidate: known_columns[candidate])


def _looks_like_an_episode(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return len(filled) > 1 and filled[0].isdecimal()


def _parse_header(line: int, cells: list[str]) -> list[str]:
    """The name of each column, which is "" where the header's cell is empty."""
    columns = [column_name(cell) for cell in cells]
    for position, column in enumerate(columns):
        if column and column in columns[:position]:
            raise ConfigError(f"line {line}: there are two columns {quoted(column)}.")
    return columns


def _parse_row(path: str, line: int, columns: list[str], cells: list[str]) -> TableRow:
    filled = {}
    for position, cell in enumerate(cells):
        if not cell:
            continue
        if position >= len(columns) or not columns[position]:
            raise ConfigError(f"line {line}: {quoted(cell)} is in no column. Put quotes around text with a separator.")
        filled[columns[position]] = _unescape_formula(cell)
    episode = settings.integer(0)(f"line {line}: the episode", filled.pop("episode", ""))
    return TableRow(f"{path}, line {line}", episode, filled)
