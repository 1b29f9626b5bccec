"""Reinforcement learning: PPO on Gymnasium environments, and storing a policy's rollouts as a dataset version.

Start at `ppo.py`, which has the algorithm. `run.py` is `roboshard ppo`, and `collection.py` is `roboshard collect`.
"""

from typing import TYPE_CHECKING

from roboshard.lazy import lazy_names

__all__ = ["PPOTrainer", "RolloutBuffer", "advantages", "discounted_returns", "load_agent"]

if TYPE_CHECKING:
    from roboshard.train.rl.agent import load_agent
    from roboshard.train.rl.buffer import RolloutBuffer
    from roboshard.train.rl.ppo import PPOTrainer
    from roboshard.transforms.returns import advantages, discounted_returns
else:
    # The names are imported on first use, so that `roboshard --help` does not need torch.
    __getattr__ = lazy_names(
        __name__,
        {
            "PPOTrainer": ".ppo",
            "RolloutBuffer": ".buffer",
            "advantages": "roboshard.transforms.returns",
            "discounted_returns": "roboshard.transforms.returns",
            "load_agent": ".agent",
        },
    )
