"""What a robot does to an observation before a policy sees it, and to an action after. Needs NumPy and Pillow alone."""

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

FORMAT = 2
MAX_BYTES = 16 << 20

Adapter = Callable[[Any, str], Any]  # (vector, dataset name) -> vector
Images = Mapping[str, Any]
Tracks = Mapping[str, ArrayLike]

_OUTCOMES = ("action", "reward")  # known only once a step is over


class _Step(NamedTuple):
    """What a robot saw and did at one step."""

    images: Images
    state: ArrayLike
    tracks: Tracks = MappingProxyType({})


@dataclass(frozen=True)
class Preprocessor:
    """Get one from a loader's `preprocessor()`, or from a file with `load`."""

    version: str  # the id of the dataset
    cameras: dict[str, tuple[str, ...]]  # each slot in order, and its camera's other names; none if it stays empty
    image_size: Size
    resize: str
    state: Statistics
    action: Statistics
    state_dim: int
    action_dim: int
    relative: tuple[tuple[int, int], ...]  # action dimensions, each with the state's that it is counted from
    fps: float | None  # the rate at which a chunk's actions are meant to be played
    recorded_state_dim: int | None = None  # before any adapter or truncation
    clip_state: bool = False  # to -1 .. 1, as build_dataloader does
    recorded_action_dim: int | None = None
    dataset: str = ""  # its name, which is empty in a file of format 1
    history: int = 0  # earlier steps in a sample
    windows: dict[str, Offsets] = field(default_factory=dict)
    track_widths: dict[str, int] = field(default_factory=dict)  # of any reward and extra tracks
    lacking_tracks: tuple[str, ...] = ()  # those that only other datasets of the mixture have
    keys: str = "roboshard"
    repeat_camera: bool = False  # an empty slot shows the first camera, as in build_dataloader
    state_order: tuple[int, ...] = ()  # the recorded dimension for each of `state`'s, if they were moved or dropped
    action_order: tuple[int, ...] = ()
    state_slots: tuple[str, ...] = ()  # the names along a batch's axis, if the loader was given slots
    action_slots: tuple[str, ...] = ()
    state_places: tuple[int, ...] = ()  # the slot of each of `state`'s dimensions
    action_places: tuple[int, ...] = ()
    gripper: tuple[int, float, float] | None = None  # its dimension, and the recorded values for a preset's 0 and 1
    depth: dict[str, tuple[str, ...]] = field(default_factory=dict)  # as `cameras`
    adapted: tuple[str, ...] = ()  # "state" or "action", if it has an adapter
    adapters: dict[str, Adapter] = field(default_factory=dict, compare=False)  # code, which is never saved

    def __call__(
        self,
        images: Images,
        state: ArrayLike = (),
        history: Sequence[tuple[Images, ArrayLike] | tuple[Images, ArrayLike, Tracks]] | None = None,
        tracks: Tracks | None = None,
    ) -> dict[str, Any]:
        """One observation as one sample of a batch, which is taken from an episode that ends with it.

        Args:
            images: RGB uint8 (H, W, 3) or PIL, by camera name. Any depth maps go here too, each (H, W) of uint16
                millimetres or float metres.
            state: As it was recorded.
            history: Needed if the loader's `history` or `windows` reach into the past: the episode's earlier
                `(images, state)` at `fps`, oldest first. At an episode's start it is empty. For a window of any other
                key, each has a third item, such as `{"action": ..., "reward": ...}`, with the recorded values.
            tracks: This step's values of the extra tracks that have a window.
        """
        present = _Step(images, state, tracks or {})
        pixels = self._pictures(images)
        raw = self._one_state(state)
        sample = {
            "image": pixels,
            "image_mask": np.array([bool(names) for names in self.cameras.values()], bool),
            "state": self._normalize_state(raw),
            "raw_state": padded(raw, self.state_dim, self.state_places),
            "state_mask": padded(np.ones(self.state.width, bool), self.state_dim, self.state_places),
            "action_mask": padded(np.ones(self.action.width, bool), self.action_dim, self.action_places),
        }
        if self.depth:
            sample["depth"] = self._depth_maps(images)
            sample["depth_mask"] = np.array([bool(names) for names in self.depth.values()], bool)
        for window in history_windows(self.history, bool(self.depth)) + named_windows(self.windows):
            # Another window of what has not happened yet is a target, and the robot is not asked for its values.
            is_observed = window.track in ("image", "state") or (self.depth and window.track == "depth")
            if is_observed or min(window.offsets) < (0 if window.track in _OUTCOMES else 1):
                sample |= self._window(window, history, present, pixels)
                if window.track in self.track_widths:
                    sample[f"{window.track}_mask"] = np.array(window.track not in self.lacking_tracks)
        if self.keys == "lerobot":
            batch = with_lerobot_keys({key: value[None] for key, value in sample.items()}, self.cameras, np)
            return {key: value[0] for key, value in batch.items()}
        return sample

    def _window(self, window: Window, history: Sequence[Any] | None, present: _Step, pixels: Pixels) -> dict[str, Any]:
        reach = -min(0, *window.offsets)
        if reach and history is None:
            found = f"This policy also saw {reach} step(s) back from each"
            raise ConfigError(f"{found}. Pass history=, the episode's earlier (images, state), or [] at its start.")
        earlier = list(history or ())[-reach:] if reach else []
        steps = [*(_Step(*step) for step in earlier), present]
        now = len(earlier)
        (chosen,), (is_pad,) = chunking.window(np.array([now]), 0, now, window.offsets)

        values: dict[int, NDArray[Any]] = {}
        if window.track == "image":
            values[now] = pixels
        elif window.track in _OUTCOMES and window.track not in present.tracks:
            values[now] = self._unknown(window.track)
            is_pad = is_pad | (chosen == now)
        for step in set(chosen.tolist()) - values.keys():
            values[step] = self._value(window.track, steps[step], present.state)
        return {window.key: np.stack([values[step] for step in chosen.tolist()]), window.pad_key: is_pad}

    def _value(self, track: str, step: _Step, present_state: ArrayLike) -> NDArray[Any]:
        """One entry of a window."""
        if track == "image":
            return self._pictures(step.images)
        if track == "depth" and self.depth:
            return self._depth_maps(step.images)
        if track == "state":
            return self._normalize_state(self._one_state(step.state))
        if track in self.lacking_tracks:
            return self._unknown(track)
        if track not in step.tracks:
            remedy = f"Give each step of history= a third item, {{{track!r}: ...}}"
            present = "" if track in _OUTCOMES else ", and pass the same for this step as tracks="
            raise ConfigError(f"This policy also saw a window of {track!r}. {remedy}{present}.")
        if track == "action":
            return self.normalize_action(step.tracks[track], present_state)
        values = _vector(f"track {track!r}", np.atleast_1d(step.tracks[track]), (self.track_widths[track],))
        return values.reshape(self._unknown(track).shape)

    def _unknown(self, track: str) -> Floats:
        """Zeros in the shape of one entry of a window. A track of one value has no axis for it."""
        if track == "action":
            return np.zeros(self.action_dim, np.float32)
        return np.zeros(self.track_widths[track], np.float32).squeeze()

    def _pictures(self, images: Images) -> Pixels:
        """(cameras, 3, H, W)."""
        if not isinstance(images, Mapping):
            raise ConfigError("Give one observation: the pictures by camera name, and the state as one vector.")
        pixels = np.zeros((len(self.cameras), *self.image_size, 3), np.uint8)
        for place, (slot, names) in enumerate(self.cameras.items()):
            if names:
                pixels[place] = self.resize_image(_picture_of((*names, slot), images))
            elif self.repeat_camera:
                pixels[place] = pixels[0]
        return pixels.transpose(0, 3, 1, 2)

    def _depth_maps(self, images: Images) -> Floats:
        """(n, H, W), in metres."""
        maps = np.zeros((len(self.depth), *self.image_size), np.float32)
        for place, (slot, names) in enumerate(self.depth.items()):
            if names:
                depth = np.squeeze(_picture_of((*names, slot), images))
                if depth.ndim != 2 or not (depth.dtype == np.uint16 or depth.dtype.kind == "f"):
                    found = f"{depth.dtype} {depth.shape}"
                    raise ConfigError(f"A depth map must be (H, W) of uint16 millimetres or float metres, not {found}.")
                stored = to_millimetres(depth, UNITS["mm" if depth.dtype == np.uint16 else "m"])
                to_metres(resized_depth(stored, self.image_size, self.resize), maps[place])
        return maps

    def _one_state(self, state: ArrayLike) -> Floats:
        if np.ndim(state) != 1:
            raise ConfigError("Give one observation: the pictures by camera name, and the state as one vector.")
        return self._raw_state(state, (self.state.width,))

    def _normalize_state(self, raw: Floats) -> Floats:
        normalized = self.state.normalize(self.state.held(raw))
        return padded(normalized.clip(-1, 1) if self.clip_state else normalized, self.state_dim, self.state_places)

    def _adapt(self, track: str, values: Floats) -> Floats:
        if track not in self.adapted:
            return values
        if track not in self.adapters:
            raise ConfigError(f"This Preprocessor lacks its {track}_adapter. Save it, and pass that to load().")
        adapted = np.apply_along_axis(self.adapters[track], -1, values.copy(), self.dataset)
        return np.asarray(adapted, np.float32)

    def _raw_state(self, state: ArrayLike, other_widths: tuple[int, ...]) -> Floats:
        """A recorded state as a batch's `raw_state`, without padding. Other widths will do if nothing rearranges it."""
        widths = (self.recorded_state_dim or self.state.width,)
        rearranged = self.state_order or self.state_places or "state" in self.adapted
        raw = self._adapt("state", _vector("state", state, widths if rearranged else (*widths, *other_widths)))
        return (raw[..., self.state_order] if self.state_order else raw)[..., : self.state.width]

    def resize_image(self, image: Any) -> Pixels:
        if not isinstance(image, Image.Image):
            array = np.asarray(image)
            if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
                raise ConfigError(f"A picture must be uint8 (H, W, 3), not {array.dtype} {array.shape}.")
            image = Image.fromarray(array)
        return resized(image.convert("RGB"), self.image_size, self.resize)

    def normalize_action(self, raw: ArrayLike, state: ArrayLike | None = None) -> Floats:
        """Recorded actions (..., A) as a policy's targets. Relative ones also need the state at the chunk's start."""
        kept = sorted(self.action_order) or list(range(self.action.width))
        if "action" in self.adapted:
            raw = self._adapt("action", np.asarray(raw, np.float32))[..., kept]
        elif np.shape(raw)[-1:] == (self.recorded_action_dim,):
            raw = np.asarray(raw)[..., kept]
        actions = self.as_stored(_vector("action", raw, (self.action.width,)))
        if self.action_order:
            actions = actions[..., [kept.index(recorded) for recorded in self.action_order]]
        normalized = self.action.normalize(actions - self._origin(actions, state))
        return padded(normalized, self.action_dim, self.action_places)

    def denormalize_action(self, normalized: ArrayLike, state: ArrayLike | None = None) -> Floats:
        """A policy's output as actions (..., A) in the recorded order and units, or in those of an action adapter."""
        if self.action_places:
            actions = _vector("action", normalized, (self.action_dim,))[..., self.action_places]
        else:
            actions = _vector("action", normalized, (self.action_dim, self.action.width))[..., : self.action.width]
        actions = self.action.held(self.action.denormalize(actions)) + self._origin(actions, state)
        if self.action_order:
            actions = actions[..., np.argsort(self.action_order)]
        if self.gripper:
            place, at_0, at_1 = self.gripper
            actions[..., place] = at_0 + (at_1 - at_0) * actions[..., place]
        return actions

    def as_stored(self, recorded: Floats) -> Floats:
        """Recorded actions (..., A) as the version's track has them, which is with a preset's gripper."""
        actions = recorded.copy()
        if self.gripper:
            place, at_0, at_1 = self.gripper
            actions[..., place] = (actions[..., place] - at_0) / (at_1 - at_0)
        return actions

    def _origin(self, actions: Floats, state: ArrayLike | None) -> Floats:
        if not self.relative:
            return np.zeros(self.action.width, np.float32)
        if state is None:
            raise ConfigError("These actions are relative: pass the state at their start, as the robot recorded it.")
        raw = self._raw_state(state, (self.state.width, self.state_dim))
        origin = np.zeros((*raw.shape[:-1], self.action.width), np.float32)
        for action, source in self.relative:
            origin[..., action] = raw[..., source]
        return origin[..., None, :] if actions.ndim > origin.ndim else origin

    def save(self, path: str | os.PathLike[str]) -> None:
        record = asdict(replace(self, adapters={}))
        for key in ("cameras", "depth"):
            record[key] = list(record[key].items())  # a list, since tools reorder JSON's keys
        del record["adapters"]
        Path(path).write_text(json.dumps({"format": FORMAT, **record}, indent=1))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], state_adapter: Adapter | None = None, action_adapter: Adapter | None = None
    ) -> "Preprocessor":
        """Read a saved one. Adapters are code and are not in the file, so give those that the loader had."""
        saved = cls._read(path)
        given = {"state": state_adapter, "action": action_adapter}
        for track, adapter in given.items():
            if track in saved.adapted and adapter is None:
                raise ConfigError(f"{path} is of a loader that had a {track}_adapter. Pass the same one to load().")
            if adapter and track not in saved.adapted:
                raise ConfigError(f"{path} records no {track}_adapter. If its loader had one, save it again.")
        return replace(saved, adapters={track: adapter for track, adapter in given.items() if adapter})

    @classmethod
    def _read(cls, path: str | os.PathLike[str]) -> "Preprocessor":
        if os.path.getsize(path) > MAX_BYTES:
            raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
        try:
            record = dict(json.loads(Path(path).read_bytes()))
            if (number := record.pop("format")) <= FORMAT:
                for name in ("state", "action"):
                    dimensions = tuple(Dimension(**entry) for entry in record[name]["dimensions"])
                    record[name] = Statistics(**record[name] | {"dimensions": dimensions})
                record["cameras"] = {slot: tuple(names) for slot, names in record["cameras"]}
                record["depth"] = {slot: tuple(names) for slot, names in record.get("depth", ())}
                record["relative"] = tuple(map(tuple, record["relative"]))
                record["windows"] = {key: tuple(offsets) for key, offsets in record.get("windows", {}).items()}
                record |= {key: tuple(value) for key, value in record.items() if isinstance(value, list)}
                return cls(**record)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ConfigError(f"{path} is not a saved Preprocessor: {error!r}.") from None
        raise ConfigError(f"{path} has format {number}, and this roboshard reads up to {FORMAT}. Upgrade roboshard.")


def _picture_of(names: tuple[str, ...], images: Images) -> Any:
    for name in names:
        if name in images:
            return images[name]
    raise ConfigError(f"There is no picture for the camera {names[0]!r}, only for {list(images)}.")


def _vector(name: str, values: ArrayLike, widths: tuple[int, ...]) -> Floats:
    array = np.asarray(values, np.float32)
    if not array.ndim or array.shape[-1] not in widths:
        raise ConfigError(f"The {name} must have {widths[0]} values, and its shape is {array.shape}.")
    return array
