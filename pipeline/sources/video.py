"""Decodes an episode's frames from a video file with PyAV: one frame for each row (step), turned upright.

A *clip* is the part of a video that belongs to one episode. This module measures when the clip's frames are shown,
lets pairing.py choose one for each row, and decodes those. A packet's `pts` is when its frame is shown, and its `dts`
is when it is decoded. Both count *ticks* of the stream's time base.
"""

import contextlib
from collections.abc import Generator, Iterator
from itertools import chain

import av
import numpy as np
from av.video.reformatter import Interpolation

from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import BadEpisode, Picture
from roboshard.pipeline.sources.files import SourceFile
from roboshard.pipeline.sources.images import check_size
from roboshard.pipeline.sources.pairing import RATE_TOLERANCE, Clip, Seconds, Timing, pair
from roboshard.store.storage import FileInfo, Storage
from roboshard.transforms.geometry import MAX_SIDE

# FFmpeg's flags for conversions that give the same pixels on every CPU.
EXACT_SCALING = int(Interpolation.BILINEAR | Interpolation.BITEXACT | Interpolation.ACCURATE_RND)

_TIME_TOLERANCE = 0.25  # a frame may miss its expected time by this fraction of the shortest gap between frames
_CONTEXT_FRAMES = 256  # are timed on either side of an uneven clip, since they help to show where it begins
_INDEX_CONTEXT_FRAMES = 8  # are checked for even spacing on either side of a clip, so that a short one shows jitter too
_MAX_UNEVENNESS = 0.1  # the gaps between evenly spaced frames differ by at most this fraction of the longest
_UNKNOWN_DURATION = 2**62  # ticks, longer than any video
# A playlist that is named .mp4 must not make FFmpeg open other files or network addresses.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "none"}
_DECODER_OPTIONS = {"max_pixels": str(MAX_SIDE**2)}


def _display_matrix(frame: av.VideoFrame, path: str) -> Array | None:
    """The rotation or mirroring that a player would apply to a frame, or None if it would apply none.

    The result is [[a, b], [c, d]] with entries of -1, 0 and 1. A player shows the pixel (x, y) at (ax + cy, bx + dy).
    """
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return None
    matrix = np.sign(np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2])
    if np.count_nonzero(matrix) > 2:  # the angle is not a multiple of 90 degrees
        raise BadEpisode("unreadable video", f"{path} is to be shown turned by {frame.rotation} degrees")
    if not matrix.any() or (matrix == np.eye(2)).all():
        return None
    return matrix


def _upright(pixels: Array, matrix: Array | None) -> Array:
    """Apply a `_display_matrix` to a picture."""
    if matrix is None:
        return pixels
    swaps_axes = matrix[0, 1] != 0
    if swaps_axes:
        pixels = pixels.swapaxes(0, 1)
    x_direction, y_direction = matrix.sum(axis=0).tolist()
    return np.ascontiguousarray(pixels[:: y_direction or 1, :: x_direction or 1])


class VideoReader:
    """One open video file, which `close()` closes.

    Each clip is decoded from only the packets that it needs, so damage elsewhere in the file does not affect it.

    Args:
        storage: Where the file is.
        file: The video.
        threads: How many threads the decoder may use.

    Raises:
        BadEpisode: If the file is not a video that can be decoded, or its pictures are too large.
    """

    def __init__(self, storage: Storage, file: FileInfo, threads: int) -> None:
        self.info = file
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context(SourceFile(storage, file))
            with self._decoding():
                container = av.open(
                    self._file,
                    "r",
                    container_options=_CONTAINER_OPTIONS,
                    buffer_size=128 << 10,
                    metadata_errors="ignore",
                )
                self._container = stack.enter_context(container)
                streams = self._container.streams.video
                if not streams or not streams[0].codec_context or not streams[0].time_base:
                    raise BadEpisode("unreadable video", f"{file.path} has no video stream that can be decoded")
            self._stream = streams[0]
            decoder = self._stream.codec_context
            check_size(decoder.height, decoder.width, file.path)
            decoder.options = dict(_DECODER_OPTIONS)
            decoder.thread_count = threads
            decoder.thread_type = "AUTO"
            self._seconds_per_tick = float(streams[0].time_base)
            self._first_tick = self._stream.start_time or 0
            self.close = stack.pop_all().close

    @property
    def wide_bits(self) -> int:
        """The bits per pixel if the video has a single channel of more than 8 bits, as depth has. Otherwise 0."""
        pixel_format = self._stream.codec_context.format
        bits = [component.bits for component in pixel_format.components] if pixel_format else []
        return bits[0] if len(bits) == 1 and bits[0] > 8 else 0

    def frames(self, clip: Clip, start: int, stop: int, wide: bool = False) -> Generator[Picture, None, None]:
        """Decode the pictures of some of a clip's rows.

        Args:
            clip: The episode's part of this video.
            start: The first row.
            stop: The row after the last.
            wide: Whether the video must have a single channel of more than 8 bits, whose values are wanted.

        Yields:
            For each row a PyAV frame, or a uint8 RGB array of shape (H, W, 3) if it had to be turned upright. With
            `wide`, an (H, W) array of the channel's values.

        Raises:
            BadEpisode: If the video is damaged, or has no frame of its own for each row.
        """
        if wide and not self.wide_bits:
            raise BadEpisode("not a depth map", f"{self.info.path} has colours or 8-bit values")
        matrix = None
        with contextlib.closing(self._frames_of_rows(clip, start, stop)) as frames:
            for index, frame in enumerate(frames):
                if index == 0:
                    matrix = _display_matrix(frame, self.info.path)
                if wide:
                    yield _upright(frame.to_ndarray(), matrix)
                elif matrix is not None:
                    yield _upright(frame.reformat(format="rgb24", interpolation=EXACT_SCALING).to_ndarray(), matrix)
                else:
                    yield frame

    def _frames_of_rows(self, clip: Clip, start: int, stop: int) -> Generator[av.VideoFrame, None, None]:
        """Decode the clip, and keep the frames that are paired with rows start .. stop - 1."""
        path = self.info.path
        with self._decoding():
            timing = self._measure_timing(clip)
            times = pair(clip, timing)
            known_times = times if timing.frame_times is None else timing.frame_times
            shortest_gap = np.diff(known_times).min(initial=1 / timing.rate)
            tolerance = _TIME_TOLERANCE * shortest_gap
            row = start
            for frame in self._decode(times[start:stop], tolerance):
                # A decoder hides damage by copying from other frames, and then only sets `is_corrupt`.
                if frame.pts is None or frame.is_corrupt:
                    raise BadEpisode("unreadable video", f"{path} has a damaged frame near {times[start]:.3f} s")
                frame_time = self._seconds(frame.pts)
                if row == stop or frame_time < times[row] - tolerance:  # no row wants this frame
                    continue
                if frame_time > times[row] + tolerance:  # the row's frame never came
                    break
                yield frame
                row += 1
            if row < stop:
                detail = f"{path} has no frame at {times[row]:.3f} s, for row {row} of {clip.length}"
                raise BadEpisode("missing frames", detail)

    def _decoding(self) -> contextlib.AbstractContextManager[None]:
        return self._file.decoding("unreadable video", av.FFmpegError)

    def _seconds(self, ticks: int) -> float:
        """Convert a pts or a dts to seconds from the file's first frame."""
        return (ticks - self._first_tick) * self._seconds_per_tick

    def _measure_timing(self, clip: Clip) -> Timing:
        """Find a clip's rate and count of frames, and each frame's time unless they are evenly spaced."""
        rate, matches_fps = self._frame_rate(clip.fps)
        if self._is_evenly_spaced(clip) and (clip.stamps is None or clip.end is not None):
            frame_times = None
        else:
            frame_times = self._frame_times(clip, margin=_CONTEXT_FRAMES / rate)
        if clip.end is not None:
            count = round((clip.end - clip.start) * rate)
        elif frame_times is not None:
            count = len(frame_times)
        else:
            # A file that was cut without re-encoding still stores frames that its duration leaves out.
            duration = (self._stream.duration or _UNKNOWN_DURATION) * self._seconds_per_tick
            count = min(self._stream.frames, round(duration * rate))
        return Timing(rate, matches_fps, count, frame_times)

    def _frame_rate(self, fps: float) -> tuple[float, bool]:
        """The video's frame rate, and whether it matches the rows' `fps`."""
        stated = (self._stream.guessed_rate, self._stream.average_rate)
        rates = [float(rate) for rate in stated if rate] or [fps]
        for rate in rates:
            # LeRobot's converter truncates the rate, so that rows at "29" fps go with a video at 29.97.
            if int(rate) == fps or abs(rate / fps - 1) < RATE_TOLERANCE:
                return rate, True
        return rates[0], False

    def _is_evenly_spaced(self, clip: Clip) -> bool:
        """Whether the container's index lists a clip's frames as evenly spaced, which saves reading them twice."""
        index = self._stream.index_entries
        lists_every_frame = 0 < self._stream.frames <= len(index)
        if not lists_every_frame:
            return False

        def entry_at(seconds: float) -> int:
            tick = index[0].timestamp + int(seconds / self._seconds_per_tick)
            return max(0, index.search_timestamp(tick, any_frame=True))

        first = 0 if clip.end is None else entry_at(clip.start)
        last = len(index) - 1 if clip.end is None else entry_at(clip.end)
        entries = range(max(0, first - _INDEX_CONTEXT_FRAMES), min(last + 1 + _INDEX_CONTEXT_FRAMES, len(index)))
        gaps = np.diff([index[entry].timestamp for entry in entries])
        return len(gaps) == 0 or bool(np.ptp(gaps) <= _MAX_UNEVENNESS * gaps.max())

    def _frame_times(self, clip: Clip, margin: float) -> Seconds:
        """The ascending times of the frames in a clip and within `margin` seconds of it. Nothing is decoded."""
        earliest = max(0.0, clip.start - margin)
        latest = np.inf if clip.end is None else clip.end + margin
        times = []
        for packet in self._packets_from(earliest):
            if packet.dts is not None and self._seconds(packet.dts) > latest:
                break
            if packet.pts is not None and earliest <= self._seconds(packet.pts) <= latest:
                times.append(self._seconds(packet.pts))
        return np.sort(np.array(times, np.float64))

    def _packets_from(self, time: float, tolerance: float = 0.0) -> Iterator["av.Packet[av.VideoStream]"]:
        """Packets in decoding order, beginning with a keyframe that is shown no later than `time + tolerance`."""
        rewind = 0.0
        while True:
            target = max(time + tolerance - rewind, 0.0)
            self._container.seek(self._first_tick + int(target / self._seconds_per_tick), stream=self._stream)
            packets = (packet for packet in self._container.demux(self._stream) if packet.size)
            keyframe = next(packets, None)
            if keyframe is None:
                return iter(())
            if target == 0 or keyframe.pts is None or self._seconds(keyframe.pts) <= time + tolerance:
                break
            # With B-frames, a seek can land on a keyframe that is decoded before `time` but shown after it.
            rewind = 2 * rewind + 0.5

        keyframe_pts = keyframe.pts
        packets_from_keyframe = chain([keyframe], packets)
        if not keyframe_pts:
            return packets_from_keyframe
        # In an open GOP, the frames that are shown before the keyframe depend on earlier ones, which were not read.
        return (packet for packet in packets_from_keyframe if packet.pts is None or packet.pts >= keyframe_pts)

    def _decode(self, times: Seconds, tolerance: float) -> Iterator[av.VideoFrame]:
        """Decode from the keyframe before `times` until all their frames are out. Other frames are yielded too."""
        decoder = self._stream.codec_context
        still_wanted = len(times)
        for packet in self._packets_from(times[0], tolerance):
            if packet.dts is not None and self._seconds(packet.dts) > times[-1] + tolerance:
                break
            if packet.is_corrupt:
                raise BadEpisode("unreadable video", f"{self.info.path} is cut short at byte {self.info.size:,}")
            yield from decoder.decode(packet)
            if packet.pts is not None:
                frame_time = self._seconds(packet.pts)
                nearest = min(int(times.searchsorted(frame_time - tolerance)), len(times) - 1)
                if abs(times[nearest] - frame_time) <= tolerance:
                    still_wanted -= 1
                if not still_wanted:
                    break
        yield from decoder.decode(None)  # flushes the frames that the decoder has held back


class VideoReaders:
    """Keeps each camera's last video open, since neighbouring episodes may share the file."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._readers: dict[int, VideoReader] = {}

    def reader(self, camera: int, file: FileInfo, threads: int) -> VideoReader:
        """The reader of `file` for the camera with this index. That camera's previous file, if another, is closed."""
        if camera in self._readers and self._readers[camera].info != file:
            self._readers.pop(camera).close()
        if camera not in self._readers:
            self._readers[camera] = VideoReader(self._storage, file, threads)
        return self._readers[camera]

    def close(self) -> None:
        while self._readers:
            _, reader = self._readers.popitem()
            reader.close()
