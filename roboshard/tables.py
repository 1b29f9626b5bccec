"""Large arrays in a store: written as a stream, read through a memory map, and checked block by block."""

import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from roboshard import npy
from roboshard.chunking import Ints
from roboshard.errors import DamagedError
from roboshard.manifest import Blob, Table, object_path
from roboshard.npy import Array
from roboshard.storage import Storage

BLOCK = 16 << 10


def write_object(storage: Storage, pieces: Iterable[bytes], extension: str) -> Blob:
    with storage.draft() as draft:
        for piece in pieces:
            draft.write(piece)
        blob = Blob(draft.sha256, draft.size)
        draft.publish(object_path(blob, extension))
    return blob


def write_table(storage: Storage, dtype: np.dtype[Any], shape: tuple[int, ...], pieces: Iterable[Array]) -> Table:
    """Store the array that `pieces` make when joined along their first axis."""
    checksums: list[int] = []

    def stream() -> Iterable[bytes]:
        pending = bytearray(npy.header(dtype, shape))
        rows = 0
        for piece in pieces:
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


class MappedTable:
    """Hashing gigabytes of index would hold up the first batch, so each block is checked when first used."""

    def __init__(self, path: str, size: int, checksums: bytes, remedy: str) -> None:
        self._complaint = f"{path} is damaged. {remedy}"
        try:
            with open(path, "rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            self._checksums = npy.view(checksums)
            self._unchecked = np.ones(-(-len(self._map) // BLOCK), bool)
            if len(self._map) != size or self._checksums.shape != self._unchecked.shape:
                raise ValueError("wrong size")
            self._map.madvise(mmap.MADV_RANDOM)
            self._check([0])
            self._array = npy.view(self._map)
        except (ValueError, FileNotFoundError):
            raise DamagedError(self._complaint) from None
        self.shape, self.dtype = self._array.shape, self._array.dtype
        self._start = npy.data_offset(self._map)
        self._row_bytes = self._array[:1].nbytes

    def __len__(self) -> int:
        return len(self._array)

    def _check(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if self._unchecked[block]:
                if xxhash.xxh3_64_intdigest(self._map[block * BLOCK : (block + 1) * BLOCK]) != self._checksums[block]:
                    raise DamagedError(self._complaint)
                self._unchecked[block] = False
        self._complete = not self._unchecked.any()

    def take(self, rows: Ints) -> Array:
        """A copy of these rows, in the shape of `rows`."""
        if not self._complete and self._row_bytes:
            within = np.append(np.arange(0, self._row_bytes, BLOCK), self._row_bytes - 1)
            blocks = (self._start + rows.reshape(-1, 1) * self._row_bytes + within) // BLOCK
            self._check(blocks[self._unchecked[blocks]].tolist())
        return self._array.take(rows, axis=0)

    def span(self, start: int, stop: int) -> Array:
        """A read-only view of rows start .. stop - 1."""
        if not self._complete:
            first, end = (self._start + row * self._row_bytes for row in (start, min(stop, len(self))))
            blocks = range(first // BLOCK, -(-end // BLOCK))
            if len(blocks) > 1:
                self._map.madvise(mmap.MADV_WILLNEED, blocks.start * BLOCK, len(blocks) * BLOCK)
            self._check(blocks)
        return self._array[start:stop]
