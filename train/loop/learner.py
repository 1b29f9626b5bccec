"""One optimizer step after another, without ever leaving the GPU idle to look at a result.

Python queues a step, and only then reads the figures of the step before. So the check for a loss that is not finite is
made on the device, where it turns that update and every later one into nothing. A rank whose data has failed does the
same: it goes through the step on its last batch, so that the others do not wait for it.
"""

import contextlib
import inspect
import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from roboshard.errors import RoboshardError
from roboshard.loaders.sampling.permutation import derive_key
from roboshard.train.loop.average import Average
from roboshard.train.loop.config import TrainConfig
from roboshard.train.loop.data import DataError
from roboshard.train.loop.timeline import Mark
from roboshard.train.loop.world import World
from roboshard.train.policies import BUILT_IN
from roboshard.train.policies.base import Batch, Losses, Policy

_NAMES_A_SAMPLE = ("dataset_name", "episode_index", "frame_index")
_MOST_NAMED = 32  # samples in an error


class DivergedError(RoboshardError):
    """A loss or a gradient is not finite."""


@dataclass
class Window:
    """Sums since the last line of metrics. Checkpoints keep them, so that a resumed run writes the same line."""

    figures: dict[str, float] = field(default_factory=dict)
    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0


@dataclass(frozen=True)
class _Pass:
    """A batch's forward and backward pass."""

    asked: Mark  # for the batch
    received: Mark
    samples: Batch  # the keys that name them
    losses: Losses


@dataclass(frozen=True)
class _Queued:
    """A step that the device may not have finished."""

    number: int
    passes: list[_Pass]
    names: list[str]  # of its figures
    totals: Tensor  # on the CPU once `done`: all ranks' sums of each figure, of stops and of failures; `diverged`
    done: Mark


def learning_rate(config: TrainConfig, step: int) -> float:
    """For step 1, 2, ...: a line up to the peak, then a cosine down to a hundredth of it, or no change."""
    peak, warmup = config.lr or 0.0, config.warmup_steps or 0
    if step <= warmup or config.lr_schedule == "constant":
        return peak * min(1, step / max(1, warmup))
    return peak * (0.505 + 0.495 * math.cos(math.pi * (step - warmup - 1) / (config.steps - warmup)))


def seed_everything(device: torch.device, *parts: object) -> None:
    key = derive_key(*parts)
    torch.default_generator.manual_seed(key)
    if device.type == "cuda":
        torch.cuda.manual_seed(key)
    np.random.seed(key % 2**32)
    random.seed(key)


def _data_parallel(policy: Policy, built_in: bool) -> DistributedDataParallel:
    """A built-in policy uses every weight at every step, and its buffers never change. A user's may do neither."""
    arguments = inspect.signature(DistributedDataParallel).parameters
    sync_buffers = "forward_sync_buffers" if "forward_sync_buffers" in arguments else "broadcast_buffers"  # torch 2.13
    options: dict[str, Any] = {"find_unused_parameters": not built_in, sync_buffers: not built_in}
    return DistributedDataParallel(policy, gradient_as_bucket_view=True, **options)


class Learner:
    """Trains a policy that is on the world's device.

    Args:
        policy: What to train.
        config: The run's settings, with the learning rate and the warm-up filled in.
        world: This rank, and the others that take each step with it.
        step: How many steps were taken before.
        weigh: Gives a factor (B,) for each sample's loss.
    """

    def __init__(
        self, policy: Policy, config: TrainConfig, world: World, step: int, weigh: Callable[[Batch], Tensor] | None
    ) -> None:
        self._policy = policy
        self._config = config
        self._world = world
        self._weigh = weigh
        self.step = step
        self.window = Window()
        self.stopping = False  # whether a rank was asked to stop; all ranks learn it at the same step
        self.parameters = [weight for weight in policy.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, weight_decay=config.weight_decay, fused=True)
        # A fused optimizer changes nothing while this is 1. It is how GradScaler skips a step without waiting.
        self._diverged = torch.zeros((), device=world.device)
        self.optimizer.found_inf = self._diverged  # type: ignore[attr-defined]
        self.average = Average(policy, config.ema) if config.ema else None
        self._last_batch: Batch | None = None
        self._failure: str | None = None  # of this rank's data
        self._queued: deque[_Queued] = deque()
        self._parallel = _data_parallel(policy, config.policy in BUILT_IN) if world.size > 1 else None
        self._forward: Callable[[Batch], Losses] = self._parallel or policy
        if config.compile:
            self._forward = torch.compile(self._forward)

    def take_step(self, batches: Iterator[Batch], asked_to_stop: Callable[[], bool]) -> None:
        """Queue one update of the weights.

        Raises DivergedError if the one before was not finite, or DataError if a rank had no batch for it or for this
        one. `step` is then the last that changed the weights.
        """
        config, start = self._config, time.perf_counter()
        # Dropout and a user's own draws start anew at each step, so the step number is all of their state.
        seed_everything(self._world.device, config.seed, self.step, self._world.rank)
        self.optimizer.zero_grad()
        passes = [self._pass(batches, last=not left) for left in reversed(range(config.grad_accumulation))]
        self.step += 1
        stop = asked_to_stop()
        self._queued.append(self._update(passes, stop))
        if len(self._queued) > 1:
            self._read(self._queued.popleft())
        self.stopping |= stop and self._world.size == 1  # with no other rank to tell, it need not wait a step
        self.window.seconds += time.perf_counter() - start

    def finish(self) -> None:
        """Wait for the device, so that the window has every step. Raises DivergedError if one was not finite."""
        start = time.perf_counter()
        while self._queued:
            self._read(self._queued.popleft())
        self.window.seconds += time.perf_counter() - start

    def close_window(self) -> dict[str, float]:
        """The line of metrics for the steps since the last one."""
        self.finish()
        window, self.window = self.window, Window()
        waited, seconds = self._world.total(torch.tensor([window.waited, window.seconds]))
        return {name: total / window.steps for name, total in window.figures.items()} | {
            "lr": learning_rate(self._config, self.step),
            "samples_per_s": window.samples * self._world.size / seconds,
            "data_wait": waited / seconds,
        }

    def _next(self, batches: Iterator[Batch]) -> Batch:
        if self._world.size == 1:
            return next(batches)
        try:
            self._last_batch = self._last_batch if self._failure else next(batches)
        except DataError as error:
            if self._last_batch is None:
                raise RoboshardError(str(error)) from None  # with nothing to save
            self._failure = str(error)
        assert self._last_batch
        return self._last_batch

    def _pass(self, batches: Iterator[Batch], last: bool) -> _Pass:
        """Add a batch's gradients. The ranks exchange theirs after a step's last batch."""
        config, device = self._config, self._world.device
        asked = Mark(device)
        batch = self._next(batches)
        received = Mark(device)
        with self._parallel.no_sync() if self._parallel and not last else contextlib.nullcontext():
            with self._world.autocast():
                losses = self._forward(self._policy.prepare(batch))
            if not isinstance(losses, dict) or getattr(losses.get("loss"), "shape", ()) != (config.batch_size,):
                raise RoboshardError("A policy's loss() must give {'loss': a tensor with a value for each sample}.")
            if self._weigh:
                losses = losses | {"loss": losses["loss"] * self._weigh(batch)}
            (losses["loss"].mean() / config.grad_accumulation).backward()  # type: ignore[no-untyped-call]
        kept = {name: value.detach() for name, value in losses.items()}
        return _Pass(asked, received, {key: batch[key] for key in _NAMES_A_SAMPLE}, kept)

    def _update(self, passes: list[_Pass], stop: bool) -> _Queued:
        norm = nn.utils.clip_grad_norm_(self.parameters, self._config.grad_clip or math.inf, foreach=True)
        figures = {name: torch.cat([each.losses[name] for each in passes]).float().mean() for name in passes[0].losses}
        figures["grad_norm"] = norm
        names = list(figures)
        flags = (norm.new_full((), stop), norm.new_full((), self._failure is not None))
        totals = self._world.add_up(torch.stack([*figures.values(), *flags]))
        is_finite = (totals[names.index("loss")] + totals[names.index("grad_norm")]).isfinite()
        self._diverged.masked_fill_(~is_finite | (totals[-1] > 0), 1)
        self.optimizer.param_groups[0]["lr"] = learning_rate(self._config, self.step)
        self.optimizer.step()
        if self.average:
            self.average.update(self.step, self._diverged)
        on_cpu = torch.cat([totals, self._diverged[None]]).to("cpu", non_blocking=True)
        return _Queued(self.step, passes, names, on_cpu, Mark(self._world.device))

    def _read(self, step: _Queued) -> None:
        config, window = self._config, self.window
        step.done.wait()
        *totals, stops, failures, diverged = step.totals.tolist()
        figures = {name: total / self._world.size for name, total in zip(step.names, totals, strict=True)}
        if diverged:
            self.step = step.number - 1
            self._queued.clear()
            if failures:
                raise DataError(self._world.first(self._failure))
            raise self._explain(step, "gradient" if math.isfinite(figures["loss"]) else "loss")
        self.stopping |= stops > 0
        for name, value in figures.items():
            window.figures[name] = window.figures.get(name, 0.0) + value
        window.steps += 1
        window.samples += config.batch_size * config.grad_accumulation * self._world.size
        window.waited += sum(each.received.seconds_since(each.asked) for each in step.passes)

    def _explain(self, step: _Queued, what: str) -> DivergedError:
        samples: list[Any] = [
            (f"{name} episode {episode} frame {frame}", loss)
            for each in step.passes
            for name, episode, frame, loss in zip(*each.samples.values(), each.losses["loss"].tolist(), strict=True)
        ]
        if self._world.size > 1:
            everyone: list[Any] = [None] * self._world.size
            torch.distributed.all_gather_object(everyone, samples)
            samples = [sample for part in everyone for sample in part]
        named = [name for name, loss in samples if what == "gradient" or not math.isfinite(loss)]
        listed = "; ".join(named[:_MOST_NAMED])
        if len(named) > _MOST_NAMED:
            listed += f"; and {len(named) - _MOST_NAMED} more"
        found = f"The {what} is not finite at step {step.number}, on {len(named)} of {len(samples)} samples: {listed}"
        return DivergedError(f"{found}. No weight was changed. Look at those samples, or resume with a lower --lr.")
