"""What varies in length from sample to sample: whole episodes' latents and numbers, and text embeddings."""

from typing import Any

import numpy as np

from roboshard.format.layers import latent_count, latent_is_pad, record_members
from roboshard.format.npy import Array
from roboshard.loaders.batching.ranges import loose_key
from roboshard.loaders.io.reads import Bytes
from roboshard.loaders.views.mixture import Mixture
from roboshard.loaders.views.view import View

# What fills up the shorter samples, where that is not 0.
_FILLER = {"latent_is_pad": True, "step_is_pad": True}


def stack_padded(key: str, samples: list[Array]) -> Array:
    """A batch of arrays, padded to the longest."""
    shape = max(sample.shape for sample in samples)  # they differ along one axis at most
    stacked = np.full((len(samples), *shape), _FILLER.get(key, 0), samples[0].dtype)
    for row, sample in enumerate(samples):
        corner: tuple[Any, ...] = (row, *map(slice, sample.shape))
        stacked[corner] = sample
    return stacked


def layer_values(mixture: Mixture, view: View, step: int, row: int, loose: dict[int, Bytes]) -> dict[str, Any]:
    """Those keys of one sample. `step` is its row of the version's tables, and `row` its row of the batch."""
    assert view.layer
    values: dict[str, Any] = {}
    if view.layer.stride is None:
        keys = (loose_key(mixture, row, slot) for slot in range(len(mixture.latent_slots) + 1))
        *latents, members = (loose.get(int(key)) for key in keys)
        assert members is not None
        values |= _episode(mixture, view, step, latents, record_members(members.tobytes()))
    if view.layer.text:
        values["prompt_emb"] = view.version.prompt_embedding(view.layer.text, step)
        values["prompt_mask"] = np.ones(len(values["prompt_emb"]), bool)
    return values


def _episode(
    mixture: Mixture, view: View, first_step: int, latents: list[Bytes | None], members: dict[str, Any]
) -> dict[str, Any]:
    layer, length = view.layer, members["episode"]["length"]
    assert layer
    times = latent_count(length)
    shape = layer.latent_shape(times)
    latent = np.zeros((len(latents), *shape), "<f2")
    for slot, body in enumerate(latents):
        if body is not None:
            latent[slot] = body.view("<f2").reshape(shape)
    values = {
        "latent": latent,
        "latent_is_pad": latent_is_pad(np.array([length]), times)[0],
        "length": np.array(length),
        "step_is_pad": np.zeros(length, bool),
        "pose_method": layer.pose_method,
    }
    steps = first_step + np.arange(length)
    vectors = {"states": (view.state, mixture.state_dim), "actions": (view.action, mixture.action_dim)}
    for name, (vector, width) in vectors.items():
        raw = vector.take(steps)
        values[name] = vector.padded(vector.statistics.normalize(raw), width)
        values[f"raw_{name}"] = vector.padded(raw, width)
    # Every dataset of a mixture gives the keys that any has, as NaN if it lacks them.
    known, shapes = view.version.manifest.calibration(), {"extrinsic": (length, 4, 4), "intrinsic": (3, 3)}
    for key in mixture.calibration:
        values[key] = members[key] if key in known else np.full(shapes[key], np.nan, np.float32)
    return values
