"""The helper process: it fills shared memory with the batches that its parent asks for."""

import contextlib
import mmap
import os
import resource
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np

from loaders.assemble import Request
from loaders.mixture import Mixture
from loaders.options import ReadOptions
from loaders.reader import BatchReader
from roboshard.errors import RoboshardError
from roboshard.machine import exit_with_parent


@dataclass(frozen=True)
class Setup:
    """The parent's first message. Each later one is (slot, Request), and is answered by (slot, batch or error)."""

    mixture: Mixture
    options: ReadOptions
    slot_bytes: int
    batches: int  # that are worked on at a time
    spread: int  # threads for each of them


def _as_answer(error: Exception) -> Exception:
    if isinstance(error, RoboshardError):
        return error
    return RuntimeError("The loader's helper process failed:\n" + "".join(traceback.format_exception(error)))


def serve(socket: int, arena: int, parent: int) -> None:
    exit_with_parent(parent)  # the socket alone would not tell, if the parent has forked
    with contextlib.suppress(OSError, ValueError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 18), hard))
    with contextlib.suppress(AttributeError, OSError):
        # Or the thread that a request wakes would take the core from the trainer that sent it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with contextlib.suppress(EOFError, ConnectionError):
        _answer_requests(Connection(socket), arena)
    os._exit(0)  # without waiting for reads that nobody wants


def _answer_requests(connection: Connection, arena: int) -> None:
    setup: Setup = connection.recv()
    slots = np.frombuffer(mmap.mmap(arena, 0), np.uint8).reshape(-1, setup.slot_bytes)
    sending = threading.Lock()
    reader: BatchReader | Exception
    try:
        setup.mixture.fetch_tables()
        reader = BatchReader(setup.mixture, setup.options, setup.spread)
    except Exception as error:
        reader = error

    def answer(slot: int, request: Request) -> None:
        result: object
        try:
            result = _as_answer(reader) if isinstance(reader, Exception) else reader.read(request, slots[slot])
        except Exception as error:
            result = _as_answer(error)
        with sending:
            connection.send((slot, result))

    pool = ThreadPoolExecutor(setup.batches)
    while True:
        pool.submit(answer, *connection.recv())
