"""Lays out a batch's fixed-size arrays in its buffer, the one block of memory that all workers write into.

With B rows, and pictures of H x W, the arrays are:

    numbers                               (B,) records, with a field for each numeric batch key, such as `state`
    image, image_history, image_window    uint8 (B, steps, cameras, H, W, 3); `image` has one step
    depth, depth_history, depth_window    float32 (B, steps, maps, H, W); `depth` has one step
    latent                                float16 (B, cameras, ...), for a layer of clips
    floats                                float32 (B, cameras, 3, H, W), in the "imagenet" form
    floats_0, floats_1, ...               float32 (B, steps, H, W, 3) for each camera, in the "lerobot" form

Only `numbers` and `image` are always present.
"""

import math
import mmap
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from roboshard.format.layers import LATENT_DTYPE, clip_frames, latent_count
from roboshard.format.npy import Array
from roboshard.loaders.batching.numbers import numbers_dtype
from roboshard.loaders.io.reads import Bytes
from roboshard.loaders.views.mixture import Mixture

# How a batch has its pictures: as stored, as LeRobot's floats from 0 to 1, or as floats normalized for ImageNet.
PictureForm = Literal["uint8", "lerobot", "imagenet"]


def lerobot_picture_keys(mixture: Mixture) -> list[str]:
    """List the arrays whose steps, joined in this order, make the time axis of a camera's key in LeRobot's form."""
    if "image_window" in mixture.pictures:
        return ["image_window"]
    return list(mixture.pictures)  # any history, and then "image"


class ArrayLayout(NamedTuple):
    """Where one C-contiguous array lies in a batch buffer.

    Attributes:
        offset: Its first byte.
        shape: Its shape, whose first axis is the batch's rows.
        dtype: Its dtype.
    """

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def item_bytes(self, indexed_axes: int) -> int:
        """Return the size of what is left after indexing so many axes: 0 gives the whole array, and 1 gives a row."""
        return math.prod(self.shape[indexed_axes:]) * self.dtype.itemsize

    def offset_of(self, *indices: Any) -> Any:
        """Return the byte of the buffer at which `array[indices]` begins. Arrays of indices broadcast."""
        offset = self.offset
        for axis, index in enumerate(indices):
            offset = offset + index * self.item_bytes(indexed_axes=axis + 1)
        return offset


class BatchLayout:
    """The positions of all arrays in a batch buffer.

    Args:
        mixture: The datasets, which decide the arrays and their shapes.
        rows: The most rows that a batch has.
        form: The form in which a batch has its pictures.

    Attributes:
        rows: As given.
        arrays: Each array's layout, by name.
        nbytes: The size of a buffer.
    """

    def __init__(self, mixture: Mixture, rows: int, form: PictureForm) -> None:
        self.rows = rows
        self.arrays: dict[str, ArrayLayout] = {}
        self.nbytes = 0
        cameras = len(mixture.slots)
        height, width = mixture.size

        self._add("numbers", (), numbers_dtype(mixture))
        for key, offsets in mixture.pictures.items():
            self._add(key, (len(offsets), cameras, height, width, 3), np.uint8)
        for key, offsets in mixture.depth_maps.items():
            self._add(key, (len(offsets), len(mixture.depth_slots), height, width), np.float32)

        view = mixture.views[0]  # the layers of a mixture all have the same shape
        if view.layer and view.layer.stride:  # a layer of clips; a layer of whole episodes has no stride
            frames = clip_frames(view.version.manifest.chunk, view.layer)
            latent_shape = view.layer.latent_shape(latent_count(frames))
            self._add("latent", (len(mixture.latent_slots), *latent_shape), LATENT_DTYPE)

        if form == "imagenet":
            self._add("floats", (cameras, 3, height, width), np.float32)
        if form == "lerobot":
            steps = sum(len(mixture.pictures[key]) for key in lerobot_picture_keys(mixture))
            for camera in range(cameras):
                self._add(f"floats_{camera}", (steps, height, width, 3), np.float32)

    def views(self, buffer: Bytes) -> dict[str, Array]:
        """Return each array by name, as a view of `buffer`."""
        return {name: np.ndarray(shape, dtype, buffer, offset) for name, (offset, shape, dtype) in self.arrays.items()}

    def _add(self, name: str, row_shape: tuple[int, ...], dtype: DTypeLike) -> None:
        array = ArrayLayout(self.nbytes, (self.rows, *row_shape), np.dtype(dtype))
        self.arrays[name] = array
        self.nbytes += array.item_bytes(indexed_axes=0)
        self.nbytes += -self.nbytes % mmap.PAGESIZE  # the next array starts on a page, as direct I/O requires
