"""Helpers for Gymnasium observations, which may be nested dictionaries and tuples.

An observation is treated as a tree with the structure of its space. Its leaves are arrays or strings.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from roboshard.errors import ConfigError

_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)


def map_leaves(function: Callable[..., Any], space: spaces.Space[Any], *trees: Any) -> Any:
    """Call `function(leaf_space, *leaves)` for every leaf of `space`, with the matching leaf of each of `trees`.

    The results are returned as a tree with the structure of `space`.
    """
    if isinstance(space, spaces.Dict):
        results = {}
        for key, subspace in space.spaces.items():
            subtrees = [tree[key] for tree in trees]
            results[key] = map_leaves(function, subspace, *subtrees)
        return results
    if isinstance(space, spaces.Tuple):
        children = zip(space.spaces, *trees, strict=True)
        return tuple(map_leaves(function, subspace, *subtrees) for subspace, *subtrees in children)
    if not isinstance(space, _LEAF_SPACES):
        raise ConfigError(f"An observation can hold arrays, texts, dictionaries and tuples, and not {space}.")
    return function(space, *trees)


def to_tensors(space: spaces.Space[Any], observations: Any, device: torch.device, rows: Any = slice(None)) -> Any:
    """Convert a batch of observations to a model's input. `rows` is a NumPy index that selects part of the batch.

    Arrays become tensors on `device`, with floats as float32. Strings become lists of `str`.
    """

    def convert(leaf_space: spaces.Space[Any], values: Any) -> Any:
        if isinstance(leaf_space, spaces.Text):
            return np.asarray(values, object)[rows].tolist()
        array = np.asarray(values)[rows]
        dtype = np.float32 if array.dtype.kind == "f" else array.dtype
        return torch.from_numpy(array.astype(dtype)).to(device)

    return map_leaves(convert, space, observations)


def stack_observations(space: spaces.Space[Any], observations: list[Any]) -> Any:
    """Join single observations into a batch, in which each leaf is a tuple with one item per observation."""
    return map_leaves(lambda _, *leaves: leaves, space, *observations)


def find_action_mask(observation: Any, info: Mapping[str, Any]) -> Any:
    """The mask of valid actions, or None. Some environments put it in the observation, and others in `info`."""
    if isinstance(observation, Mapping) and "action_mask" in observation:
        return observation["action_mask"]
    return info.get("action_mask")
