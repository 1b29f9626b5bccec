"""Reads byte ranges of shards from a local or network file system.

Bytes that are in the page cache are copied at once, on the caller's thread. All other reads go to a thread pool, so
that many wait for the device at the same time. With direct I/O (O_DIRECT) the page cache is bypassed.
"""

import errno
import mmap
import os
import resource
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from roboshard.errors import StorageError
from roboshard.loaders.io.reads import Bytes, Read, ReadCounts

# A read that a thread is making straight into a batch's buffer. The future gives the number of bytes read.
PendingRead = tuple[Read, "Future[int]"]

_ShardKey = tuple[str, str]  # a store's location, and a shard's path in it

_THREADS = 16
_O_DIRECT = getattr(os, "O_DIRECT", 0)
_RWF_NOWAIT = getattr(os, "RWF_NOWAIT", None)  # makes a read fail if it would have to wait for the device

# The descriptors that all the DiskReaders of this process keep open, since they share one limit on open files.
_process_descriptors: set[int] = set()


def page_aligned(size: int) -> Bytes:
    """Allocate `size` uninitialized bytes that start on a page boundary, as direct I/O requires."""
    memory = np.empty(size + mmap.PAGESIZE, np.uint8)
    start = -memory.ctypes.data % mmap.PAGESIZE
    return memory[start : start + size]


def _close_all(descriptors: dict[_ShardKey, int]) -> None:
    for descriptor in descriptors.values():
        _process_descriptors.discard(descriptor)
        os.close(descriptor)


class DiskReader:
    """Reads shards on a file system. It is safe for several threads.

    Args:
        direct_io: Whether to bypass the page cache, where the file system allows it.
        counts: The totals to which it adds its requests and bytes.
    """

    def __init__(self, direct_io: bool, counts: ReadCounts) -> None:
        self._direct_io = direct_io and bool(_O_DIRECT)
        self._can_scatter = True  # until the file system refuses a direct read into several buffers
        self._counts = counts
        self._descriptors: dict[_ShardKey, int] = {}
        # Shards stay open up to a quarter of the limit on open files. Any others are opened for a single read.
        open_file_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_descriptors = open_file_limit // 4
        self._scratch = page_aligned(0).data
        self._threads = ThreadPoolExecutor(_THREADS)
        weakref.finalize(self, _close_all, self._descriptors).atexit = False

    def fetch(self, read: Read, start: int, stop: int) -> "Future[Bytes]":
        """Start reading a byte range into new memory.

        Args:
            read: Names the shard.
            start: The first byte to read.
            stop: The byte after the last.

        Returns:
            A future of the bytes. They are fewer if the shard ends early.
        """
        self._counts.requests += 1
        self._counts.bytes += stop - start
        if not self._direct_io:
            data = np.empty(stop - start, np.uint8)
            if self._try_page_cache(read, [data.data], start, stop):
                done: Future[Bytes] = Future()
                done.set_result(data)
                return done
        return self._threads.submit(self._read_range, read, start, stop)

    def read_in_place(self, reads: list[Read], batch: int, buffer: memoryview) -> list[PendingRead]:
        """Have the kernel write each payload (a picture or a latent) straight into its batch.

        Args:
            reads: Those of the batch whose `in_place` is true.
            batch: The batch's number.
            buffer: The batch's memory.

        Returns:
            The reads that went to a thread, which the caller must wait for and verify. The others came from the page
            cache, and are complete and verified.
        """
        self._counts.requests += len(reads)
        self._counts.bytes += sum(read.stop - read.start for read in reads)
        # Build all lists first. Copying pictures in between would evict the `Read` objects from the CPU's caches.
        scatter_lists = [self._scatter_list(read, batch, buffer) for read in reads]
        pending = []
        for read, pieces in zip(reads, scatter_lists, strict=True):
            was_cached = self._try_page_cache(read, pieces, read.start, read.stop)
            if not was_cached or read.find_corrupt_payload(batch, buffer):  # the caller reports lasting damage
                pending.append((read, self._threads.submit(self._read_scattered, read, pieces)))
        return pending

    def _scatter_list(self, read: Read, batch: int, buffer: memoryview) -> list[memoryview]:
        """List the memory for each consecutive piece of a read: the batch's for a payload, and scratch for a gap."""
        pieces = []
        position = read.start
        for offset, length, _, target, _ in read.payloads[batch]:  # `offset` is in the shard, `target` in `buffer`
            if offset > position:
                pieces.append(self._scratch_memory(offset - position))
            pieces.append(buffer[target : target + length])
            position = offset + length
        return pieces

    def _scratch_memory(self, size: int) -> memoryview:
        """Return memory for bytes that are thrown away. Nothing reads it, so all reads share it."""
        scratch = self._scratch  # held locally, since another thread may replace it
        if len(scratch) < size:
            scratch = page_aligned(size).data
            self._scratch = scratch
        return scratch[:size]

    def _try_page_cache(self, read: Read, pieces: list[memoryview], start: int, stop: int) -> bool:
        """Fill `pieces` if that needs no wait for the device, and return whether all were filled."""
        descriptor = self._descriptors.get((read.shard_set.storage.location, read.path))
        if descriptor is None or self._direct_io or _RWF_NOWAIT is None:
            return False
        try:
            return os.preadv(descriptor, pieces, start, _RWF_NOWAIT) == stop - start
        except (OSError, NotImplementedError):
            return False

    # The methods below run in the thread pool.

    def _read_scattered(self, read: Read, pieces: list[memoryview]) -> int:
        """Fill `pieces` with the read's range, and return the number of bytes that were read."""
        if self._can_scatter:
            bytes_read = self._preadv(read, pieces, read.start, self._direct_io)
            if bytes_read is not None:
                return bytes_read
            # Direct I/O needs each piece to be whole sectors of the device, and these pictures are not.
            self._can_scatter = False
        data = self._read_range(read, read.start, read.stop)
        if len(data) == read.stop - read.start:
            position = 0
            for piece in pieces:
                piece[:] = data[position : position + len(piece)].data
                position += len(piece)
        return len(data)

    def _read_range(self, read: Read, start: int, stop: int) -> Bytes:
        """Return a byte range. The whole pages around it are read, as direct I/O requires."""
        aligned_start = start - start % mmap.PAGESIZE
        aligned_stop = stop + -stop % mmap.PAGESIZE
        pages = page_aligned(aligned_stop - aligned_start)
        bytes_read = self._preadv(read, [pages.data], aligned_start, self._direct_io)
        if bytes_read is None:
            bytes_read = self._preadv(read, [pages.data], aligned_start, direct_io=False)
        return pages[:bytes_read][start - aligned_start : stop - aligned_start]

    def _preadv(self, read: Read, pieces: list[memoryview], offset: int, direct_io: bool) -> int | None:
        """Fill `pieces` from `offset` on. Returns the bytes read, or None if the file system refuses direct I/O."""
        key = (read.shard_set.storage.location, read.path)
        # The descriptors that stay open all have this reader's own mode, so a fallback read opens the shard anew.
        is_own_mode = direct_io == self._direct_io
        try:
            if is_own_mode and key in self._descriptors:
                return os.preadv(self._descriptors[key], pieces, offset)
            descriptor = os.open(read.url, os.O_RDONLY | (_O_DIRECT if direct_io else 0))
            stays_open = is_own_mode and self._keep_open(key, descriptor)
            try:
                return os.preadv(descriptor, pieces, offset)
            finally:
                if not stays_open:
                    os.close(descriptor)
        except FileNotFoundError:
            raise read.damage_error("is missing") from None
        except OSError as error:
            if direct_io and error.errno == errno.EINVAL:
                return None
            raise StorageError(f"Cannot read {read.url}: {error.strerror}.") from None

    def _keep_open(self, key: _ShardKey, descriptor: int) -> bool:
        """Keep a shard's descriptor for later reads. Returns False at the limit, or if another thread was first."""
        if len(_process_descriptors) >= self._max_descriptors:
            return False
        if self._descriptors.setdefault(key, descriptor) != descriptor:
            return False
        _process_descriptors.add(descriptor)
        return True
