"""Repeats on a robot what the loader did in training: it prepares observations for a policy, and decodes its actions.

A loader's `preprocessor()` returns a `Preprocessor`, which is saved as JSON beside the policy. This module must need
only NumPy and Pillow, so that a robot can install roboshard without its other dependencies.

Three terms recur. A "track" is one kind of per-step value, such as the state, the action or the reward. A "window" is a
track at some offsets from the present step. A "slot" is a position on an axis of a batch, which some datasets of a
mixture may leave empty.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from roboshard.errors import ConfigError
from roboshard.loaders.lerobot_keys import with_lerobot_keys
from roboshard.loaders.windows import Offsets, Window, history_windows, named_windows
from roboshard.transforms import chunking
from roboshard.transforms.depth import UNITS, resized_depth, to_metres, to_millimetres
from roboshard.transforms.geometry import Pixels, Size
from roboshard.transforms.normalization import Dimension, Floats, Statistics, padded
from roboshard.transforms.scaling import resized

FORMAT = 2  # of the saved file
MAX_BYTES = 16 << 20  # of the saved file

Adapter = Callable[[Any, str], Any]  # (vector, dataset name) -> vector
Images = Mapping[str, Any]  # pictures and depth maps, by camera name
Tracks = Mapping[str, ArrayLike]  # one step's values, by track name

_KNOWN_AFTER_STEP = ("action", "reward")  # tracks whose present value does not exist yet when the policy is asked
_NOT_ONE_OBSERVATION = "Give one observation: the pictures by camera name, and the state as one vector."


class _Step(NamedTuple):
    """What a robot saw and did at one step."""

    images: Images
    state: ArrayLike
    tracks: Tracks = MappingProxyType({})


@dataclass(frozen=True)
class Preprocessor:
    """Turns a robot's observation into a sample like those of training, and a policy's output into robot actions.

    Get one from a loader's `preprocessor()`, or from a file with `Preprocessor.load`. Call it on each observation, and
    pass the policy's output to `denormalize_action`. All attributes but `adapters` are keys of the saved file.

    Attributes:
        version: The id of the dataset version.
        cameras: For each camera slot in order, the names that its camera goes by, or () if the slot stays empty.
        image_size: The (height, width) of a sample's pictures and depth maps.
        resize: How pictures are brought to that size: "stretch", "pad" or "crop".
        state: The statistics of the state's dimensions, after any adapter and in the order of `state_order`.
        action: The same for the action.
        state_dim: The width of a sample's state, with padding.
        action_dim: The width of a sample's action, with padding.
        relative: Pairs of an action dimension and the state dimension that is subtracted from it.
        fps: The rate at which a chunk's actions are meant to be played, or None if the dataset did not say.
        recorded_state_dim: The width of the state that the robot gives, before any adapter or truncation.
        clip_state: Whether the normalized state is clipped to -1 .. 1, as in the batches of `build_dataloader`.
        recorded_action_dim: The width of the recorded action, before any adapter or truncation.
        dataset: The dataset's name, which adapters are given. It is empty in a file of format 1.
        history: The loader's `history=`: the number of earlier steps in a sample.
        windows: The loader's `windows=`: offsets in steps, by track.
        track_widths: The number of values per step of the reward and of each extra track that the loader read.
        lacking_tracks: The tracks that only other datasets of the mixture have. They are zeros, and masked.
        keys: The naming of a sample's keys: "roboshard" or "lerobot".
        repeat_camera: Whether an empty camera slot shows the first camera, as in `build_dataloader`, and not black.
        state_order: For each dimension of `state`, its index in the recorded state. Empty if none was moved.
        action_order: The same for the action.
        state_slots: The names along a sample's state axis, if the loader was given `state_slots=`.
        action_slots: The same for the action.
        state_places: With slots, the index in a sample's state of each dimension of `state`.
        action_places: The same for the action.
        gripper: If a build preset rescaled the gripper to 0 .. 1: its index in the robot's action, and the recorded
            values that 0 and 1 stand for.
        depth: Like `cameras`, for the depth maps.
        adapted: Which of "state" and "action" the loader had an adapter for.
        adapters: Those adapters, by track. They are code, and are never saved.
    """

    version: str
    cameras: dict[str, tuple[str, ...]]
    image_size: Size
    resize: str
    state: Statistics
    action: Statistics
    state_dim: int
    action_dim: int
    relative: tuple[tuple[int, int], ...]
    fps: float | None
    recorded_state_dim: int | None = None
    clip_state: bool = False
    recorded_action_dim: int | None = None
    dataset: str = ""
    history: int = 0
    windows: dict[str, Offsets] = field(default_factory=dict)
    track_widths: dict[str, int] = field(default_factory=dict)
    lacking_tracks: tuple[str, ...] = ()
    keys: str = "roboshard"
    repeat_camera: bool = False
    state_order: tuple[int, ...] = ()
    action_order: tuple[int, ...] = ()
    state_slots: tuple[str, ...] = ()
    action_slots: tuple[str, ...] = ()
    state_places: tuple[int, ...] = ()
    action_places: tuple[int, ...] = ()
    gripper: tuple[int, float, float] | None = None
    depth: dict[str, tuple[str, ...]] = field(default_factory=dict)
    adapted: tuple[str, ...] = ()
    adapters: dict[str, Adapter] = field(default_factory=dict, compare=False)

    def __call__(
        self,
        images: Images,
        state: ArrayLike = (),
        history: Sequence[tuple[Images, ArrayLike] | tuple[Images, ArrayLike, Tracks]] | None = None,
        tracks: Tracks | None = None,
    ) -> dict[str, Any]:
        """Turn one observation into the sample that the loader would give for the last step of an episode.

        Args:
            images: RGB uint8 (H, W, 3) or PIL images, by camera name. Any depth maps go here too, each (H, W) of uint16
                millimetres or float metres.
            state: One vector, in the recorded order and units.
            history: The episode's earlier `(images, state)` at `fps`, oldest first, or `[]` at its start. It is needed
                if the loader's `history` or `windows` reach into the past. For a window of any other track, each entry
                has a third item with the recorded values, such as `{"action": ..., "reward": ...}`.
            tracks: This step's values of the extra tracks that have a window.

        Returns:
            NumPy arrays under a batch's keys, with no batch axis: `image`, `image_mask`, `state`, `raw_state`,
            `state_mask`, `action_mask`, and those of any depth maps, history and windows. With `keys="lerobot"` they
            have LeRobot's names.

        Raises:
            ConfigError: Something that the policy was trained on is missing, or has the wrong shape or type.
        """
        pixels = self._pictures(images)
        raw_state = self._single_raw_state(state)
        sample = {
            "image": pixels,
            "image_mask": _filled_slots_mask(self.cameras),
            "state": self._normalize_state(raw_state),
            "raw_state": padded(raw_state, self.state_dim, self.state_places),
            "state_mask": padded(np.ones(self.state.width, bool), self.state_dim, self.state_places),
            "action_mask": padded(np.ones(self.action.width, bool), self.action_dim, self.action_places),
        }
        if self.depth:
            sample["depth"] = self._depth_maps(images)
            sample["depth_mask"] = _filled_slots_mask(self.depth)

        present = _Step(images, state, tracks or {})
        for window in history_windows(self.history, bool(self.depth)) + named_windows(self.windows):
            if self._is_policy_input(window):
                sample |= self._window(window, history, present, pixels)
                if window.track in self.track_widths:
                    sample[f"{window.track}_mask"] = np.array(window.track not in self.lacking_tracks)

        if self.keys == "lerobot":
            batch_of_one = {key: value[None] for key, value in sample.items()}
            renamed = with_lerobot_keys(batch_of_one, self.cameras, np)
            return {key: value[0] for key, value in renamed.items()}
        return sample

    # Pictures and depth maps

    def resize_image(self, image: Any) -> Pixels:
        """Resize one picture as the build and the loader did.

        Args:
            image: RGB uint8 (H, W, 3), or a PIL image.

        Returns:
            uint8 (*image_size, 3).

        Raises:
            ConfigError: The array has another shape or type.
        """
        if not isinstance(image, Image.Image):
            array = np.asarray(image)
            if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
                raise ConfigError(f"A picture must be uint8 (H, W, 3), not {array.dtype} {array.shape}.")
            image = Image.fromarray(array)
        return resized(image.convert("RGB"), self.image_size, self.resize)

    def _pictures(self, images: Images) -> Pixels:
        """Return uint8 (camera slots, 3, H, W)."""
        if not isinstance(images, Mapping):
            raise ConfigError(_NOT_ONE_OBSERVATION)
        pixels = np.zeros((len(self.cameras), *self.image_size, 3), np.uint8)
        for slot, (slot_name, camera_names) in enumerate(self.cameras.items()):
            if camera_names:
                pixels[slot] = self.resize_image(_find_picture(images, (*camera_names, slot_name)))
            elif self.repeat_camera:
                pixels[slot] = pixels[0]
        return pixels.transpose(0, 3, 1, 2)

    def _depth_maps(self, images: Images) -> Floats:
        """Return float32 (depth slots, H, W), in metres."""
        maps = np.zeros((len(self.depth), *self.image_size), np.float32)
        for slot, (slot_name, camera_names) in enumerate(self.depth.items()):
            if not camera_names:
                continue
            depth = np.squeeze(_find_picture(images, (*camera_names, slot_name)))
            if depth.ndim != 2 or not (depth.dtype == np.uint16 or depth.dtype.kind == "f"):
                raise ConfigError(
                    "A depth map must be (H, W) of uint16 millimetres or float metres, "
                    f"not {depth.dtype} {depth.shape}."
                )
            # Float metres also go through whole millimetres, because that is how the training data was stored.
            unit = UNITS["mm"] if depth.dtype == np.uint16 else UNITS["m"]
            millimetres = resized_depth(to_millimetres(depth, unit), self.image_size, self.resize)
            to_metres(millimetres, out=maps[slot])
        return maps

    # The state

    def _single_raw_state(self, state: ArrayLike) -> Floats:
        if np.ndim(state) != 1:
            raise ConfigError(_NOT_ONE_OBSERVATION)
        return self._raw_state(state, other_widths=(self.state.width,))

    def _raw_state(self, state: ArrayLike, other_widths: tuple[int, ...]) -> Floats:
        """Adapt, reorder and truncate recorded states, to give a batch's `raw_state` without its padding.

        A state that is already truncated or padded to one of `other_widths` is accepted too, but only if the loader
        left its dimensions where they were recorded. Otherwise it would be rearranged twice.
        """
        widths = [self.recorded_state_dim or self.state.width]
        is_rearranged = self.state_order or self.state_places or "state" in self.adapted
        if not is_rearranged:
            widths += other_widths
        raw = self._adapt("state", _as_vectors("state", state, widths))
        if self.state_order:
            raw = raw[..., self.state_order]
        return raw[..., : self.state.width]

    def _normalize_state(self, raw: Floats) -> Floats:
        normalized = self.state.normalize(self.state.clip_parked(raw))
        if self.clip_state:
            normalized = normalized.clip(-1, 1)
        return padded(normalized, self.state_dim, self.state_places)

    def _adapt(self, track: str, values: Floats) -> Floats:
        """Apply the adapter of the "state" or the "action", if it has one, to each vector along the last axis."""
        if track not in self.adapted:
            return values
        if track not in self.adapters:
            raise ConfigError(f"This Preprocessor lacks its {track}_adapter. Save it, and pass that to load().")
        adapted = np.apply_along_axis(self.adapters[track], -1, values.copy(), self.dataset)
        return np.asarray(adapted, np.float32)

    # Actions

    def normalize_action(self, raw: ArrayLike, state: ArrayLike | None = None) -> Floats:
        """Turn recorded actions into the targets that the policy was trained on.

        Args:
            raw: (..., A), in the recorded order and units.
            state: The recorded state at the chunk's first step. Only relative actions need it.

        Returns:
            float32 (..., action_dim), normalized and padded.

        Raises:
            ConfigError: The actions have the wrong width, or are relative and have no `state`.
        """
        kept = sorted(self.action_order) or list(range(self.action.width))  # the recorded dimensions that are used
        if "action" in self.adapted:
            raw = self._adapt("action", np.asarray(raw, np.float32))[..., kept]
        elif np.shape(raw)[-1:] == (self.recorded_action_dim,):  # otherwise the caller has dropped the unused ones
            raw = np.asarray(raw)[..., kept]
        actions = self.as_stored(_as_vectors("action", raw, [self.action.width]))
        if self.action_order:
            actions = actions[..., [kept.index(recorded) for recorded in self.action_order]]
        normalized = self.action.normalize(actions - self._relative_origin(actions, state))
        return padded(normalized, self.action_dim, self.action_places)

    def denormalize_action(self, normalized: ArrayLike, state: ArrayLike | None = None) -> Floats:
        """Turn a policy's output into actions for the robot.

        Args:
            normalized: (..., action_dim), such as one action or a chunk of them.
            state: The recorded state that the policy was given. Only relative actions need it.

        Returns:
            float32 (..., A), without padding, in the recorded order and units. With an action adapter they are in that
            adapter's terms, since it cannot be inverted.

        Raises:
            ConfigError: The actions have the wrong width, or are relative and have no `state`.
        """
        if self.action_places:
            actions = _as_vectors("action", normalized, [self.action_dim])
            actions = actions[..., self.action_places]
        else:
            actions = _as_vectors("action", normalized, [self.action_dim, self.action.width])
            actions = actions[..., : self.action.width]
        actions = self.action.clip_parked(self.action.denormalize(actions))
        actions = actions + self._relative_origin(actions, state)
        if self.action_order:
            actions = actions[..., np.argsort(self.action_order)]
        if self.gripper:
            index, closed, opened = self.gripper
            actions[..., index] = closed + (opened - closed) * actions[..., index]
        return actions

    def as_stored(self, recorded: Floats) -> Floats:
        """Convert a robot's actions to those that the dataset version stores, which are not normalized.

        Args:
            recorded: float32 (..., A), in the recorded order and units.

        Returns:
            A copy, in which the gripper runs from 0 to 1 if a build preset rescaled it so.
        """
        actions = recorded.copy()
        if self.gripper:
            index, closed, opened = self.gripper
            actions[..., index] = (actions[..., index] - closed) / (opened - closed)
        return actions

    def _relative_origin(self, actions: Floats, state: ArrayLike | None) -> Floats:
        """Return what these actions are counted from: the state's value in relative dimensions, and 0 in the rest."""
        if not self.relative:
            return np.zeros(self.action.width, np.float32)
        if state is None:
            raise ConfigError("These actions are relative: pass the state at their start, as the robot recorded it.")
        raw_state = self._raw_state(state, other_widths=(self.state.width, self.state_dim))
        origin = np.zeros((*raw_state.shape[:-1], self.action.width), np.float32)
        for action_index, state_index in self.relative:
            origin[..., action_index] = raw_state[..., state_index]
        if actions.ndim > origin.ndim:  # all the actions of a chunk are counted from one state
            return origin[..., None, :]
        return origin

    # Windows

    def _is_policy_input(self, window: Window) -> bool:
        """Whether a sample has this window. Those left out are training targets, which lie wholly in the future."""
        if window.track in ("image", "state") or (window.track == "depth" and self.depth):
            return True
        last_known_offset = -1 if window.track in _KNOWN_AFTER_STEP else 0
        return min(window.offsets) <= last_known_offset

    def _window(
        self, window: Window, history: Sequence[Any] | None, present: _Step, present_pixels: Pixels
    ) -> dict[str, Any]:
        """Return a window's values and its padding mask, under their keys. Offsets in the future repeat the present."""
        steps = [*_earlier_steps(window, history), present]
        present_index = len(steps) - 1
        rows, masks = chunking.window(np.array([present_index]), 0, present_index, window.offsets)
        step_indices = rows[0]
        is_pad = masks[0]

        # A step can fill several of the window's entries, and is processed only once.
        value_by_step: dict[int, NDArray[Any]] = {}
        if window.track == "image":
            value_by_step[present_index] = present_pixels
        elif window.track in _KNOWN_AFTER_STEP and window.track not in present.tracks:
            value_by_step[present_index] = self._zero_entry(window.track)
            is_pad = is_pad | (step_indices == present_index)
        entries = []
        for index in step_indices.tolist():
            if index not in value_by_step:
                value_by_step[index] = self._window_entry(window.track, steps[index], present.state)
            entries.append(value_by_step[index])
        return {window.key: np.stack(entries), window.pad_key: is_pad}

    def _window_entry(self, track: str, step: _Step, present_state: ArrayLike) -> NDArray[Any]:
        """Return one step's value of a track, as a batch has it."""
        if track == "image":
            return self._pictures(step.images)
        if track == "depth" and self.depth:
            return self._depth_maps(step.images)
        if track == "state":
            return self._normalize_state(self._single_raw_state(step.state))
        if track in self.lacking_tracks:
            return self._zero_entry(track)
        if track not in step.tracks:
            remedy = f"Give each step of history= a third item, {{{track!r}: ...}}"
            if track not in _KNOWN_AFTER_STEP:
                remedy += ", and pass the same for this step as tracks="
            raise ConfigError(f"This policy also saw a window of {track!r}. {remedy}.")
        if track == "action":
            return self.normalize_action(step.tracks[track], present_state)
        values = _as_vectors(f"track {track!r}", np.atleast_1d(step.tracks[track]), [self.track_widths[track]])
        return values.reshape(self._zero_entry(track).shape)

    def _zero_entry(self, track: str) -> Floats:
        """Return zeros in the shape of one entry of a window. A track of one value, like the reward, gives a scalar."""
        if track == "action":
            return np.zeros(self.action_dim, np.float32)
        return np.zeros(self.track_widths[track], np.float32).squeeze()

    # The file

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write everything but the adapters as JSON.

        Args:
            path: The file to write. Its folder must exist.
        """
        record = asdict(replace(self, adapters={}))  # `asdict` would copy the adapters deeply
        del record["adapters"]
        # The slots' order matters, and tools may sort the keys of a JSON object. So they are saved as lists of pairs.
        record["cameras"] = list(self.cameras.items())
        record["depth"] = list(self.depth.items())
        Path(path).write_text(json.dumps({"format": FORMAT, **record}, indent=1))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], state_adapter: Adapter | None = None, action_adapter: Adapter | None = None
    ) -> "Preprocessor":
        """Read a Preprocessor that `save` wrote.

        Args:
            path: The file.
            state_adapter: The loader's `state_adapter`, if it had one. Adapters are code, and are not in the file.
            action_adapter: The loader's `action_adapter`, if it had one.

        Returns:
            The Preprocessor, with those adapters.

        Raises:
            ConfigError: The file is not a saved Preprocessor or has a newer format, or an adapter is missing or is
                given where the loader had none.
        """
        saved = cls._read(path)
        adapters = {}
        for track, adapter in (("state", state_adapter), ("action", action_adapter)):
            if track in saved.adapted and adapter is None:
                raise ConfigError(f"{path} is of a loader that had a {track}_adapter. Pass the same one to load().")
            if adapter and track not in saved.adapted:
                raise ConfigError(f"{path} records no {track}_adapter. If its loader had one, save it again.")
            if adapter:
                adapters[track] = adapter
        return replace(saved, adapters=adapters)

    @classmethod
    def _read(cls, path: str | os.PathLike[str]) -> "Preprocessor":
        if os.path.getsize(path) > MAX_BYTES:
            raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
        try:
            record = dict(json.loads(Path(path).read_bytes()))
            file_format = record.pop("format")
            if file_format <= FORMAT:
                return cls(**_attributes_from_json(record))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ConfigError(f"{path} is not a saved Preprocessor: {error!r}.") from None
        raise ConfigError(
            f"{path} has format {file_format}, and this roboshard reads up to {FORMAT}. Upgrade roboshard."
        )


def _attributes_from_json(record: dict[str, Any]) -> dict[str, Any]:
    """Restore the dataclasses, dicts and tuples that JSON lost. A file of format 1 has no depth and no windows."""
    attributes = {key: tuple(value) if isinstance(value, list) else value for key, value in record.items()}
    for track in ("state", "action"):
        dimensions = tuple(Dimension(**entry) for entry in record[track]["dimensions"])
        attributes[track] = Statistics(**{**record[track], "dimensions": dimensions})
    attributes["cameras"] = {slot: tuple(names) for slot, names in record["cameras"]}
    attributes["depth"] = {slot: tuple(names) for slot, names in record.get("depth", ())}
    attributes["relative"] = tuple(tuple(pair) for pair in record["relative"])
    attributes["windows"] = {track: tuple(offsets) for track, offsets in record.get("windows", {}).items()}
    return attributes


def _earlier_steps(window: Window, history: Sequence[Any] | None) -> list[_Step]:
    """Return the end of the history, as far back as the window reaches."""
    steps_back = -min(0, *window.offsets)
    if not steps_back:
        return []
    if history is None:
        raise ConfigError(
            f"This policy also saw {steps_back} step(s) back from each. "
            "Pass history=, the episode's earlier (images, state), or [] at its start."
        )
    return [_Step(*step) for step in list(history)[-steps_back:]]


def _filled_slots_mask(slots: dict[str, tuple[str, ...]]) -> NDArray[np.bool_]:
    return np.array([bool(camera_names) for camera_names in slots.values()], bool)


def _find_picture(images: Images, names: tuple[str, ...]) -> Any:
    """Return the picture under the first of a camera's names that `images` has."""
    for name in names:
        if name in images:
            return images[name]
    raise ConfigError(f"There is no picture for the camera {names[0]!r}, only for {list(images)}.")


def _as_vectors(name: str, values: ArrayLike, allowed_widths: Sequence[int]) -> Floats:
    """Convert to float32, and check the length of the last axis. An error names the first allowed width."""
    array = np.asarray(values, np.float32)
    if not array.ndim or array.shape[-1] not in allowed_widths:
        raise ConfigError(f"The {name} must have {allowed_widths[0]} values, and its shape is {array.shape}.")
    return array
