"""A cache of what a build's first pass read from a remote source, so that a rerun need not download it again.

The first pass, or scan, reads and checks each episode's numbers. Each of its tasks saves the byte ranges that it
fetched as one file in the store's work/scans/. These are the source's own bytes and not results, so a rerun repeats
every check on them. A file holds a SHA-256 checksum, followed by the ranges.
"""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Collection, Iterator

from roboshard.errors import NotFoundError, StorageError, StoreError
from roboshard.store.storage import Storage
from roboshard.store.storage.saved_reads import MAX_BYTES, SavedReads

FOLDER = "work/scans"
_REVISION = b"1"  # of the encoding. It goes into the checksum, so a file of another revision is ignored as damaged
_CHECKSUM_BYTES = 32
_MAX_FILE_BYTES = 2 * MAX_BYTES  # the ranges, and ample room for their keys

_log = logging.getLogger("roboshard")


@contextlib.contextmanager
def saved_in(store: Storage, key: str, source: Storage, is_sound: Callable[[], bool]) -> Iterator[None]:
    """Within the `with` block, serve a source's reads from a cache file. Afterwards, save the new reads to that file.

    Args:
        store: The storage of the store that is being built, which holds the cache file.
        key: The cache file's name, which identifies the scan task.
        source: The storage whose reads are cached.
        is_sound: Is called after the block, and says whether all that was read looked right. If not, nothing is saved,
            since bytes that were damaged in transit must not be served again.
    """
    path = f"{FOLDER}/{key}"
    cache = _load(store, path)
    with source.saving_reads(cache):
        yield
    if cache.has_new_ranges and is_sound():
        body = cache.encode()
        # The cache only saves time. If the store cannot be written to, the first shard will report that.
        with contextlib.suppress(StorageError, OSError):
            store.write(path, _checksum(body) + body)


def keep_only(store: Storage, keys: Collection[str]) -> None:
    """Delete every cache file but these. A failure is only logged, since the build's version is already published."""
    try:
        for file in store.list(FOLDER):
            if file.path.rpartition("/")[2] not in keys:
                store.delete(file.path)
    except StorageError as error:
        _log.warning("Parts of the source remain in %s. %s", store.url(FOLDER), error)


def _load(store: Storage, path: str) -> SavedReads:
    """Read a cache file. If it is missing or damaged the cache is empty, and the ranges are just fetched again."""
    try:
        data = store.read(path, _MAX_FILE_BYTES)
    except (NotFoundError, StoreError):
        return SavedReads()
    body = data[_CHECKSUM_BYTES:]
    if data[:_CHECKSUM_BYTES] != _checksum(body):
        return SavedReads()
    return SavedReads(body)


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(_REVISION + body).digest()
