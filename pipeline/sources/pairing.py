"""Decides which frame of a video belongs to each row (step) of an episode.

Every row must get a frame of its own: no frame is repeated or invented, and if the evidence does not settle the
pairing, the episode is bad. The evidence is the rows' count and timestamps (`Clip`) and the frames' count, rate and
times (`Timing`). This module is arithmetic only. video.py measures the `Timing` and decodes the chosen frames.

`pair` has three ways to pair, which it considers in this order:

1. The rows have irregular timestamps, so those are compared with the frames' times.
2. The frames are unevenly spaced, but each is only a little early or late (*jitter*), so row i gets frame i.
3. Both are evenly spaced, so row i gets the frame at i / fps.

A *spare* frame is one before the first row's frame or after the last row's. Times are in seconds from the video file's
first frame.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.store.storage import FileInfo
from roboshard.transforms.chunking import Ints

Seconds = NDArray[np.float64]

MAX_FRAMES = 10_000_000  # in one clip
RATE_TOLERANCE = 0.01  # two frame rates that differ by less than this fraction count as the same

_MAX_HARMLESS_SPARE = 2  # up to this many spare frames are assumed to be at the end
# Jitter is measured in frames, from the earliest frame to the latest against a steady rate. One dropped or extra frame
# makes it 1, so the limit lies just below that.
_MAX_JITTER = 0.95
_SAME_TIME = 0.02  # two times that are closer than this fraction of a frame count as the same
_CLEARLY_FASTER = 1.25  # with this many frames per row or more, a camera surely runs faster than the rows
_CLEARLY_SLOWER = 0.9  # with fewer frames per row than this, it surely runs slower
_UNPAIRED = "frames and rows do not pair up"


@dataclass(frozen=True, slots=True)
class Clip:
    """The part of one video file that belongs to an episode, and what the episode's rows say about it.

    Attributes:
        file: The video.
        start: When the episode's first frame is shown, in seconds.
        end: When the episode's frames end, in seconds. None if the whole file belongs to the episode.
        length: The number of rows.
        fps: Rows per second.
        stamps: The bytes of the float64 array that `irregular_times` returned for the rows' timestamps. None if row i
            is simply at i / fps.
        spare_at: "start" or "end" if it is known where the spare frames are, and otherwise None.
        first_index: The first row's own frame number. It is above 0 if earlier rows were removed and the rest were
            not renumbered.
    """

    file: FileInfo
    start: float
    end: float | None
    length: int
    fps: float
    stamps: bytes | None
    spare_at: str | None
    first_index: int = 0


@dataclass(frozen=True)
class Timing:
    """What a video file says about the frames of a clip.

    Attributes:
        rate: Frames per second, as the file states it.
        matches_fps: Whether that is the same rate as the rows have, apart from rounding.
        count: The number of frames in the clip.
        frame_times: When each frame in and around the clip is shown, in ascending seconds. None if the frames are
            evenly spaced.
    """

    rate: float
    matches_fps: bool
    count: int
    frame_times: Seconds | None


def irregular_times(stamps: Array, fps: float) -> Seconds | None:
    """Convert an episode's timestamps to seconds, unless they say no more than that row i is at i / fps.

    Args:
        stamps: One timestamp per row. They may count frames, seconds, or milli-, micro- or nanoseconds; the unit is
            inferred from their typical step.
        fps: Rows per second.

    Returns:
        None if each row is within half a frame of i / fps, and otherwise the timestamps in seconds. If any is NaN or
        infinite, they all become 0, so that they match no frame times.
    """
    seconds = stamps.astype(np.float64)
    if not np.isfinite(seconds).all():
        return np.zeros(len(seconds))
    if _is_regular(seconds, fps):
        return None
    typical_step = float(np.median(np.diff(seconds))) if len(seconds) > 1 else 0.0
    if typical_step == 1 and fps > 1.5:  # they count frames. Near 1 fps, a step of 1 is simply a second
        seconds /= fps
    elif 0 < typical_step < 1e12:
        units_per_second = 1000 ** max(0, round(math.log(typical_step * fps, 1000)))
        seconds /= units_per_second
    return None if _is_regular(seconds, fps) else seconds


def _is_regular(seconds: Seconds, fps: float) -> bool:
    return bool((abs(seconds * fps - np.arange(len(seconds))) < 0.5).all())


def frames_to_skip(
    spare: int, spare_at: str | None, where: str, first_index: int = 0, frames_per_row: float = 1.0
) -> int:
    """Decide how many of a camera's spare frames come before the first row's frame. It is all of them, or none.

    Args:
        spare: How many more frames there are than the rows need.
        spare_at: "start" or "end" if it is known where they are.
        where: Names the video or the array in errors.
        first_index: The first row's own frame number, which is how many rows were removed before it.
        frames_per_row: The camera's rate divided by the rows' rate.

    Raises:
        BadEpisode: If nothing tells at which end the spare frames are, and it is not safe to assume the end.
    """
    if spare_at:
        return spare if spare_at == "start" else 0
    frames_of_removed_rows = first_index * frames_per_row
    # A first index of 1 proves nothing, since the writer may simply count from 1.
    if first_index > 1 and spare == round(frames_of_removed_rows):
        return spare
    are_too_many = spare / frames_per_row > _MAX_HARMLESS_SPARE + 0.5
    may_be_at_start = 0 < frames_of_removed_rows <= spare
    if are_too_many or may_be_at_start:
        problem = f"{where} has {spare} frames more than its rows need, and nothing tells at which end"
        raise BadEpisode(_UNPAIRED, f"{problem}; say where with --spare-frames start or end", spare)
    return 0


def pair(clip: Clip, video: Timing) -> Seconds:
    """Choose a frame for each row of a clip.

    Args:
        clip: The episode's part of the video, and its rows.
        video: What the file says about the frames.

    Returns:
        For each row, the time at which its frame is shown. Only decoding shows whether those frames really exist.

    Raises:
        BadEpisode: If there are too few frames, or it is not clear which belong to the rows.
    """
    if video.count > MAX_FRAMES:
        raise BadEpisode("wrong length", f"{clip.file.path} has {video.count:,} frames; the limit is {MAX_FRAMES:,}")
    if video.count < clip.length and video.rate < _CLEARLY_SLOWER * clip.fps and not video.matches_fps:
        problem = f"{clip.file.path} has {video.rate:.4g} frames a second, and the rows {clip.fps:.4g} fps"
        raise BadEpisode("slower camera", f"{problem}, so some have no picture; leave that camera out of --cameras")
    if clip.stamps is not None:
        return _pair_by_timestamps(clip, video, np.frombuffer(clip.stamps, np.float64))
    for rate in _candidate_rates(clip, video):
        times = _pair_despite_jitter(clip, video.frame_times, rate)
        if times is not None:
            return times
    return _pair_by_rate(clip, video)


def _pair_by_timestamps(clip: Clip, video: Timing, stamps: Seconds) -> Seconds:
    """Pair rows whose timestamps are not simply row / fps."""
    frames = _frames_in_clip(clip, video)
    rows = np.arange(clip.length)
    spare = len(frames) - clip.length
    if spare < 0:
        return _evenly_spaced_times(clip, video, rows)
    if spare == 0:
        return frames

    # If rows were removed and their frames were kept, the remaining rows lie exactly at the times of frames.
    row_times = clip.start + stamps
    chosen = _nearest(frames, row_times)
    is_exact = (abs(frames[chosen] - row_times) * video.rate < _SAME_TIME).all()
    if is_exact and (np.diff(chosen) > 0).all():
        return frames[chosen]

    # The rows' clock does not start with the video's, so only the time since the first row is of use.
    elapsed = stamps - stamps[0]
    frames_per_row = 1.0 if video.matches_fps else max(1.0, video.rate / clip.fps)
    frames_beyond_rows = round(float(frames[-1] - frames[0] - elapsed[-1]) * video.rate - (frames_per_row - 1))
    frames_between_rows = np.diff(elapsed) * video.rate
    are_whole_frames_apart = (abs(frames_between_rows - frames_between_rows.round()) < _SAME_TIME).all()

    # In these three cases the timestamps say more than the count of rows does. In any other, pair by position.
    has_gaps = are_whole_frames_apart and frames_between_rows.max(initial=0) > 1.5
    spans_clip = abs(frames_beyond_rows) <= _MAX_HARMLESS_SPARE and spare > _MAX_HARMLESS_SPARE and not clip.spare_at
    is_faster_camera = frames_per_row >= _CLEARLY_FASTER
    if not (has_gaps or spans_clip or is_faster_camera):
        return frames[_frames_to_skip_in(clip, spare) + rows]

    skipped = _frames_to_skip_in(clip, frames_beyond_rows, frames_per_row)
    wanted = frames[0] + skipped / video.rate + elapsed
    chosen = _nearest(frames, wanted)
    repeats_a_frame = (np.diff(chosen) <= 0).any()
    is_over_half_a_row_off = (abs(frames[chosen] - wanted) * video.rate > 0.51 * frames_per_row).any()
    if repeats_a_frame or is_over_half_a_row_off:
        detail = f"{clip.file.path} has {len(frames)} frames for {clip.length} rows, whose timestamps do not say which"
        if not has_gaps and not is_faster_camera:
            detail += "; to pair them by position, pass --spare-frames start or end"
        raise BadEpisode(_UNPAIRED, detail, spare)
    return frames[chosen]


def _candidate_rates(clip: Clip, video: Timing) -> tuple[float, ...]:
    """The steady rates around which the frames may jitter, likeliest first.

    A video's stated rate may be the true one, as 29.97 is for rows at "30" fps. It may also be a mean that jitter or
    an extra frame has moved, and then only the rows' rate is right.
    """
    lasts_as_long_as_rows = clip.end is not None and abs((clip.end - clip.start) * clip.fps - clip.length) < _SAME_TIME
    rates_differ = abs(video.rate / clip.fps - 1) > RATE_TOLERANCE
    is_moved_mean = lasts_as_long_as_rows and rates_differ
    if video.matches_fps and not is_moved_mean:
        return video.rate, clip.fps
    return (clip.fps,)


def _pair_despite_jitter(clip: Clip, frame_times: Seconds | None, rate: float) -> Seconds | None:
    """Pair rows with consecutive frames that are each a little early or late for `rate`. None if they are not so."""
    if frame_times is None or len(frame_times) < clip.length:
        return None
    count = len(frame_times) if clip.end is None else round((clip.end - clip.start) * rate)
    # Whether this is jitter at all is settled first, because `_frames_to_skip_in` may refuse the episode.
    if count < clip.length or _jittered_frames(clip, frame_times, rate, skipped=0) is None:
        return None
    return _jittered_frames(clip, frame_times, rate, _frames_to_skip_in(clip, count - clip.length))


def _jittered_frames(clip: Clip, frame_times: Seconds, rate: float, skipped: int) -> Seconds | None:
    """The times of one frame per row, after the clip's first `skipped` frames. None if they jitter too much."""
    start_time = clip.start + skipped / rate
    if clip.end is None:
        candidates = [skipped]
    else:
        # In a file that episodes share, jitter may have put a neighbour of the first frame nearest to the start.
        nearest = int(_nearest(frame_times, np.array([start_time]))[0])
        candidates = list(range(max(0, nearest - 1), min(nearest + 2, len(frame_times))))

    for first in candidates:
        # How late every frame is, in frames, if frame `first` is the one that is due at `start_time`.
        lateness = (frame_times - start_time) * rate - (np.arange(len(frame_times)) - first)
        stop = first + clip.length
        is_right_start = (
            clip.end is None
            or abs(lateness[first]) < _SAME_TIME
            or _is_numbered_rightly(lateness, has_first_frame=frame_times[0] == 0)
        )
        if not is_right_start or stop > len(frame_times):
            continue
        # The frame after the clip counts too: an extra frame inside the clip makes that one a whole frame early.
        earliest = lateness[first : stop + 1].min()
        latest = lateness[first:stop].max()
        if latest - earliest < _MAX_JITTER:
            return frame_times[first:stop]
    return None


def _is_numbered_rightly(lateness: Array, has_first_frame: bool) -> bool:
    """Whether the frames' lateness is jitter alone, and not also a shift by a whole frame.

    A file's times count from its first frame, which had jitter of its own. So all later frames can seem shifted, and
    the frame nearest to a row's time may be its neighbour's.

    Args:
        lateness: How late each frame in and around the clip is, in frames.
        has_first_frame: Whether `lateness` begins with the file's first frame, which by definition is on time.
    """
    if not np.ptp(lateness) < _MAX_JITTER:
        return False
    if has_first_frame:
        return bool(abs(lateness[0]) < 0.25)
    return bool(abs(lateness.max() + lateness.min()) < _MAX_JITTER)  # the spread is centred on zero


def _pair_by_rate(clip: Clip, video: Timing) -> Seconds:
    """Pair rows that are evenly spaced: row i is at i / fps."""
    is_one_to_one = video.matches_fps or video.count == clip.length
    frames_per_row = 1.0 if is_one_to_one else video.rate / clip.fps
    spare = round(video.count - clip.length * frames_per_row)
    positions = _frames_to_skip_in(clip, spare, frames_per_row) + np.arange(clip.length) * frames_per_row
    is_barely_faster = frames_per_row < _CLEARLY_FASTER and video.count - clip.length <= _MAX_HARMLESS_SPARE
    if frames_per_row <= 1 or is_barely_faster:
        return _evenly_spaced_times(clip, video, positions)

    # A faster camera has a frame near each row, though not exactly at the row's time.
    frames = _frames_in_clip(clip, video)
    if video.frame_times is not None and len(frames):
        wanted = clip.start + positions / video.rate
        times = frames[_nearest(frames, wanted)]
        if (abs(times - wanted) * clip.fps < 0.5).all():
            return times
    return _evenly_spaced_times(clip, video, np.round(positions))


def _frames_to_skip_in(clip: Clip, spare: int, frames_per_row: float = 1.0) -> int:
    return frames_to_skip(max(0, spare), clip.spare_at, clip.file.path, clip.first_index, frames_per_row)


def _frames_in_clip(clip: Clip, video: Timing) -> Seconds:
    """The times of the clip's own frames, without those around it."""
    if video.frame_times is None:
        return clip.start + np.arange(video.count) / video.rate
    end = math.inf if clip.end is None else clip.end
    half_frame = 0.5 / video.rate
    first, stop = video.frame_times.searchsorted([clip.start - half_frame, end - half_frame])
    return video.frame_times[first:stop]


def _nearest(frames: Seconds, times: Seconds) -> Ints:
    """For each of `times`, the index of the nearest of the ascending `frames`."""
    midpoints = (frames[1:] + frames[:-1]) / 2
    return np.asarray(midpoints.searchsorted(times))


def _evenly_spaced_times(clip: Clip, video: Timing, positions: Array) -> Seconds:
    """The times of the frames at these positions in the clip, if its frames are evenly spaced."""
    # Past its end lie the next episode's frames. If the clip is a whole file, decoding finds that frames are missing.
    if clip.end is not None and positions[-1] >= video.count:
        detail = f"{clip.file.path} has {video.count} frames for {clip.length} rows"
        raise BadEpisode("missing frames", detail, positions[-1] + 1 - video.count)
    return np.asarray(clip.start + positions / video.rate)
