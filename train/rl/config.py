"""The settings of reinforcement learning with PPO, and the defaults that were tuned for known environments.

The flags of `roboshard ppo` are the fields of both classes here. `PPOTrainer` takes only those of `PPOConfig`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from roboshard.config.settings import boolean, flagged, flagged_choice, integer, real, text
from roboshard.transforms.returns import GAMMA, LAMBDA


@dataclass(frozen=True)
class PPOConfig:
    """The algorithm's hyperparameters, each explained by the help beside it."""

    seed: int = flagged(0, integer(0, 2**32 - 1), "N", "Fixes the first weights, the episodes' starts and all noise.")
    rollout_steps: int = flagged(256, integer(1, 10**6), "N", "The steps that each environment takes in a rollout.")
    lr: float = flagged(1e-4, real(0), "RATE", "Adam's learning rate.")
    lr_schedule: str = flagged_choice("constant", ("constant", "linear"), "`linear` falls to 0 at the last step.")
    clip: float = flagged(0.2, real(0), "EPSILON", "How far from 1 an action's probability ratio is clipped.")
    value_coef: float = flagged(0.5, real(0), "WEIGHT", "The weight of the value loss.")
    entropy_coef: float = flagged(0.01, real(0), "WEIGHT", "The weight of the entropy bonus.")
    grad_clip: float = flagged(0.5, real(0), "NORM", "The largest norm of the gradient. 0 turns clipping off.")
    epochs: int = flagged(4, integer(1, 1000), "N", "The passes over each rollout.")
    minibatch: int = flagged(64, integer(1), "N", "The environment steps in one update.")
    gamma: float = flagged(GAMMA, real(0, 1), "G", "The discount of future rewards.")
    lam: float = flagged(LAMBDA, real(0, 1), "LAMBDA", "The lambda of generalized advantage estimation.")
    normalize_advantages: bool = flagged(True, boolean, "true|false", "Whether a rollout's advantages are normalized.")
    target_kl: float = flagged(0.0, real(0), "KL", "End a rollout's updates past this KL divergence. 0 means never.")
    final_noise: float | None = flagged(
        None, real(1e-3), "STD", "Shrink the noise of continuous actions to this over the run. Default: it is learned."
    )
    reward_scale: float = flagged(1.0, real(0), "FACTOR", "Multiplies the rewards for learning, but not in reports.")
    window: int = flagged(100, integer(1, 100_000), "N", "The latest episodes over which a reported mean is taken.")


@dataclass(frozen=True)
class RunConfig:
    """The other settings of `roboshard ppo`: what is trained, for how long and where."""

    steps: int = flagged(100_000, integer(1, 10**9), "N", "The steps of all the environments together.")
    num_envs: int = flagged(8, integer(1, 4096), "N", "The environments that run side by side.")
    init: str | None = flagged(None, text, "RUN[@STEP]", "Fine-tune this policy from `roboshard train`.")
    dataset: str | None = flagged(None, text, "NAME", "If it trained on several datasets, the one whose robot this is.")
    noise: float = flagged(1.0, real(1e-3), "STD", "The first standard deviation of continuous actions.")
    model: str | None = flagged(None, text, "MODULE:CLASS", "A model of your own. Default: two small networks.")
    job_name: str | None = flagged(None, text, "NAME", "A label for the run. Default: `ppo ENV_ID`.")
    save_freq: int = flagged(50_000, integer(1), "N", "The steps between checkpoints. The last step has one too.")
    device: str = flagged("cpu", text, "DEVICE", "Where the model runs. A GPU is faster only for a large one.")


# The settings that a resumed run cannot change.
FIXED = ("env", "init", "dataset", "model", "noise", "seed")

_CLASSIC_CONTROL = {"lr": 1e-3, "lr_schedule": "linear", "entropy_coef": 0.0}
_TUNED_BY_ENVIRONMENT: dict[str, dict[str, Any]] = {
    "CartPole": {**_CLASSIC_CONTROL, "rollout_steps": 32, "minibatch": 256, "epochs": 20, "gamma": 0.98, "lam": 0.8},
    "Pendulum": {
        **_CLASSIC_CONTROL,
        "num_envs": 4,
        "rollout_steps": 1024,
        "epochs": 10,
        "gamma": 0.9,
        "steps": 200_000,
    },
}
_TUNED_FOR_FINE_TUNING = {
    "steps": 20_000,
    "num_envs": 32,
    "rollout_steps": 16,
    "epochs": 2,
    "lr": 2e-4,
    "lr_schedule": "linear",
    "entropy_coef": 0.0,
    "gamma": 0.95,
    "lam": 0.9,
    "noise": 0.9,
    "final_noise": 0.2,
    "save_freq": 10_000,
}


def tuned(env: str, fine_tuning: bool) -> Mapping[str, Any]:
    """The values that replace the defaults of `RunConfig` and `PPOConfig`, by field name.

    Args:
        env: The environment, as [MODULE:]ID. Its module and its version number play no part.
        fine_tuning: Whether the run starts from an imitation policy. If so, the environment plays no part either.
    """
    if fine_tuning:
        return _TUNED_FOR_FINE_TUNING
    env_id = env.rpartition(":")[2]
    name = env_id.partition("-v")[0]
    return dict(_TUNED_BY_ENVIRONMENT.get(name, {}))
