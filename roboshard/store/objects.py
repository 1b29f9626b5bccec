"""Writing and opening a version's objects: the files in objects/, each named by the SHA-256 of its content.

Objects hold all of a version that is not in its shards or its manifest, such as the sample index and the actions. Most
are tables: .npy arrays with a checksum for each block. A table is memory-mapped when it is read, so the objects of a
remote store are first downloaded to this machine.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from roboshard.disk import home_folder, writing_to
from roboshard.errors import DamagedError, NotFoundError
from roboshard.format import npy
from roboshard.format.manifest import Blob, Table, object_path
from roboshard.format.npy import Array
from roboshard.format.tables import BLOCK
from roboshard.store.storage import FileInfo, LocalStorage, Storage

_MAX_COPY_BYTES = 8 << 20
_MIN_WRITE_BYTES = 64 * BLOCK


def write_object(storage: Storage, pieces: Iterable[bytes], extension: str) -> Blob:
    """Store the concatenation of `pieces` as objects/HASH.EXTENSION, and return its hash and size."""
    with storage.draft() as draft:
        for piece in pieces:
            draft.write(piece)
        blob = Blob(draft.sha256, draft.size)
        draft.publish(object_path(blob, extension))
    return blob


def write_table(storage: Storage, dtype: np.dtype[Any], shape: tuple[int, ...], pieces: Iterable[Array]) -> Table:
    """Store an array and the checksums of its blocks, without holding the whole array in memory.

    Args:
        storage: The store's storage.
        dtype: The stored dtype, to which the pieces are converted.
        shape: The shape of the whole array.
        pieces: Arrays that make the whole one when they are concatenated along their first axis.

    Returns:
        The table's entry for a manifest.

    Raises:
        ValueError: The pieces do not have `shape[0]` rows in all.
    """
    checksums: list[int] = []

    def checksummed_chunks() -> Iterator[bytes]:
        for chunk in _npy_chunks(dtype, shape, pieces):
            for offset in range(0, len(chunk), BLOCK):
                checksums.append(xxhash.xxh3_64_intdigest(chunk[offset : offset + BLOCK]))
            yield chunk

    data_blob = write_object(storage, checksummed_chunks(), "npy")
    checksums_blob = write_object(storage, [npy.dumps(np.array(checksums, "<u8"))], "npy")
    return Table(data_blob, checksums_blob)


def _npy_chunks(dtype: np.dtype[Any], shape: tuple[int, ...], pieces: Iterable[Array]) -> Iterator[bytes]:
    """Yield the bytes of an .npy file. Every chunk but the last is a whole number of checksum blocks."""
    pending = bytearray(npy.header(dtype, shape))
    rows = 0
    for piece in _split_large(pieces):
        rows += len(piece)
        pending += piece.astype(dtype, copy=False).tobytes()
        if len(pending) >= _MIN_WRITE_BYTES:
            chunk_size = len(pending) - len(pending) % BLOCK
            yield bytes(pending[:chunk_size])
            del pending[:chunk_size]
    if rows != shape[0]:
        raise ValueError(f"a table of {shape[0]} rows was given {rows}")
    yield bytes(pending)


def _split_large(pieces: Iterable[Array]) -> Iterator[Array]:
    """Split the pieces that are over a few megabytes, since each is copied several times on its way to the file."""
    for piece in pieces:
        if piece.nbytes > _MAX_COPY_BYTES:
            yield from np.array_split(piece, piece.nbytes // _MAX_COPY_BYTES + 1)
        else:
            yield piece


def local_path(storage: Storage, path: str, blob: Blob) -> str:
    """Return a path at which an object can be opened on this machine.

    A remote object is downloaded once, into ROBOSHARD_HOME. Objects are named by content, so a copy never goes stale.

    Args:
        storage: The store's storage.
        path: The object's path in the store.
        blob: The hash and size that a download must have.

    Raises:
        DamagedError: A remote object is missing, or does not match its hash.
    """
    if storage.is_local:
        return storage.url(path)
    cache = LocalStorage(home_folder())
    if cache.stat(path) is None:
        from filelock import FileLock  # it imports asyncio, which would slow every start on a local store

        # One rank downloads while the machine's other ranks wait.
        with writing_to(cache.location), FileLock(cache.url("lock")):
            if cache.stat(path) is None:
                _download(storage, cache, path, blob)
    return cache.url(path)


def _download(storage: Storage, cache: LocalStorage, path: str, blob: Blob) -> None:
    cache.sweep()  # an earlier download may have been killed halfway
    with cache.draft() as draft:
        try:
            for block in storage.blocks(FileInfo(path, blob.size, stamp="")):
                draft.write(block)
        except NotFoundError:
            raise DamagedError(f"{storage.url(path)} is missing. Run the version's build again.") from None
        if draft.sha256 != blob.sha256:
            raise DamagedError(f"{storage.url(path)} does not match its hash. Run the version's build again.")
        draft.publish(path)
