"""Builds the values of a latent layer that vary in length from sample to sample, and pads them into a batch.

A layer holds video latents that were computed when the store was built. In an episode layer a sample is a whole
episode, so its latents, states and actions all vary in length. Either kind of layer may also have an embedding of the
instruction. A clip layer's latents have a fixed size, and do not pass through here.
"""

from typing import Any

import numpy as np

from roboshard.format.layers import LATENT_DTYPE, latent_count, latent_is_pad, record_members
from roboshard.format.npy import Array
from roboshard.loaders.batching.ranges import episode_payload_key
from roboshard.loaders.io.reads import Bytes
from roboshard.loaders.views.mixture import Mixture
from roboshard.loaders.views.view import View

_PAD_VALUES = {"latent_is_pad": True, "step_is_pad": True}  # all other keys are padded with 0


def stack_padded(key: str, samples: list[Array]) -> Array:
    """Stack arrays of different lengths, padding each at its end.

    Args:
        key: Their batch key. The masks `latent_is_pad` and `step_is_pad` are padded with True, and all else with 0.
        samples: Arrays of one dtype, whose shapes differ along one axis at most.

    Returns:
        An array of shape (len(samples), *the largest shape).
    """
    largest_shape = max(sample.shape for sample in samples)
    stacked = np.full((len(samples), *largest_shape), _PAD_VALUES.get(key, 0), samples[0].dtype)
    for row, sample in enumerate(samples):
        unpadded: tuple[Any, ...] = (row, *map(slice, sample.shape))  # [row, :length of axis 0, :length of axis 1, ...]
        stacked[unpadded] = sample
    return stacked


def variable_sized_values(
    mixture: Mixture, view: View, table_row: int, batch_row: int, payloads: dict[int, Bytes]
) -> dict[str, Any]:
    """Build one sample's values that have no fixed size.

    Args:
        mixture: The datasets of the batch.
        view: The sample's dataset, which must have a layer.
        table_row: The sample's first step, as a row of the dataset's tables.
        batch_row: Its row in the batch.
        payloads: The bytes that were read for the batch's episodes, by `episode_payload_key`.

    Returns:
        The values by batch key. It is empty for a clip layer that has no text embeddings.
    """
    assert view.layer
    values: dict[str, Any] = {}
    is_episode_layer = view.layer.stride is None  # only a layer of clips has a stride
    if is_episode_layer:
        # An episode has one payload for each camera's latent, and then one with its length and poses as tar members.
        keys = episode_payload_key(mixture, batch_row, np.arange(len(mixture.latent_slots) + 1))
        *latent_keys, metadata_key = np.asarray(keys).tolist()
        latents = [payloads.get(key) for key in latent_keys]
        metadata = payloads[metadata_key]
        values |= _episode_values(mixture, view, table_row, latents, record_members(metadata.tobytes()))
    if view.layer.text:
        values["prompt_emb"] = view.version.prompt_embedding(view.layer.text, table_row)
        values["prompt_mask"] = np.ones(len(values["prompt_emb"]), bool)
    return values


def _episode_values(
    mixture: Mixture, view: View, first_row: int, stored_latents: list[Bytes | None], metadata: dict[str, Any]
) -> dict[str, Any]:
    """Build a whole episode's values. `stored_latents` has each camera's bytes, or None where the camera is absent."""
    layer = view.layer
    assert layer
    length = metadata["episode"]["length"]
    latent_steps = latent_count(length)
    shape = layer.latent_shape(latent_steps)
    latent = np.zeros((len(stored_latents), *shape), LATENT_DTYPE)
    for camera, stored in enumerate(stored_latents):
        if stored is not None:
            latent[camera] = stored.view(LATENT_DTYPE).reshape(shape)
    values = {
        "latent": latent,
        "latent_is_pad": latent_is_pad(np.array([length]), latent_steps)[0],
        "length": np.array(length),
        "step_is_pad": np.zeros(length, bool),
        "pose_method": layer.pose_method,
    }

    table_rows = first_row + np.arange(length)
    for key, vector, width in (("states", view.state, mixture.state_dim), ("actions", view.action, mixture.action_dim)):
        raw = vector.take(table_rows)
        values[key] = vector.padded(vector.statistics.normalize(raw), width)
        values[f"raw_{key}"] = vector.padded(raw, width)

    # All samples of a batch need the same keys, so a dataset gives NaN for a calibration that only others have.
    own_calibration = view.version.manifest.calibration()
    shapes = {"extrinsic": (length, 4, 4), "intrinsic": (3, 3)}
    for key in mixture.calibration:
        values[key] = metadata[key] if key in own_calibration else np.full(shapes[key], np.nan, np.float32)
    return values
