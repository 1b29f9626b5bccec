"""The executor's interface, which by itself runs tasks one by one in this process."""

import errno
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from roboshard.errors import DiskError, StorageError
from roboshard.store.leases import Lease
from roboshard.store.storage import Storage

Task = TypeVar("Task")
Result = TypeVar("Result")

DEATHS = 5  # of its worker, that one task may outlive
_PAUSES = (0.2, 1.0, 3.0)  # seconds before each new attempt
_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)


def attempt(function: Callable[[Task], Result], task: Task) -> Result:
    """Run a task, again after an error of the disk. Object stores do their own retrying, request by request."""
    pauses = iter(_PAUSES)
    while True:
        try:
            return function(task)
        except DiskError as error:
            raise StorageError(f"{error} The same command then goes on from here.") from None
        except OSError as error:
            pause = next(pauses, None)
            if pause is None or error.errno in _LASTING:
                raise StorageError(f"{error}. Once that is mended, the same command goes on from here.") from None
        time.sleep(pause)


class Executor:
    has_gpus = False  # whether its workers are on a cluster's GPUs

    @property
    def slots(self) -> int:
        """How many tasks run at a time."""
        return 1

    def prepare(self, sizes: Sequence[int]) -> int:
        """Get ready for decoding tasks of these sizes, and say how many threads each should use."""
        return 1

    def run(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[tuple[int, Result]]:
        """Each task's position and result, as they finish. Only a few tasks are drawn ahead, and any may run twice."""
        for place, task in enumerate(tasks):
            yield place, attempt(function, task)

    def encoders(self, gpus: int | None) -> "Executor | None":
        """Long-lived workers for a model on other machines, if this executor has other machines."""
        return None

    def check_access(self, sources: Sequence[Storage], lease: Lease | None) -> None:
        """Raise unless every worker sees the driver's sources, and its lease on the store."""

    def close(self) -> None:
        """Stop all work."""
