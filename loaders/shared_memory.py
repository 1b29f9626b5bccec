"""NumPy arrays in memory that a loader shares with its worker processes, so that they are made once and not copied.

A `SharedArray` can be pickled in three ways:

- `pickle_for_child` refers to it by a file descriptor, which the loader's own workers inherit.
- `multiprocessing`, as used by a PyTorch DataLoader's workers, passes them a duplicate of that descriptor.
- Plain `pickle` stores a copy of the values.
"""

import copyreg
import io
import math
import mmap
import os
import pickle
import tempfile
import weakref
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from roboshard.format.npy import Array


def _anonymous_file() -> int:
    """Open a file that has no name, so that it cannot be left behind and the size of /dev/shm does not limit it."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("roboshard")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedArray:
    """An array in shared memory. A new one is all zeros, and takes memory only where it is written.

    Args:
        shape: The array's shape.
        dtype: Its dtype.
        descriptor: The file of an existing shared array, which this object then closes. By default a new file is made.

    Attributes:
        array: The NumPy array.
        mapping: The memory map that holds it.
        descriptor: The file that is mapped.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, descriptor: int | None = None) -> None:
        size = max(1, math.prod(shape) * np.dtype(dtype).itemsize)  # an empty file cannot be mapped
        self.descriptor = _anonymous_file() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        if descriptor is None:
            os.ftruncate(self.descriptor, size)
        self.mapping = mmap.mmap(self.descriptor, size)
        self.array: Array = np.ndarray(shape, dtype, self.mapping)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_copy, (self.array,)


def _from_copy(array: Array) -> SharedArray:
    shared = SharedArray(array.shape, array.dtype)
    shared.array[...] = array
    return shared


def _from_multiprocessing(shape: tuple[int, ...], dtype: DTypeLike, handle: Any) -> SharedArray:
    return SharedArray(shape, dtype, handle.detach())


def _reduce_for_multiprocessing(shared: SharedArray) -> tuple[Any, ...]:
    return _from_multiprocessing, (shared.array.shape, shared.array.dtype, DupFd(shared.descriptor))


ForkingPickler.register(SharedArray, _reduce_for_multiprocessing)


def pickle_for_child(value: object) -> tuple[bytes, list[int]]:
    """Pickle a value for a child process, without copying the shared arrays in it.

    Returns:
        The pickle, and the file descriptors that the child must inherit under the same numbers in order to load it.
    """
    descriptors = []

    def reduce_to_descriptor(shared: SharedArray) -> tuple[Any, ...]:
        descriptors.append(shared.descriptor)
        return SharedArray, (shared.array.shape, shared.array.dtype, shared.descriptor)

    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, SharedArray: reduce_to_descriptor}
    pickler.dump(value)
    return file.getvalue(), descriptors
