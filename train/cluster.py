"""Training on several machines, under Ray Train.

Ray kills a stopped job's driver after 3 s, which is too soon for a checkpoint. So the run belongs to a detached actor,
for which the driver's end is a request to save and stop.
"""

import argparse
import contextlib
import logging
import os
import secrets
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from roboshard import cli
from roboshard.config import settings
from roboshard.errors import ConfigError, RoboshardError
from roboshard.train.commands import conclude, declare_training
from roboshard.train.loop.plan import Plan, make_plan
from roboshard.train.runs.records import Status, read_record
from roboshard.train.runs.stopping import on_stop_signal

_RESTARTS = 10  # after a rank or a node has died. Ray does not count those after an announced preemption


@dataclass(frozen=True)
class _Job:
    plan: Plan
    folder: Path  # its own, within the run's

    @property
    def refusal(self) -> Path:
        """Where a rank leaves an error that another attempt would only meet again."""
        return self.folder / "error.txt"


def _declare(parser: argparse.ArgumentParser) -> None:
    declare_training(parser)
    parser.add_argument("--ranks", metavar="N", help="processes; default: one for each GPU, or else for each machine")


def _work(given: dict[str, Any]) -> None:
    """One rank, in one attempt."""
    import ray.train.torch

    from roboshard.train.loop.trainer import run_plan

    job: _Job = given["job"]
    if not job.folder.exists():
        folder = job.plan.run.folder
        raise ConfigError(f"A Ray node cannot see {folder}. Use a folder that every node mounts at that path.")
    if job.refusal.exists():
        return
    logger = logging.getLogger("roboshard")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        run_plan(job.plan.continued(), ray.train.torch.get_device())
    except RoboshardError as error:
        with contextlib.suppress(OSError):
            job.refusal.write_text(str(error))
        raise


class _Lifeline:
    """An actor of the driver's own, which therefore ends with it."""

    def hold(self) -> None:
        threading.Event().wait()


class _Supervisor:
    def __init__(self) -> None:
        self._has_ended = threading.Event()

    def _stop_after(self, lifeline: Any, job: _Job) -> None:
        import ray

        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(lifeline.hold.remote())
        while not self._has_ended.is_set():  # again and again, since an attempt that starts clears old requests
            with contextlib.suppress(OSError):
                job.plan.run.stop_request.touch()
            time.sleep(0.5)

    def train(self, job: _Job, scaling: Any, lifeline: Any) -> None:
        from ray.train import FailureConfig, RunConfig, TrainingFailedError
        from ray.train.torch import TorchTrainer

        threading.Thread(target=self._stop_after, args=(lifeline, job), daemon=True).start()
        config = RunConfig(
            name=job.folder.name,
            storage_path=str(job.folder.parent),
            failure_config=FailureConfig(max_failures=_RESTARTS),
        )
        try:
            TorchTrainer(_work, train_loop_config={"job": job}, scaling_config=scaling, run_config=config).fit()
        except TrainingFailedError as error:
            causes = getattr(error, "worker_failures", {}).values()
            expected = next((cause for cause in causes if isinstance(cause, RoboshardError)), None)
            remedy = f"`--resume {job.plan.run.folder}` goes on from the last checkpoint."
            raise expected or RoboshardError(f"{error}\n{remedy}") from None
        finally:
            self._has_ended.set()
            threading.Timer(10, os._exit, [0]).start()  # no driver may be left to end this actor


def _scaling(plan: Plan, ranks: str | None) -> Any:
    import ray
    from ray.train import ScalingConfig

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    gpus = 0 if plan.config.gpus == "none" else int(ray.cluster_resources().get("GPU", 0))
    if plan.config.gpus == "all" and not gpus and not ranks:
        raise ConfigError("--gpus is all, and the cluster has no GPU. With --ranks N it is asked for so many.")
    count = settings.integer(1)("--ranks", ranks or gpus or max(1, len(nodes)))
    if gpus or plan.config.gpus == "all":
        return ScalingConfig(num_workers=count, use_gpu=True)
    cpus = min((node["CPU"] for node in nodes), default=1) // -(-count // max(1, len(nodes)))
    return ScalingConfig(num_workers=count, resources_per_worker={"CPU": max(1, cpus)})


def _supervise(job: _Job, scaling: Any) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    remote: Any = ray.remote
    lifeline = remote(_Lifeline).options(num_cpus=0, scheduling_strategy=here).remote()
    supervisor = remote(_Supervisor).options(num_cpus=0, scheduling_strategy=here, lifetime="detached").remote()
    try:
        with on_stop_signal(lambda: ray.kill(lifeline)):
            ray.get(supervisor.train.remote(job, scaling, lifeline))
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, RoboshardError) else error from None
    finally:
        ray.kill(supervisor)


def _run(arguments: argparse.Namespace) -> None:
    given = vars(arguments) | {"refs": arguments.refs or None}
    ranks, plan = given.pop("ranks"), make_plan(given)
    if plan.config.gpus not in (None, "all", "none"):
        raise ConfigError("Ray chooses the GPUs. Give --ranks N for how many, or --gpus none.")
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    from roboshard.train.runs.session import Trained

    try:
        ray.init(address="auto", logging_level=logging.ERROR)
    except ConnectionError as error:
        raise ConfigError(f"There is no Ray cluster to join: {error}") from None
    scaling = _scaling(plan, ranks)
    job = _Job(plan, plan.run.folder / "ray" / secrets.token_hex(8))
    job.folder.mkdir(parents=True)
    _supervise(job, scaling)
    if job.refusal.exists():
        raise RoboshardError(job.refusal.read_text())
    status = read_record(plan.run.status, Status)
    conclude(Trained(plan.run.folder, status.step or 0, status.state == "finished"))


def run_job() -> NoReturn:
    """Train on the Ray cluster that runs this script, with the flags of `roboshard train`."""
    job = cli.Command("Train a policy on a Ray cluster.", _declare, _run)
    sys.exit(cli.report(lambda: job.execute(os.path.basename(sys.argv[0]), sys.argv[1:])))
