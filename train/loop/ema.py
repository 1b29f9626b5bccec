"""The exponential moving average (EMA) of a policy's weights, which the trainer keeps under `--ema`.

The averaged weights usually act better than the last step's, so validation and `load_policy` use them.
"""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn


class MovingAverage:
    """An average of the parameters that need gradients. It starts as a copy of their current values.

    Args:
        model: The model, which is already on its device.
        decay: The fraction of the average that each step keeps, such as 0.999.

    Attributes:
        weights: The averaged tensors, by parameter name.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        # `detach` does not copy, so these tensors follow the optimizer's updates.
        self._model_weights = {
            name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad
        }
        self.weights = {name: weight.clone() for name, weight in self._model_weights.items()}

    def update(self, step: int, skipped: Tensor) -> None:
        """Move the average towards the model's weights, after optimizer step number `step`, counted from 1.

        `skipped` is a scalar on the device, which is 1 if the optimizer skipped the step, and otherwise 0. The update
        is multiplied by 1 - skipped, because an `if` on its value would have to wait for the GPU.
        """
        decay = min(self._decay, (1 + step) / (10 + step))  # Early on, the random start is forgotten quickly.
        averages = list(self.weights.values())
        differences = torch._foreach_sub(list(self._model_weights.values()), averages)
        torch._foreach_mul_(differences, (1 - decay) * (1 - skipped))
        torch._foreach_add_(averages, differences)

    def load(self, saved: Mapping[str, Tensor]) -> None:
        """Continue from the `weights` that a checkpoint saved."""
        for name, weight in saved.items():
            self.weights[name].copy_(weight)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights inside the `with` block, and its own again afterwards."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, model_weight in self._model_weights.items():
            previous = model_weight.clone()
            model_weight.copy_(self.weights[name])
            self.weights[name].copy_(previous)
