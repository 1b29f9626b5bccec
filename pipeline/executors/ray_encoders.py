"""The executor that encodes latents on a Ray cluster. Each encoder is a Ray actor, so it keeps its model loaded."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import ray

from roboshard.errors import RoboshardError
from roboshard.pipeline.executors.base import MAX_CRASH_RETRIES, Executor, Result, Task, do_nothing
from roboshard.pipeline.executors.ray_tasks import AccessCheck, CapacityWatchdog, WarningRelay, result_of, run_on_worker

_ONE_GPU = {"num_gpus": 1, "num_cpus": 0}
_CRASH_ERRORS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.NodeDiedError)

_log = logging.getLogger("roboshard")


class _EncoderActor:
    """A process that stays alive between tasks. The tasks' own code caches the model in it."""

    def run(self, check: AccessCheck | None, mailbox: Any, function: Callable[[Task], Result], task: Task) -> Result:
        return run_on_worker(check, mailbox, function, task)


@dataclass(frozen=True, eq=False)
class _Encoder:
    """The driver's record of one actor."""

    actor: Any
    resources: dict[str, int]
    failed_starts: int  # how many actors in a row, which this one replaces, died before they were ready


def _resources_per_encoder(gpus: int | None) -> list[dict[str, int]]:
    """Return what each encoder asks of the cluster. Asking for more than it has makes an autoscaler add nodes."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = gpus or sum(int(node.get("GPU", 0)) for node in nodes)
    if gpus:
        return [_ONE_GPU] * gpus
    _log.warning(
        "The cluster has no GPU, so latents are encoded on its CPUs, which is far slower. "
        "If it can add GPUs, --gpus N asks for them and waits."
    )
    whole_nodes = [{"num_cpus": int(node["CPU"])} for node in nodes if node.get("CPU")]
    return whole_nodes or [{"num_cpus": 1}]


def _has_crashed(reference: Any) -> bool:
    """Whether a finished call failed because its actor died, as opposed to succeeding or raising an exception."""
    try:
        ray.get(reference)
    except ray.exceptions.RayError as error:
        return isinstance(error, _CRASH_ERRORS) and not isinstance(error, ray.exceptions.RayTaskError)
    return False


class RayEncoders(Executor):
    """Runs tasks on one actor for each GPU. On a cluster without GPUs, each node has one actor with all its CPUs.

    An actor gets work only after it has answered an empty call, so no task waits for a GPU that has yet to join. For
    the same reason a dead actor is replaced here and not restarted by Ray, which would keep its task queued for an
    actor that may never find a node again.

    Args:
        access_check: What each task runs first, to make sure that its node sees the data.
        warnings: Brings the workers' warnings to the driver.
        gpus: How many GPUs to ask for, or None for those that the cluster has at present.
        max_encoders: A limit on the number of actors, which applies only if `gpus` is None.
    """

    def __init__(
        self, access_check: AccessCheck | None, warnings: WarningRelay, gpus: int | None, max_encoders: int | None
    ) -> None:
        self._access_check = access_check
        self._warnings = warnings
        self._all_actors: list[Any] = []
        self._starting: dict[Any, _Encoder] = {}  # by the Ray reference of the empty call
        self._idle: list[_Encoder] = []

        requests = _resources_per_encoder(gpus)[: gpus or max_encoders]
        self.has_cluster_gpus = requests[0] == _ONE_GPU
        self._watchdog = CapacityWatchdog("a GPU" if self.has_cluster_gpus else "CPUs for an encoder")
        for resources in requests:
            self._start(resources, failed_starts=0)

    def run(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[tuple[int, Result]]:
        unsubmitted = enumerate(tasks)
        queued: list[tuple[int, Task]] = []  # (index, task) of the next new task, and of those whose encoder died
        running: dict[Any, tuple[_Encoder, int, Task]] = {}  # by the Ray reference of the result
        crashes: Counter[int] = Counter()  # by the task's index
        while True:
            if not queued:
                queued.extend(islice(unsubmitted, 1))
            if not queued and not running:
                return
            if queued and self._idle:
                encoder = self._idle.pop()
                index, task = queued.pop()
                reference = encoder.actor.run.remote(self._access_check, self._warnings.mailbox, function, task)
                running[reference] = (encoder, index, task)
                continue

            self._watchdog.update(has_workers=bool(running))
            for reference in self._warnings.wait([*running, *self._starting]):
                if reference in self._starting:
                    self._finish_starting(reference)
                    continue
                encoder, index, task = running.pop(reference)
                if not _has_crashed(reference):
                    self._idle.append(encoder)
                    yield index, result_of(reference)
                    continue
                crashes[index] += 1
                if crashes[index] > MAX_CRASH_RETRIES:
                    raise RoboshardError(
                        f"Encoders died {crashes[index]} times on the same task. "
                        "If memory ran out, pass --latent-tiling or a lower --latent-size."
                    )
                queued.append((index, task))
                self._replace(encoder, failed_starts=0)

    def close(self) -> None:
        for actor in self._all_actors:
            ray.kill(actor)

    def _start(self, resources: dict[str, int], failed_starts: int) -> None:
        actor_class: Any = ray.remote(_EncoderActor)
        actor = actor_class.options(**resources).remote()
        self._all_actors.append(actor)
        empty_call = actor.run.remote(None, self._warnings.mailbox, do_nothing, None)
        self._starting[empty_call] = _Encoder(actor, resources, failed_starts)

    def _finish_starting(self, empty_call: Any) -> None:
        """Make an encoder available once its empty call has ended, or replace it if it died."""
        encoder = self._starting.pop(empty_call)
        if _has_crashed(empty_call) and encoder.failed_starts < MAX_CRASH_RETRIES:
            self._replace(encoder, encoder.failed_starts + 1)
        else:
            result_of(empty_call)  # raises if the call failed
            self._idle.append(encoder)

    def _replace(self, encoder: _Encoder, failed_starts: int) -> None:
        ray.kill(encoder.actor)  # it may be only unreachable, and still hold its GPU
        self._start(encoder.resources, failed_starts)
