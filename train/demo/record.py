"""Recording the scripted expert."""

from collections.abc import Iterator
from pathlib import Path

from roboshard.train.deploy.recording import Layout, Step, write_dataset
from roboshard.train.tabletop import ACTION_NAMES, CAMERAS, FPS, MAX_STEPS, TabletopEnv


def _play(env: TabletopEnv, seed: int) -> Iterator[Step]:
    observation, _ = env.reset(seed=seed)
    for _ in range(MAX_STEPS):
        action = env.expert_action()
        following, reward, done, _, _ = env.step(action)
        yield Step(observation, action, reward, done, bool(reward))
        if done:
            return
        observation = following


def record(root: Path, episodes: int, seed: int = 0) -> int:
    """Write episodes that start from the seeds `seed`, `seed + 1`, ..., and return the number of steps."""
    env, layout = TabletopEnv(), Layout(CAMERAS, ["x", "y", "closed"], list(ACTION_NAMES), FPS)
    return write_dataset(root, layout, (_play(env, seed + episode) for episode in range(episodes)))
