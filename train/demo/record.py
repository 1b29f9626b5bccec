"""Records the scripted expert of the tabletop task as a LeRobot v3.0 dataset.

This is the first step of `roboshard demo`. Tests and benchmarks also use it to get a dataset without a download.
"""

from collections.abc import Iterator
from pathlib import Path

from roboshard.train.deploy.recording import Layout, Step, write_dataset
from roboshard.train.tabletop import ACTION_NAMES, CAMERAS, FPS, MAX_STEPS, STATE_NAMES, TabletopEnv


def record(root: Path, episodes: int, seed: int = 0) -> int:
    """Write a dataset to the folder `root`, and return its number of steps. Episode i starts from `seed + i`."""
    env = TabletopEnv()
    layout = Layout(CAMERAS, list(STATE_NAMES), list(ACTION_NAMES), FPS)
    demonstrations = (_play_expert(env, seed + episode) for episode in range(episodes))
    return write_dataset(root, layout, demonstrations)


def _play_expert(env: TabletopEnv, seed: int) -> Iterator[Step]:
    """Yield the steps of one episode, each with the observation from before its action."""
    observation, _ = env.reset(seed=seed)
    for _ in range(MAX_STEPS):
        action = env.expert_action()
        next_observation, reward, terminated, _, _ = env.step(action)
        yield Step(observation, action, reward, terminated, success=bool(reward))
        if terminated:
            return
        observation = next_observation
