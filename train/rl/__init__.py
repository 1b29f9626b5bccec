"""Improving a policy by trial: PPO, and rollouts back into shards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from roboshard.returns import advantages, discounted_returns
    from train.rl.agent import load_agent
    from train.rl.buffer import RolloutBuffer
    from train.rl.ppo import PPOTrainer

__all__ = ["PPOTrainer", "RolloutBuffer", "advantages", "discounted_returns", "load_agent"]

# Loaded on first use, so that `roboshard --help` needs no torch.
_MODULES = {"PPOTrainer": "train.rl.ppo", "RolloutBuffer": "train.rl.buffer", "load_agent": "train.rl.agent"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'train.rl' has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, "roboshard.returns")), name)
