"""Works out the geometry of resizing a picture, so that the build and a robot's Preprocessor frame it identically.

A resize has two steps. The caller scales the picture to `scaled_size` with its own library, and `centre` then pads or
crops the result to the target size.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]  # height, width
Pixels = NDArray[np.uint8]

MAX_SIDE = 8192  # pixels


def scaled_size(source: Size, target: Size, mode: str) -> Size:
    """Return the size to scale a picture to, before `centre` brings it to the target.

    Args:
        source: The picture's (height, width).
        target: The (height, width) that it must have in the end.
        mode: "stretch" gives the target itself. The other two keep the aspect ratio: "pad" gives the largest size that
            fits inside the target, and "crop" the smallest that covers it.
    """
    if mode == "stretch":
        return target
    height, width = source
    target_height, target_width = target
    is_wider_than_target = width * target_height > target_width * height
    matches_width = is_wider_than_target if mode == "pad" else not is_wider_than_target
    if matches_width:
        return _scaled_side(height, target_width, width), target_width
    return target_height, _scaled_side(width, target_height, height)


def _scaled_side(side: int, numerator: int, denominator: int) -> int:
    """Return side * numerator / denominator, rounded half up in exact integers, and at least 1."""
    return max(1, (2 * side * numerator + denominator) // (2 * denominator))


def centre(scaled: NDArray[Any], target: Size) -> NDArray[Any]:
    """Crop or pad (H, W, ...) around its middle to the target size. Padding is black, and the result is contiguous."""
    if scaled.shape[:2] == target:
        return np.ascontiguousarray(scaled)
    source_rows, target_rows = _centred_overlap(scaled.shape[0], target[0])
    source_columns, target_columns = _centred_overlap(scaled.shape[1], target[1])
    picture = np.zeros((*target, *scaled.shape[2:]), scaled.dtype)
    picture[target_rows, target_columns] = scaled[source_rows, source_columns]
    return picture


def _centred_overlap(source_length: int, target_length: int) -> tuple[slice, slice]:
    """Along one axis, return the part of the source that is kept, and the part of the target that it fills."""
    overlap = min(source_length, target_length)
    source_start = (source_length - overlap) // 2
    target_start = (target_length - overlap) // 2
    return slice(source_start, source_start + overlap), slice(target_start, target_start + overlap)
