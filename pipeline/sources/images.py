"""Decodes image files (PNG, JPEG and others) that a dataset stores one per step.

In every function, `where` names the picture for error messages, as in "step 3 of obs/image in demo.hdf5".

A *wide* picture has a single channel of more than 8 bits, as a depth map does. The word is not about its size.
"""

import contextlib
import io
import re
from collections.abc import Iterator

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.transforms.geometry import MAX_SIDE, Pixels

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")
_JPEG_START = b"\xff\xd8"
_WIDE_MODES = ("I", "F")  # the first letters of Pillow's modes for wide pictures, such as "I;16" and "F"
# The first bytes of a file in each of _FORMATS.
_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|RIFF.{4}WEBP|BM.{4}\0{4}|II\*\0|MM\0\*", re.DOTALL)


def check_size(height: int, width: int, where: str) -> None:
    """Raise BadEpisode if a picture is too large to be decoded safely."""
    if max(height, width) > MAX_SIDE:
        raise BadEpisode("picture too large", f"{where} is {height}x{width}, and the limit is {MAX_SIDE} a side")


def is_image_file(data: bytes) -> bool:
    return bool(_SIGNATURE.match(data))


def rows_as_bytes(values: Array) -> Array:
    """Turn an array whose rows are image files into (rows,) of bytes.

    The zeros that fill a short file up to the array's width are kept, since decoders ignore them.
    """
    return np.array([row if isinstance(row, bytes) else row.tobytes() for row in values], object)


@contextlib.contextmanager
def _decoding(where: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise BadEpisode("unreadable picture", f"{where} is none of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BadEpisode("unreadable picture", f"{where} is damaged ({error})") from None


@contextlib.contextmanager
def _open_image(data: bytes, where: str) -> Iterator[Image.Image]:
    with _decoding(where), Image.open(io.BytesIO(data), formats=_FORMATS) as image:
        check_size(image.height, image.width, where)
        yield image


def wide_kind(data: bytes) -> str:
    """Return "I" (integers) or "F" (floats) for a wide picture, and "" for any other or unreadable file."""
    with contextlib.suppress(BadEpisode), _open_image(data, "") as image:
        return image.mode[0] if image.mode.startswith(_WIDE_MODES) else ""
    return ""


def decode_image(data: bytes, where: str, fast_dct: bool = False) -> Pixels:
    """Decode a colour or grey image file.

    Args:
        data: The file's bytes.
        where: Names the picture in errors.
        fast_dct: Whether to decode a JPEG with the faster, slightly less exact inverse transform.

    Returns:
        uint8 RGB of shape (H, W, 3).

    Raises:
        BadEpisode: If the file is damaged, too large, or wide.
    """
    if data.startswith(_JPEG_START):
        with _decoding(where):
            height, width, *_ = simplejpeg.decode_jpeg_header(data)
            check_size(height, width, where)
            return np.asarray(simplejpeg.decode_jpeg(data, fastdct=fast_dct))
    with _open_image(data, where) as image:
        if image.mode.startswith(_WIDE_MODES):
            raise BadEpisode("not a colour picture", f"{where} holds depth or other values wider than 8 bits")
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def decode_wide_image(data: bytes, where: str, packed_floats: bool = False) -> Array:
    """Decode an image file that has one channel of more than 8 bits, such as a depth map.

    Args:
        data: The file's bytes.
        where: Names the picture in errors.
        packed_floats: Whether to read each pixel of an RGBA file as the four bytes of a float32, which is how
            tensorflow-datasets stores float images.

    Returns:
        The values in the file's own dtype, with the shape (H, W).

    Raises:
        BadEpisode: If the file is damaged, too large, or has 8-bit values.
    """
    with _open_image(data, where) as image:
        if packed_floats and image.mode == "RGBA":
            return np.asarray(image).view("<f4")[:, :, 0]
        if not image.mode.startswith(_WIDE_MODES):
            raise BadEpisode("not a depth map", f"{where} has 8-bit values, in the mode {image.mode}")
        return np.asarray(image)
