"""Reading shards from object stores: many requests in flight, retried, hedged, and bounded by a deadline."""

import asyncio
import contextlib
import math
import statistics
import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np
import obstore

from roboshard.errors import NotFoundError, RoboshardError
from roboshard.loaders.io.reads import Bytes, Counts, Read
from roboshard.store.storage import retry
from roboshard.store.storage.clients import Patience
from roboshard.store.storage.remote import RemoteStorage

_USUAL_READ = 512 << 10  # bytes; a larger read counts as several, both in flight and in the time that it may take
_TICK = 0.02  # seconds between looks at the slow reads
_SLOW = 3  # times the median, after which a read is sent again
_NEVER_SLOW = 0.1  # seconds
_SLOW_AT_FIRST = 1.0  # seconds, until there are enough reads for a median
_HEDGES = 0.1  # share of the reads in flight that may be second copies


@dataclass(eq=False, slots=True)
class _Download:
    read: Read
    start: int
    stop: int
    result: "Future[Bytes]" = field(default_factory=Future)
    failing_since: float = math.inf
    sent: float = 0.0  # the latest request
    requests: "list[asyncio.Future[Any]]" = field(default_factory=list)
    failures: int = 0

    @property
    def storage(self) -> RemoteStorage:
        return cast(RemoteStorage, self.read.content.storage)

    @property
    def weight(self) -> int:
        return max(1, (self.stop - self.start) // _USUAL_READ)


class NetworkReader:
    """An event loop's thread keeps the requests going, in the order in which they were asked for."""

    def __init__(self, in_flight: int, deadline: float | None, counts: Counts) -> None:
        self._limit = in_flight
        self._deadline = retry.default_deadline() if deadline is None else deadline
        self._patience = Patience(retry.stall_seconds(self._deadline))
        self._counts = counts
        self._waiting: deque[_Download] = deque()
        self._active: dict[_Download, None] = {}  # oldest first
        self._active_weight = 0
        self._latencies: deque[float] = deque(maxlen=256)  # each divided by its read's weight
        self._watching = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run, daemon=True).start()

    def fetch(self, read: Read, start: int, stop: int) -> "Future[Bytes]":
        """Begin to download a range. Cancelling the future ends that."""
        download = _Download(read, start, stop)
        self._loop.call_soon_threadsafe(self._enqueue, download)
        return download.result

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    # All that follows runs in the loop's thread.

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_forever()

    def _enqueue(self, download: _Download) -> None:
        self._waiting.append(download)
        self._fill()
        if not self._watching:
            self._watch()

    def _fill(self) -> None:
        while self._waiting and self._active_weight < self._limit:
            download = self._waiting.popleft()
            if not download.result.cancelled():
                self._active[download] = None
                self._active_weight += download.weight
                self._send(download)

    def _send(self, download: _Download) -> None:
        if download not in self._active:
            return
        self._counts.requests += 1
        self._counts.retries += bool(download.sent)
        download.sent = time.monotonic()
        try:
            client = download.storage.client_with(self._patience)
            answer = obstore.get_range_async(client, download.read.path, start=download.start, end=download.stop)
            request = asyncio.ensure_future(answer)
        except retry.KeysError as error:
            self._failed(download, error)
            return
        except Exception as error:
            self._end(download, error)
            return
        download.requests.append(request)
        request.add_done_callback(partial(self._answered, download, download.sent))

    def _answered(self, download: _Download, sent: float, request: "asyncio.Future[Any]") -> None:
        download.requests.remove(request)
        error = None if request.cancelled() else request.exception()
        if download not in self._active:
            return
        if error is None:
            data = np.frombuffer(request.result(), np.uint8)
            self._counts.bytes += len(data)
            self._latencies.append((time.monotonic() - sent) / download.weight)
            self._end(download, data)
        else:
            self._failed(download, error)
        self._fill()

    def _failed(self, download: _Download, error: BaseException) -> None:
        read = download.read
        try:
            if "status code: 416" in str(error):
                raise read.cut_short()
            download.storage.recover(error, read.url)
        except NotFoundError:
            self._end(download, read.damaged("is missing"))
        except RoboshardError as final:
            self._end(download, final)
        else:
            self._try_again(download, error)

    def _try_again(self, download: _Download, error: BaseException) -> None:
        """The deadline counts from a read's first failure. One that is only slow never fails, however slow the link."""
        now = time.monotonic()
        silence = self._patience.stall if retry.is_stall(error) else 0.0
        download.failing_since = min(download.failing_since, now - silence)
        download.failures += 1
        left = download.failing_since + self._deadline - now
        if download.requests:  # a second copy is still under way
            return
        if left > 0:
            # It keeps its place meanwhile, so a server that throttles gets fewer requests.
            self._loop.call_later(min(left, retry.pause(download.failures - 1)), self._send, download)
        else:
            self._end(download, retry.gave_up(download.read.url, self._deadline, error))

    def _end(self, download: _Download, outcome: Bytes | BaseException | None) -> None:
        del self._active[download]
        self._active_weight -= download.weight
        for request in download.requests:
            request.cancel()
        with contextlib.suppress(InvalidStateError):  # the caller has cancelled it
            if isinstance(outcome, BaseException):
                download.result.set_exception(outcome)
            elif outcome is not None:
                download.result.set_result(outcome)

    def _watch(self) -> None:
        """End the reads that are cancelled, and send slow ones again."""
        now = time.monotonic()
        usual = statistics.median(self._latencies) if len(self._latencies) >= 8 else None
        second_copies = sum(len(download.requests[1:]) * download.weight for download in self._active)
        spare = max(4, int(_HEDGES * self._limit)) - second_copies
        for download in list(self._active):
            slow = _SLOW_AT_FIRST if usual is None else _SLOW * usual
            slow = max(_NEVER_SLOW, slow * download.weight)
            if download.result.cancelled():
                self._end(download, None)
            elif now - download.failing_since > self._deadline:
                continue  # its last copies may yet arrive
            elif spare > 0 and download.requests and now - download.sent > slow * 2 ** (len(download.requests) - 1):
                spare -= download.weight
                self._send(download)
        self._fill()
        self._watching = bool(self._active)
        if self._watching:
            self._loop.call_later(_TICK, self._watch)
