"""A remote file as a seekable stream, made of ranged requests."""

import bisect
import io
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Span = tuple[int, int]  # start and stop, in bytes

_FIRST_WINDOW = 128 << 10
_LAST_WINDOW = 8 << 20
_AT_ONCE = 16  # requests
_WASTE = 0.25  # of the wanted bytes, that may be read through to save requests
_WIDEST_GAP = 1 << 20  # a request of its own is quicker than reading through more


def coalesce(spans: Iterable[Span]) -> list[Span]:
    """Fewer spans that cover these. The narrowest gaps are read through first, as far as the waste allows."""
    joined: list[Span] = []
    for start, stop in sorted(span for span in spans if span[0] < span[1]):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(stop, joined[-1][1]))
        else:
            joined.append((start, stop))
    allowance = _WASTE * sum(stop - start for start, stop in joined)
    bridged = set()
    for gap, at in sorted((joined[at][0] - joined[at - 1][1], at) for at in range(1, len(joined))):
        allowance -= gap
        if allowance < 0 or gap > _WIDEST_GAP:
            break
        bridged.add(at)
    merged: list[Span] = []
    for at, (start, stop) in enumerate(joined):
        merged.append((merged.pop()[0] if at in bridged else start, stop))
    return merged


class RangeReader(io.RawIOBase):
    """Its requests start small after a seek, and double while reading goes straight on.

    Args:
        size: The file's.
        fetch: Gets the bytes from a start to a stop.
    """

    def __init__(self, size: int, fetch: Callable[[int, int], memoryview]) -> None:
        self.read_ahead: int | None = None  # if set, each request goes just so far past what is asked for
        self._size = size
        self._fetch = fetch
        self._position = 0
        self._start = 0  # of the window
        self._window = memoryview(b"")
        self._preloaded: list[tuple[int, memoryview]] = []  # by start

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def preload(self, spans: Iterable[Span]) -> None:
        """Fetch these parts side by side, and keep them for the reads that follow."""
        # The request for a footer often brings the end of the data with it, or all of a small file.
        tail = [(self._start, self._window)] if self._start + len(self._window) == self._size else []
        end = self._start if tail else self._size
        merged = coalesce((max(start, 0), min(stop, end)) for start, stop in spans)
        pieces = [
            (at, min(at + _LAST_WINDOW, stop)) for start, stop in merged for at in range(start, stop, _LAST_WINDOW)
        ]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            self._preloaded = [*pool.map(lambda span: (span[0], self._fetch(*span)), pieces), *tail]

    def readinto(self, buffer: Any, /) -> int:
        target = memoryview(buffer).cast("B")
        wanted = max(0, min(len(target), self._size - self._position))
        done = 0
        while done < wanted:
            if not 0 <= self._position - self._start < len(self._window):
                self._start, self._window = self._next_window(wanted - done)
            inside = self._position - self._start
            piece = self._window[inside : inside + wanted - done]
            target[done : done + len(piece)] = piece
            done += len(piece)
            self._position += len(piece)
        return done

    def _next_window(self, wanted: int) -> tuple[int, memoryview]:
        before = bisect.bisect_right(self._preloaded, self._position, key=lambda piece: piece[0])
        if before:
            start, data = self._preloaded[before - 1]
            if self._position < start + len(data):
                return start, data
        stop = min(self._size, self._position + self._request_size(wanted))
        if self._position < self._start < stop <= self._start + len(self._window):  # as for a footer that is long
            return self._position, memoryview(b"".join([self._fetch(self._position, self._start), self._window]))
        return self._position, self._fetch(self._position, stop)

    def _request_size(self, wanted: int) -> int:
        if self.read_ahead is not None:
            return wanted + self.read_ahead
        goes_straight_on = self._position == self._start + len(self._window)
        doubled = min(2 * len(self._window), _LAST_WINDOW) if goes_straight_on else 0
        return max(_FIRST_WINDOW, doubled, wanted)
