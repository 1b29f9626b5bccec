"""Running statistics of finished episodes, for PPO's reports: return, length, and the numbers in the last `info`."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from roboshard.format.npy import Array
from roboshard.transforms.chunking import Mask


class EpisodeStatistics:
    """For each metric, its mean over the last `window` finished episodes and its highest value ever.

    Attributes:
        count: How many episodes have finished.
        steps: How many steps all the environments together have taken.
    """

    def __init__(self, num_envs: int, window: int) -> None:
        self.count = 0
        self.steps = 0
        self._window = window
        # The totals so far of the episode that each environment is playing.
        self._returns = np.zeros(num_envs)
        self._lengths = np.zeros(num_envs, np.int64)
        # Both of these are keyed by the metric's name.
        self._recent: dict[str, deque[float]] = {}
        self._best: dict[str, float] = {}

    def add(self, rewards: Array, is_played: Mask, done: Mask, info: Mapping[str, Any]) -> None:
        """Count one step of every environment. The arrays have the shape (num_envs,).

        `is_played` is false where the step only reset an environment. `info` is the vector environment's, and is read
        only for the environments that are `done`.
        """
        self.steps += int(is_played.sum())
        self._returns += rewards * is_played
        self._lengths += is_played
        for env_index in np.flatnonzero(done).tolist():
            self.count += 1
            self._record("episode_return", self._returns[env_index])
            self._record("episode_length", self._lengths[env_index])
            self._returns[env_index] = 0
            self._lengths[env_index] = 0
            self._record_info("info", info, env_index)

    def summary(self) -> dict[str, float]:
        """The number of episodes, each metric's mean under its name, and its highest value under `NAME_best`."""
        means = {name: sum(values) / len(values) for name, values in self._recent.items()}
        bests = {f"{name}_best": best for name, best in self._best.items()}
        return {"episodes": self.count, **means, **bests}

    def state_dict(self) -> dict[str, Any]:
        """The state that checkpoint.json stores. It leaves out unfinished episodes, which a resumed run abandons."""
        recent = {name: list(values) for name, values in self._recent.items()}
        return {"count": self.count, "steps": self.steps, "recent": recent, "best": dict(self._best)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count = state["count"]
        self.steps = state["steps"]
        self._recent = {name: deque(values, self._window) for name, values in state["recent"].items()}
        self._best = dict(state["best"])

    def _record_info(self, prefix: str, info: Mapping[str, Any], env_index: int) -> None:
        """Record each finite number that one environment put in `info`, as the metric `prefix/key`."""
        for key, values in info.items():
            if isinstance(values, Mapping):
                self._record_info(f"{prefix}/{key}", values, env_index)
                continue
            # Beside each "key", Gymnasium puts a mask "_key" that says which environments reported it.
            if str(key).startswith("_"):
                continue
            mask_key = f"_{key}"
            if mask_key in info and not info[mask_key][env_index]:
                continue
            value = values[env_index] if np.ndim(values) else values
            if isinstance(value, int | float | np.number | np.bool_) and math.isfinite(value):
                self._record(f"{prefix}/{key}", value)

    def _record(self, name: str, value: Any) -> None:
        self._recent.setdefault(name, deque(maxlen=self._window)).append(float(value))
        self._best[name] = max(self._best.get(name, -math.inf), float(value))
