"""The training loop."""

import contextlib
import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from loaders.permutation import derive_key
from roboshard.errors import RoboshardError
from train import checkpoints
from train.config import TrainConfig
from train.data import Data
from train.metrics import Metrics
from train.plan import Plan
from train.policies import BUILT_IN, find_policy
from train.policies.base import Batch, Policy
from train.policies.vision import IMAGENET, Backbone
from train.session import session
from train.stopping import stop_requests
from train.validation import validate
from train.world import World, join

_log = logging.getLogger("roboshard")


class DivergedError(RoboshardError):
    """A loss or a gradient is not finite."""


@dataclass(frozen=True)
class Trained:
    run: Path
    step: int
    finished: bool  # false if it was asked to stop


@dataclass
class _Window:
    """Sums since the last line of metrics. Checkpoints keep them, so that a resumed run writes the same line."""

    figures: dict[str, float] = field(default_factory=dict)
    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0


def learning_rate(config: TrainConfig, step: int) -> float:
    """For step 1, 2, ...: a line up to the peak, then a cosine down to a hundredth of it, or no change."""
    peak, warmup = config.lr or 0.0, config.warmup_steps or 0
    if step <= warmup or config.lr_schedule == "constant":
        return peak * min(1, step / max(1, warmup))
    return peak * (0.505 + 0.495 * math.cos(math.pi * (step - warmup - 1) / (config.steps - warmup)))


def _seed(device: torch.device, *parts: object) -> None:
    key = derive_key(*parts)
    torch.default_generator.manual_seed(key)
    if device.type == "cuda":
        torch.cuda.manual_seed(key)
    np.random.seed(key % 2**32)
    random.seed(key)


def _new_policy(config: TrainConfig, data: Data, world: World) -> Policy:
    kind, spec = find_policy(config.policy), data.spec()
    _seed(world.device, config.seed)
    policy = kind(spec)
    weights = config.backbone_weights or (IMAGENET if config.size == "base" else "none")
    for module in policy.modules() if weights != "none" else ():
        if isinstance(module, Backbone):
            module.load_pretrained(weights)
    return policy


class _Trainer:
    def __init__(self, plan: Plan, world: World, data: Data) -> None:
        self._plan, self._world, self._data, self.step = plan, world, data, plan.step
        saved = checkpoints.Checkpoint(plan.origin.checkpoint(plan.step)) if plan.origin and plan.step else None
        self._policy = policy = saved.policy() if saved else _new_policy(plan.config, data, world)
        policy.to(world.device)
        for weight in (weight for weight in policy.parameters() if weight.ndim == 4):
            weight.data = weight.data.to(memory_format=torch.channels_last)
        config = plan.config
        self.config = config = replace(
            config,
            lr=policy.learning_rates[config.size] if config.lr is None else config.lr,
            warmup_steps=min(1000, config.steps // 20) if config.warmup_steps is None else config.warmup_steps,
        )
        self._parameters = [weight for weight in policy.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._parameters, weight_decay=config.weight_decay, fused=True)
        self._window = _Window()
        if saved:
            saved.restore(policy, self._optimizer)
            data.loader.load_state_dict(saved.record["loader"])
            data.seen, self._window = saved.record["random"]["samples"], _Window(**saved.record["window"])
        self._shared = None
        if world.size > 1:
            self._shared = DistributedDataParallel(
                policy, gradient_as_bucket_view=True, find_unused_parameters=config.policy not in BUILT_IN
            )
        self._forward: Callable[[Batch], dict[str, Tensor]] = self._shared or policy
        if config.compile:
            self._forward = torch.compile(self._forward)

    def run(self, metrics: Metrics | None, should_stop: Callable[[], bool]) -> None:
        config, batches, stop = self.config, self._data.batches(), False
        weights = sum(weight.numel() for weight in self._parameters)
        if metrics:
            where = f"{self._world.size} x {self._world.device.type}"
            _log.info("%s: %.2f M weights on %s, from step %d", config.job_name, weights / 1e6, where, self.step)
            if config.eval_freq and not self._data.validation:
                _log.warning(
                    "No episode is held out, so there is no validation. `roboshard build --val-ratio` does that."
                )
        while self.step < config.steps and not stop:
            stop = self._take_step(batches, should_stop)
            last = self.step == config.steps
            validates = self._data.validation is not None and (last or self.step % config.eval_freq == 0)
            if last or validates or self.step % config.log_freq == 0:
                figures = self._close_window() | (validate(self._policy, self._data, self._world) if validates else {})
                if metrics:
                    metrics.add(self.step, figures)
            if metrics and config.save_checkpoint and (last or stop or self.step % config.save_freq == 0):
                metrics.flush()
                self._save()

    def _take_step(self, batches: Iterator[Batch], should_stop: Callable[[], bool]) -> bool:
        """One update of the weights. Returns whether any rank was asked to stop."""
        config, world, window, start = self.config, self._world, self._window, time.perf_counter()
        # Dropout and a user's own draws start anew at each step, so the step number is all of their state.
        _seed(world.device, config.seed, self.step, world.rank)
        self._optimizer.zero_grad()
        parts: list[tuple[Batch, dict[str, Tensor]]] = []
        for remaining in reversed(range(config.grad_accumulation)):
            asked = time.perf_counter()
            batch = next(batches)
            window.waited += time.perf_counter() - asked
            with self._shared.no_sync() if self._shared and remaining else contextlib.nullcontext():
                with world.autocast():
                    losses = self._forward(self._policy.prepare(batch))
                if not isinstance(losses, dict) or getattr(losses.get("loss"), "shape", ()) != (config.batch_size,):
                    raise RoboshardError("A policy's loss() must give {'loss': a tensor with a value for each sample}.")
                if self._data.weigh:
                    losses = losses | {"loss": losses["loss"] * self._data.weigh(batch)}
                (losses["loss"].mean() / config.grad_accumulation).backward()  # type: ignore[no-untyped-call]
            names = {key: batch[key] for key in ("dataset_name", "episode_index", "frame_index")}
            parts.append((names, {name: value.detach() for name, value in losses.items()}))
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, config.grad_clip or math.inf, foreach=True)
        means = {name: torch.cat([part[name] for _, part in parts]).float().mean() for name in losses}
        means["grad_norm"] = norm
        *sums, stop = world.total(torch.stack([*means.values(), norm.new_full((), should_stop())]))
        figures = {name: total / world.size for name, total in zip(means, sums, strict=True)}
        if not math.isfinite(figures["loss"] + figures["grad_norm"]):
            raise self._diverged(parts, "gradient" if math.isfinite(figures["loss"]) else "loss")
        self.step += 1
        self._optimizer.param_groups[0]["lr"] = learning_rate(config, self.step)
        self._optimizer.step()
        for name, value in figures.items():
            window.figures[name] = window.figures.get(name, 0.0) + value
        window.steps += 1
        window.samples += config.batch_size * config.grad_accumulation * world.size
        window.seconds += time.perf_counter() - start
        return bool(stop)

    def _diverged(self, parts: list[tuple[Batch, dict[str, Tensor]]], what: str) -> DivergedError:
        samples: list[Any] = [
            (f"{name} episode {episode} frame {frame}", loss)
            for names, losses in parts
            for name, episode, frame, loss in zip(*names.values(), losses["loss"].tolist(), strict=True)
        ]
        if self._world.size > 1:
            everyone: list[Any] = [None] * self._world.size
            torch.distributed.all_gather_object(everyone, samples)
            samples = [sample for part in everyone for sample in part]
        named = [name for name, loss in samples if what == "gradient" or not math.isfinite(loss)]
        listed = "; ".join(named[:32]) + (f"; and {len(named) - 32} more" if len(named) > 32 else "")
        found = f"The {what} is not finite at step {self.step + 1}, on {len(named)} of {len(samples)} samples: {listed}"
        return DivergedError(f"{found}. No weight was changed. Look at those samples, or resume with a lower --lr.")

    def _close_window(self) -> dict[str, float]:
        window, self._window = self._window, _Window()
        waited, seconds = self._world.total(torch.tensor([window.waited, window.seconds]))
        return {name: total / window.steps for name, total in window.figures.items()} | {
            "lr": learning_rate(self.config, self.step),
            "samples_per_s": window.samples * self._world.size / seconds,
            "data_wait": waited / seconds,
        }

    def _save(self) -> None:
        data, folder = self._data, self._plan.run.checkpoint(self.step)
        record = {
            "spec": asdict(self._policy.spec),
            "step": self.step,
            "refs": self._plan.refs,
            "datasets": data.names,
            "loader": data.loader.state_dict(),
        }
        record |= {"random": {"seed": self.config.seed, "samples": data.seen}, "window": asdict(self._window)}
        checkpoints.save(folder, self._policy, self._optimizer, data.preprocessors, record)


def run_plan(plan: Plan, device: torch.device | None = None) -> Trained:
    """Train, as one of the ranks if there are several. Rank 0 alone writes."""
    run, metrics = plan.run, None
    with contextlib.ExitStack() as stack:
        should_stop = stack.enter_context(stop_requests(run))
        world = stack.enter_context(join(plan.config.gpus, device))
        trainer = _Trainer(plan, world, stack.enter_context(contextlib.closing(Data(plan, world))))
        with contextlib.ExitStack() as writing:
            if world.rank == 0:
                record = {"refs": plan.refs, "settings": asdict(trainer.config)}
                metrics = writing.enter_context(session(plan, record, lambda: trainer.step, plan.config.steps))
            world.wait()
            trainer.run(metrics, should_stop)
        world.wait()
    return Trained(run.folder, trainer.step, trainer.step == plan.config.steps)
