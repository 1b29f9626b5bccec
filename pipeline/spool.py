"""The spool: a temporary file that holds a build's arrays between its stages.

The driver, which is the process that runs the build, keeps only a small handle for each array. So its memory does not
grow with the number of steps in the dataset.
"""

import math
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from roboshard.format.npy import Array


@dataclass(frozen=True, slots=True)
class Parked:
    """A handle to an array in a spool.

    Attributes:
        offset: Where the array starts in the file, in bytes.
        dtype: The array's dtype.
        shape: The array's shape.
        column_order: The order in which its columns are fetched, which lines up the dimensions of merged sources. If
            empty, they keep their stored order.
    """

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    column_order: tuple[int, ...] = ()

    def rows(self, start: int, stop: int | None) -> "Parked":
        """Return a handle to `array[start:stop]`, without reading anything."""
        kept_rows = range(self.shape[0])[start:stop]  # clipped to the array, as a slice of it would be
        row_shape = self.shape[1:]
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        offset = self.offset + kept_rows.start * row_bytes
        return Parked(offset, self.dtype, (len(kept_rows), *row_shape), self.column_order)


class Spool:
    """Appends arrays to a file, and reads them back.

    Args:
        file: An empty file that is open for reading and writing. The caller closes it.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = 0
        self._is_at_end = True

    def park(self, array: Array) -> Parked:
        """Append an array, and return the handle that fetches it."""
        if not self._is_at_end:  # a seek flushes the write buffer, so it is skipped where possible
            self._file.seek(self._size)
            self._is_at_end = True
        handle = Parked(self._size, array.dtype, array.shape)
        self._size += self._file.write(np.ascontiguousarray(array).data)
        return handle

    def fetch(self, handle: Parked, start: int = 0, stop: int | None = None) -> Array:
        """Read `array[start:stop]`. As in a slice, `stop` may lie past the end. The result may be read-only."""
        handle = handle.rows(start, stop)
        self._is_at_end = False
        self._file.seek(handle.offset)
        data = self._file.read(math.prod(handle.shape) * handle.dtype.itemsize)
        values = np.frombuffer(data, handle.dtype).reshape(handle.shape)
        if handle.column_order:
            return values.take(handle.column_order, axis=1)
        return values
