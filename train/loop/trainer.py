"""The training loop: steps, lines of metrics, validations and checkpoints."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from roboshard.errors import ConfigError
from roboshard.train.loop.config import TrainConfig
from roboshard.train.loop.data import Data, DataError
from roboshard.train.loop.learner import Learner, Window, seed_everything
from roboshard.train.loop.plan import Plan, make_plan
from roboshard.train.loop.validation import validate
from roboshard.train.loop.world import World, join
from roboshard.train.policies import find_policy
from roboshard.train.policies.base import Policy
from roboshard.train.policies.text import Instructions
from roboshard.train.policies.vision import IMAGENET, Backbone
from roboshard.train.runs import checkpoints
from roboshard.train.runs.metrics import Metrics
from roboshard.train.runs.records import RunRecord
from roboshard.train.runs.session import Trained, session
from roboshard.train.runs.stopping import stop_requests

_log = logging.getLogger("roboshard")


def _new_policy(config: TrainConfig, data: Data, world: World) -> Policy:
    kind, spec = find_policy(config.policy), data.spec()
    seed_everything(world.device, config.seed)
    policy = kind(spec)
    backbones = [module for module in policy.modules() if isinstance(module, Backbone)]
    weights = config.backbone_weights or (IMAGENET if config.size == "base" else "none")
    earlier = checkpoints.Checkpoint(Path(config.init)) if config.init else None
    if weights != "none" and not (earlier and earlier.spec.cameras and earlier.spec.size == config.size):
        for backbone in backbones:
            backbone.load_pretrained(weights)
    if earlier:
        _start_from(earlier, policy, world)
        if world.rank == 0 and earlier.preprocessor(0).relative and not data.preprocessors[0].relative:
            _log.warning("The actions of --init were relative, and these are not. --relative makes them so.")
    return policy


def _layers(names: Iterable[str]) -> str:
    """The modules that own these weights, as few as will name them."""
    modules = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
    return ", ".join(modules[:20]) + f" and {len(modules) - 20} more" * (len(modules) > 20)


def _start_from(earlier: checkpoints.Checkpoint, policy: Policy, world: World) -> None:
    """Take every layer that has the same name and shapes. The others stay as they were made."""
    saved, own = earlier.weights(), policy.state_dict()
    unfit = {name for name in own if name not in saved or saved[name].shape != own[name].shape}
    if earlier.spec.text_encoder != policy.spec.text_encoder:
        unfit |= {name for name in own if "instructions." in name}
    new_layers = {name.rpartition(".")[0] for name in unfit} - {""}
    taken = {name: saved[name] for name in own if name not in unfit and name.rpartition(".")[0] not in new_layers}
    if not taken:
        raise ConfigError(f"--init: no weight in {earlier.folder} fits this policy. Is it of another kind or size?")
    policy.load_state_dict(own | taken)
    if world.rank == 0:
        _log.info("Starting from %s.", earlier.folder)
        if anew := [name for name in own if name not in taken]:
            _log.warning("These layers are new or have another shape, and are made anew: %s.", _layers(anew))
        if unused := [name for name in saved if name not in own]:
            _log.warning("These layers of --init are not in this policy: %s.", _layers(unused))


def _make_ready(policy: Policy, config: TrainConfig, data: Data, world: World) -> None:
    policy.to(world.device)
    for weight in policy.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.to(memory_format=torch.channels_last)
    for module in policy.modules():
        if isinstance(module, Instructions):
            module.expect(data.instructions(), same_length=config.compile)


class Trainer:
    """A run's policy and its `learner`, new or as the plan's checkpoint has them."""

    def __init__(self, plan: Plan, world: World, data: Data) -> None:
        self._plan = plan
        self._world = world
        self._data = data
        config = plan.config
        saved = checkpoints.Checkpoint(plan.checkpoint) if plan.checkpoint else None
        self.policy = saved.policy(averaged=False) if saved else _new_policy(config, data, world)
        _make_ready(self.policy, config, data, world)
        self.config = replace(
            config,
            lr=self.policy.learning_rates[config.size] if config.lr is None else config.lr,
            warmup_steps=min(1000, config.steps // 20) if config.warmup_steps is None else config.warmup_steps,
        )
        self.learner = Learner(self.policy, self.config, world, plan.step, data.weigh)
        if saved:
            saved.restore(self.policy, self.learner.optimizer)
            data.loader.load_state_dict(saved.record.loader)
            data.seen = saved.record.random["samples"]
            self.learner.window = Window(**saved.record.window)
            if self.learner.average:
                self.learner.average.load(saved.average())
        # After each of the last few steps, since a failure is noticed late.
        self._data_states = {plan.step: data.state()}

    def run(self, metrics: Metrics | None, asked_to_stop: Callable[[], bool]) -> None:
        """Train to the last step, or until a rank is asked to stop. Only the rank with `metrics` writes."""
        if metrics:
            self._announce()
        try:
            self._train(metrics, asked_to_stop)
        except DataError as error:
            raise DataError(f"{error}{self._rescue(metrics)}") from None

    def _train(self, metrics: Metrics | None, asked_to_stop: Callable[[], bool]) -> None:
        config, learner, batches = self.config, self.learner, self._data.batches()
        while learner.step < config.steps and not learner.stopping:
            learner.take_step(batches, asked_to_stop)
            self._data_states[learner.step] = self._data.state()
            self._data_states.pop(learner.step - 3, None)
            last = learner.step == config.steps
            validates = self._data.validation is not None and (last or learner.step % config.eval_freq == 0)
            if last or validates or learner.step % config.log_freq == 0:
                self._report(metrics, validates)
            if last or learner.stopping or learner.step % config.save_freq == 0:
                learner.finish()  # on every rank, so that all read each step's result at the same point
                self._save(metrics)
            elif validates and config.keep_last and metrics and self._is_best():
                self._save(metrics)

    def _report(self, metrics: Metrics | None, validates: bool) -> None:
        learner = self.learner
        figures = learner.close_window()
        try:
            if validates:
                with learner.average.applied() if learner.average else contextlib.nullcontext():
                    figures |= validate(self.policy, self._data, self._world)
        finally:
            if metrics:
                metrics.add(learner.step, figures)

    def _is_best(self) -> bool:
        run, step = self._plan.run, self.learner.step
        return run.best([*run.steps(), step]) == step

    def _rescue(self, metrics: Metrics | None) -> str:
        """Save after the data has failed, and say so."""
        self.learner.finish()
        step, run = self.learner.step, self._plan.run
        if step == self._plan.step or not self.config.save_checkpoint:
            return ""
        self._save(metrics)
        self._world.wait()  # a rank that ends takes the others with it
        return f"\nStep {step} was saved first, and `--resume {run.folder}` goes on from it."

    def _announce(self) -> None:
        weights = sum(weight.numel() for weight in self.learner.parameters)
        where = f"{self._world.size} x {self._world.device.type}"
        _log.info("%s: %.2f M weights on %s, from step %d", self.config.job_name, weights / 1e6, where, self._plan.step)
        if self.config.eval_freq and not self._data.validation:
            _log.warning("No episode is held out, so there is no validation. `roboshard build --val-ratio` does that.")

    def _save(self, metrics: Metrics | None) -> None:
        data, learner, run = self._data, self.learner, self._plan.run
        if not (metrics and self.config.save_checkpoint) or learner.step in run.steps():
            return
        metrics.flush()
        loader, seen = self._data_states[learner.step]
        record = checkpoints.CheckpointRecord(
            step=learner.step,
            refs=list(self._plan.refs),
            datasets=data.names,
            spec=self.policy.spec,
            strides=data.strides,
            action_kinds=data.action_kinds,
            loader=loader,
            random={"seed": self.config.seed, "samples": seen},
            window=asdict(learner.window),
        )
        average = learner.average.weights if learner.average else None
        checkpoints.save(
            run.checkpoint(learner.step), self.policy, learner.optimizer, data.preprocessors, record, average
        )
        if self.config.keep_last:
            run.prune(self.config.keep_last)


def run_plan(plan: Plan, device: torch.device | None = None) -> Trained:
    """Train, as one of the ranks if there are several. Rank 0 alone writes."""
    run, metrics = plan.run, None
    with contextlib.ExitStack() as stack:
        asked_to_stop = stack.enter_context(stop_requests(run))
        world = stack.enter_context(join(plan.config.gpus, device))
        trainer = Trainer(plan, world, stack.enter_context(contextlib.closing(Data(plan, world))))
        learner = trainer.learner
        with contextlib.ExitStack() as writing:
            if world.rank == 0:
                record = RunRecord(list(plan.refs), asdict(trainer.config))
                metrics = writing.enter_context(session(plan, record, lambda: learner.step, plan.config.steps))
            world.wait()
            trainer.run(metrics, asked_to_stop)
        world.wait()
    return Trained(run.folder, learner.step, learner.step == plan.config.steps)


def fit(refs: Any = None, output: str | os.PathLike[str] | None = None, **options: Any) -> Trained:
    """Train a policy by imitation.

    Args:
        refs: A version, a list of them, or `{ref: weight}`.
        output: The run's folder.
        **options: The flags of `roboshard train`, with underscores: `policy="flow"`, `steps=500`, `resume=RUN`.
    """
    return run_plan(make_plan({"refs": refs, "output": output, **options}))
