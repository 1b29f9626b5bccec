"""Works out the sizes of latent layers, and parses the small members of their records.

A layer holds a version's pictures as a video VAE encoded them, in shards of its own. One sample of those shards is a
"record". A clip layer has a record at every `stride` steps, and an episode layer has one for each episode.
"""

import io
import json
import math
import tarfile
from typing import Any

import numpy as np

from roboshard.format import npy
from roboshard.format.manifest import Layer
from roboshard.transforms.chunking import Ints, Mask

LATENT_DTYPE = "<f2"

# The VAE also compresses time. Latent 0 holds frame 0 alone, and latent j holds frames 4j - 3 .. 4j.
_FRAMES_PER_LATENT = 4


def record_counts(lengths: Ints, stride: int | None) -> Ints:
    """Return a layer's number of records for episodes of these lengths. `stride` is None for an episode layer."""
    if stride:
        return -(-lengths // stride)  # rounded up
    return np.minimum(lengths, 1)


def clip_frames(chunk: int, layer: Layer) -> int:
    """Return the number of frames in a clip, which runs from its own step to the step after `chunk` actions."""
    return chunk // layer.frame_step + 1


def latent_count(frames: int) -> int:
    """Return the length in time of the latents of this many frames. An incomplete last group is padded."""
    return 1 + math.ceil((frames - 1) / _FRAMES_PER_LATENT)


def frame_count(latents: int) -> int:
    """Return the number of frames that this many latents hold, with any padding."""
    return 1 + _FRAMES_PER_LATENT * (latents - 1)


def latent_is_pad(real_frames: Ints, latents: int) -> Mask:
    """Return bool (N, latents), true where a latent holds only padding. `real_frames` (N,) counts unpadded frames."""
    first_frames = _FRAMES_PER_LATENT * (np.arange(latents) - 1) + 1  # negative for latent 0, which is never padding
    return np.asarray(first_frames >= real_frames[:, None])


def record_members(data: bytes) -> dict[str, Any]:
    """Parse the tar members that lie between an episode record's latents and its numbers.

    Returns:
        The array or the JSON value of each member "<key>.<name>.<npy or json>", by its name.
    """
    members: dict[str, Any] = {}
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
        for member in tar:
            content = data[member.offset_data : member.offset_data + member.size]
            _key, name, extension = member.name.split(".")
            members[name] = json.loads(content) if extension == "json" else npy.view(content)
    return members
