"""Reading shards from a file system."""

import contextlib
import errno
import mmap
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from xxhash import xxh3_64_intdigest

from loaders.reads import MAX_GAP, Bytes, Read, deliver
from roboshard.errors import StorageError

QUEUE_DEPTH = 16  # reads at a time that go to the device
_ALIGN = 4096
_HUGE_PAGE = 2 << 20
_O_DIRECT = getattr(os, "O_DIRECT", 0)


def huge_buffer(size: int) -> Bytes:
    """Memory in huge pages where Linux allows. A direct read then needs one transfer, and not one for every 4 kB."""
    memory = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    return array[-array.ctypes.data % _HUGE_PAGE :]


class DiskReader:
    """Safe for several threads. It keeps up to `most_open` shards open, and opens the others for each read."""

    def __init__(self, direct: bool, most_open: int, spread: int) -> None:
        """`spread` is the number of threads that share a batch even when nothing waits for the device."""
        self._direct = direct and bool(_O_DIRECT)
        self._most_open, self._spread = most_open, spread
        self._open: dict[tuple[str, str], tuple[int, bool]] = {}
        self._buffers = threading.local()
        self._gap = memoryview(bytearray(MAX_GAP))
        self._pool = ThreadPoolExecutor(max(QUEUE_DEPTH, spread))

    def read_all(self, reads: Sequence[Read]) -> None:
        # Copying from the page cache is fastest with few threads, and a device with many.
        ways = self._spread if not self._direct and self._cached(reads[0]) and self._cached(reads[-1]) else QUEUE_DEPTH
        if ways == 1 or len(reads) == 1:
            self._read_each(reads)
            return
        futures = [self._pool.submit(self._read_each, reads[way::ways]) for way in range(min(ways, len(reads)))]
        wait(futures)  # for all, even after a failure: the batch's memory is about to be used again
        for future in futures:
            future.result()

    def _cached(self, read: Read) -> bool:
        if (opened := self._open.get((read.storage.location, read.path))) and hasattr(os, "RWF_NOWAIT"):
            with contextlib.suppress(OSError):
                return os.preadv(opened[0], [self._gap[:1]], (read.start + read.stop) // 2, os.RWF_NOWAIT) > 0
        return False

    def _read_each(self, reads: Sequence[Read]) -> None:
        for read in reads:
            key = (read.storage.location, read.path)
            try:
                opened = self._open.get(key) or self._open_shard(read)
                if len(self._open) < self._most_open:
                    self._open.setdefault(key, opened)
                try:
                    self._read(*opened, read)
                finally:
                    if self._open.get(key) is not opened:
                        os.close(opened[0])
            except FileNotFoundError:
                raise read.damaged("is missing") from None
            except OSError as error:
                raise StorageError(f"Cannot read {read.storage.url(read.path)}: {error.strerror}.") from None

    def _open_shard(self, read: Read) -> tuple[int, bool]:
        """A descriptor, and whether it bypasses the page cache. Some file systems refuse that only when read."""
        path = read.storage.url(read.path)
        if self._direct:
            try:
                with contextlib.ExitStack() as undo:
                    descriptor = os.open(path, os.O_RDONLY | _O_DIRECT)
                    undo.callback(os.close, descriptor)
                    os.preadv(descriptor, [self._buffer(_ALIGN).data], 0)
                    undo.pop_all()
                    return descriptor, True
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
        return os.open(path, os.O_RDONLY), False

    def _buffer(self, size: int) -> Bytes:
        buffer: Bytes | None = getattr(self._buffers, "own", None)
        if buffer is None or len(buffer) < size:
            buffer = self._buffers.own = huge_buffer(size)
        return buffer[:size]

    def _read(self, descriptor: int, direct: bool, read: Read) -> None:
        if direct or any(part[4] for part in read.parts):
            start, stop = read.start, read.stop
            if direct:
                start, stop = start - start % _ALIGN, stop + -stop % _ALIGN
            buffer = self._buffer(stop - start)
            count = os.preadv(descriptor, [buffer], start)  # type: ignore[list-item]
            if start + count < read.stop:
                raise read.damaged(f"is cut short: it ends before byte {read.stop:,}")
            deliver(read, buffer[read.start - start :])
            return
        # The kernel copies each part straight into the batch, and it is checked there.
        targets: list[Bytes | memoryview] = []
        position = read.start
        for offset, length, _, target, _ in read.parts:
            if offset > position:
                targets.append(self._gap[: offset - position])
            targets.append(target)
            position = offset + length
        if read.start + os.preadv(descriptor, targets, read.start) < read.stop:  # type: ignore[arg-type]
            raise read.damaged(f"is cut short: it ends before byte {read.stop:,}")
        for part in read.parts:
            if xxh3_64_intdigest(part[3]) != part[2]:  # type: ignore[arg-type]
                raise read.mismatch(part)

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1][0])
