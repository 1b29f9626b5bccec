"""A pool of processes on this machine. loky's need no `__main__` guard, and it notices when one dies."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from itertools import islice
from typing import Any

import loky

from pipeline.executors.base import DEATHS, Executor, Result, Task, attempt
from roboshard.errors import RoboshardError
from roboshard.machine import exit_with_parent

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")


def _start_worker(parent: int) -> None:
    os.setpgid(0, 0)  # Ctrl-C goes to the driver alone, which stops the workers without a traceback from each
    exit_with_parent(parent)


class PoolExecutor(Executor):
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._pool: Any = None

    @property
    def slots(self) -> int:
        return self._workers

    def threads(self, tasks: int) -> int:
        # With few shards, the last ones would leave cores idle. With many, decoder threads only cost.
        return 1 if tasks >= 8 * self._workers else min(8, max(2, self._workers // max(tasks, 1)))

    def _submit(self, function: Callable[[Task], Result], task: Task) -> "Future[Result]":
        if self._pool is None:
            self._pool = loky.ProcessPoolExecutor(
                self._workers, initializer=_start_worker, initargs=(os.getpid(),), env=_ONE_THREAD
            )
        try:
            future: Future[Result] = self._pool.submit(attempt, function, task)
        except BrokenExecutor as error:
            future = Future()
            future.set_exception(error)
        return future

    def run(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[tuple[int, Result]]:
        waiting = enumerate(tasks)
        running: dict[Future[Result], tuple[int, Task]] = {}
        deaths: Counter[int] = Counter()
        while True:
            for place, task in islice(waiting, self._workers + 1 - len(running)):
                running[self._submit(function, task)] = (place, task)
            if not running:
                return
            done = wait(running, return_when=FIRST_COMPLETED).done
            broken = [future for future in done if isinstance(future.exception(), BrokenExecutor)]
            for future in done.difference(broken):
                yield running.pop(future)[0], future.result()
            if broken:  # one death takes the whole pool down
                self.close()
                deaths.update(place for place, _ in running.values())
                if max(deaths.values()) > DEATHS:
                    raise RoboshardError(
                        f"Workers died {DEATHS + 1} times on the same task. If memory ran out, lower --workers; "
                        "the same command goes on from here."
                    )
                running = {self._submit(function, task): (place, task) for place, task in running.values()}

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)
            self._pool = None
