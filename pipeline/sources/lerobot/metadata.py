"""Reads the lists in a LeRobot dataset's meta/ folder: the episodes' records, and the texts of tasks and subtasks.

Version 2 stores them as JSON Lines, and version 3 as parquet.
"""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from roboshard.errors import SourceError
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.json_files import MAX_METADATA_BYTES, check_file_size, json_lines, whole_number
from roboshard.pipeline.sources.lerobot.layout import Listing
from roboshard.pipeline.sources.parquet import open_parquet, read_columns
from roboshard.store.storage import FileInfo, Storage

Record = dict[str, Any]  # one line or row of such a list. An episode's has its length, its tasks and its files

_log = logging.getLogger("roboshard")


class _CachedTasks(NamedTuple):
    location: str
    file: FileInfo
    texts: dict[int, str]


_cached_tasks: dict[str, _CachedTasks] = {}  # the last list of each kind, "task" and "subtask", that this process read


def _read_records(storage: Storage, file: FileInfo, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, Record]]:
    """Yield (where, record) with only the wanted fields. `where` names the file and the line or row, for messages."""
    if file.path.endswith(".jsonl"):
        for where, record in json_lines(storage, file):
            yield where, {key: value for key, value in record.items() if is_wanted(key)}
        return
    check_file_size(file)
    try:
        with open_parquet(storage, file) as parquet:
            table = read_columns(parquet, filter(is_wanted, parquet.schema_arrow.names), file, MAX_METADATA_BYTES)
            records = table.to_pylist()
    except BadEpisode as error:
        raise SourceError(f"{error.detail}. Restore it, or remove it if it is a left-over.") from None
    for row, record in enumerate(records):
        yield f"{file.path}, row {row}", record


def _has_unusual_name(file: FileInfo) -> bool:
    """Whether LeRobot would not have named a list of episodes so. Such a file is often a backup."""
    return not re.search(r"file[-_]\d+\.parquet$|\.jsonl$", file.path)


def read_episodes(storage: Storage, listing: Listing, major: int) -> dict[int, Record]:
    """Read every episode's record, without its bulky statistics.

    Args:
        storage: Where the dataset is.
        listing: Its files.
        major: The major version of its format.

    Returns:
        The records by episode number, in ascending order.

    Raises:
        SourceError: If there are none, a file is damaged, or two records of one episode differ.
    """
    if major == 2:
        expected = "meta/episodes.jsonl"
        only_file = listing.find(expected)
        files = [only_file] if only_file else []
    else:
        expected = "meta/episodes/chunk-*/file-*.parquet"
        files = listing.below("meta/episodes", ".parquet")

    episodes: dict[int, Record] = {}
    listed_in: dict[int, str] = {}
    for file in sorted(files, key=_has_unusual_name):  # the unusual names come last
        records = list(_read_records(storage, file, lambda key: not key.startswith(("stats", "meta/"))))
        numbers = [whole_number(record, "episode_index", where) for where, record in records]
        if _has_unusual_name(file) and episodes and episodes.keys() >= set(numbers):
            finding = f"{file.path} is not named as LeRobot's tables are, and lists no other episode"
            _log.warning("%s, so it is ignored.", finding, extra={"kind": "unreferenced files"})
            continue
        for number, (where, record) in zip(numbers, records, strict=True):
            record["episode_index"] = number
            if episodes.setdefault(number, record) != record:
                problem = f"{where}: episode {number} is listed differently in {listed_in[number]}"
                raise SourceError(f"{problem}. Remove the wrong entry.")
            listed_in[number] = file.path
    if not episodes:
        raise SourceError(f"{storage.location} lists no episodes: {expected} is missing or empty.")
    return dict(sorted(episodes.items()))


def find_tasks_file(listing: Listing, major: int, kind: str = "task") -> FileInfo | None:
    """The list of `kind`, "task" or "subtask". If it exists in both formats, the one that goes with `major` wins."""
    jsonl = listing.find(f"meta/{kind}s.jsonl")
    parquet = listing.find(f"meta/{kind}s.parquet")
    return (jsonl or parquet) if major == 2 else (parquet or jsonl)


def read_tasks(storage: Storage, file: FileInfo, kind: str = "task") -> dict[int, str]:
    """Read a list of `kind`, "task" or "subtask", as texts by number. The result is shared, so do not change it.

    A process caches the last list of each kind. Reading it anew for each batch of episodes would take quadratic time.

    Raises:
        SourceError: If the file is damaged, or lists a number twice with different texts.
    """
    cached = _cached_tasks.get(kind)
    if cached is None or cached.location != storage.location or cached.file != file:
        cached = _CachedTasks(storage.location, file, _parse_tasks(storage, file, kind))
        _cached_tasks[kind] = cached
    return cached.texts


def _parse_tasks(storage: Storage, file: FileInfo, kind: str) -> dict[int, str]:
    number_key = f"{kind}_index"
    text_keys = (kind, "__index_level_0__")  # the text is a pandas index, which older releases left unnamed
    tasks: dict[int, str] = {}
    for where, record in _read_records(storage, file, lambda key: key == number_key or key in text_keys):
        texts = [record[key] for key in text_keys if key in record and isinstance(record[key], str | None)]
        if not texts:
            raise SourceError(f"{where} has no text under {' or '.join(text_keys)}.")
        text = texts[0] or ""
        number = whole_number(record, number_key, where)
        if tasks.setdefault(number, text) != text:
            raise SourceError(f"{where}: {kind} {number} is listed twice, differently. Remove the wrong entry.")
    return tasks
