"""Reads a camera whose pictures are stored one by one, as arrays or as image files, and not as a video.

The stored form varies: channels first or last, grey or RGBA, bytes or floats. `StillCamera` records which it is, and
converts each picture to what `Source.frames` yields.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import BadEpisode, CameraInfo
from roboshard.pipeline.sources.images import check_size, decode_image, decode_wide_image, rows_as_bytes

MAX_OUT_OF_RANGE = 0.01  # the fraction of a float picture's values that may lie far outside its range, and be clipped
_READ_BYTES = 16 << 20  # of one camera's pictures are read at a time, or one chunk if that is larger


def fraction_out_of_range(values: Array, top: float) -> float:
    """The fraction of values that lie well outside 0 to `top`. There is a margin, because resampling overshoots."""
    return float(np.mean((values < -top / 10) | (values > top * 1.25)))


@dataclass(frozen=True, slots=True)
class StillCamera:
    """A camera whose pictures are stored one by one, and how to convert them.

    Attributes:
        info: What the dataset's description says about the camera.
        channels_first: Whether an array is stored as (C, H, W).
        scale: The factor that brings an array's values to the range 0 to 255. It is 255 for floats from 0 to 1.
        is_unlit: Whether every sampled picture was black, so that `scale` is only a guess.
    """

    info: CameraInfo
    channels_first: bool = False
    scale: int = 1
    is_unlit: bool = False

    def with_info(self, **changes: Any) -> "StillCamera":
        """A copy with some fields of `info` changed."""
        return replace(self, info=replace(self.info, **changes))

    def picture(self, stored: Array | bytes, where: str) -> Array:
        """Convert one stored picture.

        Args:
            stored: An array of pixels, or the bytes of an image file.
            where: Names the picture in errors.

        Returns:
            uint8 RGB of shape (H, W, 3). If `info.is_wide` (one channel of more than 8 bits), the stored values with
            the shape (H, W).

        Raises:
            BadEpisode: If the picture is damaged, or its shape or values do not fit this camera.
        """
        if isinstance(stored, bytes):
            return decode_wide_image(stored, where) if self.info.is_wide else decode_image(stored, where)
        if stored.ndim == 4 and len(stored) == 1:  # a stack of one picture
            stored = stored[0]
        values = np.moveaxis(stored, 0, -1) if self.channels_first and stored.ndim == 3 else np.atleast_3d(stored)
        allowed_channels = (1,) if self.info.is_wide else (1, 3, 4)
        if values.ndim != 3 or not values.size or values.shape[2] not in allowed_channels:
            raise BadEpisode("not a colour picture", f"{where} has the shape {stored.shape}")
        check_size(values.shape[0], values.shape[1], where)
        if self.info.is_wide:
            return values[:, :, 0]
        pixels = values[:, :, :3]  # drops an alpha channel
        if pixels.dtype != np.uint8:
            pixels = self._to_uint8(pixels, where)
        return np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))  # repeats a grey channel

    def pictures(
        self, read: Callable[[int, int], Array], start: int, stop: int, chunk_steps: int, step_bytes: int, where: str
    ) -> Generator[Array, None, None]:
        """Read and convert the pictures of a chunked array, a few whole chunks at a time.

        Args:
            read: Given a start and a stop, returns those steps of the array.
            start: The first step.
            stop: The step after the last.
            chunk_steps: The steps in one chunk. Reads are aligned to chunks, so that none is decompressed twice.
            step_bytes: The size of one step in memory.
            where: Names the array in errors.

        Yields:
            Each step's picture, as `picture` returns it.
        """
        chunks_per_read = max(1, _READ_BYTES // (chunk_steps * step_bytes))
        steps_per_read = chunks_per_read * chunk_steps
        for aligned_start in range(start - start % steps_per_read, stop, steps_per_read):
            first = max(aligned_start, start)
            values = read(first, min(aligned_start + steps_per_read, stop))
            if values.ndim < 3:  # too few dimensions for pixels, so each row is an image file
                values = rows_as_bytes(values)
            for step, stored in enumerate(values, first):
                yield self.picture(stored, f"step {step:,} of {where}")

    def _to_uint8(self, values: Array, where: str) -> Array:
        levels = np.rint(values * self.scale)
        if np.isnan(levels).any() or fraction_out_of_range(levels, top=255) > MAX_OUT_OF_RANGE:
            raise BadEpisode("not a colour picture", f"{where} has values outside 0 to {255 // self.scale}")
        if self.scale == 1 and levels.max() <= 1 and (levels != values).any():
            raise BadEpisode("not a colour picture", f"{where} runs from 0 to 1, and other pictures to 255")
        return np.asarray(levels.clip(0, 255), np.uint8)
