"""Finds what is unusual in a LeRobot dataset's metadata, for `roboshard doctor` to print as notes.

A build reads all of these correctly, but other readers may not. A *record* is an episode's entry in meta/episodes.
"""

import contextlib
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, TypeGuard

import pyarrow as pa

from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.json_files import read_object
from roboshard.pipeline.sources.lerobot.layout import INFO, Listing
from roboshard.pipeline.sources.lerobot.metadata import Record, read_tasks
from roboshard.pipeline.sources.parquet import open_parquet
from roboshard.store.storage import FileInfo, Storage

# LeRobot's own reader refuses a frame that is 0.1 ms off its time, which offsets rounded to float32 reach some 20
# minutes into a file. A tenth of that is noted.
_MAX_OFFSET_ERROR_SECONDS = 1e-5


class Oddity(NamedTuple):
    """One finding: a short fixed phrase for its kind, and a message."""

    kind: str
    detail: str


def _is_number(value: Any) -> TypeGuard[float]:
    """False also for NaN, infinity and absurdly large values."""
    return isinstance(value, int | float) and abs(value) < 1e15


def in_info(storage: Storage, listing: Listing, records: dict[int, Record]) -> Iterator[Oddity]:
    """Totals and splits in info.json that disagree with the records, and pictures declared as (3, H, W)."""
    file = listing.find(INFO)
    assert file
    info = read_object(storage, file)

    totals = {"total_episodes": len(records)}
    lengths = [record.get("length") for record in records.values()]
    if all(map(_is_number, lengths)):
        totals["total_frames"] = sum(length or 0 for length in lengths)
    for key, total in totals.items():
        if info.get(key, total) != total:
            detail = f"{INFO} gives {key} as {info[key]!r}, and the episodes' records come to {total:,}"
            yield Oddity("stale totals", detail)

    # As a string the splits read {'train': '0:50'}, so this finds the end of each range.
    split_ends = [int(end) for end in re.findall(r":(\d{1,15})'", str(info.get("splits")))]
    if split_ends and max(split_ends) not in (len(records), max(records) + 1):
        detail = f"{INFO} has splits up to episode {max(split_ends):,}, of {len(records):,}; only val and test are used"
        yield Oddity("stale splits", detail)

    for key, feature in info["features"].items():
        shape = feature.get("shape")
        is_picture = feature.get("dtype") in ("video", "image")
        if is_picture and isinstance(shape, list) and shape[:1] == [3] and shape[2:] != [3]:
            yield Oddity("channels first", f"{key} is declared as {shape}; the pictures' own size is used")


def in_records(records: dict[int, Record], fps: float) -> Iterator[Oddity]:
    """Row offsets that start again from 0, and the first video offset that is not at the time of a frame."""
    first_rows = [record.get("dataset_from_index") for record in records.values()]
    neighbours = pairwise(row for row in first_rows if _is_number(row))
    if any(later < earlier or later == earlier == 0 for earlier, later in neighbours):
        detail = "dataset_from_index does not count on through the dataset; rows are found by episode"
        yield Oddity("restarting index", detail)

    for number, record in records.items():
        for key, time in record.items():
            if not key.endswith("/from_timestamp") or not _is_number(time):
                continue
            error = abs(time - round(time * fps) / fps)
            if error > _MAX_OFFSET_ERROR_SECONDS:
                detail = f"{key} is {error * 1e3:.2g} ms off the frames' grid, first in episode {number}"
                yield Oddity("rounded offsets", detail)
                return


def in_tasks(storage: Storage, file: FileInfo) -> Iterator[Oddity]:
    """A list of tasks that is not numbered 0, 1, 2 and so on, or whose column of texts has no name."""
    numbers = list(read_tasks(storage, file))
    if numbers != list(range(len(numbers))):
        detail = f"the rows of {file.path} are out of order or have gaps; tasks are found by number"
        yield Oddity("task numbering", detail)
    if file.path.endswith(".parquet"):
        with open_parquet(storage, file) as parquet:
            if "task" not in parquet.schema_arrow.names:
                yield Oddity("unnamed task column", f"{file.path} has its texts under __index_level_0__")


def in_columns(storage: Storage, file: FileInfo) -> Iterator[Oddity]:
    """In one data file: indices that are stored as floats, and an action or a state that is no list of float32."""
    with contextlib.suppress(BadEpisode), open_parquet(storage, file) as parquet:
        for field in parquet.schema_arrow:
            finding = f"{field.name} in {file.path} is {field.type}"
            if field.name.endswith("index") and pa.types.is_floating(field.type):
                yield Oddity("column type", f"{finding}, and is read as whole numbers")
            elif field.name in ("action", "observation.state") and not re.search(r"list<\w+: float>", str(field.type)):
                yield Oddity("column type", f"{finding}, and is read as a float32 vector")


def in_files(listing: Listing) -> Iterator[Oddity]:
    """Paths with spaces, or with letters outside ASCII."""
    paths = [file.path for file in listing.files if " " in file.path or not file.path.isascii()]
    if paths:
        detail = f"{len(paths):,} path(s) have spaces or letters outside ASCII, such as {paths[0]}"
        yield Oddity("unusual paths", detail)
