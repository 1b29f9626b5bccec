"""Steps a Gymnasium vector environment for `PPOTrainer`, and hides which of the three autoreset modes it uses.

When an episode ends, the modes differ like this:
- NEXT_STEP returns the last observation. The following step ignores its action and only resets the environment.
- SAME_STEP resets at once, and puts the last observation and info in `info["final_obs"]` and `info["final_info"]`.
- DISABLED returns the last observation, and leaves resetting to the caller.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from roboshard.errors import ConfigError, RoboshardError
from roboshard.format.npy import Array
from roboshard.train.rl.observations import find_action_mask, map_leaves, stack_observations
from roboshard.transforms.chunking import Mask


@dataclass(frozen=True)
class StepResult:
    """What one step of all environments gave. The arrays have the shape (num_envs,)."""

    rewards: Array
    done: Mask  # the episode ended, for whatever reason
    timed_out: Mask  # the episode was ended by a time limit, and not by the task
    timeout_observations: Any  # a batch with the last observation of each episode that timed out; None if none did
    is_played: Mask  # false where the step only reset the environment, as in NEXT_STEP mode
    final_info: Mapping[str, Any]  # for the environments that are done, the info of their episode's last step


class Stepper:
    """Resets `envs` with `seed`, and from then on keeps the observations that the next actions are chosen from.

    Attributes:
        observation: The current observation of every environment, as a batch.
        action_mask: bool (num_envs, actions), true for valid actions. None if the environments give no mask.
    """

    def __init__(self, envs: VectorEnv[Any, Any, Any], seed: int) -> None:
        self._envs = envs
        self._observation_space = envs.single_observation_space
        self._action_space = envs.single_action_space
        self._mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._awaiting_reset = np.zeros(envs.num_envs, bool)  # true where the next step will only reset
        self.observation: Any = None
        self.action_mask: Mask | None = None
        observation, info = envs.reset(seed=seed)
        self._observe(observation, info)

    def step(self, actions: Array) -> StepResult:
        """Step every environment with the actions that were sampled from the policy."""
        observation, rewards, terminated, truncated, info = self._envs.step(self._to_env_actions(actions))
        if not np.isfinite(rewards).all():
            raise RoboshardError(f"An environment gave a reward that is not finite: {rewards}.")
        done = terminated | truncated
        timed_out = truncated & ~terminated
        is_played = ~self._awaiting_reset
        self._awaiting_reset = done & (self._mode == AutoresetMode.NEXT_STEP)
        self._observe(observation, info)

        timeout_observations = self._last_observations(timed_out, info) if timed_out.any() else None
        final_info = info.get("final_info", {}) if self._mode == AutoresetMode.SAME_STEP else info
        if self._mode == AutoresetMode.DISABLED and done.any():
            self._reset_only(done)
        return StepResult(rewards, done, timed_out, timeout_observations, is_played, final_info)

    def _to_env_actions(self, actions: Array) -> Array:
        """Clip continuous actions to their bounds, or shift action indices to the space's first action.

        The caller keeps the unclipped actions, because those are what its log probabilities belong to.
        """
        space = self._action_space
        if isinstance(space, spaces.Box):
            return actions.clip(space.low, space.high).astype(space.dtype)
        if isinstance(space, spaces.Discrete):
            return actions + int(space.start)
        return actions

    def _last_observations(self, ended: Mask, info: Mapping[str, Any]) -> Any:
        """A batch of the last observations of the episodes that have just `ended`."""
        if self._mode == AutoresetMode.SAME_STEP:
            return stack_observations(self._observation_space, list(info["final_obs"][ended]))
        return map_leaves(lambda _, values: values[ended], self._observation_space, self.observation)

    def _reset_only(self, done: Mask) -> None:
        """Reset the environments that are `done`, and leave the others in their episodes."""
        previous_mask = self.action_mask
        observation, info = self._envs.reset(options={"reset_mask": done})
        self._observe(observation, info)
        if self.action_mask is not None and previous_mask is not None:
            # The info of a partial reset has no masks for the environments that were not reset.
            self.action_mask = np.where(done[:, None], self.action_mask, previous_mask)

    def _observe(self, observation: Any, info: Mapping[str, Any]) -> None:
        """Update `observation` and `action_mask` from what the vector environment returned."""
        if not isinstance(info, Mapping):
            raise ConfigError("The vector environment's info must be a dictionary. Leave out DictInfoToList.")
        # An environment may write its next observation into the same memory, so this one is copied.
        self.observation = map_leaves(_copy_leaf, self._observation_space, observation)
        self.action_mask = self._read_action_mask(observation, info)

    def _read_action_mask(self, observation: Any, info: Mapping[str, Any]) -> Mask | None:
        if not isinstance(self._action_space, spaces.Discrete):
            return None
        rows = find_action_mask(observation, info)
        if rows is None:
            return None
        action_count = self._action_space.n
        mask = np.array([[True] * action_count if row is None else row for row in rows], bool)
        if mask.shape != (self._envs.num_envs, action_count):
            raise ConfigError(f"action_mask must have {action_count} values, not {mask.shape[1:]}.")
        # Every action is allowed where an environment reported no mask, or will ignore its next action.
        reported = np.asarray(info.get("_action_mask", True))
        mask[self._awaiting_reset | ~reported] = True
        return mask


def _copy_leaf(_: spaces.Space[Any], values: Any) -> Array:
    """Copy one leaf of a batch of observations. A tuple of strings becomes an array of objects."""
    return np.array(values, getattr(values, "dtype", object))
