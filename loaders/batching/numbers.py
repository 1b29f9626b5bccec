"""Looks up samples' numbers and instructions: states, actions, rewards, masks and indices.

They come from a dataset's memory-mapped tables, and need no read of a shard. A table has one row for each recorded
step, and a track is a table of one quantity, such as the state. A window is a track at several offsets from a sample's
own step, such as the chunk of actions.
"""

import re
from typing import NamedTuple

import numpy as np

from roboshard.format.layers import clip_frames, latent_count, latent_is_pad
from roboshard.format.npy import Array
from roboshard.loaders.sampling.sampler import SampleTable
from roboshard.loaders.views.mixture import BATCH_KEYS, Mixture
from roboshard.loaders.views.view import View
from roboshard.transforms.chunking import Ints, Mask
from roboshard.transforms.normalization import Floats

# "left" or "right" as a word of its own, or before -most, -ward or -wards.
_LEFT_OR_RIGHT = re.compile(r"\b(left|right)(?=(most|wards?)?\b)", re.IGNORECASE)


class SampleNumbers(NamedTuple):
    """What the tables hold for N samples.

    Attributes:
        records: (N,), a structured array with a field for each numeric batch key.
        instructions: Each sample's instruction.
        table_rows: (N,), each sample's step, as a row of its dataset's tables.
    """

    records: Array
    instructions: list[str]
    table_rows: Ints

    def take(self, samples: slice) -> "SampleNumbers":
        """Return the numbers of some of the samples."""
        return SampleNumbers(self.records[samples], self.instructions[samples], self.table_rows[samples])


def numbers_dtype(mixture: Mixture) -> np.dtype[np.void]:
    """Return the structured dtype that holds one sample's numbers, whichever dataset it is from."""
    # Looking up no rows at all gives every key's dtype and shape.
    no_rows = np.zeros(0, np.int64)
    by_dataset = [_look_up_dataset(mixture, dataset, no_rows, None) for dataset in range(len(mixture.views))]
    fields = []
    for key, example in by_dataset[0].items():
        widest_dtype = np.result_type(*(values[key] for values in by_dataset))
        fields.append((key, widest_dtype, example.shape[1:]))
    return np.dtype([*fields, ("dataset_index", np.int64, ()), ("sample_mask", bool, ())], align=True)


def look_up_numbers(
    mixture: Mixture, samples: SampleTable, mirrored: Mask | None, dtype: np.dtype[np.void]
) -> SampleNumbers:
    """Look up the numbers and instructions of N samples.

    Args:
        mixture: The datasets.
        samples: The samples, from any of those datasets.
        mirrored: (N,), true for the samples that augmentation mirrors. None if it mirrors none.
        dtype: From `numbers_dtype`.
    """
    records = np.zeros(len(samples.sample), dtype)
    records["dataset_index"] = samples.dataset
    records["sample_mask"] = samples.is_real
    instructions = np.empty(len(records), object)
    table_rows = np.empty(len(records), np.int64)
    for dataset in np.unique(samples.dataset).tolist():
        view = mixture.views[dataset]
        in_dataset = samples.dataset == dataset
        rows = view.selection.rows(samples.sample[in_dataset])
        rows_mirrored = None if mirrored is None else mirrored[in_dataset]
        for key, values in _look_up_dataset(mixture, dataset, rows, rows_mirrored).items():
            records[key][in_dataset] = values
        instructions[in_dataset] = view.version.instructions_at(rows)
        table_rows[in_dataset] = rows
    if mirrored is not None:
        instructions[mirrored] = [swap_sides(text) for text in instructions[mirrored]]
    return SampleNumbers(records, instructions.tolist(), table_rows)


def swap_sides(instruction: str) -> str:
    """Exchange "left" and "right" in an instruction, keeping their capitals."""
    return _LEFT_OR_RIGHT.sub(_opposite_side, instruction)


def _opposite_side(match: re.Match[str]) -> str:
    word = match[0]
    opposite = "right" if word.lower() == "left" else "left"
    if word.isupper():
        return opposite.upper()
    if word[0].isupper():
        return opposite.title()
    return opposite


class _TrackLookup:
    """Reads one dataset's tracks for N samples.

    Its methods take table rows of shape (N,) or (N, offsets), whose first axis is those samples.
    """

    def __init__(self, mixture: Mixture, view: View, sample_rows: Ints, mirrored: Mask | None) -> None:
        self._mixture = mixture
        self._view = view
        self._sample_rows = sample_rows
        self._mirrored = mirrored
        self.raw_states = self.raw("state", sample_rows)

    def raw(self, track: str, rows: Ints) -> Floats:
        """Return the state or the action as it was recorded, except for the signs that a mirror flips."""
        values = self._view.vector(track).take(rows)
        if self._mirrored is not None and self._view.mirrored:
            # Signs flip before normalizing, because a mirror reflects a value about 0 and not about its mean.
            state_dimensions, action_dimensions = self._view.mirrored
            dimensions = state_dimensions if track == "state" else action_dimensions
            flipped = values[self._mirrored]
            flipped[..., dimensions] *= -1
            values[self._mirrored] = flipped
        return values

    def for_batch(self, track: str, rows: Ints) -> Array:
        """Return a track as a batch has it. For the action, `rows` must be (N, offsets).

        The state and the action are normalized and padded. Any other track is as recorded, or zeros if this dataset
        lacks it, and has no last axis if it is a single number.
        """
        view = self._view
        if track == "state":
            normalized = view.state.statistics.normalize(self.raw(track, rows))
            return view.state.padded(normalized, self._mixture.state_dim)
        if track == "action":
            actions = view.subtract_state(self.raw(track, rows), self.raw_states)  # applies the option `relative`
            return view.action.padded(view.action.statistics.normalize(actions), self._mixture.action_dim)
        if track in view.version.manifest.tracks:
            values = view.version.track(track).take(rows)
        else:
            other_version = next(version for version in self._mixture.versions if track in version.manifest.tracks)
            table = other_version.track(track)
            values = np.zeros((*rows.shape, table.shape[1]), table.dtype)
        return values[..., 0] if values.shape[-1] == 1 else values

    def is_known(self, track: str) -> Mask:
        """Return (N,): whether the dataset has a track, with no NaN at the sample's step or in the track's window."""
        if track not in self._view.version.manifest.tracks:
            return np.zeros(len(self._sample_rows), bool)
        offsets = [0]
        for window in self._mixture.windows:
            if window.track == track:
                offsets.extend(window.offsets)
        rows, _ = self._view.window(self._sample_rows, tuple(offsets))
        has_nan = np.isnan(self._view.version.track(track).take(rows)).any(axis=(1, 2))
        return np.asarray(~has_nan)


def _look_up_dataset(mixture: Mixture, dataset: int, rows: Ints, mirrored: Mask | None) -> dict[str, Array]:
    """Return, by batch key, the numbers of the samples at these table rows of one dataset."""
    view = mixture.views[dataset]
    index_entries = view.version.entries(rows)
    _, episode_last_rows = view.version.episode_bounds(rows)
    tracks = _TrackLookup(mixture, view, rows, mirrored)
    raw_actions = tracks.raw("action", rows)

    values: dict[str, Array] = {}
    for stack in mixture.stacks:  # the pictures, and any depth maps
        values[f"{stack.kind}_mask"] = _camera_mask(index_entries, stack.fields[dataset], len(stack.slots))
    values["raw_state"] = view.state.padded(tracks.raw_states, mixture.state_dim)
    values["state"] = tracks.for_batch("state", rows)
    values["state_mask"] = view.state.padded(np.ones(tracks.raw_states.shape, bool), mixture.state_dim)
    values["raw_action"] = view.action.padded(raw_actions, mixture.action_dim)
    values["action_mask"] = view.action.padded(np.ones(raw_actions.shape, bool), mixture.action_dim)
    values["episode_index"] = view.version.episodes["number"][index_entries["episode"]]
    values["frame_index"] = index_entries["frame"].astype(np.int64)

    tracks_in_shards: list[str] = [stack.kind for stack in mixture.stacks]
    for window in mixture.windows:
        window_rows, is_pad = view.window(rows, window.offsets)
        values[window.pad_key] = is_pad
        if window.track not in tracks_in_shards:
            values[window.key] = tracks.for_batch(window.track, window_rows)
    values["action"] = values["action_chunk"][:, 0]

    for track in mixture.other_tracks:
        if f"{track}_mask" not in BATCH_KEYS:
            values[f"{track}_mask"] = tracks.is_known(track)
    for track in mixture.extra:
        values[track] = tracks.for_batch(track, rows)

    if view.returns is not None:
        values["reward"] = view.version.track("reward").take(rows)[:, 0]
        values["done"] = rows == episode_last_rows
        values["return_to_go"] = view.returns.array[rows]

    if view.layer:
        layer_entries = view.version.table(view.layer.index).take(view.records(rows))
        values["latent_mask"] = _camera_mask(
            layer_entries, mixture.datasets[dataset].latent_cameras, len(mixture.latent_slots)
        )
        if view.layer.stride:  # a layer of clips, which may run past their episode's end
            values["latent_is_pad"] = _clip_is_pad(view, rows, episode_last_rows)
    return values


def _camera_mask(index_entries: Array, stored_cameras: dict[int, int], batch_cameras: int) -> Mask:
    """Return (N, batch_cameras): whether each sample has each camera.

    `stored_cameras` maps an index on the batch's camera axis to the dataset's camera. An absent picture has length 0.
    """
    mask = np.zeros((len(index_entries), batch_cameras), bool)
    for batch_camera, stored_camera in stored_cameras.items():
        mask[:, batch_camera] = index_entries["length"][:, stored_camera] > 0
    return mask


def _clip_is_pad(view: View, rows: Ints, episode_last_rows: Ints) -> Mask:
    """Return (N, latents): true for each latent of a clip that lies wholly past its episode's end."""
    assert view.layer
    frames = clip_frames(view.version.manifest.chunk, view.layer)
    frames_left_in_episode = (episode_last_rows - rows) // view.layer.frame_step + 1
    return latent_is_pad(np.minimum(frames, frames_left_in_episode), latent_count(frames))
