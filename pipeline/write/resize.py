"""Turning decoded pictures and depth maps into what a shard stores: upright, in RGB order and at the stored size.

The scaler's settings give the same bytes on every processor, because a version's id depends on them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from roboshard.pipeline.sources.base import Picture, size_of
from roboshard.transforms.depth import Millimetres, resized_depth, to_millimetres
from roboshard.transforms.geometry import Pixels, Size, centre, scaled_size


class Resizer:
    """Resizes the pictures of one colour camera.

    Each camera needs its own, since PyAV's scaler is fast only while its input keeps the same size and pixel format.
    PyAV is imported on first use. So arrays that need no scaling, such as those of `make gpu-check`, work without it.

    Args:
        target: The stored (height, width).
        mode: How a picture of another aspect ratio is fitted: "stretch", "pad" or "crop".
        bgr: Whether to swap red and blue.
        upside_down: Whether to reverse the rows.
    """

    def __init__(self, target: Size, mode: str, bgr: bool = False, upside_down: bool = False) -> None:
        self._target = target
        self._mode = mode
        self._needs_flip = bgr or upside_down
        self._row_step = -1 if upside_down else 1
        self._channel_step = -1 if bgr else 1

    def __call__(self, picture: Picture) -> Pixels:
        """Turn a video frame, or a uint8 array (H, W, 3), into uint8 RGB (height, width, 3) of the target size."""
        size = scaled_size(size_of(picture), self._target, self._mode)  # before any padding or cropping
        if self._needs_flip:
            if not isinstance(picture, np.ndarray):  # only an array can be flipped
                picture = self._scale(picture, *size)
            picture = picture[:: self._row_step, :, :: self._channel_step]
        if isinstance(picture, np.ndarray):
            if picture.shape[:2] == self._target and picture.flags.c_contiguous:
                return picture
            if picture.shape[:2] == size:
                return centre(picture, self._target)
        return centre(self._scale(picture, *size), self._target)

    @cached_property
    def _reformatter(self) -> Any:
        from av.video.reformatter import VideoReformatter

        return VideoReformatter()

    def _scale(self, picture: Picture, height: int, width: int) -> Pixels:
        from av import VideoFrame

        from roboshard.pipeline.sources.video import EXACT_SCALING

        if isinstance(picture, np.ndarray):
            picture = VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
        # swscale honours a frame's colour tags, and takes an untagged one for limited-range BT.601, as LeRobot writes.
        scaled = self._reformatter.reformat(picture, width, height, "rgb24", interpolation=EXACT_SCALING, threads=1)
        pixels: Pixels = scaled.to_ndarray()
        return pixels


@dataclass(frozen=True)
class DepthResizer:
    """Resizes the depth maps of one camera, and converts them to millimetres.

    Attributes:
        target: The stored (height, width).
        mode: How a map of another aspect ratio is fitted: "stretch", "pad" or "crop".
        unit: The metres that a value of 1 stands for in the source.
        upside_down: Whether to reverse the rows.
    """

    target: Size
    mode: str
    unit: float
    upside_down: bool = False

    def __call__(self, depth: Picture) -> Millimetres:
        """Turn a depth map (H, W) in the source's unit into uint16 millimetres of the target size."""
        values = np.asarray(depth)
        if self.upside_down:
            values = values[::-1]
        return to_millimetres(resized_depth(values, self.target, self.mode), self.unit)
