"""Computes discounted returns and generalized advantage estimates (GAE), for the loader's `gamma=` and for PPO.

In every array, time is the first axis. Any further axes are parallel environments.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from roboshard.transforms.normalization import Floats

GAMMA = 0.99  # the default discount
LAMBDA = 0.95  # the default of GAE's lambda


def advantages(
    rewards: ArrayLike,
    values: ArrayLike,
    done: ArrayLike,
    last_value: ArrayLike = 0.0,
    gamma: float = GAMMA,
    lam: float = LAMBDA,
    final_values: ArrayLike = 0.0,
    normalize: bool = False,
) -> tuple[Floats, Floats]:
    """Compute generalized advantage estimates, and the returns to train a value function on.

    Args:
        rewards: (T, ...), the reward of each step. Any axes after time are parallel environments.
        values: The estimated value of the observation before each step. It has the rewards' axes, or is one number.
        done: True where an episode ended with that step, for whatever reason. It has the rewards' axes too.
        last_value: The estimated value of the observation after the last step, for each environment.
        gamma: The discount.
        lam: GAE's lambda. 0 gives one-step temporal differences, and 1 gives Monte Carlo returns minus the values.
        final_values: Where `done` is true, the value of what would have followed: 0 if the episode really ended, or
            the value of its last observation if a time limit cut it off.
        normalize: Whether to shift and scale the advantages to mean 0 and standard deviation 1.

    Returns:
        The advantages and the returns, both float32 in the rewards' shape. The returns are the values plus the
        advantages before any normalizing.

    Raises:
        ValueError: `values` or `done` does not fit the rewards' shape.
    """
    rewards = np.asarray(rewards, np.float64)
    values = _for_each_step("values", np.asarray(values, np.float64), rewards.shape)
    done = _for_each_step("done", np.asarray(done, bool), rewards.shape)

    value_after_last_step = np.broadcast_to(last_value, rewards.shape[1:])
    next_values = np.concatenate([values[1:], value_after_last_step[None]])
    next_values = np.where(done, final_values, next_values)
    td_errors = rewards + gamma * next_values - values

    estimates = _discounted_sums(td_errors, discounts=np.where(done, 0.0, gamma * lam))
    returns = (estimates + values).astype(np.float32)
    if normalize:
        return standardized(estimates), returns
    return estimates.astype(np.float32), returns


def _for_each_step(name: str, array: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Broadcast to the rewards' shape. With fewer axes, NumPy could take the array's time for the environments."""
    if 0 < array.ndim < len(shape):
        raise ValueError(f"{name} has the shape {array.shape}, and needs as many axes as the rewards' {shape}.")
    return np.broadcast_to(array, shape)


def _discounted_sums(terms: NDArray[np.float64], discounts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Solve sums[t] = terms[t] + discounts[t] * sums[t + 1], overwriting both arguments.

    A Python loop over the steps would be slow, so this is a parallel scan. Before each round, sums[t] covers the `span`
    steps from t on, and discounts[t] is the product of their discounts. Each round doubles the span.
    """
    sums = terms
    span = 1
    while span < len(sums) and discounts[:-span].any():
        # The discount is 0 across an episode's end, but 0 * NaN is NaN. Masking keeps a NaN out of earlier episodes.
        later_sums = np.where(discounts[:-span] != 0, sums[span:], 0)
        sums[:-span] += discounts[:-span] * later_sums
        discounts[:-span] *= discounts[span:]
        span *= 2
    return sums


def discounted_returns(rewards: ArrayLike, done: ArrayLike, gamma: float = GAMMA) -> Floats:
    """Compute each step's reward plus the discounted rewards that follow it in its episode.

    Args:
        rewards: (T, ...), the reward of each step. Any axes after time are parallel environments.
        done: True where an episode ended with that step. It has the rewards' axes.
        gamma: The discount.

    Returns:
        float32, in the rewards' shape. Nothing is assumed to follow the last step.
    """
    _, returns = advantages(rewards, values=0.0, done=done, gamma=gamma, lam=1.0)
    return returns


def standardized(values: ArrayLike) -> Floats:
    """Shift and scale an array to mean 0 and standard deviation 1 over all its elements, as float32."""
    array = np.asarray(values, np.float64)
    return np.asarray((array - array.mean()) / (array.std() + 1e-8), np.float32)
