"""Scaling pictures to their stored size, with the same bytes on every processor."""

import av
from av.video.reformatter import Interpolation, VideoReformatter

from pipeline.sources.base import Picture
from roboshard.geometry import Pixels, Size, centre, scaled_size

_FLAGS = int(Interpolation.BILINEAR | Interpolation.BITEXACT | Interpolation.ACCURATE_RND)


def size_of(picture: Picture) -> Size:
    return (picture.height, picture.width) if isinstance(picture, av.VideoFrame) else picture.shape[:2]


class Resizer:
    """For one camera: a reformatter is fast only while its input keeps the same size and format."""

    def __init__(self, target: Size, mode: str, bgr: bool) -> None:
        self._target, self._mode, self._bgr = target, mode, bgr
        self._reformatter = VideoReformatter()

    def __call__(self, picture: Picture) -> Pixels:
        height, width = scaled_size(size_of(picture), self._target, self._mode)
        if not isinstance(picture, av.VideoFrame):
            picture = picture[:, :, ::-1] if self._bgr else picture
            if picture.shape[:2] == self._target and picture.flags.c_contiguous:
                return picture
            if picture.shape[:2] == (height, width):
                return centre(picture, self._target)
            picture = av.VideoFrame.from_ndarray(picture, "rgb24")
        # swscale honours a frame's colour tags, and takes an untagged one for limited-range BT.601, as LeRobot writes.
        scaled = self._reformatter.reformat(picture, width, height, "rgb24", interpolation=_FLAGS, threads=1)
        return centre(scaled.to_ndarray(), self._target)  # type: ignore[arg-type]
