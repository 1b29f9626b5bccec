"""Measures a policy on held-out samples during training. The loop in `trainer.py` logs the results."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from roboshard.loaders import Preprocessor
from roboshard.train.loop.data import DataError, TrainingData
from roboshard.train.loop.world import World
from roboshard.train.policies.base import Batch, Policy, valid_action_mask
from roboshard.transforms.normalization import padded


class _ValidationSums(NamedTuple):
    """Sums over samples. The tensors of sums in this module have these columns, in this order."""

    loss: float
    samples: float
    absolute_error: float  # of the predicted actions, in the recorded units
    action_values: float  # how many numbers `absolute_error` adds up


@torch.no_grad()
def validate(policy: Policy, data: TrainingData, world: World) -> dict[str, float]:
    """Run the policy on the validation samples. Every rank must call this, and all get the same result.

    Returns:
        `val_loss`, the mean loss, and `val_action_error`, the mean absolute error of the predicted chunks in the
        recorded units and without padding. A mixture also has both for each dataset, as in `val_loss/NAME`.

    Raises:
        DataError: On every rank, if any rank could not load a batch.
    """
    action_scales = _action_scales(data.preprocessors).to(world.device)
    sums = torch.zeros(len(data.names), len(_ValidationSums._fields), dtype=torch.float64, device=world.device)
    failure = None
    policy.eval()
    try:
        for batch in map(policy.prepare, data.validation_batches()):
            sums.index_add_(0, batch["dataset_index"].long(), _sums_by_sample(policy, batch, action_scales, world))
    except DataError as error:
        failure = str(error)  # If only this rank raised, the others would wait for it in the sum below.
    policy.train()
    failure = world.first_message(failure)
    if failure:
        raise DataError(failure)

    sums_by_dataset = np.array(world.sum_to_list(sums))
    metrics = _means(_ValidationSums(*sums_by_dataset.sum(axis=0).tolist()), suffix="")
    if len(data.names) > 1:
        for index, name in enumerate(data.names):
            suffix = f"/{name}" if data.names.count(name) == 1 else f"/{name}-{index}"
            metrics |= _means(_ValidationSums(*sums_by_dataset[index].tolist()), suffix)
    return metrics


def _action_scales(preprocessors: list[Preprocessor]) -> Tensor:
    """The factors (datasets, A) that turn a difference of normalized actions into the recorded units."""
    scales = [
        padded(preprocessor.action.vector("scale"), preprocessor.action_dim, preprocessor.action_places)
        for preprocessor in preprocessors
    ]
    return torch.from_numpy(np.stack(scales))


def _sums_by_sample(policy: Policy, batch: Batch, action_scales: Tensor, world: World) -> Tensor:
    """Each sample's `_ValidationSums`, float64 (B, 4). A row that only fills up the batch has zeros."""
    with world.autocast():
        losses = policy.loss(batch)["loss"]
        predicted = policy.predict(batch)
    valid = valid_action_mask(batch)
    errors = (predicted.float() - batch["action_chunk"]).abs() * action_scales[batch["dataset_index"], None]
    columns = [losses, torch.ones_like(losses), errors.where(valid, 0).sum((1, 2)), valid.sum((1, 2))]
    sums = torch.stack([column.double() for column in columns], 1)
    return sums.where(batch["sample_mask"][:, None], 0)


def _means(sums: _ValidationSums, suffix: str) -> dict[str, float]:
    if not sums.samples:
        return {}
    return {
        f"val_loss{suffix}": sums.loss / sums.samples,
        f"val_action_error{suffix}": sums.absolute_error / sums.action_values,
    }
