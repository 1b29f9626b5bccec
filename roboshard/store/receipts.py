"""Receipts, which let a build resume. Each finished task leaves one in work/receipts/, and a rerun skips that task.

A receipt's file is named by the task's key: a hash of everything that the result depends on, the revision of the shard
format included. The file holds a SHA-256 checksum, followed by the receipt as MessagePack.
"""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import msgspec

from roboshard.errors import NotFoundError, StoreError
from roboshard.format.manifest import Shard
from roboshard.store.storage import Storage

FOLDER = "work/receipts"
_MAX_BYTES = 1 << 30
_CHECKSUM_BYTES = 32
_THREADS = 16
_LOADED_AT_ONCE = 64  # receipts can be large, so `load_all` holds only this many in memory


@dataclass(frozen=True)
class Receipt:
    """The result of one task: a shard and its index rows, or else the bad episodes that prevented it.

    Attributes:
        shard: The shard that was published. None if an episode was bad, or if the task embedded texts.
        rows: The shard's rows of the sample index, as bytes. A task that embedded texts puts the embeddings here.
        faults: What was wrong with each bad episode, by its number.
        seconds: For a shard of latents, the time spent in the VAE and in the whole task. It is set only after the
            receipt has been saved, so a reused receipt has zeros.
        extents: How severe each of the faults is, by episode number.
    """

    shard: Shard | None
    rows: bytes
    faults: dict[int, str]
    seconds: tuple[float, float] = (0.0, 0.0)
    extents: dict[int, float] = field(default_factory=dict)

    def save(self, storage: Storage, key: str) -> None:
        """Store the receipt under its task's key."""
        body = msgspec.msgpack.encode(self)
        storage.write(f"{FOLDER}/{key}", _checksum(key, body) + body)

    @classmethod
    def load(cls, storage: Storage, key: str) -> "Receipt | None":
        """Return a task's receipt, or None if it is missing or damaged. Either way the task just runs again."""
        try:
            data = storage.read(f"{FOLDER}/{key}", _MAX_BYTES)
        except (NotFoundError, StoreError):
            return None
        body = data[_CHECKSUM_BYTES:]
        if data[:_CHECKSUM_BYTES] != _checksum(key, body):
            return None
        return msgspec.msgpack.decode(body, type=cls)


def load_all(storage: Storage) -> Iterator[tuple[str, Receipt | None]]:
    """Yield (path, receipt) for every receipt in a store, with None for one that is damaged."""

    def load(path: str) -> Receipt | None:
        return Receipt.load(storage, key=path.rpartition("/")[2])

    paths = [file.path for file in storage.list(FOLDER)]
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(paths), _LOADED_AT_ONCE):
            group = paths[start : start + _LOADED_AT_ONCE]
            yield from zip(group, pool.map(load, group), strict=True)


def _checksum(key: str, body: bytes) -> bytes:
    """The key is hashed too, so that a receipt is not valid under another task's name."""
    return hashlib.sha256(key.encode() + body).digest()
