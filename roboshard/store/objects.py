"""A version's objects: writing them, and opening them on this machine, through a local copy if they are remote."""

from collections.abc import Iterable
from itertools import chain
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

_PART = 8 << 20


def write_object(storage: Storage, pieces: Iterable[bytes], extension: str) -> Blob:
    with storage.draft() as draft:
        for piece in pieces:
            draft.write(piece)
        blob = Blob(draft.sha256, draft.size)
        draft.publish(object_path(blob, extension))
    return blob


def _in_parts(piece: Array) -> list[Array]:
    """A long episode's rows, some megabytes at a time, since they are copied on their way."""
    return np.array_split(piece, piece.nbytes // _PART + 1) if piece.nbytes > _PART else [piece]


def write_table(storage: Storage, dtype: np.dtype[Any], shape: tuple[int, ...], pieces: Iterable[Array]) -> Table:
    """Store the array that `pieces` make when joined along their first axis."""
    checksums: list[int] = []

    def stream() -> Iterable[bytes]:
        pending = bytearray(npy.header(dtype, shape))
        rows = 0
        for piece in chain.from_iterable(map(_in_parts, pieces)):
            rows += len(piece)
            pending += piece.astype(dtype, copy=False).tobytes()
            if len(pending) >= 64 * BLOCK:
                whole = len(pending) - len(pending) % BLOCK
                yield checked(bytes(pending[:whole]))
                del pending[:whole]
        if rows != shape[0]:
            raise ValueError(f"a table of {shape[0]} rows was given {rows}")
        yield checked(bytes(pending))

    def checked(data: bytes) -> bytes:
        checksums.extend(xxhash.xxh3_64_intdigest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK))
        return data

    data = write_object(storage, stream(), "npy")
    return Table(data, write_object(storage, [npy.dumps(np.array(checksums, "<u8"))], "npy"))


def local_path(storage: Storage, path: str, blob: Blob) -> str:
    """Where an object can be opened on this machine. Objects are named by content, so a copy never goes stale."""
    if storage.is_local:
        return storage.url(path)
    mirror = LocalStorage(home_folder())
    if mirror.stat(path) is None:
        from filelock import FileLock  # it imports asyncio, which would slow every local start

        # One rank downloads while the machine's others wait.
        with writing_to(mirror.location), FileLock(mirror.url("lock")):
            if mirror.stat(path) is None:
                _fetch(storage, mirror, path, blob)
    return mirror.url(path)


def _fetch(storage: Storage, mirror: LocalStorage, path: str, blob: Blob) -> None:
    mirror.sweep()
    with mirror.draft() as draft:
        try:
            for block in storage.blocks(FileInfo(path, blob.size, "")):
                draft.write(block)
        except NotFoundError:
            raise DamagedError(f"{storage.url(path)} is missing. Run the version's build again.") from None
        if draft.sha256 != blob.sha256:
            raise DamagedError(f"{storage.url(path)} does not match its hash. Run the version's build again.")
        draft.publish(path)
