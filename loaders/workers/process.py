"""Starts one worker process and exchanges messages with it. This side runs in the training process."""

import os
import pickle
import subprocess
import sys
import weakref
from multiprocessing.connection import Connection, Pipe

from roboshard.errors import RoboshardError
from roboshard.loaders.sampling.sampler import Sampler
from roboshard.loaders.shared_memory import pickle_for_child
from roboshard.loaders.workers.worker import WorkerReply, WorkerSetup

# Its arguments are the socket's descriptor, the parent's process id, and then the parent's import path. That path
# replaces the current folder in `sys.path`, so that the worker imports the same code as its parent.
_WORKER_SCRIPT = """
import sys
sys.path[:1] = sys.argv[3:]
from roboshard.loaders.workers.worker import main
main(int(sys.argv[1]), int(sys.argv[2]))
"""
_WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # With a heap each, the threads that download keep their own freed buffers, which takes 15% more memory.
    "MALLOC_ARENA_MAX": "1",
}


def _stop_worker(process: "subprocess.Popen[bytes]", connection: Connection, owner_pid: int) -> None:
    connection.close()
    if os.getpid() == owner_pid:  # a forked child must not kill its parent's worker
        process.kill()
        process.wait()


class WorkerProcess:
    """A handle on one worker, which is stopped when the handle is closed or garbage-collected.

    The worker is a new interpreter and not a fork, so it needs no `__main__` guard in the user's script, and inherits
    no CUDA context or network client.

    Args:
        setup: What the worker needs in order to fill batches.
    """

    def __init__(self, setup: WorkerSetup) -> None:
        # Sending the setup can block until the worker is up, so it waits for the first request. That lets all the
        # workers of a pool start at the same time.
        self._unsent_setup, shared_descriptors = pickle_for_child(setup)
        self._connection, worker_end = Pipe()
        with worker_end:
            import_path = [os.path.abspath(folder) for folder in sys.path]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _WORKER_SCRIPT, str(worker_end.fileno()), str(os.getpid()), *import_path],
                pass_fds=(worker_end.fileno(), *shared_descriptors),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | _WORKER_ENVIRONMENT,
                # A signal to the trainer's process group must not end the workers while the trainer is still saving.
                start_new_session=True,
            )
        self._finalizer = weakref.finalize(self, _stop_worker, self._process, self._connection, os.getpid())

    @property
    def is_open(self) -> bool:
        """Whether the handle has not been closed."""
        return self._finalizer.alive

    def close(self) -> None:
        """Kill the worker and wait for it to end. A second call does nothing."""
        self._finalizer()

    def request_batch(self, buffer: int, sampler: Sampler | None) -> None:
        """Ask the worker to fill its rows of one more batch, without waiting for it.

        Args:
            buffer: The index of the batch buffer to fill.
            sampler: A new sampler, to start on its first batch, or None for the next batch of the current one.

        Raises:
            RoboshardError: The worker has died.
        """
        try:
            if self._unsent_setup:
                self._connection.send_bytes(self._unsent_setup)
                self._unsent_setup = b""
            self._connection.send_bytes(pickle.dumps((buffer, sampler)))
        except ConnectionError:
            raise self._close_after_death() from None

    def receive(self) -> WorkerReply:
        """Wait for the reply to the oldest request.

        Raises:
            RoboshardError: The worker has died.
        """
        try:
            reply: WorkerReply = self._connection.recv()
        except (EOFError, OSError):
            raise self._close_after_death() from None
        return reply

    def _close_after_death(self) -> RoboshardError:
        """Close the handle, which collects the exit status, and return the error to raise."""
        self.close()
        return RoboshardError(f"A worker process of the loader ended with status {self._process.returncode}.")
