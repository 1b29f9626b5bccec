"""Decides which of a dataset's arrays and videos are cameras, by rules that all formats share.

Datasets rarely say what an array holds, so the evidence is its name, its shape, its dtype and, for floats, a sample of
its values. The result is a `CameraInfo`, which marks a colour camera, a depth map, or something that is only shaped
like a picture. A *wide* camera is one with a single channel of more than 8 bits.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import NUMERIC_KINDS, VIDEO_SUFFIXES, BadEpisode, CameraInfo
from roboshard.pipeline.sources.images import check_size, wide_kind
from roboshard.pipeline.sources.still_camera import MAX_OUT_OF_RANGE, StillCamera, fraction_out_of_range
from roboshard.store.storage import FileInfo

# These three match one whole word of a key.
_COLOUR_WORD = re.compile(r"rgb[amd]?|colou?r")
_DEPTH_WORD = re.compile(r".*depths?(map|image|img)?|distance")
_NOT_COLOUR_WORD = re.compile(
    r"(seg)?masks?|segs?|segment(s|ation)?|labels?|semantics?|instances?|normals?|flow|forces?|shear|disparity"
    r"|(heat|height|normal|point|seg)maps?|occupancy|xyz|points|(point)?clouds?|pcd"
)
# This matches anywhere in a key.
_CAMERA_HINT = re.compile(r"img|image|rgb|cam|colou?r|gr[ae]y|mono|pixel|view|wrist|video", re.IGNORECASE)

# The shortest sides of a picture, in pixels. They keep a small matrix, such as a 4x4 pose, from being taken for one.
_MIN_SIDE = 16
_MIN_RGB_SIDE = 5

_SAMPLED_VALUES = 1 << 16  # roughly how many values of one picture are looked at
_MAX_NEGATIVE = 10 * MAX_OUT_OF_RANGE  # the fraction of a 0-to-255 picture's values that may be negative
_MIN_BRIGHT_LEVEL = 32  # of 255. An array that stays below it, and is not named like a camera, is taken for numbers


def words(name: str) -> list[str]:
    """Split a name into lower-case words: "obs/leftRGB_0" gives ["obs", "left", "rgb"]."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def is_named_like_a_camera(key: str) -> bool:
    return bool(_CAMERA_HINT.search(key))


def named_camera(key: str, name: str, is_wide: bool = False) -> CameraInfo:
    """Judge by its key whether a camera holds colour, depth or something else.

    The last word that has a known meaning decides, so that `depth_camera_rgb` is colour and `rgb_mask` is not.

    Args:
        key: The dataset's own name for the camera.
        name: The key without the format's prefix.
        is_wide: Whether it has one channel of more than 8 bits.
    """
    camera = CameraInfo(key, name, is_wide=is_wide)
    for word in reversed(words(key)):
        if _COLOUR_WORD.fullmatch(word):
            break
        if _DEPTH_WORD.fullmatch(word):
            return replace(camera, is_depth=True, doubt="holds depth" if is_wide else "is named like depth")
        if _NOT_COLOUR_WORD.fullmatch(word):
            return replace(camera, doubt=f"is named like no colour picture ({word})")
    return replace(camera, doubt="holds values wider than 8 bits" if is_wide else "")


def unreadable_camera(key: str, name: str, problem: str) -> StillCamera:
    """Describe something that looks like a camera but cannot be read, so that a build does not silently omit it."""
    return StillCamera(replace(named_camera(key, name), problem=problem))


def encoded_camera(key: str, name: str, first_file: bytes | None) -> StillCamera:
    """Describe a camera whose steps are image files. `first_file` is one of them, or None if none could be read."""
    is_wide = bool(first_file and wide_kind(first_file))
    return StillCamera(named_camera(key, name, is_wide))


def unpaired_videos(files: Iterable[FileInfo], episodes: int) -> tuple[list[CameraInfo], dict[str, str]]:
    """Account for videos that lie beside a dataset's arrays, and that the format does not link to any steps.

    Videos whose paths differ only in their numbers form a series, which is named like "videos/episode_N.mp4".

    Args:
        files: The files to look through.
        episodes: How many episodes the dataset has.

    Returns:
        An unreadable camera for each series that has a video for every episode, and for each other series the reason
        why it is no camera.
    """
    paths = (file.path for file in files if file.path.lower().endswith(VIDEO_SUFFIXES))
    counts = Counter(re.sub(r"[0-9]+(?!$)", "N", path) for path in paths)  # (?!$) spares the 4 of ".mp4"
    cameras = []
    others = {}
    for series, count in sorted(counts.items()):
        if series.endswith("episode_N_video.mp4"):
            others[series] = "is a preview, as ALOHA writes them"
        elif count < episodes:
            others[series] = f"is {count:,} video(s), for {episodes:,} episodes"
        else:
            problem = f"{series} may be a camera, but nothing here pairs those videos with the steps"
            cameras.append(unreadable_camera(series, series, problem).info)
    return cameras, others


class _PictureLayout(NamedTuple):
    size: tuple[int, ...]  # (height, width)
    channels: int
    channels_first: bool


def _picture_layout(shape: tuple[int, ...]) -> _PictureLayout | None:
    """Read a shape as (H, W), (H, W, C) or (C, H, W). None if no picture has this shape."""
    if len(shape) == 2:
        candidates = [_PictureLayout(shape, channels=1, channels_first=False)]
    elif len(shape) == 3:
        candidates = [
            _PictureLayout(shape[:2], channels=shape[2], channels_first=False),
            _PictureLayout(shape[1:], channels=shape[0], channels_first=True),
        ]
    else:
        return None
    for layout in candidates:
        min_side = _MIN_RGB_SIDE if layout.channels == 3 else _MIN_SIDE
        if 1 <= layout.channels <= 4 and min(layout.size) >= min_side:
            return layout
    return None


def array_camera(
    key: str, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], sample: Callable[[], Iterable[Array]]
) -> StillCamera | None:
    """Describe an array of pixels as a camera.

    Args:
        key: The dataset's own name for the array.
        name: The key without the format's prefix.
        shape: The shape of one step.
        dtype: The dtype of its values.
        sample: Returns a few steps from all over the dataset. It is called only if the name, the shape and the dtype
            do not settle what the array holds.

    Returns:
        The camera, or None if the array is not shaped like a picture.
    """
    if len(shape) == 4 and shape[0] == 1:  # a stack of one picture
        return array_camera(key, name, shape[1:], dtype, lambda: (step[0] for step in sample()))
    has_camera_name = is_named_like_a_camera(key)
    if len(shape) == 4 and _picture_layout(shape[1:]) and (dtype == np.uint8 or has_camera_name):
        problem = f"{key} has the shape {shape}, which is several pictures a step. Save each as an array of its own"
        return unreadable_camera(key, name, problem)
    layout = _picture_layout(shape)
    if dtype.kind not in NUMERIC_KINDS or layout is None:
        return None

    camera = StillCamera(replace(named_camera(key, name), size=layout.size), layout.channels_first)
    try:
        check_size(layout.size[0], layout.size[1], key)
    except BadEpisode as error:
        return camera.with_info(problem=error.detail)
    if layout.channels == 2 or dtype.kind == "b":
        doubt = "has two channels" if layout.channels == 2 else "holds a mask"
        return replace(camera.with_info(doubt=doubt), scale=255)
    if dtype == np.uint8:
        return camera

    # What is left is floats, or integers other than uint8. With one channel that is depth or the like, except that
    # floats which are named like a colour camera may be a grey picture.
    is_one_channel = layout.channels == 1
    wide_camera = replace(camera, info=replace(named_camera(key, name, is_wide=True), size=layout.size))
    may_be_grey = dtype.kind == "f" and camera.info.is_colour and has_camera_name
    if is_one_channel and not may_be_grey:
        return wide_camera

    values = _sample_nonzero_values(sample, layout.channels_first)
    scale = _guess_scale(values, has_camera_name, is_grey=is_one_channel)
    if scale is not None:
        if not camera.info.doubt and not has_camera_name and min(layout.size) < _MIN_SIDE:
            camera = camera.with_info(doubt="is a small grid of numbers")
        return replace(camera, scale=scale, is_unlit=len(values) == 0)
    if is_one_channel:
        return wide_camera
    finding = "holds values that run neither from 0 to 1 nor from 0 to 255"
    if not camera.info.doubt and not has_camera_name:
        camera = camera.with_info(doubt=finding)
    return camera.with_info(problem=f"{key} {finding}")


def _sample_nonzero_values(sample: Callable[[], Iterable[Array]], channels_first: bool) -> Array:
    """Some finite, nonzero colour values of the sampled pictures, as flat float64. Zeros fit every scale."""
    parts = [np.zeros(0)]
    with contextlib.suppress(BadEpisode):  # a step that cannot be read is reported when its episode is built
        for picture in sample():
            without_alpha = picture[:3] if channels_first else np.atleast_3d(picture)[:, :, :3]
            flat = without_alpha.ravel()
            stride = (len(flat) // _SAMPLED_VALUES) | 1  # odd, and so at least 1
            parts.append(flat[::stride].astype(np.float64))
    values = np.concatenate(parts)
    return np.asarray(values[np.isfinite(values) & (values != 0)])


def _guess_scale(values: Array, has_camera_name: bool, is_grey: bool) -> int | None:
    """The factor that brings these nonzero values to the range 0 to 255, or None if they are not a picture's."""
    if len(values) == 0:
        return 1
    if fraction_out_of_range(values, top=1) <= MAX_OUT_OF_RANGE:
        return 255
    if fraction_out_of_range(values, top=255) > MAX_OUT_OF_RANGE:
        return None
    if np.mean(values < -0.1) > _MAX_NEGATIVE:  # probably standardized, or scaled from -1 to 1
        return None
    if is_grey and (values % 1).any():  # one channel of fractions above 1 is more likely depth
        return None
    if has_camera_name or np.quantile(values, 1 - MAX_OUT_OF_RANGE) > _MIN_BRIGHT_LEVEL:
        return 1
    return None
