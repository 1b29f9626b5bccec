"""Encodes a picture or a depth map as the content of a tar member, and decodes it again.

The build's `--codec` chooses one of three: "raw" (a plain .npy file), "zstd" (a compressed .npy file) or "jpeg".
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, Protocol

import numpy as np
import simplejpeg

from roboshard.format import npy, tar
from roboshard.transforms.geometry import Pixels

CODECS: tuple[Literal["raw", "zstd", "jpeg"], ...] = ("raw", "zstd", "jpeg")
ZSTD_LEVEL = 1


@dataclass(frozen=True)
class JpegSettings:
    """The JPEG encoder's settings. The fields have the names of the build's options.

    Attributes:
        jpeg_quality: The quality, up to 100.
        jpeg_chroma: The chroma subsampling. Source video is nearly always "420" already, and "444" takes about 1.5
            times as long to decode.
    """

    jpeg_quality: int = 95
    jpeg_chroma: str = "420"

    @classmethod
    def of(cls, recipe: Mapping[str, Any]) -> "JpegSettings":
        """Read the settings from a manifest's record of the build's options. Absent ones take their defaults."""
        return cls(**{field.name: recipe[field.name] for field in fields(cls) if recipe.get(field.name)})

    def changed(self) -> dict[str, Any]:
        """Return the settings that differ from the defaults.

        Only these are written to a manifest, so that the id of a version with default settings does not depend on them.
        """
        defaults = vars(JpegSettings())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}


class DecodedJpeg(np.ndarray[Any, np.dtype[np.uint8]]):
    """A decoded picture that carries its JPEG file, so that a rebuild can store it without a second lossy encoding.

    A slice or a copy of the array falls back to the class's defaults, so changed pixels are always encoded anew.
    """

    jpeg = b""  # the file that the pixels were decoded from
    settings: JpegSettings | None = None  # the settings that the file was encoded with


class FrameCodec(Protocol):
    """Converts between a picture and a tar member. `open_codec` makes one."""

    extension: str  # of the member's name, without the first dot

    def encode(self, picture: npy.Array) -> tuple[bytes, bytes | memoryview]:
        """Encode a C-contiguous picture.

        Returns:
            The member's content as (head, body). The version's index points at the body alone, so a loader never reads
            the head. Only the raw codec has a head, which is its .npy header.
        """

    def decode(self, body: Pixels, pixels: memoryview) -> None:
        """Decode a member's body, a flat uint8 array, into `pixels`, a flat buffer of exactly the picture's size.

        Raises:
            ValueError: The body does not hold a picture of that size.
        """


class _RawCodec:
    extension = "npy"

    def encode(self, picture: Pixels) -> tuple[bytes, memoryview]:
        # The header is padded to a whole tar block. The pixels then start on a disk sector, which direct I/O needs in
        # order to read them straight into a batch.
        head = npy.header(picture.dtype, picture.shape, tar.BLOCK)
        return head, picture.data.cast("B")

    def decode(self, body: Pixels, pixels: memoryview) -> None:
        pixels[:] = body.data


class _ZstdCodec:
    extension = "npy.zst"

    def __init__(self) -> None:
        from numcodecs import Zstd  # slow to import, and only this codec needs it

        self._zstd = Zstd(level=ZSTD_LEVEL)

    def encode(self, picture: Pixels) -> tuple[bytes, bytes]:
        return b"", self._zstd.encode(npy.dumps(picture))

    def decode(self, body: Pixels, pixels: memoryview) -> None:
        try:
            npy_file = self._zstd.decode(body)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        pixels[:] = np.frombuffer(npy_file, np.uint8, offset=npy.data_offset(npy_file)).data


class _JpegCodec:
    extension = "jpg"

    def __init__(self, settings: JpegSettings) -> None:
        self._settings = settings

    def encode(self, picture: Pixels) -> tuple[bytes, bytes]:
        settings = self._settings
        if isinstance(picture, DecodedJpeg) and picture.settings == settings:
            return b"", picture.jpeg
        return b"", simplejpeg.encode_jpeg(picture, settings.jpeg_quality, colorsubsampling=settings.jpeg_chroma)

    def decode(self, body: Pixels, pixels: memoryview) -> None:
        decoded = simplejpeg.decode_jpeg(body, buffer=pixels)
        if decoded.size != len(pixels):
            raise ValueError("the picture has another size")


def open_codec(name: str, jpeg: JpegSettings | None = None) -> FrameCodec:
    """Make the codec that has this name in `CODECS`. The `jpeg` settings matter only for encoding."""
    if name == "jpeg":
        return _JpegCodec(jpeg or JpegSettings())
    if name == "zstd":
        return _ZstdCodec()
    return _RawCodec()
