"""Chooses the function that turns a stored picture or depth map into a batch's pixels: decoding, then any resizing."""

from functools import partial

import numpy as np

from roboshard.format.codecs import FrameCodec, open_codec
from roboshard.format.fields import Field
from roboshard.format.npy import Array
from roboshard.loaders.io.reads import Bytes, Decoder
from roboshard.transforms.depth import resized_depth, to_metres
from roboshard.transforms.geometry import Size


def choose_decoder(field: Field, size: Size, resize_mode: str) -> Decoder | None:
    """Choose the decoder for one camera.

    Args:
        field: Describes the camera's pictures or depth maps as they are stored.
        size: The (height, width) that they have in a batch.
        resize_mode: How they are brought to that size, as in the manifest's `resize`.

    Returns:
        A function of (stored bytes, output memory). It writes uint8 (H, W, 3) for a picture, and float32 (H, W) in
        metres for a depth map. None if the stored bytes are already what a batch holds.
    """
    codec = open_codec(field.codec)
    if field.kind == "depth":
        return partial(_decode_depth, codec, field, size, resize_mode)
    if field.size != size:
        return partial(_decode_and_resize, codec, field, size, resize_mode)
    return None if field.codec == "raw" else codec.decode


def _decode(codec: FrameCodec, field: Field, stored: Bytes) -> Array:
    array = np.empty(field.shape, field.dtype)
    codec.decode(stored, array.data.cast("B"))
    return array


def _decode_and_resize(
    codec: FrameCodec, field: Field, size: Size, resize_mode: str, stored: Bytes, out: memoryview
) -> None:
    # Importing Pillow at the top would slow the start of every worker, and most never resize.
    from PIL import Image

    from roboshard.transforms.scaling import resized

    picture = Image.fromarray(_decode(codec, field, stored))
    out[:] = resized(picture, size, resize_mode).data.cast("B")


def _decode_depth(
    codec: FrameCodec, field: Field, size: Size, resize_mode: str, stored: Bytes, out: memoryview
) -> None:
    depth = resized_depth(_decode(codec, field, stored), size, resize_mode)
    to_metres(depth, np.ndarray(size, np.float32, out))
