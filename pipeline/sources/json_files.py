"""Reads a dataset's JSON and JSON Lines metadata, within size limits. Any fault is a SourceError naming the file."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from roboshard.errors import SourceError
from roboshard.pipeline.sources.files import LFS_POINTER_START
from roboshard.store.storage import FileInfo, Storage

MAX_INFO_BYTES = 16 << 20  # of a file that is one JSON object, such as info.json
MAX_METADATA_BYTES = 1 << 30  # of a list of episodes or tasks


def check_file_size(file: FileInfo, limit: int = MAX_METADATA_BYTES) -> None:
    if file.size > limit:
        raise SourceError(f"{file.path} has {file.size:,} bytes, and the limit is {limit:,}.")


def _read_text(storage: Storage, file: FileInfo, limit: int) -> str:
    check_file_size(file, limit)
    data = storage.read_unchanged(file, limit)
    if data.startswith(LFS_POINTER_START):
        raise SourceError(f"{file.path} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise SourceError(f"{file.path} is not UTF-8 text: {error}. Save it as UTF-8.") from None


def _parse_object(text: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{where} is not valid JSON: {error}.") from None
    if not isinstance(record, dict):
        raise SourceError(f"{where} must hold a JSON object.")
    return record


def read_object(storage: Storage, file: FileInfo) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    return _parse_object(_read_text(storage, file, MAX_INFO_BYTES), file.path)


def json_lines(storage: Storage, file: FileInfo) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (where, object) for each line that is not blank. `where` names the file and the line, for messages."""
    lines = io.StringIO(_read_text(storage, file, MAX_METADATA_BYTES), newline=None)
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"{file.path}, line {number}"
            yield where, _parse_object(line, where)


def whole_number(record: dict[str, Any], key: str, where: str) -> int:
    """Return `record[key]` as an int of 0 or more. Writers also store such numbers as 3.0 or "3".

    Raises:
        SourceError: If the value is missing or is anything else. The message begins with `where`.
    """
    value = record.get(key)
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,15}\s*", value):
        return int(value)
    # Above 2**53 a float cannot hold every whole number.
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**53 and value % 1 == 0:
        return int(value)
    raise SourceError(f"{where}: {key} is {value!r}, where a whole number is needed.")
