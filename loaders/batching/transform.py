"""Implements the loader's `transform` option: pickles the user's function, and runs it on one sample in a worker."""

import pickle
import traceback
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from roboshard.errors import ConfigError, RoboshardError
from roboshard.loaders.io.reads import Bytes

Transform = Callable[[dict[str, Any]], Mapping[str, Any]]  # from a sample to the keys to add or replace

TENSOR_KINDS = "biufc"  # the NumPy dtype kinds that can become tensors: bool, int, unsigned, float and complex


def pickle_transform(transform: Transform) -> bytes:
    """Pickle a function, by value if a worker could not import it: a lambda, or one from a script or a notebook.

    Raises:
        ConfigError: The function, or something that it refers to, cannot be pickled.
    """
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(transform))
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"transform runs in the loader's workers, so it must be picklable: {error}") from None


def apply_transform(transform: Transform, sample: dict[str, Any], buffer: Bytes) -> dict[str, Any]:
    """Call the user's function on one sample.

    Args:
        transform: The function.
        sample: NumPy values by batch key. Its pictures are views of `buffer`.
        buffer: The shared memory of the sample's batch.

    Returns:
        What the function returned, with numbers as arrays. A picture that it passed through is left out, since the
        training process already has it in `buffer`.

    Raises:
        RoboshardError: The function raised. The message names the sample and has the traceback.
        ConfigError: It did not return a mapping.
    """
    try:
        result = transform(dict(sample))
    except Exception as error:
        where = f"frame {sample['frame_index']} of episode {sample['episode_index']} of {sample['dataset_name']}"
        raise RoboshardError(f"transform failed on {where}:\n{''.join(traceback.format_exception(error))}") from None
    if not isinstance(result, Mapping):
        raise ConfigError(f"transform must return a dict of what to add or replace, not {type(result).__name__}.")

    def is_in_buffer(key: str, value: Any) -> bool:
        return value is sample.get(key) and isinstance(value, np.ndarray) and np.may_share_memory(value, buffer)

    return {key: _as_array_if_numeric(value) for key, value in result.items() if not is_in_buffer(key, value)}


def _as_array_if_numeric(value: Any) -> Any:
    """Turn a number, a list of numbers or a tensor into an array. Anything else, such as text, is returned as it is."""
    if not isinstance(value, Number | list | tuple) and not hasattr(value, "__array__"):
        return value
    try:
        array = np.asarray(value)
    except ValueError:  # nested lists of unequal lengths
        return value
    return array if array.dtype.kind in TENSOR_KINDS else value
