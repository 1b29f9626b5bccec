"""What a robot does to an observation before a policy sees it, and to an action after. Needs NumPy and Pillow alone."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from roboshard.errors import ConfigError
from roboshard.geometry import Pixels, Size, centre, scaled_size
from roboshard.normalization import Dimension, Floats, Statistics, padded

FORMAT = 1
MAX_BYTES = 16 << 20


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
    recorded_state_dim: int | None = None  # if the loader truncated the state
    clip_state: bool = False  # to -1 .. 1, as build_dataloader does

    def __call__(self, images: Mapping[str, Any], state: ArrayLike = ()) -> dict[str, Any]:
        """One observation as one sample of a batch. `images` are RGB uint8 (H, W, 3) or PIL, by camera name."""
        if not isinstance(images, Mapping) or np.ndim(state) != 1:
            raise ConfigError("Give one observation: the pictures by camera name, and the state as one vector.")
        pixels = np.zeros((len(self.cameras), *self.image_size, 3), np.uint8)
        for place, (slot, names) in enumerate(self.cameras.items()):
            if names:
                name = next((name for name in (*names, slot) if name in images), None)
                if name is None:
                    raise ConfigError(f"There is no picture for the camera {names[0]!r}, only for {list(images)}.")
                pixels[place] = self.resize_image(images[name])
        raw = _vector("state", state, (self.recorded_state_dim or self.state.width, self.state.width))[
            : self.state.width
        ]
        normalized = self.state.normalize(raw)
        return {
            "image": pixels.transpose(0, 3, 1, 2),
            "image_mask": np.array([bool(names) for names in self.cameras.values()], bool),
            "state": padded(normalized.clip(-1, 1) if self.clip_state else normalized, self.state_dim),
            "raw_state": padded(raw, self.state_dim),
            "state_mask": np.arange(self.state_dim) < self.state.width,
            "action_mask": np.arange(self.action_dim) < self.action.width,
        }

    def resize_image(self, image: Any) -> Pixels:
        if not isinstance(image, Image.Image):
            array = np.asarray(image)
            if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3:
                raise ConfigError(f"A picture must be uint8 (H, W, 3), not {array.dtype} {array.shape}.")
            image = Image.fromarray(array)
        height, width = scaled_size((image.height, image.width), self.image_size, self.resize)
        return centre(
            np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)), self.image_size
        )

    def normalize_action(self, raw: ArrayLike, state: ArrayLike | None = None) -> Floats:
        """Raw actions (..., A) as a policy's targets. Relative actions also need the raw state at the chunk's start."""
        actions = _vector("action", raw, (self.action.width,))
        return padded(self.action.normalize(actions - self._origin(actions, state)), self.action_dim)

    def denormalize_action(self, normalized: ArrayLike, state: ArrayLike | None = None) -> Floats:
        """A policy's output as raw actions (..., A), without padding. The inverse of `normalize_action`."""
        actions = _vector("action", normalized, (self.action_dim, self.action.width))[..., : self.action.width]
        return self.action.denormalize(actions) + self._origin(actions, state)

    def _origin(self, actions: Floats, state: ArrayLike | None) -> Floats:
        if not self.relative:
            return np.zeros(self.action.width, np.float32)
        if state is None:
            raise ConfigError("These actions are relative: pass the raw state that the policy was given.")
        raw = _vector("state", state, (self.recorded_state_dim or self.state.width, self.state.width, self.state_dim))
        origin = np.zeros((*raw.shape[:-1], self.action.width), np.float32)
        for action, source in self.relative:
            origin[..., action] = raw[..., source]
        return origin[..., None, :] if actions.ndim > origin.ndim else origin

    def save(self, path: str | os.PathLike[str]) -> None:
        record = asdict(self) | {"cameras": list(self.cameras.items())}  # a list, since tools reorder JSON's keys
        Path(path).write_text(json.dumps({"format": FORMAT, **record}, indent=1))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Preprocessor":
        if os.path.getsize(path) > MAX_BYTES:
            raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
        try:
            record = dict(json.loads(Path(path).read_bytes()))
            if (number := record.pop("format")) <= FORMAT:
                for name in ("state", "action"):
                    dimensions = tuple(Dimension(**entry) for entry in record[name]["dimensions"])
                    record[name] = Statistics(**record[name] | {"dimensions": dimensions})
                record["cameras"] = {slot: tuple(names) for slot, names in record["cameras"]}
                record["image_size"] = tuple(record["image_size"])
                record["relative"] = tuple(map(tuple, record["relative"]))
                return cls(**record)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ConfigError(f"{path} is not a saved Preprocessor: {error!r}.") from None
        raise ConfigError(f"{path} has format {number}, and this roboshard reads up to {FORMAT}. Upgrade roboshard.")


def _vector(name: str, values: ArrayLike, widths: tuple[int, ...]) -> Floats:
    array = np.asarray(values, np.float32)
    if not array.ndim or array.shape[-1] not in widths:
        raise ConfigError(f"The {name} must have {widths[0]} values, and its shape is {array.shape}.")
    return array
