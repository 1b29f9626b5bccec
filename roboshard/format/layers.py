"""The arithmetic of latent layers, and the small members of their records."""

import io
import json
import tarfile
from typing import Any

import numpy as np

from roboshard.format import npy
from roboshard.format.manifest import Layer
from roboshard.transforms.chunking import Ints, Mask


def record_counts(lengths: Ints, stride: int | None) -> Ints:
    """How many records a layer has for episodes of these lengths."""
    return -(-lengths // stride) if stride else np.minimum(lengths, 1)


def clip_frames(chunk: int, layer: Layer) -> int:
    """In a clip, which spans its own step and a chunk's actions."""
    return chunk // layer.frame_step + 1


def latent_count(frames: int) -> int:
    """Frame 0 is a latent by itself, and each later one holds four frames. A last, partial four is padded."""
    return 1 + (frames + 2) // 4


def latent_is_pad(real_frames: Ints, latents: int) -> Mask:
    """(N, latents), true where a latent holds no real frame. Latent j holds frames 4j - 3 .. 4j."""
    return np.asarray(4 * np.arange(latents) - 3 >= real_frames[:, None])


def record_members(data: bytes) -> dict[str, Any]:
    """The arrays and JSON between a record's latents and its numbers, by name without key or extension."""
    members: dict[str, Any] = {}
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
        for member in tar:
            content = data[member.offset_data : member.offset_data + member.size]
            name, extension = member.name.split(".")[1:]
            members[name] = json.loads(content) if extension == "json" else npy.view(content)
    return members
