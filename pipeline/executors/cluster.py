"""The executor that runs a build's tasks on a Ray cluster that is already up, each as a Ray task with one CPU."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

# Under `uv run`, Ray would build its workers a new environment that lacks whatever was installed by hand.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from roboshard.errors import ConfigError
from roboshard.pipeline.executors.base import MAX_CRASH_RETRIES, Executor, Result, Task, do_nothing
from roboshard.pipeline.executors.ray_encoders import RayEncoders
from roboshard.pipeline.executors.ray_tasks import AccessCheck, CapacityWatchdog, WarningRelay, result_of, run_on_worker
from roboshard.store.leases import Lease
from roboshard.store.storage import Storage

_ACCESS_CHECK_SECONDS = 120

_ray_task: Any = ray.remote(run_on_worker)


def _cluster_cpus() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


class RayExecutor(Executor):
    """Runs tasks on a Ray cluster. Ray itself runs a task again if its worker or its node dies.

    Args:
        address: The cluster's address, or "auto". It is not used if this process is already connected to Ray.
        workers: How many tasks to have in flight, or None for twice the cluster's CPUs.

    Raises:
        ConfigError: No cluster can be joined at that address.
    """

    def __init__(self, address: str, workers: int | None) -> None:
        if address == "local":
            raise ConfigError("--ray joins a running cluster, and starts none. Leave it out to use this machine.")
        self._workers = workers
        self._access_check: AccessCheck | None = None
        self._running: dict[Any, int] = {}  # each task's index, by the Ray reference of its result
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                raise ConfigError(f"Cannot join a Ray cluster at {address!r}: {error}") from None
        self._warnings = WarningRelay()
        self._watchdog = CapacityWatchdog("a CPU")

    @property
    def slots(self) -> int:
        return self._workers or max(1, _cluster_cpus())

    def cluster_encoders(self, gpus: int | None) -> Executor:
        return RayEncoders(self._access_check, self._warnings, gpus, max_encoders=self._workers)

    def check_access(self, sources: Sequence[Storage], lease: Lease | None) -> None:
        """Run the access check on every node that has CPUs. Each later task repeats it on its own node."""
        self._access_check = AccessCheck(sources, lease.storage, lease.path) if lease else AccessCheck(sources)
        references = []
        for node in ray.nodes():
            if node["Alive"] and node["Resources"].get("CPU"):
                on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
                ray_task = _ray_task.options(num_cpus=0, scheduling_strategy=on_node)
                references.append(ray_task.remote(self._access_check, self._warnings.mailbox, do_nothing, None))
        for reference in references:
            result_of(reference, timeout=_ACCESS_CHECK_SECONDS)

    def run(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[tuple[int, Result]]:
        ray_task = _ray_task.options(num_cpus=1, max_retries=MAX_CRASH_RETRIES, name=function.__name__)
        unsubmitted = enumerate(tasks)
        while True:
            cpus = _cluster_cpus()
            max_in_flight = self._workers or 2 * max(1, cpus)  # the surplus is what makes an autoscaler add nodes
            room = max(0, max_in_flight - len(self._running))
            for index, task in islice(unsubmitted, room):
                reference = ray_task.remote(self._access_check, self._warnings.mailbox, function, task)
                self._running[reference] = index
            if not self._running:
                return
            self._watchdog.update(has_workers=cpus > 0)
            for reference in self._warnings.wait(list(self._running)):
                index = self._running.pop(reference)
                yield index, result_of(reference)

    def close(self) -> None:
        for reference in self._running:
            ray.cancel(reference, force=True)
        self._warnings.close()
        if self._owns_connection:
            ray.shutdown()
