"""The executor that runs a build's tasks in worker processes on this machine.

The processes are loky's. Unlike multiprocessing's they need no `if __name__ == "__main__"` guard in the user's script,
and loky notices when one dies.
"""

import math
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from typing import Any, Generic

import loky

from roboshard.errors import RoboshardError
from roboshard.machine import cores, exit_with_parent
from roboshard.pipeline.executors.base import MAX_CRASH_RETRIES, Executor, Result, Task, attempt, do_nothing

_CPU_WORKER_ENVIRONMENT = {
    # There is a worker for each core, so libraries must not start a thread for each core too.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "POLARS_MAX_THREADS": "1",
    # Arrow's own allocator would hold on to the memory that reading the parquet files has freed.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}
_WORKERS_STARTED_EARLY = 4
_MANY_WAVES = 8  # with this many waves of tasks, idle cores in the last one cost little
_MAX_DECODER_THREADS = 8


def _initialize_worker(parent_pid: int) -> None:
    # With its own process group a worker gets no Ctrl-C. The driver stops the workers, without a traceback from each.
    os.setpgid(0, 0)
    exit_with_parent(parent_pid)
    # Under "fork", the locks that libraries such as Blosc create are unnamed, and so do not leak if a worker is killed.
    multiprocessing.set_start_method("fork", force=True)
    # These are slow to import, so that is done before the first task comes.
    import_module("av")
    import_module("roboshard.pipeline.write.writer")


class _WorkerProcess:
    """One process, started on first use. Each is a loky pool of its own, since a death fails all of a pool's tasks."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._pool: Any = None

    def submit(self, function: Callable[[Task], Result], task: Task) -> "Future[Result]":
        """Start a task. If the process dies, or is dead already, the future fails with BrokenExecutor."""
        if self._pool is None:
            self._pool = loky.ProcessPoolExecutor(
                1, initializer=_initialize_worker, initargs=(os.getpid(),), env=self._environment
            )
        try:
            future: Future[Result] = self._pool.submit(attempt, function, task)
        except BrokenExecutor as error:
            future = Future()
            future.set_exception(error)
        return future

    def stop(self) -> None:
        """Kill the process. The next `submit` starts a new one."""
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)
            self._pool = None


@dataclass
class _Assignment(Generic[Task]):
    """A task that a worker is running, and how many times a worker has died on it."""

    worker: _WorkerProcess
    index: int
    task: Task
    crashes: int = 0


class PoolExecutor(Executor):
    """Runs tasks in local worker processes, and runs a task again in a new process if its worker dies.

    Args:
        workers: How many tasks run at a time. With None it is the number of cores, which `prepare` may raise.
        gpu_ids: If given, there is one worker for each of these CUDA devices, and it sees only that one.
    """

    def __init__(self, workers: int | None, gpu_ids: Sequence[str] = ()) -> None:
        self._is_count_fixed = workers is not None
        self._cores = workers or cores()
        self._concurrency = self._cores
        if gpu_ids:
            self._workers = [_WorkerProcess({"CUDA_VISIBLE_DEVICES": gpu_id}) for gpu_id in gpu_ids]
        else:  # `prepare` may ask for up to twice as many workers as cores. Those that get no task never start
            self._workers = [_WorkerProcess(_CPU_WORKER_ENVIRONMENT) for _ in range(2 * self._cores)]
        for worker in self._workers[: min(self._cores, _WORKERS_STARTED_EARLY)]:
            worker.submit(do_nothing, None)  # so that it does its imports while the driver does its own

    @property
    def slots(self) -> int:
        return self._cores

    def prepare(self, sizes: Sequence[int]) -> int:
        """Keep all cores busy although there are few tasks, and return the number of threads for each task's decoder.

        Tasks run in waves, one to a core, and three tasks on two cores take as long as four. So the tasks of a partial
        last wave are spread over the full waves, where they share the cores. With fewer tasks than cores, their
        decoders get threads instead.
        """
        task_count = max(1, round(sum(sizes) / max(sizes, default=1)))  # in units of the largest task
        full_waves = task_count // self._cores
        if 0 < full_waves < _MANY_WAVES and not self._is_count_fixed:
            self._concurrency = math.ceil(task_count / full_waves)
        else:
            self._concurrency = self._cores
        return min(_MAX_DECODER_THREADS, math.ceil(self._cores / task_count))

    def run(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[tuple[int, Result]]:
        unsubmitted = enumerate(tasks)
        idle = list(reversed(self._workers[: self._concurrency]))  # `pop` then takes those that were started early
        running: dict[Future[Result], _Assignment[Task]] = {}
        while True:
            for index, task in islice(unsubmitted, len(idle)):
                worker = idle.pop()
                running[worker.submit(function, task)] = _Assignment(worker, index, task)
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                assignment = running.pop(future)
                worker = assignment.worker
                has_crashed = isinstance(future.exception(), BrokenExecutor)
                if not has_crashed:
                    idle.append(worker)
                    yield assignment.index, future.result()
                    continue
                assignment.crashes += 1
                if assignment.crashes > MAX_CRASH_RETRIES:
                    raise RoboshardError(
                        f"Workers died {assignment.crashes} times on the same task. If memory ran out, lower "
                        "--workers; the same command goes on from here."
                    )
                worker.stop()
                running[worker.submit(function, assignment.task)] = assignment

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
