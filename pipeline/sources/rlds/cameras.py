"""Finds and decodes the fields of an RLDS dataset that hold pictures.

There are three kinds: Image features, tensors of pixels, and strings whose bytes are image files.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.cameras import array_camera, encoded_camera, named_camera, unreadable_camera, words
from roboshard.pipeline.sources.images import decode_image, decode_wide_image, is_image_file
from roboshard.pipeline.sources.rlds.example import Example
from roboshard.pipeline.sources.rlds.features import RecordField
from roboshard.pipeline.sources.still_camera import StillCamera

_ASSUMED_SIDE = 64  # stands in for a side that the schema leaves open, when a shape is judged
# A string field is checked for image files only if its name has one of these words.
_PICTURE_WORDS = {"image", "images", "img", "rgb", "cam", "camera", "depth", "jpeg", "jpg", "png"}
# Which steps of an episode are looked at, if a tensor's values must tell what it holds.
_SAMPLED_STEPS = (0, 16, 32, 48)


def find_camera(key: str, field: RecordField, sample_examples: Callable[[], Iterator[Example]]) -> StillCamera | None:
    """Describe a field as a camera.

    Args:
        key: The field's name, such as "observation/image".
        field: What the schema says about it.
        sample_examples: Reads a few episodes. It is called only if the schema does not tell what the field holds.

    Returns:
        The camera, or None if the field does not hold a picture for each step.
    """
    name = key.removeprefix("observation/")
    if field.kind == "video":
        return unreadable_camera(key, name, f"{key} is a sequence of pictures, and not one for each step")
    if not field.per_step or field.ragged:
        return None
    if field.kind == "image":
        info = named_camera(key, name, is_wide=field.dtype != "uint8")
        return StillCamera(replace(info, size=field.shape[:2]))
    if field.kind == "text" and _PICTURE_WORDS.intersection(words(key)):
        with contextlib.suppress(BadEpisode, IndexError, StopIteration):
            first = next(sample_examples()).image_file(field, step=0)
            return encoded_camera(key, name, first) if is_image_file(first) else None
    if field.kind != "number":
        return None

    def sample() -> Iterator[Array]:
        for example in sample_examples():
            length = example.count_steps(field)
            yield from (example.tensor(field, step) for step in _SAMPLED_STEPS if step < length)

    shape = tuple(side or _ASSUMED_SIDE for side in field.shape)
    camera = array_camera(key, name, shape, np.dtype(field.dtype), sample)
    if camera and None in field.shape:
        return camera.with_info(size=())
    return camera


def read_picture(example: Example, field: RecordField, camera: StillCamera, step: int) -> Array:
    """Decode a camera's picture at one step: uint8 RGB (H, W, 3), or (H, W) if it has one channel of over 8 bits."""
    where = f"step {step} of {field.key} in {example.where}"
    if field.kind == "number":
        return camera.picture(example.tensor(field, step), where)
    if camera.info.is_wide:
        return decode_wide_image(example.image_file(field, step), where, packed_floats=field.dtype == "float32")
    # The fast transform is TensorFlow's default, and so gives the pixels that other trainers see.
    return decode_image(example.image_file(field, step), where, fast_dct=True)


def is_black_throughout(example: Example, field: RecordField, camera: StillCamera, length: int) -> bool:
    """Whether a camera repeats one black picture for all `length` steps of an episode.

    RLDS cannot leave a camera out of one episode, so datasets such as Bridge mark a missing camera in this way.
    """
    with contextlib.suppress(BadEpisode):  # damage is reported when the pictures are decoded
        if field.kind == "number":
            return not any(example.tensor(field, step).any() for step in range(length))
        first = example.image_file(field, 0)
        if all(example.image_file(field, step) == first for step in range(1, length)):
            return not read_picture(example, field, camera, 0).any()
    return False
