"""Scores a policy in closed loop, by letting it play episodes in a Gymnasium environment, for `roboshard eval`.

`roboshard collect` records its episodes with `play` too. For scoring without a simulator, see `offline.py`.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np

from roboshard.cli.progress import Progress
from roboshard.errors import ConfigError, summary
from roboshard.train.deploy.inference import Controller
from roboshard.train.deploy.recording import Step
from roboshard.train.environments import has_time_limit, make_env
from roboshard.train.tabletop import ENV_ID
from roboshard.transforms.geometry import Pixels
from roboshard.video_file import VideoFile

UNSEEN = 1_000_000  # the default seed of the first episode, far from the seeds from 0 up that the demo records

_MAX_STEPS_WITHOUT_TIME_LIMIT = 10_000
_VIDEO_EPISODES = 10
_VIDEO_MIN_HEIGHT = 256  # pixels
_VIDEO_DEFAULT_FPS = 10


class PPOAgent(Protocol):
    """What this module needs of a model that PPO trained from scratch, as `roboshard.train.rl.load_agent` gives it."""

    def check(self, env: gymnasium.Env[Any, Any]) -> None:
        """Raise if the environment's spaces are not those that the model was trained for."""

    def reset(self, seed: int = 0) -> None: ...

    def __call__(self, observation: Any, action_mask: Any = None) -> Any: ...


@dataclass(frozen=True)
class Score:
    """The result of `evaluate`. The field names are the keys that `roboshard eval --json` prints.

    Attributes:
        episodes: The number of episodes that were played.
        success_rate: The fraction of episodes with a success at any step, or None if the environment reports none.
        mean_return: The mean sum of an episode's rewards.
        mean_steps: The mean length of an episode.
    """

    episodes: int
    success_rate: float | None
    mean_return: float
    mean_steps: float

    def __str__(self) -> str:
        successes = "" if self.success_rate is None else f"success in {self.success_rate:.0%} of "
        means = f"a mean return of {self.mean_return:.4g} in {self.mean_steps:.1f} steps"
        return f"{successes}{self.episodes} episodes, with {means}"


class _EpisodeResult(NamedTuple):
    success: bool | None  # None if the environment never said
    total_reward: float
    steps: int


def evaluate(
    policy: Controller | PPOAgent,
    env_id: str = ENV_ID,
    episodes: int = 100,
    seed: int = UNSEEN,
    video: Path | None = None,
    max_steps: int | None = None,
) -> Score:
    """Play episodes, and average their results.

    Args:
        policy: The result of `load_policy` or of `load_agent`.
        env_id: The environment, as ID or MODULE:ID. By default it is the demo's tabletop task.
        episodes: The number of episodes.
        seed: The first episode's seed. Each later one has the next number.
        video: A file to write a video of the first ten episodes to.
        max_steps: The step at which an episode is cut off. By default it is the environment's own time limit.

    Returns:
        The success rate, and the mean return and length.

    Raises:
        ConfigError: If the environment cannot be made or rendered, or does not fit the policy.
    """
    render_options = {"render_mode": "rgb_array"} if video else {}
    results = []
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(make_env(env_id, None, max_episode_steps=max_steps, **render_options))
        if not isinstance(policy, Controller):
            policy.check(env)
        video_file = None
        if video:
            video_file = stack.enter_context(VideoFile(video, env.metadata.get("render_fps") or _VIDEO_DEFAULT_FPS))
        progress = stack.enter_context(Progress("playing", episodes, "episodes"))
        for episode in range(episodes):
            episode_video = video_file if episode < _VIDEO_EPISODES else None
            results.append(_score_episode(env, policy, seed + episode, episode_video))
            progress.advance(1)

    success_rate = None
    if any(result.success is not None for result in results):
        success_rate = sum(bool(result.success) for result in results) / episodes
    mean_return, mean_steps = np.mean([(result.total_reward, result.steps) for result in results], axis=0).tolist()
    return Score(episodes, success_rate, mean_return, mean_steps)


def play(env: gymnasium.Env[Any, Any], policy: Controller | PPOAgent, seed: int) -> Iterator[Step]:
    """Play one episode, and yield each step just after the environment has taken it.

    Args:
        env: The environment, which is reset first.
        policy: The result of `load_policy` or of `load_agent`, which is reset too.
        seed: The seed of both resets.

    Raises:
        ConfigError: If the policy's actions have the wrong shape, or an episode without a time limit does not end.
    """
    observation, info = env.reset(seed=seed)
    policy.reset(seed)
    for steps_taken in count():
        if steps_taken == _MAX_STEPS_WITHOUT_TIME_LIMIT and not has_time_limit(env):
            problem = f"An episode has not ended after {steps_taken:,} steps, and the environment has no time limit"
            raise ConfigError(f"{problem}. Say with --max-steps when one is over.")
        action = _choose_action(policy, observation, info, env.action_space)
        observed = copy.deepcopy(observation)  # An environment may write the next observation into the same arrays.
        observation, reward, terminated, truncated, info = env.step(action)
        success = info.get("is_success", info.get("success"))
        yield Step(observed, action, float(reward), bool(terminated), None if success is None else bool(success))
        if terminated or truncated:
            return


def _choose_action(
    policy: Controller | PPOAgent, observation: Any, info: Mapping[str, Any], space: gymnasium.Space[Any]
) -> Any:
    """The policy's action, checked against the environment's action space and clipped to its bounds."""
    if isinstance(space, gymnasium.spaces.Discrete) and not isinstance(policy, Controller):
        action = policy(observation, info.get("action_mask"))
    else:
        action = policy(observation)
    if action.shape != space.shape:
        raise ConfigError(f"The policy's actions have {action.size} values, and the environment takes {space}.")
    if isinstance(space, gymnasium.spaces.Box):
        return action.clip(space.low, space.high)
    return action


def _score_episode(
    env: gymnasium.Env[Any, Any], policy: Controller | PPOAgent, seed: int, video_file: VideoFile | None
) -> _EpisodeResult:
    rewards = []
    reported_successes = []
    for step in play(env, policy, seed):
        rewards.append(step.reward)
        if step.success is not None:
            reported_successes.append(step.success)
        if video_file:
            video_file.add(_render(env))
    success = any(reported_successes) if reported_successes else None
    return _EpisodeResult(success, sum(rewards), len(rewards))


def _render(env: gymnasium.Env[Any, Any]) -> Pixels:
    """The environment's current image (H, W, 3), enlarged by a whole factor if it is too small to watch."""
    try:
        image = np.asarray(env.render())
    except gymnasium.error.Error as error:
        raise ConfigError(f"The environment cannot be filmed: {summary(error)}") from None
    zoom = math.ceil(_VIDEO_MIN_HEIGHT / len(image))
    return image.repeat(zoom, axis=0).repeat(zoom, axis=1)
