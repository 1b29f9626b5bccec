"""What the two Ray executors, for CPU tasks and for latent encoders, have in common.

On a worker, `run_on_worker` wraps each task: it checks that the node sees the data, and forwards the task's warnings.
On the driver, `WarningRelay` logs those warnings, `result_of` turns Ray's errors into roboshard's, and
`CapacityWatchdog` notices when the cluster has no node to run tasks on.
"""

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

_POLL_SECONDS = 2.0
_SECONDS_BETWEEN_REPEATS = 60.0  # of the same message
_DEADLINES_WITHOUT_WORKERS = 5  # a build that has lost all its workers waits this many times ROBOSHARD_DEADLINE

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class AccessCheck:
    """A check, run on a node, that it sees the same sources and the same store as the driver.

    Attributes:
        sources: The storage of each source dataset.
        store: The store's storage, or None to check only the sources.
        marker_path: A file that the driver has just written in the store. A node that has a folder of its own at the
            store's path does not have it.
    """

    sources: Sequence[Storage]
    store: Storage | None = None
    marker_path: str = ""

    def run(self) -> None:
        """Raise StorageError if this node cannot see the store or one of the sources."""
        if self.store and self.store.stat(self.marker_path) is None:
            raise _cannot_see(f"the store {self.store.location}")
        for source in self.sources:
            if not source.is_mounted():
                raise _cannot_see(f"the source {source.location}")


def _cannot_see(what: str) -> StorageError:
    return StorageError(
        f"The Ray node at {ray.util.get_node_ip_address()} cannot see {what}. "
        "Use an object store, or a folder that is mounted at the same path on every node."
    )


def run_on_worker(check: AccessCheck | None, mailbox: Any, function: Callable[[Task], Result], task: Task) -> Result:
    """Return `function(task)`. This is what a Ray worker runs.

    Args:
        check: It is run before every task, since nodes may join during a build.
        mailbox: `WarningRelay.mailbox`, which receives the warnings that the task logs.
        function: The work to do.
        task: Its argument.
    """
    handler = _MailboxHandler(mailbox)
    _log.addHandler(handler)
    try:
        if check:
            check.run()
        return attempt(function, task)
    finally:
        _log.removeHandler(handler)


def result_of(reference: Any, timeout: float | None = None) -> Any:
    """Like `ray.get`, but raise a task's RoboshardError unwrapped, and Ray's own failures as RoboshardError."""
    try:
        return ray.get(reference, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RoboshardError):
            raise error.cause from None
        raise error from None
    except ray.exceptions.RayError as error:
        cause = " ".join(str(error).split())[:300]
        raise RoboshardError(f"Ray could not finish a task ({cause}). The same command goes on from here.") from None


class _Mailbox:
    """A Ray actor that holds the workers' warnings for the driver. It drops repeats, since workers log alike."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._accepted_at: dict[str, float] = {}  # by template

    def put(self, template: str, message: str) -> None:
        """Add a warning. `template` is its format string, by which repeats are recognized."""
        now = time.monotonic()
        if now - self._accepted_at.get(template, -math.inf) > _SECONDS_BETWEEN_REPEATS:
            self._accepted_at[template] = now
            self._unread.append(message)

    def take(self) -> list[str]:
        messages = self._unread
        self._unread = []
        return messages


class _MailboxHandler(logging.Handler):
    """Sends a worker's warnings to the mailbox."""

    def __init__(self, mailbox: Any) -> None:
        super().__init__(logging.WARNING)
        self._mailbox = mailbox

    def emit(self, record: logging.LogRecord) -> None:
        self._mailbox.put.remote(str(record.msg), record.getMessage())


class WarningRelay:
    """Logs the workers' warnings on the driver. Ray's own log forwarding would bring every library's output along.

    Attributes:
        mailbox: The handle of the actor that workers send their warnings to.
    """

    def __init__(self) -> None:
        on_this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        actor_class: Any = ray.remote(_Mailbox)
        self.mailbox = actor_class.options(num_cpus=0, scheduling_strategy=on_this_node).remote()
        self._request_warnings()

    def wait(self, references: list[Any]) -> list[Any]:
        """Wait briefly for any of these Ray tasks, log the warnings that have come, and return the finished tasks."""
        ray.wait(references, timeout=_POLL_SECONDS)
        self._log_new_warnings()
        finished, _ = ray.wait(references, num_returns=len(references), timeout=0)
        return list(finished)

    def close(self) -> None:
        ray.kill(self.mailbox)

    def _request_warnings(self) -> None:
        self._request = self.mailbox.take.remote()
        self._requested_at = time.monotonic()

    def _log_new_warnings(self) -> None:
        """If the mailbox has answered, log its warnings and ask it again. This never blocks."""
        if time.monotonic() - self._requested_at < _POLL_SECONDS / 2:
            return
        answered, _ = ray.wait([self._request], timeout=0)
        if not answered:
            return
        with contextlib.suppress(ray.exceptions.RayError):  # losing the mailbox must not fail the build
            for message in ray.get(self._request):
                _log.warning("%s", message)
        self._request_warnings()


class CapacityWatchdog:
    """Warns while the cluster cannot run a build's tasks, and fails the build if its workers are lost for too long.

    Until there has been a first worker there is no time limit, since a cluster may be busy or scaling up from nothing.

    Args:
        resource: What the build waits for, as messages name it, such as "a GPU".
    """

    def __init__(self, resource: str) -> None:
        self._resource = resource
        self._timeout = _DEADLINES_WITHOUT_WORKERS * default_deadline()
        self._has_had_workers = False
        self._no_workers_since = math.inf
        self._next_warning_at = time.monotonic() + 2 * _POLL_SECONDS  # workers get a moment to start

    def update(self, has_workers: bool) -> None:
        """Record whether any worker is available at this moment. Raises RoboshardError once the time limit is over."""
        now = time.monotonic()
        if has_workers:
            self._has_had_workers = True
            self._no_workers_since = math.inf
            self._next_warning_at = now
            return

        self._no_workers_since = min(self._no_workers_since, now)
        if self._has_had_workers and now - self._no_workers_since > self._timeout:
            raise RoboshardError(
                f"The cluster lost its last node with {self._resource}, and none has joined in {self._timeout:g} s. "
                "The same command goes on from here."
            )
        if now >= self._next_warning_at:
            self._next_warning_at = now + _SECONDS_BETWEEN_REPEATS
            _log.warning("Waiting for the cluster to offer %s.", self._resource)
