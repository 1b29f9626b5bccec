"""Reads and writes the JSON files in a run's folder, such as `config.json`, `status.json` and `checkpoint.json`.

Each file holds one record: a dataclass whose field names are the file's keys, plus the key "format". A file of an
older format is migrated as it is read, and one of a newer format is refused.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from roboshard.atomic import new_file
from roboshard.errors import ConfigError

Record = TypeVar("Record")

FORMAT = 2  # It differs from format 1 only in how it names roboshard's modules: see `_migrate_from_format_1`.
MAX_BYTES = 16 << 20  # A larger file is refused unread.


@dataclass(frozen=True)
class RunRecord:
    """The content of `config.json`: what a run trains on, and with which settings."""

    refs: list[str]  # each dataset, as STORE@ID
    settings: dict[str, Any]  # every setting, with the defaults filled in
    command: Literal["train", "ppo"] = "train"  # the command that made the run
    resumed_from: str | None = None  # RUN@STEP, if this run branched off another run's checkpoint
    started: float | None = None  # when the run first started, in seconds since 1970; a resume keeps it


@dataclass(frozen=True)
class Status:
    """The content of `status.json`: whether a run is training, or else how it ended."""

    state: Literal["running", "finished", "stopped", "failed"]
    time: int = 0  # when the file was written, in seconds since 1970
    host: str | None = None  # the machine that trains, while the run is running
    pid: int | None = None  # the id of the training process, while the run is running
    step: int | None = None  # the step that was reached, once the run has ended
    error: str | None = None  # the exception's message, if the run failed
    error_type: str | None = None  # the name of that exception's class


@dataclass(frozen=True)
class _FormatHeader:
    """The one key that every record file has."""

    format: int


def record_text(record: object) -> str:
    """A dataclass or a dict as the JSON text of a record file."""
    return json.dumps({"format": FORMAT, **msgspec.to_builtins(record)}, indent=1) + "\n"


def write_record(path: Path, record: object) -> None:
    """Write a dataclass or a dict as a record file. A reader sees either the old file or the whole new one."""
    with new_file(path) as draft:
        draft.write_text(record_text(record))


def read_record(path: Path, record_type: type[Record]) -> Record:
    """Read a record file as the dataclass `record_type`. Raises ConfigError if it is missing, invalid or too new."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
        fields = json.loads(path.read_bytes())  # msgspec's parser would refuse NaN, and a path that is not UTF-8.
        file_format = msgspec.convert(fields, _FormatHeader).format
        if file_format == 1:
            fields = _migrate_from_format_1(fields)
        if file_format <= FORMAT:
            return msgspec.convert(fields, record_type)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        reason = getattr(error, "strerror", error)  # An OSError's whole text would repeat the path.
        raise ConfigError(f"{path} cannot be read: {reason}.") from None
    raise ConfigError(f"{path} has format {file_format}, and this roboshard reads up to {FORMAT}. Upgrade roboshard.")


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the valid rows of a `metrics.jsonl`, if it exists. A killed run may have left half of a line."""
    if not path.is_file():
        return
    with open(path, "rb") as lines:
        for line in lines:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row


def _migrate_from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Rewrite references to the module `train` as `roboshard.train`.

    The roboshard that wrote format 1 installed this package as `train`, which hid any other module of that name. So in
    format 1 the name always means this package, while in later formats it means a user's module.
    """
    migrated = dict(fields)
    for key, value in fields.items():
        if key in ("settings", "spec") and isinstance(value, dict):
            migrated[key] = _migrate_from_format_1(value)
        elif key in ("policy", "model", "env") and isinstance(value, str) and value.startswith(("train.", "train:")):
            migrated[key] = f"roboshard.{value}"
    return migrated
