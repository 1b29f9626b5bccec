"""The loop of imitation training. It takes optimizer steps, and between them logs, validates and saves checkpoints.

`fit` and `roboshard train` both make a plan (`plan.py`) and pass it to `run_plan`. With several GPUs, every rank runs
this same code, and only rank 0 writes to the run's folder. The optimizer step itself is in `learner.py`.
"""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import asdict, replace

import torch

from roboshard.train.loop.config import TrainConfig
from roboshard.train.loop.data import DataError, TrainingData
from roboshard.train.loop.initialization import new_policy
from roboshard.train.loop.learner import Learner, MetricSums
from roboshard.train.loop.plan import TrainingPlan
from roboshard.train.loop.validation import validate
from roboshard.train.loop.world import World, join_world
from roboshard.train.policies.base import Policy
from roboshard.train.policies.text import InstructionEncoder
from roboshard.train.runs import checkpoints
from roboshard.train.runs.metrics import MetricsWriter
from roboshard.train.runs.records import RunRecord
from roboshard.train.runs.session import Trained, session
from roboshard.train.runs.stopping import stop_requests

_MAX_DEFAULT_WARMUP_STEPS = 1000
_DATA_STATES_KEPT = 3

_log = logging.getLogger("roboshard")


def run_plan(plan: TrainingPlan, device: torch.device | None = None) -> Trained:
    """Train in this process, which is one of the ranks if there are several.

    Args:
        plan: The result of `make_plan`.
        device: The device to train on, if the launcher has chosen one. By default `--gpus` decides.

    Returns:
        The run's folder, the step that was reached, and whether that is the last one.
    """
    total_steps = plan.config.steps
    with (
        stop_requests(plan.run) as asked_to_stop,
        join_world(plan.config.gpus, device) as world,
        contextlib.closing(TrainingData(plan, world)) as data,
    ):
        trainer = Trainer(plan, world, data)
        learner = trainer.learner
        with contextlib.ExitStack() as stack:
            writer = None
            if world.rank == 0:
                record = RunRecord(list(plan.refs), asdict(trainer.config))
                writer = stack.enter_context(session(plan, record, lambda: learner.step, total_steps))
            world.barrier()  # No rank starts before rank 0 has locked the folder and cleared any old stop request.
            trainer.run(writer, asked_to_stop)
        world.barrier()  # No rank exits before rank 0 has written the last checkpoint and the status.
    return Trained(plan.run.folder, learner.step, finished=learner.step == total_steps)


class Trainer:
    """One rank's training loop. Making it builds the policy and the optimizer, or loads them from a checkpoint.

    Args:
        plan: The settings, the run's folder, and any checkpoint to resume from.
        world: This process's rank and device.
        data: This rank's loaders. After a resume they are moved to the checkpoint's position.

    Attributes:
        policy: The model, on this rank's device.
        config: The plan's settings, with the learning rate and the warm-up filled in.
        learner: Takes the optimizer steps, and counts them.
    """

    def __init__(self, plan: TrainingPlan, world: World, data: TrainingData) -> None:
        self._plan = plan
        self._world = world
        self._data = data

        checkpoint = checkpoints.Checkpoint(plan.checkpoint) if plan.checkpoint else None
        self.policy = checkpoint.policy(use_ema=False) if checkpoint else new_policy(plan.config, data, world)
        self._prepare_policy()
        self.config = _with_schedule_defaults(plan.config, self.policy)
        self.learner = Learner(self.policy, self.config, world, plan.step, data.loss_weights)
        if checkpoint:
            self._restore(checkpoint)
        # The data's position after each of the last few steps. The learner queues steps on the device, and can notice
        # a failure a step or two late. It has then skipped those updates, and sets its `step` back to the last good
        # one. The checkpoint that is saved needs the position of that step.
        self._data_states = {plan.step: data.state()}

    def _prepare_policy(self) -> None:
        """Move the policy to the device, with channels-last convolutions, and let it encode the instructions."""
        self.policy.to(self._world.device)
        for weight in self.policy.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=torch.channels_last)
        for module in self.policy.modules():
            if isinstance(module, InstructionEncoder):
                module.precompute(self._data.instructions(), same_length=self._plan.config.compile)

    def _restore(self, checkpoint: checkpoints.Checkpoint) -> None:
        """Load everything but the policy's weights, so that the run continues exactly as if it had not stopped."""
        record = checkpoint.record
        checkpoint.restore(self.policy, self.learner.optimizer)  # the optimizer's state is saved by weight name
        self._data.loader.load_state_dict(record.loader)
        self._data.samples_seen = record.random["samples"]  # each sample's noise is seeded by this count
        self.learner.sums = MetricSums(**record.window)  # the sums since the last line of metrics
        if self.learner.ema:
            self.learner.ema.load(checkpoint.ema_weights())

    def run(self, writer: MetricsWriter | None, asked_to_stop: Callable[[], bool]) -> None:
        """Train up to the last step, or until any rank is asked to stop.

        Args:
            writer: The run's metrics writer on rank 0, and None on the others, which log and save nothing.
            asked_to_stop: Returns whether this rank has had a stop request. It is called at each step.

        Raises:
            DataError: If a batch cannot be loaded. The last good step is saved first.
            DivergedError: If a loss or a gradient is not finite.
        """
        if writer:
            self._log_start()
        try:
            self._train(writer, asked_to_stop)
        except DataError as error:
            if not self._save_after_data_error(writer):
                raise DataError(str(error)) from None
            remedy = (
                f"Step {self.learner.step} was saved first, and `--resume {self._plan.run.folder}` goes on from it."
            )
            raise DataError(f"{error}\n{remedy}") from None

    def _train(self, writer: MetricsWriter | None, asked_to_stop: Callable[[], bool]) -> None:
        config = self.config
        learner = self.learner
        has_validation = self._data.validation_loader is not None
        batches = self._data.batches()
        while learner.step < config.steps and not learner.stopping:
            learner.take_step(batches, asked_to_stop)
            step = learner.step
            self._data_states[step] = self._data.state()
            self._data_states.pop(step - _DATA_STATES_KEPT, None)

            is_last_step = step == config.steps
            should_validate = has_validation and (is_last_step or step % config.eval_freq == 0)
            if is_last_step or should_validate or step % config.log_freq == 0:
                self._log_metrics(writer, should_validate)

            if is_last_step or learner.stopping or step % config.save_freq == 0:
                learner.synchronize()  # Every rank does this, so that all learn of a stop or a failure at one step.
                self._save(writer)
            elif should_validate and config.keep_last and writer and self._has_best_validation():
                # --keep-last spares the best checkpoint and deletes the one before it, so this takes no extra disk.
                self._save(writer)

    def _log_start(self) -> None:
        million_weights = sum(weight.numel() for weight in self.learner.parameters) / 1e6
        devices = f"{self._world.size} x {self._world.device.type}"
        _log.info(
            "%s: %.2f M weights on %s, from step %d", self.config.job_name, million_weights, devices, self._plan.step
        )
        if self.config.eval_freq and not self._data.validation_loader:
            _log.warning("No episode is held out, so there is no validation. `roboshard build --val-ratio` does that.")

    def _log_metrics(self, writer: MetricsWriter | None, should_validate: bool) -> None:
        """Write one line of metrics. Every rank must call this, since the metrics are reduced over all of them."""
        learner = self.learner
        metrics = learner.collect_metrics()
        try:
            if should_validate:
                with learner.ema.applied() if learner.ema else contextlib.nullcontext():
                    metrics |= validate(self.policy, self._data, self._world)
        finally:  # The training metrics are written even if the validation fails.
            if writer:
                writer.add(learner.step, metrics)

    def _has_best_validation(self) -> bool:
        """Whether the current step validated at least as well as every saved checkpoint."""
        run = self._plan.run
        return run.best_step([*run.steps(), self.learner.step]) == self.learner.step

    def _save_after_data_error(self, writer: MetricsWriter | None) -> bool:
        """Save the last good step. Returns False if no step was taken, or checkpoints are turned off."""
        self.learner.synchronize()
        if self.learner.step == self._plan.step or not self.config.save_checkpoint:
            return False
        self._save(writer)
        self._world.barrier()  # If another rank exited now, the launcher would end rank 0 while it is saving.
        return True

    def _save(self, writer: MetricsWriter | None) -> None:
        """On rank 0, save a checkpoint of the current step unless it has one, and then apply --keep-last."""
        run = self._plan.run
        data = self._data
        learner = self.learner
        if not writer or not self.config.save_checkpoint or learner.step in run.steps():
            return
        writer.flush()
        data_state = self._data_states[learner.step]
        record = checkpoints.CheckpointRecord(
            step=learner.step,
            refs=list(self._plan.refs),
            datasets=data.names,
            spec=self.policy.spec,
            strides=data.strides,
            action_kinds=data.action_kinds,
            loader=data_state.loader,
            random={"seed": self.config.seed, "samples": data_state.samples_seen},
            window=asdict(learner.sums),
        )
        folder = run.checkpoint(learner.step)
        ema_weights = learner.ema.weights if learner.ema else None
        checkpoints.save(folder, self.policy, learner.optimizer, data.preprocessors, record, ema_weights)
        if self.config.keep_last:
            run.delete_old_checkpoints(self.config.keep_last)


def _with_schedule_defaults(config: TrainConfig, policy: Policy) -> TrainConfig:
    """Fill in the learning rate and the warm-up where they are not set."""
    if config.lr is None:
        config = replace(config, lr=policy.learning_rates[config.size])
    if config.warmup_steps is None:
        config = replace(config, warmup_steps=min(_MAX_DEFAULT_WARMUP_STEPS, config.steps // 20))
    return config
