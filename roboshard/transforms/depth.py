"""Converts and resizes depth maps, in the same way for the build, the loaders and a robot's Preprocessor.

Shards hold depth as uint16 millimetres, and batches as float32 metres. In both, 0 means that the distance is unknown.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from roboshard.transforms.geometry import Size, centre, scaled_size

Millimetres = NDArray[np.uint16]  # (H, W)

UNITS = {"m": 1.0, "cm": 0.01, "mm": 0.001}  # the length of each, in metres
_MAX_MILLIMETRES = 65_535  # the most that uint16 holds


def to_millimetres(values: NDArray[Any], unit: float) -> Millimetres:
    """Convert a recorded depth map, in which a value of 1 means `unit` metres.

    NaN, infinity, and distances below half a millimetre or past 65.535 m become 0.
    """
    if values.dtype == np.uint16 and unit == UNITS["mm"]:
        return values
    millimetres = np.rint(values.astype(np.float64) * (unit * 1000))
    is_in_range = (millimetres > 0) & (millimetres <= _MAX_MILLIMETRES)
    return np.where(is_in_range, millimetres, 0).astype(np.uint16)


def to_metres(depth: Millimetres, out: NDArray[np.float32]) -> None:
    """Write a stored depth map into `out`, which has the same shape, in metres."""
    np.divide(depth, np.float32(1000), out=out)


def resized_depth(depth: NDArray[Any], size: Size, mode: str) -> NDArray[Any]:
    """Resize (H, W) to `size` by "stretch", "pad" or "crop", so that it stays aligned with a picture resized alike.

    It takes the nearest neighbour, because at an object's edge the mean of two distances lies on neither surface.
    """
    height, width = depth.shape
    if (height, width) == size:
        return np.ascontiguousarray(depth)
    scaled_height, scaled_width = scaled_size((height, width), size, mode)
    rows = _nearest_source_pixels(height, scaled_height)
    columns = _nearest_source_pixels(width, scaled_width)
    scaled = depth[rows][:, columns]
    return centre(scaled, size)  # pads with zeros, or crops, equally on both sides


def _nearest_source_pixels(source_length: int, scaled_length: int) -> NDArray[np.int64]:
    """Along one axis, find the source pixel under the centre (i + 1/2) of each scaled pixel, in exact integers."""
    return (2 * np.arange(scaled_length) + 1) * source_length // (2 * scaled_length)
