"""Builds a batch, a dict of NumPy arrays and lists, from what the workers have produced. No picture is copied.

The workers write all arrays of a fixed size into one block of memory, the batch buffer. What varies in size, such as
instructions, they send beside it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from roboshard.errors import ConfigError
from roboshard.format.npy import Array
from roboshard.loaders.batching.latents import stack_padded
from roboshard.loaders.batching.layout import PictureForm
from roboshard.loaders.batching.transform import TENSOR_KINDS
from roboshard.loaders.lerobot_keys import with_lerobot_keys
from roboshard.loaders.views.mixture import Mixture

Batch = dict[str, Any]


@dataclass(slots=True)
class FilledRows:
    """The rows of a batch that one worker has filled, and their values that are not in the batch buffer.

    Attributes:
        rows: The rows' indices in the batch.
        variable_sized: By batch key, one value for each of these rows.
        transformed: What the user's `transform` returned for each of these rows. It is empty without a transform.
    """

    rows: list[int]
    variable_sized: dict[str, list[Any]]
    transformed: list[dict[str, Any]] = field(default_factory=list)


def collate(mixture: Mixture, form: PictureForm, arrays: dict[str, Array], filled: Sequence[FilledRows]) -> Batch:
    """Build a batch.

    Args:
        mixture: The datasets that the samples come from.
        form: The form in which the batch has its pictures.
        arrays: The views of the batch buffer, from `BatchLayout.views`.
        filled: What each worker has filled. Together they cover the buffer's first rows, which in a short batch are
            not all of them.

    Returns:
        The batch. Its pictures, depth maps and clips' latents are views of the buffer.

    Raises:
        ConfigError: The results of the user's `transform` cannot be stacked.
    """
    filled = [worker for worker in filled if worker.rows]
    row_count = sum(len(worker.rows) for worker in filled)
    arrays = {name: array[:row_count] for name, array in arrays.items()}

    records = arrays.pop("numbers")
    # The numbers are copied, so that a caller who keeps only those does not keep the whole buffer in use.
    batch: Batch = {key: records[key].copy() for key in records.dtype.names or ()}
    dataset_names = [view.name for view in mixture.views]
    batch["dataset_name"] = [dataset_names[dataset] for dataset in batch["dataset_index"].tolist()]

    variable_sized_keys = filled[0].variable_sized.keys()
    for key in variable_sized_keys:
        values = _in_row_order(filled, [worker.variable_sized[key] for worker in filled])
        batch[key] = stack_padded(key, values) if isinstance(values[0], np.ndarray) else values
    batch = _add_pictures(batch, mixture, form, arrays)

    if filled[0].transformed:
        results = _in_row_order(filled, [worker.transformed for worker in filled])
        result_keys = dict.fromkeys(chain.from_iterable(results))
        for key in result_keys:
            batch[key] = _collate_transformed(key, results, batch, may_pad=key in variable_sized_keys)
    return batch


def _in_row_order(filled: Sequence[FilledRows], values_by_worker: list[list[Any]]) -> list[Any]:
    """Merge the workers' lists of values into one list, in the order of the batch's rows."""
    ordered: list[Any] = [None] * sum(map(len, values_by_worker))
    for worker, values in zip(filled, values_by_worker, strict=True):
        for row, value in zip(worker.rows, values, strict=True):
            ordered[row] = value
    return ordered


def _add_pictures(batch: Batch, mixture: Mixture, form: PictureForm, arrays: dict[str, Array]) -> Batch:
    """Add the views of pictures, depth maps and latents. Pictures are channels-first in shape and -last in memory."""
    for key in mixture.pictures:
        batch[key] = arrays[key].transpose(0, 1, 2, 5, 3, 4)  # (B, steps, cameras, 3, H, W)
    # In the buffer, "image" and "depth" have a time axis of one step, which a batch does not have.
    batch["image"] = batch["image"][:, 0]
    for key in mixture.depth_maps:
        batch[key] = arrays[key][:, 0] if key == "depth" else arrays[key]
    if "latent" in arrays:
        batch["latent"] = arrays["latent"]

    if form == "imagenet":
        batch["image"] = arrays["floats"]
    if form == "lerobot":
        has_time_axis = len(mixture.pictures) > 1  # from a history or a window
        pictures = []
        for camera in range(len(mixture.slots)):
            floats = arrays[f"floats_{camera}"].transpose(0, 1, 4, 2, 3)  # (B, steps, 3, H, W)
            pictures.append(floats if has_time_axis else floats[:, 0])
        return with_lerobot_keys(batch, mixture.slots, np, pictures)
    return batch


def _collate_transformed(key: str, results: list[dict[str, Any]], batch: Batch, may_pad: bool) -> Any:
    """Collate one key of the transform's results: numeric arrays are stacked, and anything else becomes a list.

    A sample whose result lacks a key of the batch keeps the batch's value.
    """
    if key not in batch and not all(key in result for result in results):
        raise ConfigError(f"transform returned {key!r} for some samples of a batch, and not for others.")
    values = [result[key] if key in result else batch[key][row] for row, result in enumerate(results)]
    if not all(isinstance(value, np.ndarray | np.generic) and value.dtype.kind in TENSOR_KINDS for value in values):
        return values
    if may_pad:
        return stack_padded(key, values)
    shapes = sorted({value.shape for value in values})
    if len(shapes) > 1:
        problem = f"transform returned {key!r} with the shapes {shapes[0]} and {shapes[-1]}"
        raise ConfigError(f"{problem}, which cannot be stacked. Pad them to one shape.")
    return np.stack(values)
