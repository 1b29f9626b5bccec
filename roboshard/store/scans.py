"""What the first pass read of a remote source, kept in work/ so that a job which is run again need not fetch it.

These are the source's own bytes and not results, so every check runs again on them.
"""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Collection, Iterator

from roboshard.errors import NotFoundError, StorageError, StoreError
from roboshard.store.storage import Storage
from roboshard.store.storage.saved_reads import MAX_BYTES, SavedReads

FOLDER = "work/scans"
_REVISION = b"1"  # of the encoding; a file of another is not found to match its seal

_log = logging.getLogger("roboshard")


def _seal(body: bytes) -> bytes:
    return hashlib.sha256(_REVISION + body).digest()


def _load(store: Storage, path: str) -> SavedReads:
    """A damaged file is no file: its ranges are just fetched again."""
    try:
        data = store.read(path, 2 * MAX_BYTES)
    except (NotFoundError, StoreError):
        return SavedReads()
    return SavedReads(data[32:] if data[:32] == _seal(data[32:]) else b"")


@contextlib.contextmanager
def saved_in(store: Storage, key: str, source: Storage, is_sound: Callable[[], bool]) -> Iterator[None]:
    """Serve the reads of `source` from what `store` has under this key, and afterwards add those that were new.

    They are not added unless `is_sound` says so: bytes that were damaged on their way must not be served again.
    """
    path = f"{FOLDER}/{key}"
    saved = _load(store, path)
    with source.saving_reads(saved):
        yield
    if saved.has_news and is_sound():
        body = saved.encode()
        with contextlib.suppress(StorageError, OSError):  # it only saves time; a shard will meet the same fault
            store.write(path, _seal(body) + body)


def keep_only(store: Storage, keys: Collection[str]) -> None:
    """For a build that has published, and so must not fail."""
    try:
        for file in store.list(FOLDER):
            if file.path.rpartition("/")[2] not in keys:
                store.delete(file.path)
    except StorageError as error:
        _log.warning("Parts of the source remain in %s. %s", store.url(FOLDER), error)
