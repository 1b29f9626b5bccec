"""Observations, which may be arrays, texts, or dictionaries and tuples of those."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from roboshard.errors import ConfigError

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def each_leaf(function: Callable[..., Any], space: spaces.Space[Any], *trees: Any) -> Any:
    """`function(leaf space, *leaves)`, in the structure of the space."""
    if isinstance(space, spaces.Dict):
        return {key: each_leaf(function, own, *(tree[key] for tree in trees)) for key, own in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(each_leaf(function, *parts) for parts in zip(space.spaces, *trees, strict=True))
    if not isinstance(space, (*_ARRAYS, spaces.Text)):
        raise ConfigError(f"An observation can hold arrays, texts, dictionaries and tuples, and not {space}.")
    return function(space, *trees)


def to_tensors(space: spaces.Space[Any], observations: Any, device: torch.device, rows: Any = slice(None)) -> Any:
    """Some rows of a batch, for a model: texts are lists, and floats are float32."""

    def convert(leaf: spaces.Space[Any], values: Any) -> Any:
        if isinstance(leaf, spaces.Text):
            return np.asarray(values, object)[rows].tolist()
        array = np.asarray(values)[rows]
        return torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else array.dtype)).to(device)

    return each_leaf(convert, space, observations)


def stack(space: spaces.Space[Any], observations: list[Any]) -> Any:
    return each_leaf(lambda _, *values: values, space, *observations)


def find_mask(observation: Any, info: Mapping[str, Any]) -> Any:
    """The valid actions, from either place where environments put them, or None."""
    holder = observation if isinstance(observation, Mapping) and "action_mask" in observation else info
    return holder.get("action_mask")
