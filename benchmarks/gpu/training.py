"""Both policies, with and without --compile: that they learn and resume, and what the loader adds to a step."""

import contextlib
import gc
import logging
import multiprocessing
import shutil
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import product, repeat

import numpy as np
import torch
from safetensors.torch import load_file

from benchmarks.gpu import synthetic
from benchmarks.measure import Result, in_turns
from roboshard.loaders import ShardLoader
from roboshard.machine import cores
from roboshard.train import fit, load_policy
from roboshard.train.loop.data import TrainingData
from roboshard.train.loop.learner import DivergedError
from roboshard.train.loop.plan import make_plan
from roboshard.train.loop.trainer import Trainer
from roboshard.train.loop.world import join_world
from roboshard.train.runs.folder import Run
from roboshard.train.runs.records import read_metrics

_RESUMED = 2  # steps. CUDA adds up in no fixed order, so over many more any two runs drift apart.
_GPU_BYTES_A_CASE = 12e9


@dataclass(frozen=True)
class Case:
    policy: str
    compile: bool
    batch_size: int
    augment: bool = False
    codec: str = "raw"

    def __str__(self):
        extras = ["--compile"] * self.compile + ["--augment"] * self.augment + ["JPEG"] * (self.codec == "jpeg")
        return ", ".join([self.policy, f"batch {self.batch_size}", *extras])

    def options(self, bench):
        """The trainer's defaults, but for weights that it would download."""
        return {
            "refs": bench.store(self.codec),
            "output": bench.folder / "runs" / str(self),
            "policy": self.policy,
            "size": bench.scale.policy_size,
            "backbone_weights": "none",
            "text_encoder": bench.folder / "t5" if self.policy == "flow" else "words",
            "batch_size": self.batch_size,
            "compile": self.compile,
            "augment": self.augment,
            "lr": bench.scale.learning_rate,
            "lr_schedule": "constant",
        }


def _cases(bench):
    if not (bench.folder / "t5").exists():
        synthetic.save_text_encoder(bench.folder / "t5", bench.scale.policy_size)
    combinations = product((True, False), ("act", "flow"), bench.scale.batch_sizes)
    return [Case(policy, compiled, size) for compiled, policy, size in combinations]


def _weights(run, step):
    tensors = load_file(Run(run).checkpoint(step) / "model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def _action_difference(bench, run):
    """Between the saved policy's chunks on the device and on the CPU, as a share of the recorded actions' scale."""
    with ShardLoader(bench.store(), 1, framework="numpy", num_workers=1) as loader:
        batch = next(iter(loader))
        images = dict(zip(loader.cameras, batch["image"][0].transpose(0, 2, 3, 1), strict=True))
        scale = loader.preprocessor().action.vector("scale")
    observation = {"images": images, "state": batch["raw_state"][0], "instruction": batch["instruction"][0]}
    there, here = (load_policy(run, device=device).chunk(observation) for device in (bench.device, "cpu"))
    return float(np.abs(there - here).mean() / scale.mean())


def _learn_and_resume(bench, case):
    logging.getLogger("roboshard").setLevel(logging.ERROR)
    _forget_earlier_cases()
    last = bench.scale.learning_steps
    saved = last - _RESUMED
    run = fit(**case.options(bench), steps=last, save_freq=saved, log_freq=last // 10, eval_samples=64).run
    branch = fit(resume=f"{run}@{saved}", output=run / "branch").run

    figure = "l1" if case.policy == "act" else "loss"  # ACT's KL term falls whether or not it learns the actions
    first, *_, final = (row[figure] for row in read_metrics(Run(run).metrics))
    whole = _weights(run, last)
    drift = (_weights(branch, last) - whole).norm() / (whole - _weights(run, saved)).norm()
    apart = _action_difference(bench, run)
    shutil.rmtree(run)
    return [
        Result(f"{case}: learns", f"{figure} {final:.3f}", f"at first: {first:.3f}", final / first, at_most=0.7),
        Result(f"{case}: resumes", "distance from a run left alone", "the weights' move", drift.item(), at_most=0.1),
        Result(f"{case}: load_policy", "its actions' difference", "on the CPU", 100 * apart, at_most=1, unit="%"),
    ]


def learning(bench):
    """Several cases at a time, since compiling takes long and nothing here is timed. That also fills torch's cache."""
    cases, at_once = _cases(bench), max(1, cores() // 2)
    if bench.on_gpu:
        at_once = min(at_once, max(1, int(torch.cuda.mem_get_info()[0] / _GPU_BYTES_A_CASE)))
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(at_once, spawn, initializer=torch.set_num_threads, initargs=(2,)) as pool:
        results = list(pool.map(_learn_and_resume, repeat(bench), cases))
    for each in results:
        yield from each


def _forget_earlier_cases():
    """Or torch would take a second batch size for a reason to compile for any."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def _trainer(bench, case):
    _forget_earlier_cases()
    plan = make_plan(case.options(bench))
    with join_world(plan.config.gpus) as world, contextlib.closing(TrainingData(plan, world)) as data:
        yield Trainer(plan, world, data), data.batches()


def _turn(learner, batches, steps):
    """The trainer's own line of metrics for so many steps."""
    for _ in range(steps):
        learner.take_step(batches, asked_to_stop=bool)
    return learner.collect_metrics()


def _stalls(learner, batches, steps):
    """How often torch makes Python wait for all that the GPU has queued."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        for _ in range(steps):
            learner.take_step(batches, asked_to_stop=bool)
        torch.cuda.set_sync_debug_mode("default")
    learner.collect_metrics()
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def _changed_by_a_bad_step(learner, batches):
    """How many weights differ after a batch with a NaN, and the sound one that is queued before the NaN is noticed."""
    before = [weight.detach().clone() for weight in learner.parameters]
    bad = next(batches)
    bad["action_chunk"][0, 0, 0] = torch.nan
    with contextlib.suppress(DivergedError):
        learner.take_step(iter([bad]), asked_to_stop=bool)
        _turn(learner, batches, 2)
    return sum(int((weight != was).sum()) for weight, was in zip(learner.parameters, before, strict=True))


def _time(bench, case):
    scale = bench.scale
    with _trainer(bench, case) as (trainer, batches):
        learner, resident = trainer.learner, repeat(next(batches))
        _turn(learner, batches, scale.turn_steps)  # compiles, and lets cuDNN choose its kernels
        torch.cuda.empty_cache()
        waits = []

        def fed():
            line = _turn(learner, batches, scale.turn_steps)
            waits.append(line["data_wait"])
            return line["samples_per_s"]

        ours, limit = in_turns(scale.turns, fed, lambda: _turn(learner, resident, scale.turn_steps)["samples_per_s"])
        # The targets are for loading. On a CPU the workers share the step's cores, and augmenting is the GPU's work.
        judged = bench.on_gpu and not case.augment
        step = f"{1000 * case.batch_size / ours:.1f} ms, {ours:,.0f} samples/s"
        resident_step = f"a batch that is there: {1000 * case.batch_size / limit:.1f} ms"
        yield Result(f"{case}: a step", step, resident_step, limit / ours, at_most=1.02 if judged else None)
        yield Result(f"{case}: data_wait", "", "", 100 * np.mean(waits), at_most=0.5 if judged else None, unit="%")
        if bench.on_gpu:
            yield Result(f"{case}: GPU memory", "reserved", "", torch.cuda.memory_reserved() / 1e9, unit=" GB")
            yield Result(
                f"{case}: waits for the GPU", "in 5 steps", "", _stalls(learner, batches, 5), at_most=0, unit=""
            )
        changed = _changed_by_a_bad_step(learner, batches)
        yield Result(f"{case}: a NaN", "weights that it changed", "", changed, at_most=0, unit="")


def steps(bench):
    largest = bench.scale.batch_sizes[-1]
    cases = [*_cases(bench), Case("act", False, largest, augment=True)]
    if not bench.given:
        cases.append(Case("act", False, largest, codec="jpeg"))
    for case in cases:
        yield from _time(bench, case)
