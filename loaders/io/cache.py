"""The disk cache behind `cache_dir`: it keeps the pictures and latents that are downloaded from an object store.

The cache fills up and then keeps what it has. It never evicts, because in a shuffled epoch the least recently used
entry would always be thrown out before its next use. On disk it is:

    ranges-1/SHARD/OFFSET    one payload (a picture, a depth map or a latent), named by its offset in its shard
    ranges-1/used            the ledger: the bytes of disk that the cache takes, as one little-endian integer
    ranges-1/lock            guards the ledger
"""

import contextlib
import os
import shutil
import threading
import weakref
from pathlib import Path

import numpy as np
from filelock import FileLock

from roboshard.errors import ConfigError
from roboshard.loaders.io.reads import Bytes, Payload

_LEDGER_BYTES = 8

# Estimates of what the file system takes, in bytes.
_BLOCK = 4096
_FILE_NAME_COST = 64  # a file's entry in its folder, with room to spare
_SHARD_FOLDER_COST = 3 * _BLOCK
_EMPTY_CACHE_COST = 3 * _BLOCK  # two folders and the ledger


def _file_cost(length: int) -> int:
    padding = -length % _BLOCK
    return length + padding + _FILE_NAME_COST


class RangeCache:
    """A cache with one file for each payload, which any number of processes can share.

    A file's size is added to the ledger before the file is written, so a crash can waste space but never exceed the
    limit. Callers verify what they get against the index's checksum, so a half-written or damaged file is only a miss.

    Args:
        folder: Where the cache is kept. It is created if it does not exist.
        limit: The most bytes of disk that it takes. By default, 80% of the free space and of what it already holds.

    Raises:
        ConfigError: The folder cannot be created or written to.
    """

    def __init__(self, folder: str, limit: int | None) -> None:
        self._root = Path(folder).expanduser().absolute() / "ranges-1"
        # A file lock is polled, so threads first queue on a lock that wakes them at once.
        self._thread_lock = threading.Lock()
        self._process_lock = FileLock(self._root / "lock", poll_interval=0.001)
        self._is_full = False
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            self._ledger = os.open(self._root / "used", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise ConfigError(f"cache_dir {folder} cannot be used: {error.strerror}.") from None
        weakref.finalize(self, os.close, self._ledger).atexit = False
        if limit is None:
            usable_bytes = shutil.disk_usage(self._root).free + self._used_bytes()
            limit = usable_bytes * 4 // 5
        self._limit = limit

    def has(self, shard_path: str, payload: Payload) -> bool:
        """Return whether there is a file for a payload. The file may still be incomplete or damaged."""
        return os.access(f"{self._shard_folder(shard_path)}/{payload.offset}", os.F_OK)

    def get(self, shard_path: str, payload: Payload) -> Bytes:
        """Return a payload's cached bytes, unverified. The array is empty if the file cannot be read."""
        stored = np.empty(payload.length, np.uint8)
        try:
            with open(f"{self._shard_folder(shard_path)}/{payload.offset}", "rb", buffering=0) as file:
                bytes_read = file.readinto(stored.data)
                return stored[:bytes_read]
        except OSError:
            return stored[:0]

    def put(self, shard_path: str, payloads: dict[Payload, Bytes]) -> None:
        """Store verified payloads of one shard, if there is space for all of them."""
        folder = self._shard_folder(shard_path)
        # A batch can hold one picture twice, as when a history repeats an episode's first step.
        by_offset = {payload.offset: stored for payload, stored in payloads.items()}
        lengths = {offset: len(stored) for offset, stored in by_offset.items()}
        with contextlib.suppress(OSError):  # a full or failing cache disk only costs speed
            if self._reserve(folder, lengths):
                for offset, stored in by_offset.items():
                    with open(f"{folder}/{offset}", "r+b", buffering=0) as file:
                        file.write(stored.data)

    def _shard_folder(self, shard_path: str) -> str:
        file_name = shard_path.rpartition("/")[2]
        return f"{self._root}/{file_name.removesuffix('.tar')}"

    def _used_bytes(self) -> int:
        recorded = int.from_bytes(os.pread(self._ledger, _LEDGER_BYTES, 0), "little")
        return recorded or _EMPTY_CACHE_COST

    def _reserve(self, folder: str, lengths: dict[int, int]) -> bool:
        """Create an empty file for each offset that has none, and add their sizes to the ledger.

        A file that already exists is damaged or is being written by another process. The ledger has counted it, so it
        may be overwritten even in a full cache. Returns whether every offset now has a file.
        """
        if self._is_full:
            return all(os.path.exists(f"{folder}/{offset}") for offset in lengths)
        with self._thread_lock, self._process_lock:
            new_offsets = [offset for offset in lengths if not os.path.exists(f"{folder}/{offset}")]
            used = self._used_bytes() + sum(_file_cost(lengths[offset]) for offset in new_offsets)
            if not os.path.isdir(folder):
                used += _SHARD_FOLDER_COST
            if used > self._limit:
                self._is_full = True
                return not new_offsets
            os.pwrite(self._ledger, used.to_bytes(_LEDGER_BYTES, "little"), 0)
            os.makedirs(folder, exist_ok=True)
            for offset in new_offsets:
                os.close(os.open(f"{folder}/{offset}", os.O_WRONLY | os.O_CREAT, 0o666))
            return True
