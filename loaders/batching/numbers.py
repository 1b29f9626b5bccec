"""A sample's numbers and instruction. They come from the version's tables, and cost no read of a shard."""

import re
from typing import NamedTuple

import numpy as np

from roboshard.format.layers import clip_frames, latent_count, latent_is_pad
from roboshard.format.npy import Array
from roboshard.loaders.sampling.sampler import Samples
from roboshard.loaders.views.mixture import BATCH_KEYS, Mixture
from roboshard.loaders.views.view import View
from roboshard.transforms.chunking import Ints, Mask
from roboshard.transforms.normalization import Floats

_SIDES = re.compile(r"\b(left|right)(?=(most|wards?)?\b)", re.IGNORECASE)


class Numbers(NamedTuple):
    """Of several samples."""

    records: Array  # a field for each key of a batch that has a fixed shape
    instructions: list[str]
    rows: Ints  # each sample's step, as a row of its version's tables


def record_type(mixture: Mixture) -> np.dtype[np.void]:
    """One sample's numbers."""
    nothing = np.zeros(0, np.int64)
    columns = [_columns(mixture, dataset, nothing, None) for dataset in range(len(mixture.views))]
    fields = []
    for key, first in columns[0].items():
        widest = np.result_type(*(own[key] for own in columns))
        fields.append((key, widest, first.shape[1:]))
    return np.dtype([*fields, ("dataset_index", np.int64, ()), ("sample_mask", bool, ())], align=True)


def look_up(mixture: Mixture, samples: Samples, mirrored: Mask | None, record: np.dtype[np.void]) -> Numbers:
    records = np.zeros(len(samples.sample), record)
    records["dataset_index"] = samples.dataset
    records["sample_mask"] = samples.real
    instructions = np.empty(len(records), object)
    rows = np.empty(len(records), np.int64)
    for dataset in np.unique(samples.dataset).tolist():
        view, own = mixture.views[dataset], samples.dataset == dataset
        rows[own] = view.selection.rows(samples.sample[own])
        for key, values in _columns(mixture, dataset, rows[own], None if mirrored is None else mirrored[own]).items():
            records[key][own] = values
        instructions[own] = view.version.instructions_at(rows[own])
    if mirrored is not None:
        instructions[mirrored] = [swap_sides(text) for text in instructions[mirrored]]
    return Numbers(records, instructions.tolist(), rows)


def swap_sides(instruction: str) -> str:
    def other(match: re.Match[str]) -> str:
        word = "right" if match[0].lower() == "left" else "left"
        return word.upper() if match[0].isupper() else word.title() if match[0][0].isupper() else word

    return _SIDES.sub(other, instruction)


class _Values:
    """The tracks of one dataset, as some samples of it have them."""

    def __init__(self, mixture: Mixture, view: View, rows: Ints, mirrored: Mask | None) -> None:
        self._mixture = mixture
        self._view = view
        self._rows = rows
        self._mirrored = mirrored
        self.states = self.raw("state", rows)

    def raw(self, track: str, steps: Ints) -> Floats:
        """The state or the action. A mirror flips signs here, since a dimension's mean is rarely its mirror line."""
        values = self._view.vector(track).take(steps)
        if self._mirrored is not None and self._view.mirrored:
            state_signs, action_signs = self._view.mirrored
            flipped = values[self._mirrored]
            flipped[..., state_signs if track == "state" else action_signs] *= -1
            values[self._mirrored] = flipped
        return values

    def at(self, track: str, steps: Ints) -> Array:
        """A track as a batch has it. `steps` has a row for each sample, and for the action is (N, offsets)."""
        view = self._view
        if track == "state":
            return view.state.padded(view.state.statistics.normalize(self.raw(track, steps)), self._mixture.state_dim)
        if track == "action":
            targets = view.from_state(self.raw(track, steps), self.states)
            return view.action.padded(view.action.statistics.normalize(targets), self._mixture.action_dim)
        if track in view.version.manifest.tracks:
            values = view.version.track(track).take(steps)
        else:
            like = next(each.track(track) for each in self._mixture.versions if track in each.manifest.tracks)
            values = np.zeros((*steps.shape, like.shape[1]), like.dtype)
        return values[..., 0] if values.shape[-1] == 1 else values

    def is_known(self, track: str) -> Mask:
        """False where the dataset lacks another track than those two, or has NaN at a step that is read."""
        if track not in self._view.version.manifest.tracks:
            return np.zeros(len(self._rows), bool)
        offsets = (offset for window in self._mixture.windows if window.track == track for offset in window.offsets)
        steps, _ = self._view.window(self._rows, (0, *offsets))
        return np.asarray(~np.isnan(self._view.version.track(track).take(steps)).any(axis=(1, 2)))


def _columns(mixture: Mixture, dataset: int, rows: Ints, mirrored: Mask | None) -> dict[str, Array]:
    """The numbers of one dataset's steps, by key."""
    view = mixture.views[dataset]
    entries = view.version.entries(rows)
    last = view.bounds(rows)[1]
    values = _Values(mixture, view, rows, mirrored)
    raw_actions = values.raw("action", rows)
    columns = {
        **{f"{s.kind}_mask": _camera_mask(entries, s.fields[dataset], len(s.slots)) for s in mixture.stacks},
        "raw_state": view.state.padded(values.states, mixture.state_dim),
        "state": values.at("state", rows),
        "state_mask": view.state.padded(np.ones(values.states.shape, bool), mixture.state_dim),
        "raw_action": view.action.padded(raw_actions, mixture.action_dim),
        "action_mask": view.action.padded(np.ones(raw_actions.shape, bool), mixture.action_dim),
        "episode_index": view.version.episodes["number"][entries["episode"]],
        "frame_index": entries["frame"].astype(np.int64),
    }
    kinds: list[str] = [stack.kind for stack in mixture.stacks]
    for window in mixture.windows:
        steps, columns[window.pad_key] = view.window(rows, window.offsets)
        if window.track not in kinds:
            columns[window.key] = values.at(window.track, steps)
    columns["action"] = columns["action_chunk"][:, 0]
    for name in mixture.other_tracks:
        if f"{name}_mask" not in BATCH_KEYS:
            columns[f"{name}_mask"] = values.is_known(name)
    for name in mixture.extra:
        columns[name] = values.at(name, rows)
    if view.returns is not None:
        columns["reward"] = view.version.track("reward").take(rows)[:, 0]
        columns["done"] = rows == last
        columns["return_to_go"] = view.returns.array[rows]
    if view.layer:
        records = view.version.table(view.layer.index).take(view.records(rows))
        columns["latent_mask"] = _camera_mask(records, mixture.latent_cameras[dataset], len(mixture.latent_slots))
        if view.layer.stride:
            columns["latent_is_pad"] = _clip_is_pad(view, rows, last)
    return columns


def _camera_mask(entries: Array, cameras: dict[int, int], slots: int) -> Mask:
    mask = np.zeros((len(entries), slots), bool)
    for slot, camera in cameras.items():
        mask[:, slot] = entries["length"][:, camera] > 0
    return mask


def _clip_is_pad(view: View, rows: Ints, last: Ints) -> Mask:
    assert view.layer
    frames = clip_frames(view.version.manifest.chunk, view.layer)
    return latent_is_pad(np.minimum(frames, (last - rows) // view.layer.frame_step + 1), latent_count(frames))
