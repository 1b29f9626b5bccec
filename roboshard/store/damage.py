"""Detecting damaged files in a store, and marking them so that the next build or copy writes them again.

A build trusts a shard that is present and has the right size. So when `roboshard verify` finds one with the wrong
hash, it leaves a marker: an empty file at the shard's own path below work/damaged/.
"""

import hashlib
from collections.abc import Iterable

from roboshard.format.manifest import Blob
from roboshard.store import receipts
from roboshard.store.storage import Storage

MARKS = "work/damaged"


def fault(storage: Storage, path: str, blob: Blob) -> str | None:
    """Read a whole file, and compare it with the size and hash in `blob`.

    Returns:
        What is wrong, as a phrase to follow the file's name, or None if the file is intact.
    """
    file = storage.stat(path)
    if file is None:
        return "is missing"
    if file.size != blob.size:
        return f"has {file.size:,} bytes instead of {blob.size:,}"
    digest = hashlib.sha256()
    for block in storage.blocks(file):
        digest.update(block)
    return None if digest.hexdigest() == blob.sha256 else "does not match its hash"


def mark(storage: Storage, paths: Iterable[str]) -> None:
    """Make the next build write these damaged files again.

    A shard gets a marker. A receipt, which is the record that a shard is finished, is deleted. Other files need
    nothing, since every build writes them anyway.
    """
    for path in paths:
        if path.startswith("shards/"):
            storage.write(f"{MARKS}/{path}", b"")
        elif path.startswith(receipts.FOLDER):
            storage.delete(path)


def marked(storage: Storage) -> set[str]:
    """Return the paths of the shards that are marked as damaged."""
    return {file.path.removeprefix(f"{MARKS}/") for file in storage.list(MARKS)}


def unmark(storage: Storage, paths: Iterable[str]) -> None:
    """Remove the markers of shards that have been written again."""
    for path in paths:
        storage.delete(f"{MARKS}/{path}")
