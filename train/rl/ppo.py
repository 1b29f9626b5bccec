"""Proximal policy optimization (Schulman et al., 2017) on a Gymnasium vector environment.

`PPOTrainer` alternates between collecting a rollout with the current model and updating the model on that rollout.
It writes no files: `run.py` adds the run folder, the metrics and the checkpoints for `roboshard ppo`.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from torch import Tensor, nn
from typing_extensions import Never

from roboshard.config import settings
from roboshard.errors import ConfigError, RoboshardError
from roboshard.format.npy import Array
from roboshard.loaders.batching.delivery import parse_device
from roboshard.loaders.sampling.permutation import derive_key
from roboshard.train.rl.agent import Agent
from roboshard.train.rl.buffer import RolloutBuffer
from roboshard.train.rl.config import PPOConfig
from roboshard.train.rl.episode_statistics import EpisodeStatistics
from roboshard.train.rl.models import ActorCritic
from roboshard.train.rl.stepper import Stepper
from roboshard.transforms.returns import GAMMA, LAMBDA

_UPDATE_METRICS = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction")  # in the order that `_loss` has them
_KL_INDEX = _UPDATE_METRICS.index("kl")


@dataclass(frozen=True)
class _RolloutState:
    """The running environments and the random generators, which carry on from one rollout to the next."""

    stepper: Stepper
    action_generator: torch.Generator
    minibatch_generator: np.random.Generator


class PPOTrainer:
    """Trains an actor-critic model with PPO.

    Args:
        envs: A Gymnasium vector environment in any autoreset mode, with `Discrete` or `Box` actions. Valid actions
            are read from `action_mask`, if the observation or `info` has one.
        model: Maps a batch of observations to a pair: the actions' logits (B, N) or means (B, *action_shape), and
            the values (B,). For continuous actions it also has a parameter `log_std`. It runs in eval mode. The
            default is two small multilayer perceptrons.
        device: Where the model runs.
        seed: Seeds the default model's weights, the environments, the sampled actions and the minibatch order.
        rollout_steps: How many steps each environment takes between two updates.
        lr: Adam's learning rate.
        lr_schedule: "constant", or "linear" to fall to 0 at the last step.
        clip: The objective clips an action's probability ratio to between 1 - clip and 1 + clip.
        value_coef: The weight of the value loss.
        entropy_coef: The weight of the entropy bonus.
        grad_clip: The largest gradient norm, or 0 for no limit.
        epochs: How many passes an update makes over its rollout.
        minibatch: How many environment steps go into one gradient step.
        gamma: The discount factor.
        lam: The lambda of generalized advantage estimation.
        normalize_advantages: Whether to scale each rollout's advantages to mean 0 and standard deviation 1.
        target_kl: An update ends early when a minibatch's estimated KL divergence exceeds this. 0 turns that off.
        final_noise: If set, the standard deviation of continuous actions is not learned, and moves linearly to this
            value at the last step.
        reward_scale: Multiplies the rewards for learning. Reports show them unscaled.
        window: How many of the latest episodes a reported mean covers.
        **unknown: Any other keyword is an error, whose message suggests the nearest valid one.

    Attributes:
        config: The checked settings.
        model: The model that is trained.
        agent: Call it with one observation to get the model's likeliest action.
        optimizer: The Adam optimizer.
        buffer: The latest rollout.
        episodes: The statistics of the finished episodes.

    Raises:
        ConfigError: If a setting is unknown or out of range, or the environment or the model is not supported.
    """

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        model: nn.Module | None = None,
        *,
        device: str | torch.device = "cpu",
        seed: int = 0,
        rollout_steps: int = 256,
        lr: float = 1e-4,
        lr_schedule: str = "constant",
        clip: float = 0.2,
        value_coef: float = 0.5,
        entropy_coef: float = 0.01,
        grad_clip: float = 0.5,
        epochs: int = 4,
        minibatch: int = 64,
        gamma: float = GAMMA,
        lam: float = LAMBDA,
        normalize_advantages: bool = True,
        target_kl: float = 0.0,
        final_noise: float | None = None,
        reward_scale: float = 1.0,
        window: int = 100,
        **unknown: Never,
    ) -> None:
        settings.refuse_unknown("PPO setting", unknown, settings.keys(PPOConfig))
        if not isinstance(envs, VectorEnv):
            raise ConfigError("PPOTrainer takes a vector environment, as gymnasium.make_vec makes.")
        options = {
            "seed": seed,
            "rollout_steps": rollout_steps,
            "lr": lr,
            "lr_schedule": lr_schedule,
            "clip": clip,
            "value_coef": value_coef,
            "entropy_coef": entropy_coef,
            "grad_clip": grad_clip,
            "epochs": epochs,
            "minibatch": minibatch,
            "gamma": gamma,
            "lam": lam,
            "normalize_advantages": normalize_advantages,
            "target_kl": target_kl,
            "final_noise": final_noise,
            "reward_scale": reward_scale,
            "window": window,
        }
        self.config = settings.parse(PPOConfig, options)
        self._envs = envs
        self._device = parse_device("device", device)
        observation_space = envs.single_observation_space
        action_space = envs.single_action_space
        self._is_discrete = isinstance(action_space, spaces.Discrete)
        self.buffer = RolloutBuffer(
            self.config.rollout_steps, observation_space, action_space, envs.num_envs, self._device
        )

        if model is None:
            with torch.random.fork_rng(devices=[]):  # leaves the caller's random state as it was
                torch.default_generator.manual_seed(self.config.seed)
                model = ActorCritic(observation_space, action_space)
        self.model = model
        self.agent = Agent(model, observation_space, action_space, self._device)
        if self.config.final_noise:
            if self._is_discrete:
                raise ConfigError("final_noise is for continuous actions.")
            model.log_std.requires_grad_(False)
        self._trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = self._make_optimizer()

        self.episodes = EpisodeStatistics(envs.num_envs, self.config.window)
        self._update_metrics: dict[str, float] = {}
        # This is made when training starts, since its seed depends on a step that a checkpoint may yet restore.
        self._rollout_state: _RolloutState | None = None

    @property
    def steps(self) -> int:
        """How many steps all the environments together have taken."""
        return self.episodes.steps

    def report(self) -> dict[str, float]:
        """The current metrics.

        Returns:
            `step` and `episodes`. Once an episode has ended, also `episode_return`, `episode_length` and `info/NAME`,
            each as a mean over the window and, with `_best` appended, as the highest ever. After an update, also its
            mean `policy_loss`, `value_loss`, `entropy`, `kl` and `clip_fraction`, its `lr`, and `samples_per_s`.
        """
        return {"step": self.steps} | self.episodes.summary() | self._update_metrics

    def learn(self, steps: int) -> dict[str, float]:
        """Train until the environments have taken `steps` steps in all.

        Args:
            steps: The total to reach, which includes the steps of earlier calls. Since the environments step
                together, it may be overshot by up to `num_envs` - 1. Schedules run towards this total.

        Returns:
            The final `report()`.

        Raises:
            RoboshardError: If a reward, the model's output or a gradient is not finite.
        """
        for _ in self.rollouts(steps):
            pass
        return self.report()

    def rollouts(self, steps: int) -> Iterator[dict[str, float]]:
        """Train as `learn` does, but hand control back after each rollout and its update.

        Args:
            steps: The total number of environment steps to reach.

        Yields:
            The `report()` after each update.
        """
        if self._rollout_state is None:
            self._rollout_state = self._start_rollouts()
        state = self._rollout_state
        while self.steps < steps:
            start_time = time.perf_counter()
            start_step = self.steps
            lr = self.config.lr
            if self.config.lr_schedule == "linear":
                lr *= 1 - start_step / steps

            self._collect_rollout(state, steps)
            new_steps = self.steps - start_step
            # Gymnasium can spend a step on resetting an environment. A very short rollout may have no other.
            if new_steps == 0:
                continue
            metrics = self._update(state, lr)
            self._anneal_noise(fraction=min(1, new_steps / (steps - start_step)))
            samples_per_s = new_steps / (time.perf_counter() - start_time)
            self._update_metrics = metrics | {"lr": lr, "samples_per_s": samples_per_s}
            yield self.report()

    def _make_optimizer(self) -> torch.optim.Adam:
        """Adam, with a "factor" in each parameter group that `_update` multiplies the learning rate by."""
        model: Any = self.model
        if hasattr(model, "learning_rate_factors"):  # gives (parameters, factor) pairs, so some parts can learn faster
            factors = model.learning_rate_factors()
        else:
            factors = [(self._trainable_parameters, 1.0)]
        groups = [{"params": parameters, "factor": factor} for parameters, factor in factors]
        return torch.optim.Adam(groups, eps=1e-5, fused=True)

    def _start_rollouts(self) -> _RolloutState:
        """Reset the environments, and seed the random generators."""
        # The step is part of the seed, so that a resumed run does not replay its first episodes.
        seed = derive_key(self.config.seed, self.steps) >> 33  # keeps 31 bits, which every environment accepts
        return _RolloutState(
            stepper=Stepper(self._envs, seed),
            action_generator=torch.Generator(self._device).manual_seed(seed),
            minibatch_generator=np.random.default_rng(seed),
        )

    def _collect_rollout(self, state: _RolloutState, total_steps: int) -> None:
        """Refill the buffer by playing the current model. It stops early when `total_steps` is reached."""
        self.buffer.clear()
        while not self.buffer.full and self.steps < total_steps:
            observation = state.stepper.observation
            action_mask = state.stepper.action_mask
            distribution, value_tensor = self.agent.predict(observation, action_mask)
            with torch.no_grad():
                action_tensor = distribution.sample(state.action_generator)
                log_prob = distribution.log_prob(action_tensor).cpu().numpy()
            action = action_tensor.cpu().numpy()
            value = value_tensor.cpu().numpy()
            if not np.isfinite(log_prob + value).all():
                raise RoboshardError(
                    f"The model's output is not finite at step {self.steps}. Look at the observations."
                )

            result = state.stepper.step(action)
            # An episode that hit its time limit could have gone on, so the critic estimates the rest of its return.
            final_value = np.zeros_like(value)
            if result.timeout_observations is not None:
                final_value[result.timed_out] = self._predict_values(result.timeout_observations)
            self.buffer.add(
                observation,
                action,
                reward=self.config.reward_scale * result.rewards,
                done=result.done,
                log_prob=log_prob,
                value=value,
                action_mask=action_mask,
                final_value=final_value,
                real=result.is_played,
            )
            self.episodes.add(result.rewards, result.is_played, result.done, result.final_info)

    def _predict_values(self, observations: Any) -> Array:
        _, values = self.agent.predict(observations)
        return values.cpu().numpy()

    def _update(self, state: _RolloutState, lr: float) -> dict[str, float]:
        """Take gradient steps on the rollout in the buffer, and return the means of their metrics."""
        config = self.config
        last_value = self._predict_values(state.stepper.observation)
        self.buffer.compute_returns_and_advantages(last_value, config.gamma, config.lam, config.normalize_advantages)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["factor"]

        minibatch_metrics = []
        for batch in self._minibatches_of_all_epochs(state.minibatch_generator):
            loss, metrics = self._loss(batch)
            minibatch_metrics.append(metrics)
            if config.target_kl and metrics[_KL_INDEX] > config.target_kl:
                break
            self.optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            grad_norm = nn.utils.clip_grad_norm_(self._trainable_parameters, config.grad_clip or math.inf, foreach=True)
            if not grad_norm.isfinite():
                raise RoboshardError(f"The gradient is not finite at step {self.steps}. Lower lr or reward_scale.")
            self.optimizer.step()
        means = torch.stack(minibatch_metrics).mean(0).tolist()
        return dict(zip(_UPDATE_METRICS, means, strict=True))

    def _minibatches_of_all_epochs(self, generator: np.random.Generator) -> Iterator[dict[str, Any]]:
        for _ in range(self.config.epochs):
            yield from self.buffer.minibatches(self.config.minibatch, generator)

    def _loss(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """PPO's clipped loss on one minibatch, and a vector with the values of `_UPDATE_METRICS`."""
        config = self.config
        action_mask = batch["action_mask"] if self._is_discrete else None
        distribution, values = self.agent.forward(batch["observation"], action_mask)

        # The ratio is an action's probability now over its probability when it was taken.
        log_ratio = distribution.log_prob(batch["action"]) - batch["log_prob"]
        ratio = log_ratio.exp()
        objective = ratio * batch["advantage"]
        clipped_objective = ratio.clamp(1 - config.clip, 1 + config.clip) * batch["advantage"]
        policy_loss = -torch.minimum(objective, clipped_objective).mean()
        value_loss = nn.functional.mse_loss(values, batch["return"])
        entropy = distribution.entropy()
        loss = policy_loss + config.value_coef * value_loss
        if config.entropy_coef:
            loss = loss - config.entropy_coef * entropy

        with torch.no_grad():
            kl = (ratio - 1 - log_ratio).mean()  # an estimate of KL(old policy, new policy) that is never negative
            clip_fraction = ((ratio - 1).abs() > config.clip).float().mean()
            metrics = torch.stack([policy_loss, value_loss, entropy, kl, clip_fraction])
        return loss, metrics

    def _anneal_noise(self, fraction: float) -> None:
        """Move the actions' standard deviation `fraction` of the remaining way to `final_noise`, if that is set.

        A policy can come to rely on its exploration noise, and then fails when it is deployed without any. Shrinking
        the noise makes the mean action take over.
        """
        if self.config.final_noise:
            log_std: Any = self.model.log_std
            std = (1 - fraction) * log_std.exp() + fraction * self.config.final_noise
            log_std.copy_(std.log())
