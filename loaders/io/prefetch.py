"""Starts a worker's reads of shards ahead of the batches that need them, within a memory budget.

A read is one request for a byte range that covers some payloads (pictures, depth maps or latents). There are two kinds:

- A read in place goes from a file system straight into its batch's buffer. It can only start once the batch has a
  buffer, and it takes nothing from the budget.
- A buffered read goes into memory of its own. It starts as early as the budget allows, may serve several batches, and
  gives its memory back to the budget when the last of them is finished.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from roboshard.loaders.io.disk import PendingRead
from roboshard.loaders.io.fetcher import Fetcher
from roboshard.loaders.io.reads import BatchTarget, Bytes, Payload, Read


class _FetchedRange(NamedTuple):
    """The bytes of a shard from `start` up to `stop`, which have arrived or are on their way."""

    start: int
    stop: int
    data: "Future[Bytes] | None"


_NOTHING_FETCHED = _FetchedRange(start=0, stop=0, data=None)  # for a read whose payloads are all in the disk cache


class Prefetcher:
    """Gets each batch's payloads into its memory, verified.

    For each batch, in order, call `add` with its reads, then `begin_batch`, then `finish_batch`. The first two may run
    several batches ahead of the third.

    Args:
        fetcher: Makes the requests.
        budget: The most bytes that buffered reads hold at a time. The reads of the batch that is being finished start
            even if they exceed it.
    """

    def __init__(self, fetcher: Fetcher, budget: int) -> None:
        self._fetcher = fetcher
        self._free_bytes = budget  # negative while one batch needs more than the budget
        self._reads_by_batch: defaultdict[int, list[Read]] = defaultdict(list)
        # Buffered reads that have not started, as a heap of (first batch that needs it, order of arrival, read).
        self._queue: list[tuple[int, int, Read]] = []
        self._arrivals = itertools.count()
        self._fetched: dict[Read, _FetchedRange] = {}  # buffered reads that have started and are still needed
        self._pending_in_place: dict[int, list[PendingRead]] = {}  # by batch

    def add(self, reads: Iterable[Read]) -> None:
        """Register reads for later batches, without starting any."""
        for read in reads:
            for batch in read.payloads:
                self._reads_by_batch[batch].append(read)
            if not read.in_place:
                first_batch = min(read.payloads)
                heapq.heappush(self._queue, (first_batch, next(self._arrivals), read))

    def start_buffered_reads(self, current_batch: int) -> None:
        """Start every buffered read that `current_batch` needs, and then later ones for as long as they fit."""
        while self._queue:
            first_batch, _, read = self._queue[0]
            is_needed_now = first_batch <= current_batch
            fits_in_budget = read.stop - read.start <= self._free_bytes
            if not (is_needed_now or fits_in_budget):
                return
            heapq.heappop(self._queue)
            fetched = self._fetch_uncached(read)
            self._fetched[read] = fetched
            self._free_bytes -= fetched.stop - fetched.start

    def begin_batch(self, batch: int, buffer: memoryview) -> bool:
        """Start a batch's reads in place.

        Args:
            batch: The batch's number.
            buffer: Its buffer.

        Returns:
            Whether any of these reads is waiting for the disk, because the page cache did not have its bytes.
        """
        reads = [read for read in self._reads_by_batch[batch] if read.in_place]
        pending = self._fetcher.disk.read_in_place(reads, batch, buffer)
        self._pending_in_place[batch] = pending
        return bool(pending)

    def finish_batch(self, batch: int, target: BatchTarget) -> None:
        """Wait until all of a batch's payloads are verified and written.

        Args:
            batch: The batch's number.
            target: Its memory, with the buffer that `begin_batch` was given.

        Raises:
            DamagedError: A shard is missing or cut short, or a payload fails its checksum.
            StorageError: A shard cannot be read.
        """
        self.start_buffered_reads(batch)

        for read, bytes_read in self._pending_in_place.pop(batch):
            if bytes_read.result() < read.stop - read.start:
                raise read.truncation_error()
            corrupt = read.find_corrupt_payload(batch, target.buffer)
            if corrupt is not None:
                raise read.checksum_error(corrupt)

        for read in self._reads_by_batch.pop(batch):
            if read.in_place:
                continue
            self._write_with_retry(read, read.payloads.pop(batch), target)
            if not read.payloads:
                # No later batch needs this read, so its memory can go to the next reads in the queue.
                start, stop, _ = self._fetched.pop(read)
                self._free_bytes += stop - start
                self.start_buffered_reads(batch)

    def cancel(self) -> None:
        """Cancel the buffered reads that are still on their way."""
        for fetched in self._fetched.values():
            if fetched.data:
                fetched.data.cancel()

    def _fetch_uncached(self, read: Read) -> _FetchedRange:
        """Start a buffered read, narrowed to the payloads that the disk cache lacks."""
        cache = self._fetcher.cache
        if not cache or read.shard_set.storage.is_local:
            return _FetchedRange(read.start, read.stop, self._fetcher.fetch(read, read.start, read.stop))
        all_payloads = itertools.chain.from_iterable(read.payloads.values())
        uncached = [payload for payload in all_payloads if not cache.has(read.path, payload)]
        return self._fetch_payloads(read, uncached) if uncached else _NOTHING_FETCHED

    def _fetch_payloads(self, read: Read, payloads: Sequence[Payload]) -> _FetchedRange:
        """Start one request for the smallest range that covers these payloads."""
        start = min(payload.offset for payload in payloads)
        stop = max(payload.offset + payload.length for payload in payloads)
        return _FetchedRange(start, stop, self._fetcher.fetch(read, start, stop))

    def _write_with_retry(self, read: Read, payloads: list[Payload], target: BatchTarget) -> None:
        corrupt = self._write_payloads(read, payloads, self._fetched[read], target)
        if corrupt and not read.shard_set.storage.is_local:
            # The damage may have happened on the network or in the cache, so these are downloaded once more.
            self._fetcher.counts.retries += 1
            corrupt = self._write_payloads(read, corrupt, self._fetch_payloads(read, corrupt), target)
        if corrupt:
            raise read.checksum_error(corrupt[0])

    def _write_payloads(
        self, read: Read, payloads: list[Payload], fetched: _FetchedRange, target: BatchTarget
    ) -> list[Payload]:
        """Write each payload from the fetched range, or from the cache if it is outside that range.

        Payloads that were downloaded are added to the cache. Returns the payloads that failed their checksum.
        """
        cache = None if read.shard_set.storage.is_local else self._fetcher.cache
        corrupt = []
        to_cache = []
        for payload in payloads:
            if fetched.data and fetched.start <= payload.offset < fetched.stop:
                offset = payload.offset - fetched.start
                stored = fetched.data.result()[offset : offset + payload.length]
                if len(stored) < payload.length:
                    raise read.truncation_error()
                if read.verify_and_write(payload, stored, target):
                    to_cache.append((payload, stored))
                else:
                    corrupt.append(payload)
            elif cache and read.verify_and_write(payload, cache.get(read.path, payload), target):
                self._fetcher.counts.cache_hits += 1
            else:
                corrupt.append(payload)
        if cache and to_cache:
            cache.put(read.path, dict(to_cache))
        return corrupt
