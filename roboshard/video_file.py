"""Writes pictures to an H.264 video, for previews, films of evaluations and recorded episodes."""

from fractions import Fraction
from pathlib import Path

import av
from typing_extensions import Self

from roboshard.errors import ConfigError
from roboshard.transforms.geometry import Pixels


class VideoFile:
    """A video that is being written. Use it in a `with` block, whose end finishes the file.

    Args:
        path: The file to write. Its folder is created if it is missing.
        fps: The frames per second.
        keyframes: The most frames from one keyframe to the next. Fewer make a larger file that is faster to seek in.

    Raises:
        ConfigError: The path does not end in .mp4, .mkv or .mov.
    """

    def __init__(self, path: Path, fps: float, keyframes: int = 2) -> None:
        if path.suffix.lower() not in (".mp4", ".mkv", ".mov"):
            raise ConfigError(f"{path} must end in .mp4, .mkv or .mov.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._container = av.open(str(path.absolute()), "w")
        # With more than one thread, the video would depend on the number of cores, as would the id of a build from it.
        options = {"crf": "16", "g": str(keyframes), "threads": "1"}
        rate = Fraction(fps).limit_denominator(1001)  # NTSC's 29.97 is 30000/1001
        self._stream = self._container.add_stream("libx264", rate, options)
        self._has_frames = False

    def __enter__(self) -> Self:
        return self

    def add(self, picture: Pixels) -> None:
        """Append a uint8 RGB picture (H, W, 3). The first one sets the video's size."""
        if not self._has_frames:
            height, width = picture.shape[:2]
            self._stream.height = height
            self._stream.width = width
            has_even_sides = height % 2 == 0 and width % 2 == 0  # which 4:2:0 chroma subsampling needs
            self._stream.pix_fmt = "yuv420p" if has_even_sides else "yuv444p"
            self._has_frames = True
        frame = av.VideoFrame.from_ndarray(picture, "rgb24")
        self._container.mux(self._stream.encode(frame))

    def __exit__(self, *_: object) -> None:
        if self._has_frames:
            self._container.mux(self._stream.encode())  # flushes the frames that the encoder still holds
        self._container.close()
