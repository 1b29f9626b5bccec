"""Holds one process's disk reader, network reader and disk cache, and sends each read to the right reader."""

import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

from roboshard.loaders.io.disk import DiskReader
from roboshard.loaders.io.reads import Bytes, Read, ReadCounts
from roboshard.loaders.options import ReadOptions
from roboshard.machine import available_memory
from roboshard.store.version import Version

if TYPE_CHECKING:
    from roboshard.loaders.io.cache import RangeCache
    from roboshard.loaders.io.network import NetworkReader


def wants_direct_io(versions: Sequence[Version], options: ReadOptions) -> bool:
    """Decide whether local shards are read with O_DIRECT, which bypasses the page cache.

    Data that is too large to stay in the page cache is read three times as fast without it.

    Args:
        versions: The datasets that will be read.
        options: Their `direct_io` decides, if it is set.

    Returns:
        By default, whether the local shards are larger than half of the available memory.
    """
    if options.direct_io is not None:
        return options.direct_io
    local_bytes = 0
    for version in versions:
        if version.storage.is_local:
            local_bytes += sum(shard.size for shard in version.manifest.all_shards())
    return local_bytes > available_memory() // 2


class Fetcher:
    """Fetches byte ranges of shards, from a file system or an object store.

    It is safe for several threads. Its files and connections are closed when it is garbage-collected.

    Args:
        versions: The datasets that will be read. The network reader is started only if one of them is remote.
        options: The settings for direct I/O, requests and the cache.

    Attributes:
        counts: The totals of bytes, requests, retries and cache hits.
        disk: The reader for shards on a file system.
        cache: The disk cache for remote shards, if there is one. `fetch` does not look in it; its callers do.
    """

    def __init__(self, versions: Sequence[Version], options: ReadOptions) -> None:
        self.counts = ReadCounts()
        self.disk = DiskReader(wants_direct_io(versions, options), self.counts)
        self.cache: RangeCache | None = None
        self._network: NetworkReader | None = None
        if not all(version.storage.is_local for version in versions):
            # Importing obstore and asyncio at the top would slow the start of every worker that reads only local files.
            from roboshard.loaders.io import cache, network

            if options.cache_dir:
                self.cache = cache.RangeCache(options.cache_dir, options.cache_limit)
            self._network = network.NetworkReader(options.in_flight, options.deadline, self.counts)
            weakref.finalize(self, self._network.close).atexit = False

    def fetch(self, read: Read, start: int, stop: int) -> "Future[Bytes]":
        """Start fetching a byte range.

        Args:
            read: Names the shard.
            start: The first byte to fetch.
            stop: The byte after the last.

        Returns:
            A future of the bytes, which have not been verified. They are fewer if the shard ends early.
        """
        reader = self.disk if read.shard_set.storage.is_local else self._network
        assert reader
        return reader.fetch(read, start, stop)
