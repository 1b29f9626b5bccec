"""The distributions that PPO draws actions from: categorical for discrete actions, Gaussian for continuous ones.

`Agent` builds one from a model's output for a batch of B observations. They are written out here because the classes
of `torch.distributions` take longer than a small network's forward pass.
"""

import math

import torch
from torch import Tensor


class Categorical:
    """A distribution over N discrete actions, from `logits` (B, N). `mask` (B, N) is true for the valid actions."""

    def __init__(self, logits: Tensor, mask: Tensor | None) -> None:
        if mask is not None:
            logits = logits.masked_fill(~mask, -math.inf)
        self._log_probs = logits.log_softmax(-1)

    def sample(self, generator: torch.Generator) -> Tensor:
        """Draw action indices (B,) with the Gumbel-max trick: minus the log of exponential noise is Gumbel noise."""
        # The clamp keeps the noise finite, so it can never lift a masked action's log probability of minus infinity.
        exponential = torch.empty_like(self._log_probs).exponential_(generator=generator).clamp_(min=1e-30)
        return (self._log_probs - exponential.log_()).argmax(-1)

    def mode(self) -> Tensor:
        """The index of the likeliest action (B,)."""
        return self._log_probs.argmax(-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        """The log probability (B,) of the action indices (B,)."""
        return self._log_probs.gather(-1, actions[:, None])[:, 0]

    def entropy(self) -> Tensor:
        """The mean entropy of the batch, as a scalar."""
        # Without the clamp a masked action would contribute 0 * -inf, which is NaN.
        return -(self._log_probs.exp() * self._log_probs.clamp(min=-1e30)).sum(-1).mean()


class Gaussian:
    """Independent normal distributions around `mean` (B, *action_shape). The whole batch shares one `log_std`."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self._mean = mean
        self._log_std = log_std.expand(mean.shape[1:])

    def sample(self, generator: torch.Generator) -> Tensor:
        """Draw actions (B, *action_shape). They are not clipped to the bounds of the action space."""
        noise = torch.empty_like(self._mean).normal_(generator=generator)
        return self._mean + self._log_std.exp() * noise

    def mode(self) -> Tensor:
        """The likeliest actions (B, *action_shape)."""
        return self._mean

    def log_prob(self, actions: Tensor) -> Tensor:
        """The log density (B,) of the actions, summed over their dimensions."""
        z_scores = (actions - self._mean) / self._log_std.exp()
        squared_distance = z_scores.square().reshape(len(actions), -1).sum(1)
        return -squared_distance / 2 - (self._log_std + math.log(2 * math.pi) / 2).sum()

    def entropy(self) -> Tensor:
        """The entropy as a scalar. It does not depend on the mean, so it is the same for the whole batch."""
        return (self._log_std + math.log(2 * math.pi * math.e) / 2).sum()


ActionDistribution = Categorical | Gaussian
