"""`Executor`, the interface through which a build runs its tasks, and the retrying of a task after a disk error.

The base class is also the simplest executor: it runs the tasks one by one in this process.
"""

import errno
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from roboshard.errors import DiskError, StorageError
from roboshard.store.leases import Lease
from roboshard.store.storage import Storage

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_CRASH_RETRIES = 5  # how many times a task is run again after its worker has died
_PAUSES = (0.2, 1.0, 3.0)  # seconds before each retry after a disk error
_PERMANENT_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)


def attempt(function: Callable[[Task], Result], task: Task) -> Result:
    """Return `function(task)`, retrying a few times after an OSError that may pass, such as a network mount's.

    Failures of object stores do not get here as OSError, since each request to one has its own retries.

    Raises:
        StorageError: The disk's error is permanent, or it outlasted the retries.
    """
    pauses = iter(_PAUSES)
    while True:
        try:
            return function(task)
        except DiskError as error:  # the disk is full or read-only, and the message already says what to do
            raise StorageError(f"{error} The same command then goes on from here.") from None
        except OSError as error:
            pause = next(pauses, None)
            if pause is None or error.errno in _PERMANENT_ERRNOS:
                raise StorageError(f"{error}. Once that is mended, the same command goes on from here.") from None
        time.sleep(pause)


def do_nothing(task: None) -> None:
    """The function of an empty task, which makes a worker start, or shows that it has."""


class Executor:
    """Runs tasks one by one in this process. Subclasses run them in parallel elsewhere.

    Attributes:
        has_cluster_gpus: Whether the workers are on a cluster's GPUs.
    """

    has_cluster_gpus = False

    @property
    def slots(self) -> int:
        """How many tasks run at a time."""
        return 1

    def prepare(self, sizes: Sequence[int]) -> int:
        """Get ready for a round of video-decoding tasks.

        Args:
            sizes: The amount of work in each task, in any one unit.

        Returns:
            How many threads each task's decoder should use.
        """
        return 1

    def run(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[tuple[int, Result]]:
        """Call a function on each task.

        Args:
            function: It must be safe to run twice on a task, since a failed task may be retried.
            tasks: They are taken only a few ahead of the results, so they can be made lazily.

        Yields:
            (the task's index in `tasks`, its result), in the order in which the tasks finish.
        """
        for index, task in enumerate(tasks):
            yield index, attempt(function, task)

    def cluster_encoders(self, gpus: int | None) -> "Executor | None":
        """Start long-lived workers for a model on this executor's cluster. Return None if it has no cluster."""
        return None

    def check_access(self, sources: Sequence[Storage], lease: Lease | None) -> None:
        """Raise StorageError unless every worker can see the sources and the store.

        Args:
            sources: The storage of each source dataset.
            lease: The build's lease on the store, whose file the workers look for. With None the store is not checked.
        """

    def close(self) -> None:
        """Stop all work."""
