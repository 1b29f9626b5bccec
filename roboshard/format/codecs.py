"""How a picture is stored in a shard."""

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
    """Named as in a recipe."""

    jpeg_quality: int = 95
    jpeg_chroma: str = "420"  # source video nearly always is, and "444" takes half as long again to decode

    @classmethod
    def of(cls, recipe: Mapping[str, Any]) -> "JpegSettings":
        return cls(**{entry.name: recipe[entry.name] for entry in fields(cls) if recipe.get(entry.name)})

    def changed(self) -> dict[str, Any]:
        """Those that are not the defaults. Only they enter a manifest, so that other recipes keep their ids."""
        defaults = vars(JpegSettings())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}


class DecodedJpeg(np.ndarray[Any, np.dtype[np.uint8]]):
    """A picture that remembers its file, so that storing it again loses nothing. A slice or a copy forgets it."""

    jpeg = b""
    settings: JpegSettings | None = None  # that the file was made with


class FrameCodec(Protocol):
    extension: str

    def encode(self, picture: npy.Array) -> tuple[bytes, bytes | memoryview]:
        """A contiguous picture as a member's two parts: a head, and the body that the index points at."""

    def decode(self, body: Pixels, pixels: memoryview) -> None:
        """Fill `pixels`, the picture's bytes, from a body's. Raises ValueError if they hold something else."""


class _Raw:
    extension = "npy"

    def encode(self, picture: Pixels) -> tuple[bytes, memoryview]:
        # The header fills a tar block, so the pixels start on a sector and a device can write them into a batch.
        return npy.header(picture.dtype, picture.shape, tar.BLOCK), picture.data.cast("B")

    def decode(self, body: Pixels, pixels: memoryview) -> None:
        pixels[:] = body.data


class _Zstd:
    extension = "npy.zst"

    def __init__(self) -> None:
        from numcodecs import Zstd  # slow to import, and only this codec needs it

        self._zstd = Zstd(level=ZSTD_LEVEL)

    def encode(self, picture: Pixels) -> tuple[bytes, bytes]:
        return b"", self._zstd.encode(npy.dumps(picture))

    def decode(self, body: Pixels, pixels: memoryview) -> None:
        try:
            member = self._zstd.decode(body)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        pixels[:] = np.frombuffer(member, np.uint8, offset=npy.data_offset(member)).data


class _Jpeg:
    extension = "jpg"

    def __init__(self, settings: JpegSettings) -> None:
        self._settings = settings

    def encode(self, picture: Pixels) -> tuple[bytes, bytes]:
        settings = self._settings
        if isinstance(picture, DecodedJpeg) and picture.settings == settings:
            return b"", picture.jpeg
        return b"", simplejpeg.encode_jpeg(picture, settings.jpeg_quality, colorsubsampling=settings.jpeg_chroma)

    def decode(self, body: Pixels, pixels: memoryview) -> None:
        if simplejpeg.decode_jpeg(body, buffer=pixels).size != len(pixels):
            raise ValueError("the picture has another size")


def open_codec(name: str, jpeg: JpegSettings | None = None) -> FrameCodec:
    """Decoding needs no settings."""
    if name == "jpeg":
        return _Jpeg(jpeg or JpegSettings())
    return _Zstd() if name == "zstd" else _Raw()
