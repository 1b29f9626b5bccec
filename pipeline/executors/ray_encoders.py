"""Long-lived workers on Ray, which keep a model loaded."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import ray

from roboshard.errors import RoboshardError
from roboshard.pipeline.executors.base import DEATHS, Executor, Result, Task
from roboshard.pipeline.executors.ray_tasks import Probe, Vacancy, Warnings, result_of, work

_GPU = {"num_gpus": 1, "num_cpus": 0}
_DEATHS = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.NodeDiedError)

_log = logging.getLogger("roboshard")


class _Actor:
    def work(self, probe: Probe | None, mailbox: Any, function: Callable[[Task], Result], task: Task) -> Result:
        return work(probe, mailbox, function, task)


@dataclass(frozen=True, eq=False)
class _Encoder:
    actor: Any
    needs: dict[str, int]
    deaths: int  # of those in its place before it, none of which ever answered


def _needs(gpus: int | None) -> list[dict[str, int]]:
    """What each encoder asks of the cluster. Asking for more than it has is what makes an autoscaler add nodes."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = gpus or sum(int(node.get("GPU", 0)) for node in nodes)
    if gpus:
        return [_GPU] * gpus
    _log.warning(
        "The cluster has no GPU, so latents are encoded on its CPUs, which is far slower. "
        "If it can add GPUs, --gpus N asks for them and waits."
    )
    return [{"num_cpus": int(node["CPU"])} for node in nodes if node.get("CPU")] or [{"num_cpus": 1}]


def _has_died(reference: Any) -> bool:
    try:
        ray.get(reference)
    except ray.exceptions.RayError as error:
        return isinstance(error, _DEATHS) and not isinstance(error, ray.exceptions.RayTaskError)
    return False


class RayEncoders(Executor):
    """One actor for each GPU. Without any, one for each node, with all its CPUs.

    An actor gets work only once it has answered, so no task waits for a GPU that is yet to come. For the same reason
    Ray does not restart one: it would keep the task for an actor that may never find a node again.

    Args:
        probe: What each task checks first.
        warnings: Where the workers' warnings go.
        gpus: How many to ask for; by default those that the cluster has now.
        most: A limit on the number of actors.
    """

    def __init__(self, probe: Probe | None, warnings: Warnings, gpus: int | None, most: int | None) -> None:
        self._probe = probe
        self._warnings = warnings
        self._actors: list[Any] = []
        self._starting: dict[Any, _Encoder] = {}  # by the reference of its first answer
        self._idle: list[_Encoder] = []
        needs = _needs(gpus)[: gpus or most]
        self.has_gpus = needs[0] == _GPU
        self._vacancy = Vacancy("a GPU" if self.has_gpus else "CPUs for an encoder")
        for need in needs:
            self._start(need, deaths=0)

    def _start(self, needs: dict[str, int], deaths: int) -> None:
        actor_class: Any = ray.remote(_Actor)
        actor = actor_class.options(**needs).remote()
        self._actors.append(actor)
        self._starting[actor.work.remote(None, self._warnings.mailbox, bool, 0)] = _Encoder(actor, needs, deaths)

    def _replace(self, encoder: _Encoder, deaths: int) -> None:
        ray.kill(encoder.actor)  # it may only be out of reach
        self._start(encoder.needs, deaths)

    def _welcome(self, reference: Any) -> None:
        encoder = self._starting.pop(reference)
        if _has_died(reference) and encoder.deaths < DEATHS:
            self._replace(encoder, encoder.deaths + 1)
        else:
            result_of(reference)
            self._idle.append(encoder)

    def run(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[tuple[int, Result]]:
        fresh = enumerate(tasks)
        waiting: list[tuple[int, Task]] = []  # the next task, and those whose encoder was lost
        running: dict[Any, tuple[_Encoder, int, Task]] = {}
        deaths: Counter[int] = Counter()
        while True:
            waiting = waiting or [*islice(fresh, 1)]
            if not waiting and not running:
                return
            if waiting and self._idle:
                encoder = self._idle.pop()
                place, task = waiting.pop()
                reference = encoder.actor.work.remote(self._probe, self._warnings.mailbox, function, task)
                running[reference] = (encoder, place, task)
                continue
            self._vacancy.note(has_workers=bool(running))
            for reference in self._warnings.wait([*running, *self._starting]):
                if reference in self._starting:
                    self._welcome(reference)
                    continue
                encoder, place, task = running.pop(reference)
                if not _has_died(reference):
                    self._idle.append(encoder)
                    yield place, result_of(reference)
                    continue
                deaths[place] += 1
                if deaths[place] > DEATHS:
                    found = f"Encoders died {DEATHS + 1} times on the same task"
                    raise RoboshardError(f"{found}. If memory ran out, pass --latent-tiling or a lower --latent-size.")
                waiting.append((place, task))
                self._replace(encoder, deaths=0)

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
