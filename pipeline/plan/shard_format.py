"""The settings that all the shards of a build have in common, and which decide the bytes of each sample.

A finished shard leaves a receipt in the store, so that a rerun does not write it again. A hash of these settings is
part of the receipt's key, so a shard is reused only by a build that would write the same bytes.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from roboshard.format import tar
from roboshard.format.codecs import JpegSettings
from roboshard.format.fields import Field, list_fields
from roboshard.format.manifest import Camera, Codec, Resize, canonical_json
from roboshard.format.sample import NumbersLayout
from roboshard.transforms.normalization import Statistics

REVISION = 3  # raise it whenever the same task would write other bytes, or another kind of receipt

_GROUP_BYTES = 2 << 20  # a worker decodes about this much before it writes
_STEP_OVERHEAD_BYTES = 1024  # so that a step without pictures does not count as empty


@dataclass(frozen=True)
class ShardFormat:
    """How samples are stored. The names of the fields are hashed too, so renaming one voids all receipts.

    Attributes:
        cameras: The colour cameras, with the sizes at which they are stored.
        native: Whether pictures are stored as they were recorded, so that one of another size makes its episode bad.
        resize: How a picture of another aspect ratio is fitted: "stretch", "pad" or "crop".
        codec: How pictures are encoded.
        jpeg: The settings of the codec "jpeg".
        chunk: The number of steps in each sample's action chunk.
        state: The statistics that normalize the state.
        action: The statistics that normalize the action.
        bgr: The keys of the cameras whose red and blue are swapped on the way in.
        upside_down: The keys of the cameras whose rows are reversed on the way in.
        depth: The depth cameras, with the sizes at which they are stored.
        depth_units: For each depth camera, the metres that a value of 1 stands for in the source.
    """

    cameras: tuple[Camera, ...]
    native: bool
    resize: Resize
    codec: Codec
    jpeg: JpegSettings
    chunk: int
    state: Statistics
    action: Statistics
    bgr: tuple[str, ...]
    upside_down: tuple[str, ...] = ()
    depth: tuple[Camera, ...] = ()
    depth_units: tuple[float, ...] = ()

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """A sample's pictures and then its depth maps, in the order in which they are stored."""
        return list_fields(self.cameras, self.depth, self.codec)

    @cached_property
    def numbers_layout(self) -> NumbersLayout:
        """The layout of the rest of a sample: its state, its actions and its JSON."""
        return NumbersLayout(self.state.width, self.action.width, self.chunk)

    @cached_property
    def raw_picture_bytes(self) -> int:
        """The bytes that one sample's pictures and depth maps take up in a shard, if they are not compressed."""
        npy_header_bytes = tar.BLOCK
        return sum(tar.member_size(npy_header_bytes + field.nbytes) for field in self.fields)

    @cached_property
    def steps_per_group(self) -> int:
        """How many steps a worker decodes before it writes them."""
        step_bytes = _STEP_OVERHEAD_BYTES + sum(field.nbytes for field in self.fields)
        return max(1, _GROUP_BYTES // step_bytes)

    @cached_property
    def digest(self) -> bytes:
        """A hash of these settings and of REVISION."""
        return hashlib.sha256(canonical_json([REVISION, self])).digest()
