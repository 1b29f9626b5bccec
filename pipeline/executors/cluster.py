"""Tasks on a Ray cluster that is already running."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

# Under `uv run`, Ray would build its workers a new environment without what was installed by hand.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from roboshard.errors import ConfigError
from roboshard.pipeline.executors.base import DEATHS, Executor, Result, Task
from roboshard.pipeline.executors.ray_encoders import RayEncoders
from roboshard.pipeline.executors.ray_tasks import Probe, Vacancy, Warnings, result_of, work
from roboshard.store.leases import Lease
from roboshard.store.storage import Storage

_PROBE_SECONDS = 120

_remote: Any = ray.remote(work)


def _cpus() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


class RayExecutor(Executor):
    def __init__(self, address: str, workers: int | None) -> None:
        if address == "local":
            raise ConfigError("--ray joins a running cluster, and starts none. Leave it out to use this machine.")
        self._workers = workers
        self._probe: Probe | None = None
        self._running: dict[Any, int] = {}
        self._joined = not ray.is_initialized()
        if self._joined:
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                raise ConfigError(f"Cannot join a Ray cluster at {address!r}: {error}") from None
        self._warnings = Warnings()
        self._vacancy = Vacancy("a CPU")

    @property
    def slots(self) -> int:
        return self._workers or max(1, _cpus())

    def encoders(self, gpus: int | None) -> Executor:
        return RayEncoders(self._probe, self._warnings, gpus, self._workers)

    def check_access(self, sources: Sequence[Storage], lease: Lease | None) -> None:
        self._probe = Probe(sources, lease.storage, lease.path) if lease else Probe(sources, None, "")
        checks = []
        for node in ray.nodes():
            if node["Alive"] and node["Resources"].get("CPU"):
                on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
                remote = _remote.options(num_cpus=0, scheduling_strategy=on_node)
                checks.append(remote.remote(self._probe, self._warnings.mailbox, bool, 0))
        for check in checks:
            result_of(check, _PROBE_SECONDS)

    def run(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[tuple[int, Result]]:
        remote = _remote.options(num_cpus=1, max_retries=DEATHS, name=function.__name__)
        waiting = enumerate(tasks)
        while True:
            cpus = _cpus()
            limit = self._workers or 2 * max(1, cpus)  # the surplus is what makes an autoscaler add nodes
            for place, task in islice(waiting, max(0, limit - len(self._running))):
                self._running[remote.remote(self._probe, self._warnings.mailbox, function, task)] = place
            if not self._running:
                return
            self._vacancy.note(has_workers=cpus > 0)
            for reference in self._warnings.wait(list(self._running)):
                yield self._running.pop(reference), result_of(reference)

    def close(self) -> None:
        for reference in self._running:
            ray.cancel(reference, force=True)
        self._warnings.close()
        if self._joined:
            ray.shutdown()
