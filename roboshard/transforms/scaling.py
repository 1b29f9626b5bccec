"""Resizes an RGB picture with Pillow, for a robot's Preprocessor and for the loader's `image_size=` option."""

import numpy as np
from PIL import Image

from roboshard.transforms.geometry import Pixels, Size, centre, scaled_size


def resized(image: Image.Image, size: Size, mode: str) -> Pixels:
    """Return an RGB picture as uint8 (H, W, 3), where `size` is (H, W). `mode` is "stretch", "pad" or "crop"."""
    height, width = scaled_size((image.height, image.width), size, mode)
    scaled = image.resize((width, height), Image.Resampling.BILINEAR)
    return centre(np.asarray(scaled), size)
