"""`RolloutBuffer` holds the steps that PPO collects between two updates, and serves them as shuffled minibatches.

`PPOTrainer` uses it, and it is public for other on-policy training loops. In the shapes below, T is the buffer's
capacity in steps, E is the number of environments, and N is the number of discrete actions.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike

from roboshard.config import settings
from roboshard.errors import ConfigError, RoboshardError
from roboshard.format.npy import Array
from roboshard.train.rl.observations import map_leaves, to_tensors
from roboshard.transforms.returns import GAMMA, LAMBDA, advantages, standardized


class RolloutBuffer:
    """Preallocated storage for a fixed number of steps of several environments.

    Use it in a cycle: `add` until it is `full`, `compute_returns_and_advantages`, learn from `minibatches`, `clear`.
    The arrays are NumPy arrays, of which only the first `len(buffer)` rows are filled.

    Args:
        steps: How many steps of each environment it can hold.
        observation_space: The observation space of a single environment.
        action_space: The action space of a single environment, `Discrete` or `Box`.
        num_envs: How many environments step together.
        device: Where the tensors of minibatches are put.

    Attributes:
        observations: Arrays (T, E, ...), nested as the observation space is.
        actions: int64 (T, E) for discrete actions, or float32 (T, E, *action_shape) for continuous ones.
        action_masks: bool (T, E, N), true for valid actions. N is 0 for continuous actions.
        rewards: float32 (T, E).
        log_probs: float32 (T, E), the log probability that each action had when it was taken.
        values: float32 (T, E), the critic's value of each observation.
        final_values: float32 (T, E), the value of an episode's last observation at a time limit, and otherwise 0.
        dones: bool (T, E), true where an episode ended with the step.
        real: bool (T, E), false where the step only reset the environment.
        advantages: float32 (T, E), filled by `compute_returns_and_advantages`.
        returns: float32 (T, E), the critic's targets, filled by `compute_returns_and_advantages`.

    Raises:
        ConfigError: If a space is of a kind that is not supported, or `steps` or `num_envs` is below 1.
    """

    def __init__(
        self,
        steps: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        num_envs: int = 1,
        device: str | torch.device = "cpu",
    ) -> None:
        if not isinstance(action_space, spaces.Discrete | spaces.Box):
            raise ConfigError(f"Actions must be Discrete or a Box, and not {action_space}.")
        self._capacity = settings.integer(1)("steps", steps)
        shape = (self._capacity, settings.integer(1)("num_envs", num_envs))
        self._observation_space = observation_space
        self._device = torch.device(device)

        def allocate(space: spaces.Space[Any]) -> Array:
            dtype = object if isinstance(space, spaces.Text) else space.dtype
            return np.zeros(shape + (space.shape or ()), dtype)

        self.observations = map_leaves(allocate, observation_space)
        self.actions: Array
        if isinstance(action_space, spaces.Discrete):
            self.actions = np.zeros(shape, np.int64)
            discrete_actions = int(action_space.n)
        else:
            self.actions = np.zeros(shape + action_space.shape, np.float32)
            discrete_actions = 0
        self.action_masks = np.ones((*shape, discrete_actions), bool)
        self.rewards = np.zeros(shape, np.float32)
        self.log_probs = np.zeros(shape, np.float32)
        self.values = np.zeros(shape, np.float32)
        self.final_values = np.zeros(shape, np.float32)
        self.dones = np.zeros(shape, bool)
        self.real = np.zeros(shape, bool)
        self.advantages = np.zeros(shape, np.float32)
        self.returns = np.zeros(shape, np.float32)
        self.clear()

    def __len__(self) -> int:
        """How many steps of each environment have been added."""
        return self._length

    @property
    def full(self) -> bool:
        """Whether there is no room for another step."""
        return self._length == self._capacity

    def clear(self) -> None:
        """Forget all steps. The arrays are reused."""
        self._length = 0
        self._has_advantages = False

    def add(
        self,
        observation: Any,
        action: ArrayLike,
        reward: ArrayLike,
        done: ArrayLike,
        log_prob: ArrayLike,
        value: ArrayLike,
        action_mask: ArrayLike | None = None,
        final_value: ArrayLike = 0.0,
        real: ArrayLike = True,
    ) -> None:
        """Copy one step of every environment into the buffer.

        An argument may be an array or a tensor, with (E, 1) in place of (E,), or a scalar for all environments.

        Args:
            observation: What the action was chosen from: arrays (E, ...), nested as the observation space is.
            action: The actions (E, *action_shape). Discrete actions are indices from 0.
            reward: The rewards (E,).
            done: Whether each episode ended with this step (E,), by termination or by a time limit.
            log_prob: The log probability (E,) of `action` under the policy that chose it.
            value: The critic's value (E,) of `observation`.
            action_mask: Which discrete actions were valid (E, N). By default all were.
            final_value: Where a time limit ended the episode, the value (E,) of its last observation. Otherwise 0.
            real: False (E,) for a step in which an environment only resets. Minibatches leave such steps out.

        Raises:
            RoboshardError: If the buffer is full.
            ConfigError: If an argument has the wrong number of values.
        """
        if self.full:
            raise RoboshardError(f"The buffer is full, with {self._length} steps. Learn from them, then clear() it.")
        row = self._length

        def write(name: str, storage: Array, values: Any) -> None:
            storage[row] = _as_row(name, values, like=storage[0])

        def write_observation(_: spaces.Space[Any], storage: Array, values: Any) -> None:
            write("observation", storage, values)

        map_leaves(write_observation, self._observation_space, self.observations, observation)
        write("action", self.actions, action)
        write("action_mask", self.action_masks, True if action_mask is None else action_mask)
        write("reward", self.rewards, reward)
        write("done", self.dones, done)
        write("log_prob", self.log_probs, log_prob)
        write("value", self.values, value)
        write("final_value", self.final_values, final_value)
        write("real", self.real, real)
        self._length += 1
        self._has_advantages = False

    def compute_returns_and_advantages(
        self, last_value: ArrayLike, gamma: float = GAMMA, lam: float = LAMBDA, normalize: bool = False
    ) -> None:
        """Fill `advantages` and `returns` by generalized advantage estimation (GAE).

        Args:
            last_value: The critic's value (E,) of the observation that follows the last step that was added.
            gamma: The discount factor.
            lam: GAE's lambda.
            normalize: Whether to scale the real steps' advantages to mean 0 and standard deviation 1.

        Raises:
            RoboshardError: If the buffer holds no played step.
        """
        filled = slice(self._length)
        real = self.real[filled]
        if not real.any():
            raise RoboshardError("The buffer holds no step.")
        step_advantages, step_returns = advantages(
            self.rewards[filled],
            self.values[filled],
            self.dones[filled],
            last_value=_as_row("last_value", last_value, like=self.values[0]),
            gamma=gamma,
            lam=lam,
            final_values=self.final_values[filled],
        )
        if normalize:
            step_advantages[real] = standardized(step_advantages[real])
        self.advantages[filled] = step_advantages
        self.returns[filled] = step_returns
        self._has_advantages = True

    def minibatches(self, size: int, generator: np.random.Generator | None = None) -> Iterator[dict[str, Any]]:
        """Go once through all played steps, in shuffled order.

        Args:
            size: Steps in a minibatch. The last minibatch may be smaller.
            generator: The source of the shuffle. By default it is unseeded.

        Yields:
            Tensors (size, ...) under the keys `observation` (nested as its space is), `action`, `action_mask`,
            `log_prob`, `value`, `advantage` and `return`.

        Raises:
            RoboshardError: If `compute_returns_and_advantages` has not been called since the last `add`.
        """
        if not self._has_advantages:
            raise RoboshardError("Call compute_returns_and_advantages() after the last add(), before minibatches().")
        generator = generator or np.random.default_rng()
        order = generator.permutation(np.argwhere(self.real[: self._length]))  # pairs of (step, environment)
        size = settings.integer(1)("size", size)
        arrays: dict[str, Array] = {
            "action": self.actions,
            "action_mask": self.action_masks,
            "log_prob": self.log_probs,
            "value": self.values,
            "advantage": self.advantages,
            "return": self.returns,
        }
        for start in range(0, len(order), size):
            steps, envs = order[start : start + size].T
            batch = {name: torch.from_numpy(array[steps, envs]).to(self._device) for name, array in arrays.items()}
            batch["observation"] = to_tensors(self._observation_space, self.observations, self._device, (steps, envs))
            yield batch


def _as_row(name: str, values: Any, like: Array) -> Array:
    """Convert a tensor or an array to the dtype and shape of `like`, one row (E, ...) of the buffer.

    A scalar stays a scalar, to be broadcast. `name` is the argument's name, for the error message.
    """
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
    array = np.asarray(values, like.dtype)
    if array.size == like.size:
        return array.reshape(like.shape)
    if array.ndim == 0:
        return array
    raise ConfigError(f"{name} has the shape {array.shape}, and {len(like)} environments need {like.shape}.")
