"""Lists the "fields" of a sample, which are its large members: a picture for each camera, and then any depth maps.

The shard writer, the columns of the index and the loaders all number the fields in this one order.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    from roboshard.format.manifest import Camera

Kind = Literal["image", "depth"]


@dataclass(frozen=True)
class Field:
    """How one camera's RGB picture, or one depth map, is stored in every sample.

    Attributes:
        kind: "image" or "depth".
        camera: Its name and size.
        dtype: NumPy's code for the decoded values: "|u1" for RGB, or "<u2" for depth in millimetres.
        shape: Of the decoded array: (H, W, 3) for RGB, or (H, W) for depth.
        codec: "raw", "zstd" or "jpeg".
    """

    kind: Kind
    camera: "Camera"
    dtype: str
    shape: tuple[int, ...]
    codec: str

    @property
    def name(self) -> str:
        """The middle of the tar member's name, as "image.wrist" is in "<sample key>.image.wrist.jpg"."""
        return f"{self.kind}.{self.camera.name}"

    @property
    def size(self) -> tuple[int, int]:
        """(height, width), in pixels."""
        return self.camera.height, self.camera.width

    @property
    def nbytes(self) -> int:
        """The size of the decoded array."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def list_fields(cameras: Iterable["Camera"], depth: Iterable["Camera"], codec: str) -> tuple[Field, ...]:
    """List a version's fields. `codec` is that of its RGB pictures. Depth is never stored with loss."""
    depth_codec = "raw" if codec == "raw" else "zstd"
    pictures = [Field("image", camera, "|u1", (camera.height, camera.width, 3), codec) for camera in cameras]
    depth_maps = [Field("depth", camera, "<u2", (camera.height, camera.width), depth_codec) for camera in depth]
    return (*pictures, *depth_maps)
