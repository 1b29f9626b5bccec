"""Reads a version's large arrays (its index, its episode table and its per-step numbers) through a memory map.

Hashing gigabytes of index would delay the first batch. So the store has a checksum for each block of such a file, and
a block is verified when a row in it is first read.
"""

import math
import mmap
from collections.abc import Iterable

import numpy as np
import xxhash

from roboshard.errors import DamagedError
from roboshard.format import npy
from roboshard.format.npy import Array
from roboshard.transforms.chunking import Ints

BLOCK = 16 << 10  # the bytes that one checksum covers


class MappedTable:
    """A read-only .npy file whose rows are verified as they are used.

    Args:
        path: The file, on this machine.
        size: The number of bytes that the manifest says it has.
        checksums: A .npy file of uint64, with the XXH3-64 of each block of the table's file, header included.
        remedy: A sentence for the error message, which tells the user how to repair the file.

    Raises:
        DamagedError: The file is missing, or has the wrong size or a damaged header. `take` and `span` raise this too,
            for a damaged block.
    """

    def __init__(self, path: str, size: int, checksums: bytes, remedy: str) -> None:
        self._damage_message = f"{path} is damaged. {remedy}"
        try:
            with open(path, "rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            self._checksums = npy.view(checksums)
            block_count = math.ceil(len(self._map) / BLOCK)
            if len(self._map) != size or self._checksums.shape != (block_count,):
                raise ValueError("wrong size")
            self._is_unverified = np.ones(block_count, bool)
            self._map.madvise(mmap.MADV_RANDOM)  # shuffled samples would waste the kernel's read-ahead
            self._verify([0])  # the block with the .npy header
            self._array = npy.view(self._map)
        except (ValueError, FileNotFoundError):
            raise DamagedError(self._damage_message) from None
        self.shape = self._array.shape
        self.dtype = self._array.dtype
        self._data_start = npy.data_offset(self._map)
        self._row_bytes = self._array[:1].nbytes

    def __len__(self) -> int:
        return len(self._array)

    def take(self, rows: Ints) -> Array:
        """Return a copy of these rows, with the shape (*rows.shape, *shape of a row)."""
        if not self._is_all_verified and self._row_bytes:
            # A row can span several blocks. Its bytes at every BLOCK and its last byte together lie in all of them.
            offsets_in_row = np.append(np.arange(0, self._row_bytes, BLOCK), self._row_bytes - 1)
            row_starts = self._data_start + rows.reshape(-1, 1) * self._row_bytes
            blocks = (row_starts + offsets_in_row) // BLOCK
            unverified = np.unique(blocks[self._is_unverified[blocks]]).tolist()
            # With this hint the disk reads the blocks in parallel, and not one page at a time as they are touched.
            for block in unverified:
                self._map.madvise(mmap.MADV_WILLNEED, block * BLOCK, BLOCK)
            self._verify(unverified)
        return self._array.take(rows, axis=0)

    def span(self, start: int, stop: int) -> Array:
        """Return a read-only view of rows `start` to `stop - 1`. As in a slice, `stop` may lie past the end."""
        if not self._is_all_verified:
            start_byte = self._data_start + start * self._row_bytes
            stop_byte = self._data_start + min(stop, len(self)) * self._row_bytes
            blocks = range(start_byte // BLOCK, math.ceil(stop_byte / BLOCK))
            if len(blocks) > 1:
                self._map.madvise(mmap.MADV_WILLNEED, blocks.start * BLOCK, len(blocks) * BLOCK)
            self._verify(blocks)
        return self._array[start:stop]

    def _verify(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if self._is_unverified[block]:
                content = self._map[block * BLOCK : (block + 1) * BLOCK]
                if xxhash.xxh3_64_intdigest(content) != self._checksums[block]:
                    raise DamagedError(self._damage_message)
                self._is_unverified[block] = False
        self._is_all_verified = not self._is_unverified.any()
