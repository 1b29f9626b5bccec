"""Writes and reads NumPy's .npy format, version 1.0.

The header is written here and not by `np.save`, because a version's id is a hash of these bytes, and must not change
with NumPy's release.
"""

import io
import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# A file starts with these 8 bytes and a 2-byte length. A text of that length describes the array, and the data follows.
_MAGIC_AND_VERSION = b"\x93NUMPY\x01\x00"
_LENGTH_START = len(_MAGIC_AND_VERSION)
_TEXT_START = _LENGTH_START + 2
_MAX_HEADER_BYTES = 4096


@lru_cache(maxsize=256)
def header(dtype: np.dtype[Any], shape: tuple[int, ...], unit: int = 64) -> bytes:
    """Return the header of a C-ordered array, padded with spaces to a multiple of `unit` bytes."""
    descr = dtype.descr if dtype.names else dtype.str
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape!r}, }}"
    unpadded_size = _TEXT_START + len(text) + len("\n")
    text += " " * (-unpadded_size % unit) + "\n"
    return _MAGIC_AND_VERSION + len(text).to_bytes(2, "little") + text.encode()


def dumps(array: Array) -> bytes:
    """Return an array as a whole .npy file."""
    return header(array.dtype, array.shape) + array.tobytes()


def data_offset(buffer: Any) -> int:
    """Return the byte at which the data starts, in a buffer that holds a .npy file."""
    text_length = int.from_bytes(buffer[_LENGTH_START:_TEXT_START], "little")
    return _TEXT_START + text_length


def view(buffer: Any) -> Array:
    """Return the array in a buffer that holds exactly one .npy file, without copying it.

    Raises:
        ValueError: The buffer is no such file, or the array is in Fortran order or holds Python objects.
    """
    stream = io.BytesIO(buffer[:_MAX_HEADER_BYTES])
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError("not a version 1.0 .npy file")
    shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    data_start = stream.tell()
    expected_size = data_start + math.prod(shape) * dtype.itemsize
    if is_fortran_order or dtype.hasobject or expected_size != len(buffer):
        raise ValueError("the header does not describe the data")
    return np.ndarray(shape, dtype, buffer, data_start)
