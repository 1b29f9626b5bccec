"""An exponential moving average of a policy's weights, which usually acts better than the last ones."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn


class Average:
    """Of the weights that are trained. It starts from what they are now.

    Args:
        model: On its device.
        decay: The share of the average that each step keeps.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay = decay
        self._live = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
        self.weights = {name: weight.clone() for name, weight in self._live.items()}

    def update(self, step: int, skipped: Tensor) -> None:
        """After a step. `skipped` is 1 if the step changed nothing, and stays on the device."""
        decay = min(self._decay, (1 + step) / (10 + step))  # or the first, random weights would linger
        averages = list(self.weights.values())
        changes = torch._foreach_sub(list(self._live.values()), averages)
        torch._foreach_mul_(changes, (1 - decay) * (1 - skipped))
        torch._foreach_add_(averages, changes)

    def load(self, saved: Mapping[str, Tensor]) -> None:
        for name, weight in saved.items():
            self.weights[name].copy_(weight)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """While it is open, the model has the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, live in self._live.items():
            before = live.clone()
            live.copy_(self.weights[name])
            self.weights[name].copy_(before)
