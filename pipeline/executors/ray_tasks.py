"""What surrounds a task on Ray: a check that its node sees the data, its warnings, and its result."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from roboshard.errors import RoboshardError, StorageError
from roboshard.pipeline.executors.base import Result, Task, attempt
from roboshard.store.storage import Storage
from roboshard.store.storage.retry import default_deadline

_POLL = 2.0  # seconds
_REMINDER = 60.0  # seconds between two messages of a kind
_DEADLINES = 5  # for which a build waits for workers to take the place of all that were lost

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class Probe:
    """A file that the driver has just written: a node with its own folder of the same name does not have it."""

    sources: Sequence[Storage]
    store: Storage | None
    path: str

    def check(self) -> None:
        if self.store and self.store.stat(self.path) is None:
            unseen = f"the store {self.store.location}"
        elif absent := [source for source in self.sources if not source.is_mounted()]:
            unseen = f"the source {absent[0].location}"
        else:
            return
        raise StorageError(
            f"The Ray node at {ray.util.get_node_ip_address()} cannot see {unseen}. "
            "Use an object store, or a folder that is mounted at the same path on every node."
        )


class _Mailbox:
    """An actor that holds the workers' warnings for the driver: one of each kind, however many workers have it."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._last: dict[str, float] = {}

    def put(self, kind: str, message: str) -> None:
        if kind not in self._last or time.monotonic() - self._last[kind] > _REMINDER:
            self._last[kind] = time.monotonic()
            self._unread.append(message)

    def take(self) -> list[str]:
        messages = self._unread
        self._unread = []
        return messages


class _ToMailbox(logging.Handler):
    def __init__(self, mailbox: Any) -> None:
        super().__init__(logging.WARNING)
        self._mailbox = mailbox

    def emit(self, record: logging.LogRecord) -> None:
        self._mailbox.put.remote(str(record.msg), record.getMessage())


def work(probe: Probe | None, mailbox: Any, function: Callable[[Task], Result], task: Task) -> Result:
    """A task as a worker runs it."""
    handler = _ToMailbox(mailbox)
    _log.addHandler(handler)
    try:
        if probe:
            probe.check()  # again for each task, since nodes may join during a build
        return attempt(function, task)
    finally:
        _log.removeHandler(handler)


def result_of(reference: Any, timeout: float | None = None) -> Any:
    try:
        return ray.get(reference, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, RoboshardError) else error from None
    except ray.exceptions.RayError as error:
        found = f"Ray could not finish a task ({' '.join(str(error).split())[:300]})"
        raise RoboshardError(f"{found}. The same command goes on from here.") from None


class Warnings:
    """The driver's end of the mailbox. Ray's own forwarding of logs would bring every library's chatter along."""

    def __init__(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        actor: Any = ray.remote(_Mailbox)
        self.mailbox = actor.options(num_cpus=0, scheduling_strategy=here).remote()
        self._asked = self.mailbox.take.remote()
        self._asked_at = time.monotonic()

    def show(self) -> None:
        """Log those that have arrived, without waiting for any."""
        if time.monotonic() - self._asked_at < _POLL / 2 or not ray.wait([self._asked], timeout=0)[0]:
            return
        with contextlib.suppress(ray.exceptions.RayError):
            for message in ray.get(self._asked):
                _log.warning("%s", message)
        self._asked = self.mailbox.take.remote()
        self._asked_at = time.monotonic()

    def wait(self, references: list[Any]) -> list[Any]:
        """Those of the tasks that have finished, after a short wait for the first."""
        ray.wait(references, timeout=_POLL)
        self.show()
        return list(ray.wait(references, num_returns=len(references), timeout=0)[0])

    def close(self) -> None:
        ray.kill(self.mailbox)


class Vacancy:
    """Says when nothing can run a build's tasks, and gives up if all its workers were lost and none comes back.

    Before there has been any, it waits without end: a cluster may scale up from nothing, or be busy.

    Args:
        wanted: What is waited for, as in "a GPU".
    """

    def __init__(self, wanted: str) -> None:
        self._wanted = wanted
        self._limit = _DEADLINES * default_deadline()
        self._had_workers = False
        self._empty_since = math.inf
        self._next_message = time.monotonic() + 2 * _POLL

    def note(self, has_workers: bool) -> None:
        now = time.monotonic()
        self._empty_since = math.inf if has_workers else min(self._empty_since, now)
        if has_workers:
            self._had_workers = True
            self._next_message = now
        elif self._had_workers and now - self._empty_since > self._limit:
            found = f"The cluster lost its last node with {self._wanted}, and none has joined in {self._limit:g} s"
            raise RoboshardError(f"{found}. The same command goes on from here.")
        elif now >= self._next_message:
            self._next_message = now + _REMINDER
            _log.warning("Waiting for the cluster to offer %s.", self._wanted)
