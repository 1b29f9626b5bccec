"""Keeps worker processes a few batches ahead of the training loop, and manages the shared memory that they fill.

The shared memory is a fixed number of batch buffers. Each goes round three states:

    free ──► filling (every worker writes its own rows) ──► lent (the caller holds views of it) ──► free

A lent buffer becomes free when the caller's last view of it has been garbage-collected.
"""

import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import replace

import numpy as np

from roboshard.loaders.batching.assemble import Processing, WorkerJob
from roboshard.loaders.batching.collate import Batch, FilledRows, collate
from roboshard.loaders.batching.layout import BatchLayout
from roboshard.loaders.io.fetcher import wants_direct_io
from roboshard.loaders.io.reads import Bytes, ReadCounts
from roboshard.loaders.options import ReadOptions
from roboshard.loaders.sampling.sampler import Sampler, WorkerAssignment
from roboshard.loaders.shared_memory import SharedArray
from roboshard.loaders.views.mixture import Mixture
from roboshard.loaders.workers.huge_pages import HUGE_PAGE, use_huge_pages
from roboshard.loaders.workers.process import WorkerProcess
from roboshard.loaders.workers.sizing import PoolSizing
from roboshard.loaders.workers.worker import WorkerSetup

PinMemory = Callable[[Bytes, object], None]  # (memory, owner): pins the memory for a GPU while the owner lives

_MAX_LENT = 5  # a caller that holds this many batches gets copies, so that the workers never run out of buffers


class WorkerPool:
    """Worker processes that each fill their own rows of every batch.

    Any error while batches are made closes the pool, and the caller then needs a new one.

    Args:
        mixture: The datasets to read.
        layout: Where a batch's arrays lie in its buffer.
        processing: What the workers do to samples after reading them.
        options: How shards are read. The workers split `in_flight` equally.
        sizing: The number of workers, and how far they run ahead.
        pin_memory: Called for each buffer before its first use, if batches go to a GPU.

    Attributes:
        layout: As given.
        processing: As given.
        read_counts: Each worker's totals, as of its latest batch.
    """

    def __init__(
        self,
        mixture: Mixture,
        layout: BatchLayout,
        processing: Processing,
        options: ReadOptions,
        sizing: PoolSizing,
        pin_memory: PinMemory | None = None,
    ) -> None:
        self.layout = layout
        self.processing = processing
        self._mixture = mixture
        self._batches_ahead = sizing.batches_ahead
        self._pin_memory = pin_memory
        self._owner_pid = os.getpid()

        direct_io = wants_direct_io(mixture.versions, options)
        self._wants_huge_pages = direct_io and layout.nbytes >= HUGE_PAGE
        self._buffer_bytes = layout.nbytes
        if self._wants_huge_pages:
            self._buffer_bytes += -layout.nbytes % HUGE_PAGE  # up to whole huge pages
        max_buffers = sizing.batches_ahead + _MAX_LENT + 1
        self._buffers = SharedArray((max_buffers, self._buffer_bytes), np.uint8)
        self._buffers_used = 0  # the others have never been written to, and so take no memory
        # The three states, each with the indices of its buffers.
        self._free: list[int] = []
        self._filling: deque[int] = deque()  # oldest first
        self._lent: dict[int, weakref.ref[Bytes]] = {}

        worker_options = replace(options, in_flight=math.ceil(options.in_flight / sizing.workers), direct_io=direct_io)
        worker_budget = sizing.read_budget // sizing.workers
        self._workers = []
        for index in range(sizing.workers):
            assignment = WorkerAssignment(index, sizing.workers, sizing.samples_per_read)
            job = WorkerJob(mixture, layout, processing, assignment, worker_budget)
            self._workers.append(WorkerProcess(WorkerSetup(job, worker_options, self._buffers)))
        self.read_counts = [ReadCounts() for _ in self._workers]

    @property
    def is_usable(self) -> bool:
        """False once the pool is closed, and in a forked child, which needs workers of its own."""
        return all(worker.is_open for worker in self._workers) and os.getpid() == self._owner_pid

    def close(self) -> None:
        """Stop the workers. Batches that the caller holds stay valid."""
        for worker in self._workers:
            worker.close()

    def drain(self) -> None:
        """Wait for and discard the batches that an abandoned iteration had requested.

        If one of them failed, the pool closes without raising, since nobody wanted that batch.
        """
        try:
            while self._filling:
                self._wait_for_oldest()
                self._free.append(self._filling.popleft())
        except Exception:
            self.close()
        except BaseException:
            self.close()
            raise

    def batches(self, sampler: Sampler) -> Generator[Batch, None, None]:
        """Yield a sampler's batches in order. After an abandoned iteration, call `drain` first.

        Args:
            sampler: Gives the samples of each batch. Every worker gets a copy.

        Yields:
            Batches of NumPy arrays, whose pictures are views of shared memory.

        Raises:
            RoboshardError: A worker failed to read or transform a sample, or died.
        """
        requested = 0

        def request_ahead() -> None:
            nonlocal requested
            self._reclaim_lent()
            while requested < sampler.batch_count and len(self._filling) < self._batches_ahead:
                buffer = self._free.pop() if self._free else self._new_buffer()
                self._filling.append(buffer)
                new_sampler = sampler if requested == 0 else None
                for worker in self._workers:
                    worker.request_batch(buffer, new_sampler)
                requested += 1

        try:
            request_ahead()
            for _ in range(sampler.batch_count):
                filled = self._wait_for_oldest()
                arrays = self.layout.views(self._lend(self._filling.popleft()))
                request_ahead()
                yield collate(self._mixture, self.processing.form, arrays, filled)
                del arrays  # or they would keep their buffer lent during the next wait
        except GeneratorExit:
            raise  # the caller has only stopped iterating, and the workers can be used again
        except BaseException:
            # A message may be half sent, and the batches behind a failed one could each take as long to fail.
            self.close()
            raise

    def _wait_for_oldest(self) -> list[FilledRows]:
        """Wait until every worker has filled its rows of the oldest requested batch."""
        filled = []
        for index, worker in enumerate(self._workers):
            reply = worker.receive()
            if isinstance(reply, Exception):
                raise reply
            rows, read_counts = reply
            filled.append(rows)
            self.read_counts[index] = read_counts
        return filled

    def _memory(self, buffer: int) -> Bytes:
        """Return a new array over one buffer. NumPy makes it the `base` of every view that is taken from it."""
        return np.frombuffer(self._buffers.mapping, np.uint8, self._buffer_bytes, offset=buffer * self._buffer_bytes)

    def _new_buffer(self) -> int:
        """Prepare a buffer that has not been used yet, and return its index."""
        buffer = self._buffers_used
        self._buffers_used += 1
        if self._wants_huge_pages:
            use_huge_pages(self._buffers.descriptor, buffer * self._buffer_bytes, self._buffer_bytes)
        if self._pin_memory:
            self._pin_memory(self._memory(buffer), self)
        return buffer

    def _lend(self, buffer: int) -> Bytes:
        """Return a filled buffer's memory, or a copy of it if the caller already holds too many.

        Every NumPy or torch view keeps the returned array alive, so a weak reference to it shows when all are gone.
        """
        memory = self._memory(buffer)
        self._reclaim_lent()
        if len(self._lent) < _MAX_LENT:
            self._lent[buffer] = weakref.ref(memory)
            return memory
        copy = memory.copy()
        self._free.append(buffer)
        return copy

    def _reclaim_lent(self) -> None:
        """Free the buffers of which the caller holds no view any more."""
        released = [buffer for buffer, reference in self._lent.items() if reference() is None]
        for buffer in released:
            del self._lent[buffer]
            self._free.append(buffer)
