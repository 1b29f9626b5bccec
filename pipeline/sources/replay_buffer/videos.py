"""Finds the videos of Diffusion Policy's recordings of a real robot, which keep their pictures outside the buffer.

Such a recording is a folder with replay_buffer.zarr and videos/<episode>/<camera>.mp4. A video camera's key is
"videos/<camera>".
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from roboshard.errors import SourceError, StorageError
from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import VIDEO_SUFFIXES, CameraInfo, SourceOptions
from roboshard.pipeline.sources.cameras import named_camera
from roboshard.pipeline.sources.pairing import Clip, irregular_times
from roboshard.store.storage import FileInfo, open_storage

RECORDING_BUFFER = "replay_buffer.zarr"
TIMESTAMP = "timestamp"  # the array with each step's time, in seconds

Videos = dict[str, dict[int, FileInfo]]  # by the camera's key, and then by the episode's position in the buffer


def find_videos(files: Sequence[FileInfo], prefix: str) -> Videos:
    """Pick out the files that are named `prefix` + "videos/<episode>/<camera>.mp4", or with another video suffix."""
    suffixes = "|".join(map(re.escape, VIDEO_SUFFIXES))
    below_prefix = rf"videos/(?P<episode>\d{{1,9}})/(?P<camera>[^/]+)(?:{suffixes})"
    pattern = re.compile(re.escape(prefix) + below_prefix, re.IGNORECASE)
    videos: Videos = defaultdict(dict)
    for file in files:
        match = pattern.fullmatch(file.path)
        if match:
            videos[f"videos/{match['camera']}"][int(match["episode"])] = file
    keys = sorted(videos, key=lambda key: (len(key), key))  # so that camera 2 comes before camera 10
    return {key: videos[key] for key in keys}


def all_files(videos: Videos) -> list[FileInfo]:
    return [file for by_position in videos.values() for file in by_position.values()]


def list_videos_in(folder: str) -> list[FileInfo]:
    """List the recording's videos in `folder`, which is the path or URL of the folder that holds the source.

    A user who may read the source is not always allowed to list that folder, so a failure counts as no videos.
    """
    is_above_a_bucket = folder.endswith(":/")
    if folder.startswith("hf://") or is_above_a_bucket:
        return []
    try:
        files = list(open_storage(folder or "/").list("videos"))
    except StorageError:
        return []
    return all_files(find_videos(files, prefix=""))


def without_cameras(files: Sequence[FileInfo], camera_names: Collection[str]) -> list[FileInfo]:
    """Leave out the videos of these cameras. Diffusion Policy's cache of a recording already has them as arrays."""
    videos = find_videos(files, prefix="")
    return all_files({key: videos[key] for key in videos if video_camera(key).name not in camera_names})


def video_camera(key: str) -> CameraInfo:
    """Describe a video camera. As in Diffusion Policy's own conversion, "videos/0" is named "camera_0"."""
    stem = key.removeprefix("videos/")
    return named_camera(key, f"camera_{stem}" if stem.isdigit() else stem)


def estimate_fps(seconds: Array) -> float | None:
    """Steps per second, to four digits, from consecutive timestamps. None if their spacing is not plausible."""
    step = float(np.median(np.diff(seconds))) if len(seconds) > 1 else 0.0
    return float(f"{1 / step:.4g}") if 1e-4 < step < 10 else None


def make_clip(file: FileInfo, length: int, stamps: Array | None, fps: float | None, options: SourceOptions) -> Clip:
    """Describe an episode's video, for pairing its frames with the steps.

    Args:
        file: The video, which is wholly this episode's.
        length: The episode's number of steps.
        stamps: Each step's time in seconds, if the buffer has timestamps.
        fps: Steps per second.
        options: The build's flags.

    Raises:
        SourceError: If `fps` is unknown.
    """
    if not fps:
        raise SourceError(f"No data/{TIMESTAMP} in seconds says which frames of the videos the steps have. Pass --fps.")
    times = None if stamps is None else irregular_times(stamps - stamps[0], fps)
    return Clip(
        file=file,
        start=0.0,
        end=None,
        length=length,
        fps=fps,
        stamps=None if times is None else times.tobytes(),
        # The recorder starts a video with the episode's first step, and lets it run on for a moment after the last.
        spare_at=options.spare_frames or "end",
    )
