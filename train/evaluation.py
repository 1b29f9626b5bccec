"""Scoring a policy in closed loop, in a Gymnasium environment."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from roboshard.errors import ConfigError
from roboshard.progress import Progress
from roboshard.video_file import VideoFile
from train.environments import make_env
from train.inference import Controller
from train.recording import Step
from train.rl.agent import Agent
from train.tabletop import ENV_ID

Player = Controller | Agent

UNSEEN = 1_000_000  # the first seed; the demo records from seed 0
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


def play(env: gymnasium.Env[Any, Any], policy: Player, seed: int) -> Iterator[Step]:
    (observation, info), space = env.reset(seed=seed), env.action_space
    policy.reset(seed)
    over = False
    while not over:
        masked = isinstance(space, gymnasium.spaces.Discrete) and not isinstance(policy, Controller)
        action = policy(observation, info.get("action_mask")) if masked else policy(observation)  # type: ignore[call-arg]
        if action.shape != space.shape:
            raise ConfigError(f"The policy's actions have {action.size} values, and the environment takes {space}.")
        if isinstance(space, gymnasium.spaces.Box):
            action = action.clip(space.low, space.high)
        seen = copy.deepcopy(observation)  # an environment may draw the next one into the same memory
        observation, reward, terminated, truncated, info = env.step(action)
        over, success = terminated or truncated, bool(info.get("is_success", info.get("success", False)))
        yield Step(seen, action, float(reward), bool(terminated), success)


def evaluate(
    policy: Player, env_id: str = ENV_ID, episodes: int = 100, seed: int = UNSEEN, video: Path | None = None
) -> Score:
    results = []
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(make_env(env_id, **({"render_mode": "rgb_array"} if video else {})))
        film = video and stack.enter_context(VideoFile(video, env.metadata.get("render_fps") or 10))
        progress = stack.enter_context(Progress("playing", episodes, "episodes"))
        for episode in range(episodes):
            steps = []
            for step in play(env, policy, seed + episode):
                steps.append((step.reward, step.success))
                if film and episode < _FILMED:
                    picture = np.asarray(env.render())
                    zoom = -(-_LEAST_HEIGHT // len(picture))
                    film.add(picture.repeat(zoom, 0).repeat(zoom, 1))
            rewards, successes = zip(*steps, strict=True)
            results.append((any(successes), sum(rewards), len(steps)))
            progress.advance(1)
    return Score(episodes, *np.mean(results, 0).tolist())
