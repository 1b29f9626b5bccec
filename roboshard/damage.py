"""Finding damaged files, and the marks that make the next build or copy write them again."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from roboshard import marks, receipts
from roboshard.errors import DamagedError
from roboshard.manifest import Blob
from roboshard.storage import Storage
from roboshard.store import Store

MARKS = "work/damaged"


def fault(storage: Storage, path: str, blob: Blob) -> str | None:
    """What is wrong with a file, if anything is."""
    file = storage.stat(path)
    if file is None:
        return "is missing"
    if file.size != blob.size:
        return f"has {file.size:,} bytes instead of {blob.size:,}"
    digest = hashlib.sha256()
    for block in storage.blocks(file):
        digest.update(block)
    return None if digest.hexdigest() == blob.sha256 else "does not match its hash"


def check_files(storage: Storage, files: Mapping[str, Blob]) -> Iterator[tuple[str, str | None]]:
    pool = ThreadPoolExecutor(8)
    try:
        yield from zip(files, pool.map(lambda path: fault(storage, path, files[path]), files), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)


def check_records(store: Store, ids: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The faults of what no manifest covers: these versions' provenance, the marks, and every tag and receipt."""
    storage = store.storage
    for id in ids:
        if storage.stat(f"provenance/{id}.json") and not store.provenance(id):
            yield f"provenance/{id}.json", "does not match its checksum"
    try:
        marks.Marks.load(storage)
    except DamagedError:
        yield marks.PATH, "does not match its checksum, and no build can mend it: restore it, or delete it"
    if not storage.can_list:
        return
    for tag in store.tag_names():
        if not storage.stat(f"versions/{store.tagged(tag)}.json") and storage.stat(f"tags/{tag}"):
            yield f"tags/{tag}", "names no version that the store has; `roboshard tag` sets it anew, or deletes it"
    for path, receipt in receipts.load_all(storage):
        if receipt is None and storage.stat(path):
            yield path, "does not match its checksum"


def mark(storage: Storage, paths: Iterable[str]) -> None:
    """Only shards need a mark. A receipt is dropped, and a build writes everything else again anyway."""
    for path in paths:
        if path.startswith("shards/"):
            storage.write(f"{MARKS}/{path}", b"")
        elif path.startswith(receipts.FOLDER):
            storage.delete(path)


def marked(storage: Storage) -> set[str]:
    return {file.path.removeprefix(f"{MARKS}/") for file in storage.list(MARKS)}


def unmark(storage: Storage, paths: Iterable[str]) -> None:
    for path in paths:
        storage.delete(f"{MARKS}/{path}")
