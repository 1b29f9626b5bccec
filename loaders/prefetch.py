"""The parent's side of the helper process: starting it, asking ahead, and lending out shared memory."""

import contextlib
import mmap
import os
import socket
import subprocess
import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Generator, Iterable
from multiprocessing.connection import Connection
from typing import TypeVar

import numpy as np

from loaders.assemble import Batch, Request, pictures
from loaders.helper import Setup
from loaders.mixture import Mixture
from loaders.options import ReadOptions
from loaders.reader import is_remote
from loaders.reads import Bytes
from roboshard.errors import RoboshardError
from roboshard.machine import cores

Label = TypeVar("Label")

_MEMORY = 256 << 20  # for batches that are read ahead, unless two are more
_MOST_AHEAD = 64
_MOST_LENT = 4  # batches that a caller can hold before it gets copies
# The parent's import path goes first, so that the helper runs the same code wherever that was found.
_START = "import sys; sys.path[:0] = sys.argv[4:]; from loaders.helper import serve; serve(*map(int, sys.argv[1:4]))"


def _anonymous_file(size: int) -> int:
    """Shared memory with no name: it cannot be left behind, and the size of /dev/shm does not limit it."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("roboshard-batches")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


def _stop(process: "subprocess.Popen[bytes]", connection: Connection, owner: int) -> None:
    connection.close()
    if os.getpid() == owner:
        process.kill()
        process.wait()


class Prefetcher:
    """One helper process. Any exception closes it, and then a new one is needed."""

    def __init__(self, mixture: Mixture, options: ReadOptions, batch_size: int, run_length: int = 1) -> None:
        self._mixture, self.batch_size, self._owner = mixture, batch_size, os.getpid()
        self._slot_bytes = (batch_size * mixture.sample_bytes // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        threads = options.num_workers or min(cores(), 16)
        # Batches come back in order, so keeping so many requests going takes more than so many asked for.
        ahead = -(-2 * options.in_flight * run_length // batch_size) if is_remote(mixture) else 0
        self._ahead = max(2, min(max(ahead, min(threads, 4) + 2), _MEMORY // self._slot_bytes, _MOST_AHEAD))
        batches = self._ahead if is_remote(mixture) else min(threads, self._ahead)
        self._free = list(reversed(range(self._ahead + 1 + _MOST_LENT)))
        self._lent: dict[int, weakref.ref[Bytes]] = {}
        self._asked: deque[int] = deque()
        self._answers: dict[int, Batch | Exception] = {}

        arena = _anonymous_file(len(self._free) * self._slot_bytes)
        ours, theirs = socket.socketpair()
        with ours, theirs, open(arena, "rb"):
            self._arena = mmap.mmap(arena, 0)
            numbers = (theirs.fileno(), arena, self._owner)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, numbers), *map(os.path.abspath, sys.path)],
                pass_fds=numbers[:2],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
                start_new_session=True,  # a signal to the trainer's group leaves it time to save
            )
            ours.setblocking(True)  # whatever socket.setdefaulttimeout says
            theirs.setblocking(True)
            self._connection = Connection(ours.detach())
        self.close = weakref.finalize(self, _stop, self._process, self._connection, self._owner)
        self._setup: Setup | None = Setup(mixture, options, self._slot_bytes, batches, -(-threads // batches))

    @property
    def usable(self) -> bool:
        """False once closed, and in a forked child, which needs a helper of its own."""
        return self.close.alive and os.getpid() == self._owner

    @contextlib.contextmanager
    def _talking(self) -> Generator[None, None, None]:
        try:
            yield
        except (EOFError, ConnectionError):
            self.close()
            status = self._process.returncode
            raise RoboshardError(
                f"The loader's helper process ended with status {status}. Did memory run out?"
            ) from None
        except BaseException:
            self.close()  # half a message may have gone through
            raise

    def _ask(self, request: Request) -> None:
        self._reclaim()
        self._asked.append(self._free.pop())
        with self._talking():
            if self._setup:
                self._connection.send(self._setup)
                self._setup = None
            self._connection.send((self._asked[-1], request))

    def _next_answer(self) -> tuple[int, Batch | Exception]:
        with self._talking():
            while self._asked[0] not in self._answers:
                slot, answer = self._connection.recv()
                self._answers[slot] = answer
            slot = self._asked.popleft()
            return slot, self._answers.pop(slot)

    def _reclaim(self) -> None:
        for slot in [slot for slot, memory in self._lent.items() if memory() is None]:
            del self._lent[slot]
            self._free.append(slot)

    def _lend(self, slot: int) -> Bytes:
        """The slot's memory. Every view of it, in NumPy or torch, keeps this array alive, and so the slot taken."""
        memory = np.frombuffer(self._arena, np.uint8, self._slot_bytes, slot * self._slot_bytes)
        if len(self._lent) < _MOST_LENT:
            self._lent[slot] = weakref.ref(memory)
            return memory
        self._free.append(slot)
        return memory.copy()

    def batches(self, requests: Iterable[tuple[Label, Request]]) -> Generator[tuple[Label, Batch], None, None]:
        """Each request's batch, in order. What an earlier call left unread is thrown away."""
        while self._asked:
            self._free.append(self._next_answer()[0])
        waiting = iter(requests)
        labels: deque[Label] = deque()

        def top_up() -> None:
            while len(labels) < self._ahead and (entry := next(waiting, None)):
                labels.append(entry[0])
                self._ask(entry[1])

        top_up()
        while labels:
            slot, answer = self._next_answer()
            if isinstance(answer, Exception):
                self.close()  # rather than wait for the batches after it, which may each take as long to fail
                raise answer
            label = labels.popleft()
            top_up()
            self._reclaim()
            yield label, pictures(self._mixture, len(answer["sample_mask"]), self._lend(slot)) | answer
