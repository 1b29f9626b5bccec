"""A remote file as a seekable stream, so that a parquet or video decoder can read it through HTTP range requests."""

import bisect
import io
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

from roboshard.store.spans import merge_spans

Span = tuple[int, int]  # start and stop, in bytes

_MIN_REQUEST_BYTES = 128 << 10
_MAX_REQUEST_BYTES = 8 << 20  # unless a single read asks for more
_PARALLEL_REQUESTS = 16
_MAX_WASTE = 0.25  # unwanted bytes that may be fetched to save requests, as a fraction of the wanted bytes
_MAX_GAP_BYTES = 1 << 20  # a separate request is quicker than fetching a wider gap


def coalesce(spans: Iterable[Span]) -> list[Span]:
    """Return fewer spans that cover these, to save requests.

    Neighbouring spans are joined across the gap between them, narrowest gap first, within a budget of wasted bytes.
    """
    wanted = merge_spans((start, stop) for start, stop in spans if start < stop)
    gaps = [(stop, next_start) for (_, stop), (next_start, _) in pairwise(wanted)]
    gaps.sort(key=lambda gap: gap[1] - gap[0])

    budget = _MAX_WASTE * sum(stop - start for start, stop in wanted)
    filled_gaps = []
    for start, stop in gaps:
        width = stop - start
        if width > budget or width > _MAX_GAP_BYTES:
            break
        budget -= width
        filled_gaps.append((start, stop))
    return merge_spans(wanted + filled_gaps)


class _Buffer(NamedTuple):
    """Bytes that have been fetched, and the offset in the file at which they start."""

    start: int
    data: memoryview

    @property
    def stop(self) -> int:
        return self.start + len(self.data)


class RangeReader(io.RawIOBase):
    """A read-only file whose bytes are fetched on demand.

    Requests start small after a seek, and double in size while the file is read sequentially.

    Args:
        size: The file's size in bytes.
        fetch: Takes a start and a stop offset, and returns those bytes.

    Attributes:
        read_ahead: A caller may set this at any time. Requests then do not grow, and each one goes this many bytes past
            what was asked for.
    """

    def __init__(self, size: int, fetch: Callable[[int, int], memoryview]) -> None:
        self.read_ahead: int | None = None
        self._size = size
        self._fetch = fetch
        self._position = 0
        self._buffer = _Buffer(0, memoryview(b""))  # the one that the last read ended in
        self._preloaded: list[_Buffer] = []  # sorted by start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = origin + offset
        return self._position

    def preload(self, spans: Iterable[Span]) -> None:
        """Fetch these byte spans in parallel, and keep them for the reads that follow, until the next preload."""
        # A caller learns the spans from the file's footer. The request for that often brought the end of the data with
        # it, or all of a small file, and those bytes are not fetched again.
        has_tail = self._buffer.stop == self._size
        fetch_until = self._buffer.start if has_tail else self._size
        clipped = [(max(start, 0), min(stop, fetch_until)) for start, stop in spans]

        requests = []
        for start, stop in coalesce(clipped):
            for offset in range(start, stop, _MAX_REQUEST_BYTES):
                requests.append((offset, min(offset + _MAX_REQUEST_BYTES, stop)))
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            self._preloaded = list(pool.map(lambda span: self._fetch_buffer(*span), requests))
        if has_tail:
            self._preloaded.append(self._buffer)

    def readinto(self, buffer: Any, /) -> int:
        target = memoryview(buffer).cast("B")
        wanted = max(0, min(len(target), self._size - self._position))
        done = 0
        while done < wanted:
            if not 0 <= self._position - self._buffer.start < len(self._buffer.data):
                self._buffer = self._next_buffer(wanted - done)
            offset = self._position - self._buffer.start
            piece = self._buffer.data[offset : offset + wanted - done]
            target[done : done + len(piece)] = piece
            done += len(piece)
            self._position += len(piece)
        return done

    def _next_buffer(self, wanted: int) -> _Buffer:
        """Find or fetch a buffer that contains the current position."""
        position = self._position
        index = bisect.bisect_right(self._preloaded, position, key=lambda buffer: buffer.start) - 1
        if index >= 0 and position < self._preloaded[index].stop:
            return self._preloaded[index]

        stop = min(self._size, position + self._request_size(wanted))
        current = self._buffer
        if position < current.start < stop <= current.stop:
            # The request would start before the current buffer and end inside it, as when a footer proves longer than
            # the first guess. Only the missing front is fetched.
            front = self._fetch(position, current.start)
            return _Buffer(position, memoryview(b"".join([front, current.data])))
        return self._fetch_buffer(position, stop)

    def _fetch_buffer(self, start: int, stop: int) -> _Buffer:
        return _Buffer(start, self._fetch(start, stop))

    def _request_size(self, wanted: int) -> int:
        if self.read_ahead is not None:
            return wanted + self.read_ahead
        is_sequential = self._position == self._buffer.stop
        doubled = min(2 * len(self._buffer.data), _MAX_REQUEST_BYTES) if is_sequential else 0
        return max(_MIN_REQUEST_BYTES, doubled, wanted)
