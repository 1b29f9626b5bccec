"""Scoring a policy in closed loop, in a Gymnasium environment."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from roboshard.errors import ConfigError, summary
from roboshard.progress import Progress
from roboshard.video_file import VideoFile
from train.inference import Controller
from train.tabletop import ENV_ID

UNSEEN = 1_000_000  # the first seed; the demo records from seed 0
_NO_LIMIT = 1000  # steps, in an environment that sets no limit itself
_FILMED = 10  # episodes
_LEAST_HEIGHT = 256  # of a video, in pixels


@dataclass(frozen=True)
class Score:
    episodes: int
    success_rate: float
    mean_return: float
    mean_steps: float

    def __str__(self) -> str:
        rates = f"{self.success_rate:.0%} of {self.episodes} episodes"
        return f"{rates}, with a mean return of {self.mean_return:.3g} in {self.mean_steps:.1f} steps"


def make_env(name: str, **options: Any) -> gymnasium.Env[Any, Any]:
    try:
        env = gymnasium.make(name, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise ConfigError(f"Gymnasium cannot make {name!r}: {summary(error)}") from None
    return env if env.spec and env.spec.max_episode_steps else gymnasium.wrappers.TimeLimit(env, _NO_LIMIT)


def play(env: gymnasium.Env[Any, Any], policy: Controller, seed: int) -> Iterator[tuple[float, bool]]:
    """Each step's reward, and whether the environment calls it a success."""
    observation, _ = env.reset(seed=seed)
    policy.reset(seed)
    over = False
    while not over:
        action = policy(observation)
        if action.shape != env.action_space.shape:
            raise ConfigError(
                f"The policy's actions have {len(action)} values, and the environment takes {env.action_space}."
            )
        if isinstance(env.action_space, gymnasium.spaces.Box):
            action = action.clip(env.action_space.low, env.action_space.high)
        observation, reward, terminated, truncated, info = env.step(action)
        over = terminated or truncated
        yield float(reward), bool(info.get("is_success", info.get("success", False)))


def evaluate(
    policy: Controller, env_id: str = ENV_ID, episodes: int = 100, seed: int = UNSEEN, video: Path | None = None
) -> Score:
    results = []
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(make_env(env_id, **({"render_mode": "rgb_array"} if video else {})))
        film = video and stack.enter_context(VideoFile(video, env.metadata.get("render_fps") or 10))
        progress = stack.enter_context(Progress("playing", episodes, "episodes"))
        for episode in range(episodes):
            steps = []
            for step in play(env, policy, seed + episode):
                steps.append(step)
                if film and episode < _FILMED:
                    picture = np.asarray(env.render())
                    zoom = -(-_LEAST_HEIGHT // len(picture))
                    film.add(picture.repeat(zoom, 0).repeat(zoom, 1))
            rewards, successes = zip(*steps, strict=True)
            results.append((any(successes), sum(rewards), len(steps)))
            progress.advance(1)
    return Score(episodes, *np.mean(results, 0).tolist())
