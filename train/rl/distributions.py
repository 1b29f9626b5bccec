"""From a model's output to actions. torch.distributions would take longer than a small network does."""

import math

import torch
from torch import Tensor


class Choice:
    """Among the actions that the mask allows."""

    def __init__(self, logits: Tensor, mask: Tensor | None) -> None:
        self._logs = (logits if mask is None else logits.masked_fill(~mask, -math.inf)).log_softmax(-1)

    def sample(self, generator: torch.Generator) -> Tensor:
        # Finite noise cannot lift a masked action's minus infinity.
        waits = torch.empty_like(self._logs).exponential_(generator=generator).clamp_(min=1e-30)
        return (self._logs - waits.log_()).argmax(-1)

    def likeliest(self) -> Tensor:
        return self._logs.argmax(-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return self._logs.gather(-1, actions[:, None])[:, 0]

    def entropy(self) -> Tensor:
        return -(self._logs.exp() * self._logs.clamp(min=-1e30)).sum(-1).mean()


class Normal:
    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self._mean, self._log_std = mean, log_std.expand(mean.shape[1:])

    def sample(self, generator: torch.Generator) -> Tensor:
        return self._mean + self._log_std.exp() * torch.empty_like(self._mean).normal_(generator=generator)

    def likeliest(self) -> Tensor:
        return self._mean

    def log_prob(self, actions: Tensor) -> Tensor:
        squares = ((actions - self._mean) / self._log_std.exp()).square().reshape(len(actions), -1).sum(1)
        return -squares / 2 - (self._log_std + math.log(2 * math.pi) / 2).sum()

    def entropy(self) -> Tensor:
        return (self._log_std + math.log(2 * math.pi * math.e) / 2).sum()
