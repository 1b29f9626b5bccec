"""Where each of a batch's arrays lies in its slot, the block of memory that the workers fill and the trainer gets."""

import math
import mmap
from typing import Any, Literal, NamedTuple

import numpy as np

from roboshard.format.layers import clip_frames, latent_count
from roboshard.format.npy import Array
from roboshard.loaders.batching.numbers import record_type
from roboshard.loaders.io.reads import Bytes
from roboshard.loaders.views.mixture import Mixture

# Pictures as they are stored, as LeRobot's floats from 0 to 1, or as floats that are normalized for ImageNet.
PictureForm = Literal["uint8", "lerobot", "imagenet"]


def lerobot_timeline(mixture: Mixture) -> list[str]:
    """The keys whose pictures, one after the other, are what LeRobot has under a camera's name."""
    return ["image_window"] if "image_window" in mixture.pictures else list(mixture.pictures)


class Area(NamedTuple):
    offset: int
    shape: tuple[int, ...]  # the first axis is the batch's rows
    dtype: np.dtype[Any]

    def offset_of(self, *index: Any) -> Any:
        """The byte of the slot at which `array[index]` begins. The indices may be arrays."""
        steps = (self.item_bytes(axis + 1) for axis in range(len(index)))
        return self.offset + sum(each * step for each, step in zip(index, steps, strict=True))

    def item_bytes(self, axes: int) -> int:
        """The size of what is left after indexing so many axes."""
        return math.prod(self.shape[axes:]) * self.dtype.itemsize


class SlotLayout:
    """The areas are `numbers`, one for each key of each stack, and where a batch has them, `latent` and floats."""

    def __init__(self, mixture: Mixture, rows: int, form: PictureForm) -> None:
        self.rows = rows
        self.areas: dict[str, Area] = {}
        self.size = 0
        cameras = len(mixture.slots)
        picture = (*mixture.size, 3)

        self._add("numbers", (), record_type(mixture))
        for key, offsets in mixture.pictures.items():
            self._add(key, (len(offsets), cameras, *picture), np.uint8)
        for key, offsets in mixture.depth_maps.items():
            self._add(key, (len(offsets), len(mixture.depth_slots), *mixture.size), np.float32)
        view = mixture.views[0]
        if view.layer and view.layer.stride:
            latent = view.layer.latent_shape(latent_count(clip_frames(view.version.manifest.chunk, view.layer)))
            self._add("latent", (len(mixture.latent_slots), *latent), "<f2")
        if form == "imagenet":
            self._add("floats", (cameras, 3, *mixture.size), np.float32)
        if form == "lerobot":
            steps = sum(len(mixture.pictures[key]) for key in lerobot_timeline(mixture))
            for camera_slot in range(cameras):
                self._add(f"floats_{camera_slot}", (steps, *picture), np.float32)

    def _add(self, name: str, row_shape: tuple[int, ...], dtype: Any) -> None:
        area = self.areas[name] = Area(self.size, (self.rows, *row_shape), np.dtype(dtype))
        self.size += area.item_bytes(0)
        self.size += -self.size % mmap.PAGESIZE  # a direct read needs aligned memory

    def arrays(self, slot: Bytes) -> dict[str, Array]:
        """Views of a slot."""
        return {name: np.ndarray(shape, dtype, slot, offset) for name, (offset, shape, dtype) in self.areas.items()}
