"""A worker's task for `roboshard doctor`: decode every frame of some episodes, and look for faulty cameras.

A camera is blank in a step if its picture is one flat colour. It is frozen if its picture stays the same while the
robot moves.
"""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from roboshard.format.npy import Array
from roboshard.pipeline.faults import Faults
from roboshard.pipeline.sources import BadEpisode, Source
from roboshard.pipeline.write.resize import Resizer
from roboshard.transforms.chunking import Mask
from roboshard.transforms.geometry import Pixels

_THUMBNAIL_SIZE = (64, 64)  # pictures are compared at this size
_NOISE_LEVELS = 4  # of 255: by how much a video codec's noise can change a pixel of a thumbnail
_MIN_FROZEN_STEPS = 10  # the robot must move in this many steps, and for a second, before a still picture is frozen


class EpisodeToCheck(NamedTuple):
    """One episode of a task.

    Attributes:
        number: The episode's number.
        picture_refs: Where each camera's pictures are, in the form that `Source.frames` takes.
        first_frame: The frame number of its first step.
        is_moving: For each step, whether the robot moves between it and the next.
    """

    number: int
    picture_refs: Any
    first_frame: int
    is_moving: Mask


@dataclass(frozen=True)
class CameraCheckTask:
    """Some episodes to decode. `cameras` names the colour cameras, in order, and `fps` is None if it is unknown."""

    source: Source
    cameras: list[str]
    fps: float | None
    episodes: list[EpisodeToCheck]


class CameraWarning(NamedTuple):
    episode: int
    kind: str
    detail: str


class _CameraHistory:
    """Follows one camera's pictures through an episode.

    Attributes:
        picture_count: The number of pictures so far.
        blank_count: How many of them were one flat colour.
        still_runs: For each run of steps with the same picture, its last step by its first. Blank steps are in none.
    """

    def __init__(self) -> None:
        self.picture_count = 0
        self.blank_count = 0
        self.still_runs: dict[int, int] = {}
        self._run_start = 0
        self._run_picture: Array | None = None  # the picture of the step `_run_start`

    def add(self, step: int, picture: Pixels) -> None:
        pixels = picture.astype(np.int16)  # signed, for the differences
        self.picture_count += 1
        channel_ranges = np.ptp(pixels.reshape(-1, 3), axis=0)
        if channel_ranges.max() <= _NOISE_LEVELS:
            self.blank_count += 1
            self._run_picture = None
        elif self._run_picture is None or abs(pixels - self._run_picture).max() > _NOISE_LEVELS:
            self._run_start = step
            self._run_picture = pixels
        else:
            self.still_runs[self._run_start] = step


def check_cameras(task: CameraCheckTask) -> tuple[list[CameraWarning], Faults]:
    """Return the warnings about blank and frozen cameras, and the episodes that could not be decoded."""
    warnings = []
    faults: Faults = {}
    resizers = [Resizer(_THUMBNAIL_SIZE, "stretch") for _ in task.cameras]
    with contextlib.closing(task.source):
        for episode in task.episodes:
            try:
                histories = _decode_episode(task.source, episode, resizers)
            except BadEpisode as error:
                faults[episode.number] = error.with_traceback(None)
                continue
            for name, history in zip(task.cameras, histories, strict=True):
                warnings += _warnings_for(name, history, episode, task.fps)
    return warnings, faults


def _decode_episode(source: Source, episode: EpisodeToCheck, resizers: list[Resizer]) -> list[_CameraHistory]:
    histories = [_CameraHistory() for _ in resizers]
    stop_frame = episode.first_frame + len(episode.is_moving)
    for step, pictures in enumerate(source.frames(episode.picture_refs, episode.first_frame, stop_frame, 1)):
        # Any depth maps come after the colour pictures. They are decoded, and not looked at.
        for history, resize, picture in zip(histories, resizers, pictures, strict=False):
            if picture is not None:
                history.add(step, resize(picture))
    return histories


def _warnings_for(
    name: str, history: _CameraHistory, episode: EpisodeToCheck, fps: float | None
) -> list[CameraWarning]:
    warnings = []
    if history.blank_count:
        detail = f"{name} is one flat colour in {history.blank_count:,} of {history.picture_count:,} steps"
        warnings.append(CameraWarning(episode.number, f"blank camera: {name}", detail))

    def moving_steps(run: tuple[int, int]) -> int:
        first, last = run
        return int(episode.is_moving[first:last].sum())

    # In an episode that is shorter than the usual threshold, the picture must stand still throughout.
    usual_threshold = max(_MIN_FROZEN_STEPS, round(fps or 0))
    threshold = min(usual_threshold, max(2, len(episode.is_moving) - 1))
    worst_run = max(history.still_runs.items(), key=moving_steps, default=(0, 0))
    if moving_steps(worst_run) >= threshold:
        first_frame, last_frame = (episode.first_frame + step for step in worst_run)
        detail = f"{name} shows one picture from step {first_frame} to {last_frame}, while the robot moves"
        warnings.append(CameraWarning(episode.number, f"frozen camera: {name}", detail))
    return warnings
