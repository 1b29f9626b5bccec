"""Finds an RLDS dataset's folder, and lists its files of records (episodes) from dataset_info.json.

tensorflow-datasets calls those files shards. They are not the shards that roboshard writes.
"""

import re
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from roboshard.errors import SourceError
from roboshard.pipeline.sources.json_files import whole_number
from roboshard.store.storage import FileInfo

INFO = "dataset_info.json"
FEATURES = "features.json"

_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VERSION_FOLDER = re.compile(r"\d+(\.\d+)*/")  # such as "1.0.0/"
_NUMBERED_FILE = re.compile(r"(?P<stem>.+)-\d+-of-\d+")  # such as "bridge-train.tfrecord-00003-of-01024"


class ListedFile(NamedTuple):
    """A file of records that dataset_info.json lists. It may be missing from the folder."""

    split: str
    number: int  # within its split
    path: str  # within the dataset's folder
    records: int


def find_dataset(files: Sequence[FileInfo]) -> str | None:
    """Find the folder that has both dataset_info.json and features.json. Of several versions, the newest is taken.

    Returns:
        The prefix of that folder's files: "" for the top folder, or a path with a final slash. None if there is none.

    Raises:
        SourceError: If there are several datasets, and none is in the top folder.
    """
    paths = {file.path for file in files}
    folders = [path.removesuffix(INFO) for path in paths if path.rpartition("/")[2] == INFO]
    folders = [folder for folder in folders if folder + FEATURES in paths]
    if not folders:
        return None
    if "" in folders:
        return ""
    if len(folders) == 1:
        return folders[0]
    if all(map(_VERSION_FOLDER.fullmatch, folders)):
        return max(folders, key=lambda folder: [int(part) for part in folder.removesuffix("/").split(".")])
    raise SourceError(f"There are several RLDS datasets here: {', '.join(sorted(folders)[:10])}. Give one's folder.")


def list_record_files(info: dict[str, Any], file_format: str) -> list[ListedFile]:
    """List the files of records, with the training split first. Folders often hold other files, which are ignored.

    Args:
        info: The JSON in dataset_info.json.
        file_format: "tfrecord" or "array_record".

    Raises:
        SourceError: If the list of splits is malformed.
    """
    splits = info.get("splits")
    if not isinstance(splits, list) or not all(map(_is_valid_split, splits)):
        raise SourceError(f"{INFO} must list the splits, each with its shardLengths.")
    listed = []
    for split in sorted(splits, key=lambda split: split.get("name") != "train"):
        name = str(split.get("name"))
        lengths = split.get("shardLengths", [])
        for number, length in enumerate(lengths):
            placeholders = {
                "{DATASET}": str(info.get("name")),
                "{SPLIT}": name,
                "{FILEFORMAT}": file_format,
                "{SHARD_INDEX}": f"{number:05d}",
                "{NUM_SHARDS}": f"{len(lengths):05d}",
                "{SHARD_X_OF_Y}": f"{number:05d}-of-{len(lengths):05d}",
            }
            path = str(split.get("filepathTemplate") or _DEFAULT_TEMPLATE)
            for placeholder, value in placeholders.items():
                path = path.replace(placeholder, value)
            records = whole_number({"a shard's length": length}, "a shard's length", INFO)
            listed.append(ListedFile(name, number, path, records))
    return listed


def _is_valid_split(split: Any) -> bool:
    return isinstance(split, dict) and isinstance(split.get("shardLengths", []), list)


def check_info_matches_files(listed: list[str], present: Collection[str]) -> None:
    """Refuse a dataset_info.json that was written for a copy of the dataset with another number of files.

    Args:
        listed: The paths that it lists.
        present: The paths that exist.

    Raises:
        SourceError: If none of a split's listed files exists, but files with the same stem and other numbers do.
    """
    unlisted_by_stem: dict[str, str] = {}
    for path in sorted(set(present) - set(listed)):
        stem = _stem(path)
        if stem:
            unlisted_by_stem.setdefault(stem, path)
    for stem, paths in groupby(listed, _stem):
        expected = list(paths)
        if stem in unlisted_by_stem and not any(path in present for path in expected):
            problem = f"{INFO} lists {len(expected)} file(s) such as {expected[0]}, but those here are named"
            raise SourceError(f"{problem} like {unlisted_by_stem[stem]}. Fetch the {INFO} that was written with them.")


def _stem(path: str) -> str | None:
    """A path without its ending "-00003-of-01024", or None if it has no such ending."""
    match = _NUMBERED_FILE.fullmatch(path)
    return match["stem"] if match else None
