"""The optimizer step of imitation training, which the loop in `trainer.py` calls. It never leaves the GPU idle.

Reading a loss would make Python wait for the GPU. So each step is only queued, and its results are read after the next
step has been queued too. The check for a loss that is not finite therefore runs on the device: it sets a flag that
makes the optimizer skip that update and every later one, until Python reads the flag and raises.

If one rank's data fails, that rank repeats its last batch, so that the others do not hang in the gradient exchange.
It reports the failure in the same step, which sets the same flag on every rank.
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
from roboshard.train.loop.config import TrainConfig
from roboshard.train.loop.data import DataError
from roboshard.train.loop.device_event import DeviceEvent
from roboshard.train.loop.ema import MovingAverage
from roboshard.train.loop.world import World
from roboshard.train.policies import BUILT_IN
from roboshard.train.policies.base import Batch, Losses, Policy

_SAMPLE_ID_KEYS = ("dataset_name", "episode_index", "frame_index")
_MAX_SAMPLES_IN_ERROR = 32


class DivergedError(RoboshardError):
    """A loss or a gradient is not finite."""


@dataclass
class MetricSums:
    """Sums over the steps since the last line of metrics.

    A checkpoint stores them under these field names, so that a resumed run writes the same line.
    """

    figures: dict[str, float] = field(default_factory=dict)  # the loss, the policy's other metrics, and "grad_norm"
    steps: int = 0
    samples: int = 0  # on all ranks together
    seconds: float = 0.0  # spent in training steps, and not in validating or saving
    waited: float = 0.0  # the seconds for which the device was waiting for a batch


@dataclass(frozen=True)
class _MicroBatch:
    """What is kept of one forward and backward pass. A step has `grad_accumulation` of them."""

    requested: DeviceEvent  # just before the loader was asked for the batch
    received: DeviceEvent  # just after it gave the batch
    sample_ids: Batch  # the batch's `_SAMPLE_ID_KEYS`, with which an error names the samples
    losses: Losses


@dataclass(frozen=True)
class _QueuedStep:
    """An optimizer step that the device may not have finished."""

    number: int
    micro_batches: list[_MicroBatch]
    metric_names: list[str]
    # A CPU tensor that is valid only after `done`. It has each metric's sum over the ranks, then the number of ranks
    # that were asked to stop, the number whose data has failed, and 1 if the update was skipped.
    results: Tensor
    done: DeviceEvent


def learning_rate(config: TrainConfig, step: int) -> float:
    """The rate for a step, counted from 1: a linear warm-up to `config.lr`, and then a constant or a cosine decay."""
    peak = config.lr or 0.0
    warmup_steps = config.warmup_steps or 0
    if step <= warmup_steps or config.lr_schedule == "constant":
        return peak * min(1, step / max(1, warmup_steps))
    angle = math.pi * (step - warmup_steps - 1) / (config.steps - warmup_steps)
    return peak * (0.505 + 0.495 * math.cos(angle))  # The factor falls from 1 to 0.01.


def seed_everything(device: torch.device, *parts: object) -> None:
    """Seed the global generators of torch, NumPy and Python with a hash of `parts`."""
    seed = derive_key(*parts)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def _wrap_in_ddp(policy: Policy, is_built_in: bool) -> DistributedDataParallel:
    """A user's policy may leave weights unused or change its buffers. A built-in one does not, and skips that work."""
    ddp_arguments = inspect.signature(DistributedDataParallel).parameters
    # Torch 2.13 renamed this argument.
    sync_buffers = "forward_sync_buffers" if "forward_sync_buffers" in ddp_arguments else "broadcast_buffers"
    options: dict[str, Any] = {"find_unused_parameters": not is_built_in, sync_buffers: not is_built_in}
    return DistributedDataParallel(policy, gradient_as_bucket_view=True, **options)


class Learner:
    """Takes optimizer steps on a policy, in lockstep with the other ranks, and sums the metrics of those steps.

    Args:
        policy: The model to train, which is already on `world.device`.
        config: The run's settings, with the learning rate and the warm-up filled in.
        world: This process's rank and device.
        step: The number of steps that were taken before, which is 0 unless the run is resumed.
        loss_weights: If set, it returns a factor (B,) for the loss of each sample in a batch.

    Attributes:
        step: The number of steps so far, including one that is only queued.
        sums: The metrics of the finished steps since the last `collect_metrics`.
        stopping: Whether any rank was asked to stop. It becomes true at the same step on all ranks.
        parameters: The weights that are trained.
        optimizer: Their AdamW optimizer.
        ema: Their moving average, or None without `--ema`.
    """

    def __init__(
        self,
        policy: Policy,
        config: TrainConfig,
        world: World,
        step: int,
        loss_weights: Callable[[Batch], Tensor] | None,
    ) -> None:
        self._policy = policy
        self._config = config
        self._world = world
        self._loss_weights = loss_weights
        self.step = step
        self.sums = MetricSums()
        self.stopping = False

        self.parameters = [weight for weight in policy.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, weight_decay=config.weight_decay, fused=True)
        # A fused optimizer changes nothing while its `found_inf` is 1. GradScaler skips steps in the same way.
        self._skip_updates = torch.zeros((), device=world.device)
        self.optimizer.found_inf = self._skip_updates  # type: ignore[attr-defined]
        self.ema = MovingAverage(policy, config.ema) if config.ema else None

        self._last_batch: Batch | None = None
        self._data_failure: str | None = None  # the error's message, once this rank's data has failed
        self._queued_steps: deque[_QueuedStep] = deque()
        self._ddp = _wrap_in_ddp(policy, config.policy in BUILT_IN) if world.size > 1 else None
        self._forward: Callable[[Batch], Losses] = self._ddp or policy
        if config.compile:
            self._forward = torch.compile(self._forward)

    def take_step(self, batches: Iterator[Batch], asked_to_stop: Callable[[], bool]) -> None:
        """Queue one update of the weights, and read the results of the previous one.

        After either error below, `step` is the last step that changed the weights.

        Args:
            batches: The source of the step's `grad_accumulation` batches.
            asked_to_stop: Returns whether this rank has had a stop request.

        Raises:
            DivergedError: If the previous step's loss or gradient was not finite.
            DataError: If a batch could not be loaded. With several ranks, it is raised one step later, on all of them.
        """
        config = self._config
        start = time.perf_counter()
        # Reseeding at every step means that a checkpoint needs no generator state for dropout or a user's own draws.
        seed_everything(self._world.device, config.seed, self.step, self._world.rank)
        self.optimizer.zero_grad()
        micro_batches = []
        for index in range(config.grad_accumulation):
            is_last = index == config.grad_accumulation - 1
            micro_batches.append(self._forward_and_backward(batches, sync_gradients=is_last))
        self.step += 1

        stop_requested = asked_to_stop()
        self._queued_steps.append(self._queue_update(micro_batches, stop_requested))
        if len(self._queued_steps) > 1:
            self._read_results(self._queued_steps.popleft())
        if stop_requested and self._world.size == 1:  # No other rank has to learn of it, so it takes effect at once.
            self.stopping = True
        self.sums.seconds += time.perf_counter() - start

    def synchronize(self) -> None:
        """Wait for the device, and read the results of every queued step. It raises the errors of `take_step`."""
        start = time.perf_counter()
        while self._queued_steps:
            self._read_results(self._queued_steps.popleft())
        self.sums.seconds += time.perf_counter() - start

    def collect_metrics(self) -> dict[str, float]:
        """Return the mean metrics of the steps since the last call, and reset the sums. Every rank must call it."""
        self.synchronize()
        sums = self.sums
        self.sums = MetricSums()
        total_waited, total_seconds = self._world.sum_to_list(torch.tensor([sums.waited, sums.seconds]))
        metrics = {name: total / sums.steps for name, total in sums.figures.items()}
        metrics["lr"] = learning_rate(self._config, self.step)
        metrics["samples_per_s"] = sums.samples * self._world.size / total_seconds  # by the ranks' mean time
        metrics["data_wait"] = total_waited / total_seconds
        return metrics

    def _next_batch(self, batches: Iterator[Batch]) -> Batch:
        """The next batch. If this is one of several ranks and its data has failed, it is the last good batch again."""
        if self._world.size == 1:
            return next(batches)
        if not self._data_failure:
            try:
                self._last_batch = next(batches)
            except DataError as error:
                if self._last_batch is None:  # No step was taken, and a DataError would make the trainer try to save.
                    raise RoboshardError(str(error)) from None
                self._data_failure = str(error)
        assert self._last_batch
        return self._last_batch

    def _forward_and_backward(self, batches: Iterator[Batch], sync_gradients: bool) -> _MicroBatch:
        """Accumulate one batch's gradients. With `sync_gradients`, the ranks then average theirs."""
        config = self._config
        requested = DeviceEvent(self._world.device)
        batch = self._next_batch(batches)
        received = DeviceEvent(self._world.device)

        with self._ddp.no_sync() if self._ddp and not sync_gradients else contextlib.nullcontext():
            with self._world.autocast():
                losses = self._forward(self._policy.prepare(batch))
            if not isinstance(losses, dict) or getattr(losses.get("loss"), "shape", ()) != (config.batch_size,):
                raise RoboshardError("A policy's loss() must give {'loss': a tensor with a value for each sample}.")
            if self._loss_weights:
                losses = losses | {"loss": losses["loss"] * self._loss_weights(batch)}
            loss = losses["loss"].mean() / config.grad_accumulation
            loss.backward()  # type: ignore[no-untyped-call]

        sample_ids = {key: batch[key] for key in _SAMPLE_ID_KEYS}
        detached_losses = {name: value.detach() for name, value in losses.items()}
        return _MicroBatch(requested, received, sample_ids, detached_losses)

    def _queue_update(self, micro_batches: list[_MicroBatch], stop_requested: bool) -> _QueuedStep:
        """Queue the gradient clipping, the optimizer step and the copy of the results. Nothing here waits for a GPU."""
        grad_norm = nn.utils.clip_grad_norm_(self.parameters, self._config.grad_clip or math.inf, foreach=True)
        metrics = {}
        for name in micro_batches[0].losses:
            metrics[name] = torch.cat([micro_batch.losses[name] for micro_batch in micro_batches]).float().mean()
        metrics["grad_norm"] = grad_norm
        metric_names = list(metrics)

        # One all-reduce carries the metrics and both flags.
        stop_flag = grad_norm.new_full((), stop_requested)
        failure_flag = grad_norm.new_full((), self._data_failure is not None)
        totals = self._world.sum_in_place(torch.stack([*metrics.values(), stop_flag, failure_flag]))
        is_finite = (totals[metric_names.index("loss")] + totals[metric_names.index("grad_norm")]).isfinite()
        any_data_failed = totals[-1] > 0
        self._skip_updates.masked_fill_(~is_finite | any_data_failed, 1)

        self.optimizer.param_groups[0]["lr"] = learning_rate(self._config, self.step)
        self.optimizer.step()
        if self.ema:
            self.ema.update(self.step, self._skip_updates)
        results = torch.cat([totals, self._skip_updates[None]]).to("cpu", non_blocking=True)
        return _QueuedStep(self.step, micro_batches, metric_names, results, done=DeviceEvent(self._world.device))

    def _read_results(self, step: _QueuedStep) -> None:
        """Wait for a queued step, and add its metrics to the sums. If its update was skipped, raise the cause."""
        step.done.wait()
        *totals, stopping_ranks, failed_ranks, was_skipped = step.results.tolist()
        metrics = {name: total / self._world.size for name, total in zip(step.metric_names, totals, strict=True)}
        if was_skipped:
            self.step = step.number - 1
            self._queued_steps.clear()
            if failed_ranks:
                raise DataError(self._world.first_message(self._data_failure))
            raise self._diverged_error(step, loss_is_finite=math.isfinite(metrics["loss"]))
        if stopping_ranks > 0:
            self.stopping = True

        sums = self.sums
        for name, value in metrics.items():
            sums.figures[name] = sums.figures.get(name, 0.0) + value
        sums.steps += 1
        sums.samples += self._config.batch_size * self._config.grad_accumulation * self._world.size
        sums.waited += sum(batch.received.seconds_since(batch.requested) for batch in step.micro_batches)

    def _diverged_error(self, step: _QueuedStep, loss_is_finite: bool) -> DivergedError:
        """An error that names the samples whose loss is not finite, or all samples if only the gradient is not."""
        samples = []
        for rank_samples in self._world.gather(_sample_losses(step)):
            samples += rank_samples
        suspects = [label for label, loss in samples if loss_is_finite or not math.isfinite(loss)]
        listed = "; ".join(suspects[:_MAX_SAMPLES_IN_ERROR])
        if len(suspects) > _MAX_SAMPLES_IN_ERROR:
            listed += f"; and {len(suspects) - _MAX_SAMPLES_IN_ERROR} more"
        quantity = "gradient" if loss_is_finite else "loss"
        return DivergedError(
            f"The {quantity} is not finite at step {step.number}, on {len(suspects)} of {len(samples)} samples: "
            f"{listed}. No weight was changed. Look at those samples, or resume with a lower --lr."
        )


def _sample_losses(step: _QueuedStep) -> list[tuple[str, float]]:
    """A label and the loss for each of this rank's samples in a step."""
    samples = []
    for micro_batch in step.micro_batches:
        losses = micro_batch.losses["loss"].tolist()
        for dataset, episode, frame, loss in zip(*micro_batch.sample_ids.values(), losses, strict=True):
            samples.append((f"{dataset} episode {episode} frame {frame}", loss))
    return samples
