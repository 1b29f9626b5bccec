"""The JSON files of a run. Each has its format's number, and one of format 1 is migrated as it is read."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from roboshard.atomic import new_file
from roboshard.errors import ConfigError

Record = TypeVar("Record")

FORMAT = 2  # in format 1 the module `train` was ours; from 2 on it is a user's
MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class RunRecord:
    """config.json."""

    refs: list[str]  # STORE@ID
    settings: dict[str, Any]  # every flag, with the defaults filled in
    command: Literal["train", "ppo"] = "train"
    resumed_from: str | None = None  # RUN@STEP, for a branch
    started: float | None = None  # first, in seconds since 1970


@dataclass(frozen=True)
class Status:
    """status.json."""

    state: Literal["running", "finished", "stopped", "failed"]
    time: int = 0  # of this report, in seconds since 1970
    host: str | None = None  # while it runs
    pid: int | None = None
    step: int | None = None  # once it has ended
    error: str | None = None
    error_type: str | None = None  # the name of its class


def record_text(record: object) -> str:
    return json.dumps({"format": FORMAT, **msgspec.to_builtins(record)}, indent=1) + "\n"


def write_record(path: Path, record: object) -> None:
    with new_file(path) as draft:
        draft.write_text(record_text(record))


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Each whole line. A killed run may have left half of its last."""
    if path.is_file():
        with open(path, "rb") as lines:
            for line in lines:
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if isinstance(row, dict) and isinstance(row.get("step"), int):
                    yield row


def read_record(path: Path, kind: type[Record]) -> Record:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
        fields = json.loads(path.read_bytes())  # msgspec's own parser refuses NaN, and a path that is not UTF-8
        number = msgspec.convert(fields, _Numbered).format
        if number <= FORMAT:
            return msgspec.convert(_with_todays_modules(fields) if number == 1 else fields, kind)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None
    raise ConfigError(f"{path} has format {number}, and this roboshard reads up to {FORMAT}. Upgrade roboshard.")


@dataclass(frozen=True)
class _Numbered:
    format: int


def _with_todays_modules(fields: dict[str, Any]) -> dict[str, Any]:
    """Our package `train` hid any other of that name, so where format 1 names it, it means ours."""
    migrated = dict(fields)
    for key, value in fields.items():
        if key in ("settings", "spec") and isinstance(value, dict):
            migrated[key] = _with_todays_modules(value)
        elif key in ("policy", "model", "env") and isinstance(value, str) and value.startswith(("train.", "train:")):
            migrated[key] = f"roboshard.{value}"
    return migrated
