"""`Agent` wraps an actor-critic model, and turns observations into action distributions, values and actions.

`PPOTrainer` acts and learns through one. `load_agent` makes one from a saved run, as `roboshard eval` does.
"""

import os
from typing import Any

import numpy as np
import torch
from gymnasium import Env, spaces
from torch import Tensor, nn

from roboshard.errors import ConfigError
from roboshard.train.environments import make_env
from roboshard.train.plugins import find_class
from roboshard.train.rl.distributions import ActionDistribution, Categorical, Gaussian
from roboshard.train.rl.models import ActorCritic
from roboshard.train.rl.observations import find_action_mask, stack_observations, to_tensors
from roboshard.train.runs.checkpoints import Checkpoint
from roboshard.train.runs.folder import find_checkpoint


class Agent:
    """An actor-critic model with the spaces of its environment. Call it with an observation to get an action.

    Args:
        model: Maps a batch of observations to the logits or means of the actions, and the values. For continuous
            actions it also has a parameter `log_std`. It is moved to `device` and put in eval mode.
        observation_space: The observation space of a single environment.
        action_space: The action space of a single environment, `Discrete` or `Box`.
        device: Where the model runs.

    Raises:
        ConfigError: If actions are continuous and the model has no `log_std`.
    """

    def __init__(
        self,
        model: nn.Module,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device,
    ) -> None:
        # Eval mode is used for learning too, because dropout would add noise to PPO's probability ratios.
        self.model = model.to(device).eval()
        self._device = device
        self._observation_space = observation_space
        self._action_space = action_space
        self._output_shape = action_space.shape  # what the model's logits or means have after the batch axis
        if isinstance(action_space, spaces.Discrete):
            self._output_shape = (int(action_space.n),)
        elif not isinstance(getattr(model, "log_std", None), Tensor):
            raise ConfigError("For continuous actions a model needs `log_std`, a parameter in the action's shape.")

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """Choose the likeliest action, with no exploration noise.

        Args:
            observation: One observation, without a batch axis.
            action_mask: Which discrete actions are valid, if the environment says so in `info`. A mask in the
                observation takes precedence.

        Returns:
            An action of the environment's action space.
        """
        space = self._action_space
        mask = find_action_mask(observation, {"action_mask": action_mask})
        mask_batch = None
        if mask is not None and isinstance(space, spaces.Discrete):
            mask_batch = np.array([mask], bool)
        distribution, _ = self.predict(stack_observations(self._observation_space, [observation]), mask_batch)
        action = distribution.mode()[0].cpu().numpy()
        if isinstance(space, spaces.Box):
            return action.clip(space.low, space.high).astype(space.dtype)
        return action + getattr(space, "start", 0)

    def forward(self, observations: Any, mask: Tensor | None) -> tuple[ActionDistribution, Tensor]:
        """Run the model on a batch of tensors, and return the action distribution and the values (B,)."""
        result: Any = self.model(observations)
        if not self._is_valid_result(result):
            raise ConfigError(
                f"A model must return logits or means of the shape (B, *{self._output_shape}), and values (B,)."
            )
        actor_output = result[0].float()
        values = result[1].float().reshape(len(actor_output))
        if isinstance(self._action_space, spaces.Discrete):
            return Categorical(actor_output, mask), values
        return Gaussian(actor_output, self.model.log_std), values  # type: ignore[arg-type]

    @torch.no_grad()
    def predict(self, observations: Any, mask: Any = None) -> tuple[ActionDistribution, Tensor]:
        """Like `forward`, but without gradients, and for NumPy arrays as a vector environment returns them."""
        mask_tensor = None
        if mask is not None:
            if not mask.any(-1).all():
                raise ConfigError("An action_mask allows no action, in an episode that has not ended.")
            mask_tensor = torch.from_numpy(mask).to(self._device)
        return self.forward(to_tensors(self._observation_space, observations, self._device), mask_tensor)

    def reset(self, seed: int = 0) -> None:
        """Do nothing. Evaluation calls this before every episode, and this agent keeps no state between steps."""

    def check(self, env: Env[Any, Any]) -> None:
        """Raise ConfigError if the observations or actions of `env` differ in size from the model's."""
        model_spaces = (self._observation_space, self._action_space)
        env_spaces = (env.observation_space, env.action_space)
        if list(map(spaces.flatdim, model_spaces)) != list(map(spaces.flatdim, env_spaces)):
            raise ConfigError(f"The model was trained on {model_spaces}, and this environment has {env_spaces}.")

    def _is_valid_result(self, result: Any) -> bool:
        """Whether the model returned a pair of tensors with the right shapes."""
        if not isinstance(result, tuple) or len(result) != 2:
            return False
        actor_output, values = result
        if not isinstance(actor_output, Tensor) or not isinstance(values, Tensor):
            return False
        return actor_output.shape[1:] == self._output_shape and values.numel() == len(actor_output)


def make_model(
    class_name: str | None, observation_space: spaces.Space[Any], action_space: spaces.Space[Any], noise: float
) -> nn.Module:
    """An untrained model of the class MODULE:CLASS, or the default model. Only the default model uses `noise`."""
    if class_name:
        model_class: type[nn.Module] = find_class(class_name, nn.Module)
        return model_class(observation_space, action_space)
    return ActorCritic(observation_space, action_space, noise)


def load_agent(run: str | os.PathLike[str]) -> Agent:
    """Load the model of a `roboshard ppo` run onto the CPU.

    The run's environment is made once to learn its spaces, so it must be available here.

    Args:
        run: A run's folder for its latest checkpoint, `RUN@STEP` for another, or a checkpoint's folder.

    Returns:
        A callable, `agent(observation, action_mask=None)`, that returns the likeliest action.

    Raises:
        ConfigError: If there is no such checkpoint, or it holds a robot's policy (from `roboshard train` or
            `roboshard ppo --init`), which `load_policy` loads.
        DamagedError: If the checkpoint's weights are missing or damaged.
    """
    checkpoint = Checkpoint(find_checkpoint(run))
    record = checkpoint.record
    if record.spec or not record.env:
        raise ConfigError(f"{run} is a robot's policy, which roboshard.load_policy loads.")
    # Initializing the model draws random numbers, and fork_rng keeps that from changing the caller's random state.
    with make_env(record.env) as env, torch.random.fork_rng(devices=[]):
        model = make_model(record.model, env.observation_space, env.action_space, noise=1.0)
    checkpoint.load_weights(model)
    return Agent(model, env.observation_space, env.action_space, torch.device("cpu"))
