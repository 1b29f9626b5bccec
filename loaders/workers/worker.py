"""The main loop of a loader's worker process, which fills its own rows of each batch in shared memory.

The messages on the socket to the training process are pickles:

1. The worker receives a `WorkerSetup`, once.
2. For each batch it receives the index of the buffer to fill, and a sampler if a new iteration starts with this batch.
3. For each batch, in order, it sends a `WorkerReply`.
"""

import contextlib
import gc
import os
import pickle
import resource
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection

from roboshard.errors import RoboshardError
from roboshard.loaders.batching.assemble import BatchAssembler, WorkerJob
from roboshard.loaders.batching.collate import FilledRows
from roboshard.loaders.io.fetcher import Fetcher
from roboshard.loaders.io.reads import ReadCounts
from roboshard.loaders.options import ReadOptions
from roboshard.loaders.sampling.sampler import Sampler
from roboshard.loaders.shared_memory import SharedArray
from roboshard.machine import exit_with_parent

# The rows that the worker filled and its totals since it started, or the error that stopped it.
WorkerReply = tuple[FilledRows, ReadCounts] | Exception

_MAX_OPEN_FILES = 1 << 18


@dataclass(frozen=True)
class WorkerSetup:
    """A worker's first message.

    Attributes:
        job: What to read, and how to make batches of it.
        options: How shards are read.
        buffers: The pool's batch buffers, uint8 (buffers, bytes).
    """

    job: WorkerJob
    options: ReadOptions
    buffers: SharedArray


def main(socket_descriptor: int, parent_pid: int) -> None:
    """Serve batches until the training process closes the socket or ends, and then exit the process."""
    # The socket alone would not show the parent's end, since the parent's forked children keep it open.
    exit_with_parent(parent_pid)
    _raise_open_file_limit()
    _use_batch_scheduling()
    connection = Connection(socket_descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            _serve(connection)
        except Exception as error:
            _report_failure(connection, error)
    os._exit(0)  # a normal exit would wait for threads whose reads nobody wants any more


def _raise_open_file_limit() -> None:
    """Allow more open files, so that more shards stay open between reads."""
    with contextlib.suppress(OSError, ValueError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, _MAX_OPEN_FILES), hard_limit))


def _use_batch_scheduling() -> None:
    """Keep a worker that a message wakes from taking the core of the training process that sent it."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _serve(connection: Connection) -> None:
    setup: WorkerSetup = connection.recv()
    setup.job.mixture.fetch_tables()
    fetcher = Fetcher(setup.job.mixture.versions, setup.options)
    gc.freeze()  # all that exists now lives as long as the worker, so the collector need not scan it again
    assembler = None
    unfinished_batches = 0
    is_waiting_for_disk = False
    while True:
        # Block for a request if there is nothing to do. While the disk is reading, also take the requests that have
        # already arrived, so that it stays busy while the oldest batch is verified.
        while unfinished_batches == 0 or (is_waiting_for_disk and connection.poll()):
            request: tuple[int, Sampler | None] = connection.recv()
            buffer, new_sampler = request
            if new_sampler:
                if assembler:
                    assembler.close()
                assembler = BatchAssembler(setup.job, fetcher, new_sampler)
            assert assembler
            is_waiting_for_disk = assembler.begin_batch(setup.buffers.array[buffer])
            unfinished_batches += 1
        assert assembler
        connection.send_bytes(pickle.dumps((assembler.finish_batch(), fetcher.counts), pickle.HIGHEST_PROTOCOL))
        unfinished_batches -= 1
        assembler.prefetch()


def _report_failure(connection: Connection, error: Exception) -> None:
    """Send the error as the next reply, and then ignore all requests until the parent stops this process.

    If the worker exited at once, the parent's next request would fail before the parent had read the error.
    """
    if not isinstance(error, RoboshardError):
        error = RuntimeError("A worker of the loader failed:\n" + "".join(traceback.format_exception(error)))
    connection.send(error)
    while True:
        connection.recv_bytes()
