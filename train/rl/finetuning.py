"""Adapts an imitation policy and its environment to PPO, for `roboshard ppo --init`.

An imitation policy predicts a chunk of future actions. PPO uses the chunk's first action as the mean of its Gaussian,
and trains a small new critic beside the policy.
"""

import math
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from roboshard.errors import ConfigError
from roboshard.loaders.preprocessor import Preprocessor
from roboshard.train.deploy.inference import Controller
from roboshard.train.policies.base import Batch, Policy
from roboshard.train.rl.models import HIDDEN_WIDTH, mlp

POLICY_PREFIX = "policy."  # starts the names of the imitation policy's weights in a FineTuningModel's checkpoint
_UNTRAINED_LR_FACTOR = 20.0  # the critic and log_std start untrained, so their learning rate is this much higher
_MAX_TEXT_LENGTH = 1 << 14  # characters


def _robot_dimensions(preprocessor: Preprocessor) -> list[int]:
    """The indices in the policy's action that the robot has, in ascending order. The others are padding."""
    return sorted(preprocessor.action_places or range(preprocessor.action.width))


class PreprocessedEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Makes a robot's environment look like the data that the policy of `controller` was trained on.

    Observations are preprocessed into the policy's samples, and actions are given in its normalized units, without
    its padding.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], controller: Controller) -> None:
        super().__init__(env)
        action_width = controller.preprocessor.action.width
        if not isinstance(env.action_space, spaces.Box) or env.action_space.shape != (action_width,):
            raise ConfigError(
                f"The policy's actions have {action_width} values, and the environment takes {env.action_space}."
            )
        self._controller = controller
        self._raw_action_space = env.action_space
        self._raw_state: Any = ()  # the robot's latest state, which relative actions are added to
        self.action_space = spaces.Box(-np.inf, np.inf, (action_width,), np.float32)
        example, _ = self.reset(seed=0)
        self.observation_space = spaces.Dict({key: _space_of(value) for key, value in example.items()})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._preprocess(observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        preprocessor = self._controller.preprocessor
        padded_action = np.zeros(preprocessor.action_dim, np.float32)
        padded_action[_robot_dimensions(preprocessor)] = action
        raw_action = preprocessor.denormalize_action(padded_action, self._raw_state)
        raw_action = raw_action.clip(self._raw_action_space.low, self._raw_action_space.high)
        observation, reward, terminated, truncated, info = self.env.step(raw_action)
        return self._preprocess(observation), reward, terminated, truncated, info

    def _preprocess(self, observation: Any) -> dict[str, Any]:
        self._raw_state = observation.get("state", ()) if isinstance(observation, dict) else ()
        sample = self._controller.sample(observation)
        # A flow policy starts from noise that is drawn from this seed. The seed is stored with the observation, so
        # that the policy predicts the same mean during the update as it did during the rollout.
        return sample | {"seed": np.asarray(self.np_random.integers(2**62))}


def _space_of(value: Any) -> spaces.Space[Any]:
    """A space that holds any string, or any array with the shape and dtype of `value`."""
    if isinstance(value, str):
        return spaces.Text(_MAX_TEXT_LENGTH, min_length=0)
    if value.dtype.kind in "fi":
        return spaces.Box(-np.inf, np.inf, value.shape, value.dtype)
    highest = 1 if value.dtype == bool else 255
    return spaces.Box(0, highest, value.shape, value.dtype)


class FineTuningModel(nn.Module):
    """An actor-critic model whose actor is an imitation policy. `noise` is the actions' initial standard deviation.

    The critic reads the state and the predicted chunk, which shows how near the policy believes the episode's end is.
    """

    def __init__(self, policy: Policy, preprocessor: Preprocessor, noise: float) -> None:
        super().__init__()
        spec = policy.spec
        critic_inputs = spec.state_dim + spec.chunk * spec.action_dim
        self._robot_dimensions = _robot_dimensions(preprocessor)
        self.policy = policy
        self.critic = mlp(critic_inputs, HIDDEN_WIDTH, HIDDEN_WIDTH, 1, last_gain=0.01)
        self.log_std = nn.Parameter(torch.full((preprocessor.action.width,), math.log(noise)))

    def learning_rate_factors(self) -> list[tuple[list[nn.Parameter], float]]:
        """Groups of parameters for `PPOTrainer`'s optimizer, each with a multiplier for the learning rate."""
        pretrained = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
        untrained = [*self.critic.parameters(), self.log_std]
        return [(pretrained, 1.0), (untrained, _UNTRAINED_LR_FACTOR)]

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The means of the robot's actions (B, A) in normalized units, and the values (B, 1)."""
        chunk = self.policy.predict(self.policy.prepare(batch))
        values = self.critic(torch.cat([batch["state"], chunk.detach().flatten(1)], 1))
        return chunk[:, 0, self._robot_dimensions], values
