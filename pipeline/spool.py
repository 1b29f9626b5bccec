"""Arrays parked in a temporary file, so that the driver's memory does not grow with the number of steps."""

import math
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from roboshard.format.npy import Array


@dataclass(frozen=True, slots=True)
class Parked:
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    order: tuple[int, ...] = ()  # in which its columns are fetched, if that is not their own

    def rows(self, start: int, stop: int | None) -> "Parked":
        """Rows start .. stop - 1, as far as there are any."""
        count = len(range(self.shape[0])[start:stop])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return Parked(self.offset + start * row_bytes, self.dtype, (count, *self.shape[1:]), self.order)


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size, self._at_end = file, 0, True

    def park(self, array: Array) -> Parked:
        if not self._at_end:  # seeking empties the buffer
            self._file.seek(self._size)
        parked, self._at_end = Parked(self._size, array.dtype, array.shape), True
        self._size += self._file.write(np.ascontiguousarray(array).data)
        return parked

    def fetch(self, parked: Parked, start: int = 0, stop: int | None = None) -> Array:
        """Rows start .. stop - 1, as far as there are any."""
        parked = parked.rows(start, stop)
        self._at_end = False
        self._file.seek(parked.offset)
        data = self._file.read(math.prod(parked.shape) * parked.dtype.itemsize)
        values = np.frombuffer(data, parked.dtype).reshape(parked.shape)
        return values.take(parked.order, axis=1) if parked.order else values
