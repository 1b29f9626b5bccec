"""PPO's default model: two small multilayer perceptrons that read any numeric observation.

Do not rename `ActorCritic` or its attributes: saved runs refer to the class by name, and to its weights by attribute.
"""

import math
from itertools import pairwise
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from roboshard.errors import ConfigError
from roboshard.train.rl.observations import map_leaves

HIDDEN_WIDTH = 64


def mlp(*widths: int, last_gain: float = 1.0) -> nn.Sequential:
    """Linear layers with tanh between them. `widths` runs from the input's width to the output's.

    Weights are initialized orthogonally. A small `last_gain` makes the untrained network's output nearly zero.
    """
    linears = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths)]
    layers: list[nn.Module] = []
    for linear in linears:
        is_last = linear is linears[-1]
        nn.init.orthogonal_(linear.weight, last_gain if is_last else math.sqrt(2))
        nn.init.zeros_(linear.bias)
        layers.append(linear)
        if not is_last:
            layers.append(nn.Tanh())
    return nn.Sequential(*layers)


def _to_features(space: spaces.Space[Any], values: Tensor) -> Tensor:
    """Flatten one leaf of a batch of observations to float32 (B, spaces.flatdim(space)).

    Discrete values become one-hot vectors, and uint8 values, such as pixels, are scaled to 0 .. 1.
    """
    values = values.reshape(len(values), -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        class_counts = space.nvec.ravel() if isinstance(space, spaces.MultiDiscrete) else [space.n]
        one_hots = []
        for column, class_count, first_class in zip(values.long().T, class_counts, space.start.ravel(), strict=True):
            one_hots.append(nn.functional.one_hot(column - int(first_class), int(class_count)))
        return torch.cat(one_hots, 1).float()
    if values.dtype == torch.uint8:
        return values / 255
    return values.float()


class ActorCritic(nn.Module):
    """An actor and a critic that share no weights, so that the scale of the returns does not disturb the actor.

    `noise` is the initial standard deviation of continuous actions.
    """

    def __init__(
        self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any], noise: float = 1.0
    ) -> None:
        super().__init__()
        leaf_spaces: list[spaces.Space[Any]] = []
        map_leaves(leaf_spaces.append, observation_space)
        if any(isinstance(leaf_space, spaces.Text) for leaf_space in leaf_spaces):
            raise ConfigError("The default model reads no text. Fine-tune a policy with --init, or give a --model.")

        self._observation_space = observation_space
        if isinstance(action_space, spaces.Box):
            self._output_shape = action_space.shape  # a mean for each dimension
        else:
            self._output_shape = (spaces.flatdim(action_space),)  # a logit for each action
        input_width = spaces.flatdim(observation_space)
        self.actor = mlp(input_width, HIDDEN_WIDTH, HIDDEN_WIDTH, math.prod(self._output_shape), last_gain=0.01)
        self.critic = mlp(input_width, HIDDEN_WIDTH, HIDDEN_WIDTH, 1)
        if isinstance(action_space, spaces.Box):
            self.log_std = nn.Parameter(torch.full(self._output_shape, math.log(noise)))  # the agent reads it

    def forward(self, observation: Any) -> tuple[Tensor, Tensor]:
        """The logits (B, N) or the means (B, *action_shape) of the actions, and the values (B, 1)."""
        parts: list[Tensor] = []

        def add_features(space: spaces.Space[Any], values: Tensor) -> None:
            parts.append(_to_features(space, values))

        map_leaves(add_features, self._observation_space, observation)
        features = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        actor_output = self.actor(features).reshape(len(features), *self._output_shape)
        return actor_output, self.critic(features)
