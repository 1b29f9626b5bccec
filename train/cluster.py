"""Training on several machines under Ray Train, for jobs/train.py.

Three kinds of process take part. The driver is the job's script. It starts a supervisor, which runs Ray Train, which
runs the ordinary trainer once for each rank.

Ray kills the driver of a stopped job after 3 s, which is too soon to save a checkpoint. So the supervisor is a detached
actor, which outlives the driver. When it sees the driver end, it asks the ranks to save and stop.
"""

import argparse
import contextlib
import logging
import math
import os
import secrets
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from roboshard import cli
from roboshard.config import settings
from roboshard.errors import ConfigError, RoboshardError
from roboshard.train.commands import TRAIN, print_outcome
from roboshard.train.loop.plan import TrainingPlan, make_plan
from roboshard.train.runs.records import Status, read_record
from roboshard.train.runs.stopping import on_stop_signal

_MAX_RESTARTS = 10  # after a rank or a node has died. Ray does not count those after an announced preemption
_STOP_REQUEST_SECONDS = 0.5  # between the supervisor's requests to stop
_SUPERVISOR_EXIT_SECONDS = 10  # after training has ended, for its result to reach the driver


@dataclass(frozen=True)
class _Job:
    """One submission to the cluster. Ray Train may make several attempts at it."""

    plan: TrainingPlan  # what to train, and the run's folder
    folder: Path  # for this submission's own files, inside the run's folder

    @property
    def error_file(self) -> Path:
        """Where a rank leaves the message of an error that another attempt would only meet again."""
        return self.folder / "error.txt"


def _train_rank(config: dict[str, Any]) -> None:
    """What Ray Train runs for each rank, in each attempt."""
    import ray.train.torch

    from roboshard.train.loop.trainer import run_plan

    job: _Job = config["job"]
    if not job.folder.exists():  # the driver made it, so this node has another file system
        run_folder = job.plan.run.folder
        raise ConfigError(f"A Ray node cannot see {run_folder}. Use a folder that every node mounts at that path.")
    if job.error_file.exists():
        return  # which ends Ray's restarts. The driver reports the error

    logger = logging.getLogger("roboshard")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        run_plan(job.plan.continued(), ray.train.torch.get_device())
    except RoboshardError as error:
        with contextlib.suppress(OSError):
            job.error_file.write_text(str(error))
        raise


class _DriverSentinel:
    """An actor that the driver owns, so that Ray ends it when the driver ends. The supervisor watches it."""

    def wait_forever(self) -> None:
        threading.Event().wait()


class _Supervisor:
    """The detached actor that runs Ray Train."""

    def __init__(self) -> None:
        self._training_ended = threading.Event()

    def _stop_when_driver_ends(self, sentinel: Any, job: _Job) -> None:
        import ray

        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(sentinel.wait_forever.remote())  # raises when the sentinel dies
        # The request is repeated, since an attempt that starts clears older requests.
        while not self._training_ended.is_set():
            with contextlib.suppress(OSError):
                job.plan.run.stop_request.touch()
            time.sleep(_STOP_REQUEST_SECONDS)

    def train(self, job: _Job, scaling: Any, sentinel: Any) -> None:
        from ray.train import FailureConfig, RunConfig, TrainingFailedError
        from ray.train.torch import TorchTrainer

        threading.Thread(target=self._stop_when_driver_ends, args=(sentinel, job), daemon=True).start()
        config = RunConfig(
            name=job.folder.name,
            storage_path=str(job.folder.parent),
            failure_config=FailureConfig(max_failures=_MAX_RESTARTS),
        )
        try:
            TorchTrainer(_train_rank, train_loop_config={"job": job}, scaling_config=scaling, run_config=config).fit()
        except TrainingFailedError as error:
            for cause in getattr(error, "worker_failures", {}).values():
                if isinstance(cause, RoboshardError):
                    raise cause from None
            remedy = f"`--resume {job.plan.run.folder}` goes on from the last checkpoint."
            raise RoboshardError(f"{error}\n{remedy}") from None
        finally:
            self._training_ended.set()
            # The driver may be gone, and then nothing else would end this actor.
            threading.Timer(_SUPERVISOR_EXIT_SECONDS, os._exit, [0]).start()


def _scaling_config(gpus_flag: str | None, ranks_flag: str | None) -> Any:
    """Ray Train's `ScalingConfig`: how many ranks there are, and what each of them reserves."""
    import ray
    from ray.train import ScalingConfig

    node_cpus = [node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    node_count = max(1, len(node_cpus))
    gpu_count = 0 if gpus_flag == "none" else int(ray.cluster_resources().get("GPU", 0))
    if gpus_flag == "all" and not gpu_count and not ranks_flag:
        raise ConfigError("--gpus is all, and the cluster has no GPU. With --ranks N it is asked for so many.")

    ranks = settings.integer(1)("--ranks", ranks_flag or gpu_count or node_count)
    if gpu_count or gpus_flag == "all":
        return ScalingConfig(num_workers=ranks, use_gpu=True)
    # Without GPUs the ranks divide the cores between them, as many as fit on the smallest node.
    ranks_per_node = math.ceil(ranks / node_count)
    cpus_per_rank = min(node_cpus, default=1) // ranks_per_node
    return ScalingConfig(num_workers=ranks, resources_per_worker={"CPU": max(1, cpus_per_rank)})


def _run_supervisor(job: _Job, scaling: Any) -> None:
    """Start the supervisor on the driver's node, and wait for it. A signal to stop counts as the driver's end."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    remote: Any = ray.remote
    sentinel = remote(_DriverSentinel).options(num_cpus=0, scheduling_strategy=this_node).remote()
    supervisor = remote(_Supervisor).options(num_cpus=0, scheduling_strategy=this_node, lifetime="detached").remote()
    try:
        with on_stop_signal(lambda: ray.kill(sentinel)):
            ray.get(supervisor.train.remote(job, scaling, sentinel))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RoboshardError):
            raise error.cause from None
        raise error from None
    finally:
        ray.kill(supervisor)


def _declare(parser: argparse.ArgumentParser) -> None:
    TRAIN.declare(parser)
    parser.add_argument(
        "--ranks", metavar="N", help="The training processes. Default: one for each GPU, or else for each machine."
    )


def _run(arguments: argparse.Namespace) -> None:
    given = vars(arguments) | {"refs": arguments.refs or None}
    ranks_flag = given.pop("ranks")
    plan = make_plan(given)
    if plan.config.gpus not in (None, "all", "none"):
        raise ConfigError("Ray chooses the GPUs. Give --ranks N for how many, or --gpus none.")

    # Under `uv run`, Ray would otherwise give its workers a new environment, without what was installed by hand.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    from roboshard.train.runs.session import Trained

    try:
        ray.init(address="auto", logging_level=logging.ERROR)
    except ConnectionError as error:
        raise ConfigError(f"There is no Ray cluster to join: {error}") from None
    scaling = _scaling_config(plan.config.gpus, ranks_flag)
    job = _Job(plan, plan.run.folder / "ray" / secrets.token_hex(8))
    job.folder.mkdir(parents=True)
    _run_supervisor(job, scaling)

    if job.error_file.exists():
        raise RoboshardError(job.error_file.read_text())
    status = read_record(plan.run.status, Status)
    print_outcome(Trained(plan.run.folder, status.step or 0, status.state == "finished"))


_TRAIN_ON_RAY = cli.Command(
    usage=TRAIN.usage,
    description="""
        Train a policy on the Ray cluster that runs this script, with the flags of `roboshard train`. Every node must
        see DIR at the same path. Ray chooses the GPUs, so --gpus can only be `all` or `none`.
    """,
    examples=[cli.Example("Train on sixteen GPUs.", "s3://lab/arm --output /shared/runs/a --ranks 16")],
    declare=_declare,
    run=_run,
)


def run_job() -> NoReturn:
    """Run `roboshard train` with this script's arguments, on the Ray cluster that runs the script, and exit."""
    _TRAIN_ON_RAY.run_as_script()
