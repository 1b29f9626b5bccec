"""How well a policy does on held-out samples."""

import numpy as np
import torch
from torch import Tensor

from roboshard.train.loop.data import Data, DataError
from roboshard.train.loop.world import World
from roboshard.train.policies.base import Batch, Policy, real_actions
from roboshard.transforms.normalization import padded


def _sums(policy: Policy, batch: Batch, scales: Tensor, world: World) -> Tensor:
    """For each sample (B, 4): its loss, 1, its absolute errors' sum, and their number. A repeat has zeros."""
    with world.autocast():
        losses, predicted = policy.loss(batch)["loss"], policy.predict(batch)
    real = real_actions(batch)
    errors = (predicted.float() - batch["action_chunk"]).abs() * scales[batch["dataset_index"], None]
    columns = [losses, torch.ones_like(losses), errors.where(real, 0).sum((1, 2)), real.sum((1, 2))]
    return torch.stack([column.double() for column in columns], 1).where(batch["sample_mask"][:, None], 0)


def _means(sums: list[float], suffix: str) -> dict[str, float]:
    loss, samples, error, values = sums
    return {f"val_loss{suffix}": loss / samples, f"val_action_error{suffix}": error / values} if samples else {}


@torch.no_grad()
def validate(policy: Policy, data: Data, world: World) -> dict[str, float]:
    """The mean loss, and the mean absolute error of predicted chunks in the recorded units, over their real values.

    A mixture also has both for each dataset, as `val_loss/NAME`.
    """
    by_dataset = [padded(own.action.vector("scale"), own.action_dim, own.action_places) for own in data.preprocessors]
    scales = torch.from_numpy(np.stack(by_dataset)).to(world.device)
    sums = torch.zeros(len(scales), 4, dtype=torch.float64, device=world.device)
    failure = None
    policy.eval()
    try:
        for batch in map(policy.prepare, data.held_out()):
            sums.index_add_(0, batch["dataset_index"].long(), _sums(policy, batch, scales, world))
    except DataError as error:
        failure = str(error)
    policy.train()
    if failure := world.first(failure):
        raise DataError(failure)
    totals = np.array(world.total(sums))
    figures = _means(totals.sum(axis=0).tolist(), "")
    for place, name in enumerate(data.names if len(data.names) > 1 else ()):
        figures |= _means(totals[place].tolist(), f"/{name}" if data.names.count(name) == 1 else f"/{name}-{place}")
    return figures
