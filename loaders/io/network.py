"""Downloads byte ranges of shards from object stores, with many requests in flight.

A request that fails is retried with backoff until a deadline. A request that is slow is hedged: a second copy is sent,
and the first response wins.
"""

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
from roboshard.loaders.io.reads import Bytes, Read, ReadCounts
from roboshard.store.storage import retry
from roboshard.store.storage.clients import Timeouts
from roboshard.store.storage.remote import RemoteStorage

_BYTES_PER_WEIGHT = 512 << 10  # a download counts as one request for each so many bytes
_MONITOR_INTERVAL = 0.02  # seconds between checks for slow and cancelled downloads

_LATENCIES_KEPT = 256
_MIN_LATENCIES = 8  # that are needed before their median is used

_HEDGE_AFTER_MEDIANS = 3  # a request is hedged once it has taken this many times the median latency
_INITIAL_HEDGE_DELAY = 1.0  # seconds, until there is a median
_MIN_HEDGE_DELAY = 0.1  # seconds
_HEDGE_FRACTION = 0.1  # of the limit on requests in flight, which hedges may add to it
_MIN_HEDGES = 4  # that may be in flight, however low that limit is


@dataclass(eq=False, slots=True)
class _Download:
    """One byte range that is wanted. Retries and hedges make several requests for it."""

    read: Read  # names the shard
    start: int
    stop: int
    result: "Future[Bytes]" = field(default_factory=Future)
    failing_since: float = math.inf  # on the monotonic clock; infinite until a request has failed
    last_sent_at: float = 0.0  # on the monotonic clock; 0 until a request has been sent
    requests: "list[asyncio.Future[Any]]" = field(default_factory=list)  # those in flight
    failures: int = 0

    @property
    def storage(self) -> RemoteStorage:
        return cast(RemoteStorage, self.read.shard_set.storage)

    @property
    def weight(self) -> int:
        """How many requests it counts as, both towards the limit in flight and in the time that it may take."""
        return max(1, (self.stop - self.start) // _BYTES_PER_WEIGHT)


class NetworkReader:
    """Runs downloads on an event loop in a background thread, starting them in the order of their arrival.

    Args:
        in_flight: The most requests at a time, not counting hedges. A large one counts once for each 512 kB.
        deadline: Seconds from a download's first failure until it is given up. By default ROBOSHARD_DEADLINE, or 120.
        counts: The totals to which it adds its requests, retries and bytes.
    """

    def __init__(self, in_flight: int, deadline: float | None, counts: ReadCounts) -> None:
        self._max_weight = in_flight
        self._deadline = retry.default_deadline() if deadline is None else deadline
        self._timeouts = Timeouts(retry.stall_seconds(self._deadline))
        self._counts = counts
        self._queue: deque[_Download] = deque()
        self._active: dict[_Download, None] = {}  # an ordered set, oldest first
        self._active_weight = 0
        self._latencies: deque[float] = deque(maxlen=_LATENCIES_KEPT)  # seconds, divided by the download's weight
        self._is_monitoring = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_loop, daemon=True).start()

    def fetch(self, read: Read, start: int, stop: int) -> "Future[Bytes]":
        """Start downloading a byte range.

        Args:
            read: Names the shard.
            start: The first byte to download.
            stop: The byte after the last.

        Returns:
            A future of the bytes. Cancelling it stops the download.
        """
        download = _Download(read, start, stop)
        self._loop.call_soon_threadsafe(self._enqueue, download)
        return download.result

    def close(self) -> None:
        """Stop the event loop, and with it the thread."""
        self._loop.call_soon_threadsafe(self._loop.stop)

    # The methods below run in the event loop's thread.

    def _run_loop(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_forever()

    def _enqueue(self, download: _Download) -> None:
        self._queue.append(download)
        self._start_queued()
        if not self._is_monitoring:
            self._monitor()

    def _start_queued(self) -> None:
        """Start queued downloads until the limit on requests in flight is reached."""
        while self._queue and self._active_weight < self._max_weight:
            download = self._queue.popleft()
            if not download.result.cancelled():
                self._active[download] = None
                self._active_weight += download.weight
                self._send_request(download)

    def _send_request(self, download: _Download) -> None:
        if download not in self._active:
            return  # it ended while this retry was waiting
        self._counts.requests += 1
        if download.last_sent_at:
            self._counts.retries += 1
        download.last_sent_at = time.monotonic()
        try:
            client = download.storage.client_with(self._timeouts)
            response = obstore.get_range_async(client, download.read.path, start=download.start, end=download.stop)
            request = asyncio.ensure_future(response)
        except retry.KeysError as error:  # the credentials could not be fetched, which may be temporary
            self._on_failure(download, error)
            return
        except Exception as error:
            self._finish(download, error)
            return
        download.requests.append(request)
        request.add_done_callback(partial(self._on_response, download, download.last_sent_at))

    def _on_response(self, download: _Download, sent_at: float, request: "asyncio.Future[Any]") -> None:
        download.requests.remove(request)
        # The exception is taken even if the download has ended, or asyncio would log that nobody retrieved it.
        error = None if request.cancelled() else request.exception()
        if download not in self._active:
            return
        if error is None:
            data = np.frombuffer(request.result(), np.uint8)
            self._counts.bytes += len(data)
            self._latencies.append((time.monotonic() - sent_at) / download.weight)
            self._finish(download, data)
        else:
            self._on_failure(download, error)
        self._start_queued()

    def _on_failure(self, download: _Download, error: BaseException) -> None:
        """End the download if the error is permanent, and otherwise retry it."""
        read = download.read
        try:
            if "status code: 416" in str(error):  # Range Not Satisfiable
                raise read.truncation_error()
            download.storage.recover(error, read.url)  # raises if a retry cannot help
        except NotFoundError:
            self._finish(download, read.damage_error("is missing"))
        except RoboshardError as permanent_error:
            self._finish(download, permanent_error)
        else:
            self._retry(download, error)

    def _retry(self, download: _Download, error: BaseException) -> None:
        """Send the request again after a pause, or give up if the deadline has passed.

        The deadline counts from the first failure, so a download that is merely slow is never given up.
        """
        now = time.monotonic()
        # A request that timed out has been failing since it last made progress.
        failed_at = now - self._timeouts.stall if retry.is_stall(error) else now
        download.failing_since = min(download.failing_since, failed_at)
        download.failures += 1
        if download.requests:
            return  # a hedge is still in flight, and may succeed
        seconds_left = download.failing_since + self._deadline - now
        if seconds_left > 0:
            # The download stays active during the pause, so a server that throttles gets fewer requests.
            pause = min(seconds_left, retry.pause(download.failures - 1))
            self._loop.call_later(pause, self._send_request, download)
        else:
            self._finish(download, retry.gave_up(download.read.url, self._deadline, error))

    def _finish(self, download: _Download, outcome: Bytes | BaseException | None) -> None:
        """End a download with its bytes, with an error, or with None if the caller has cancelled it."""
        del self._active[download]
        self._active_weight -= download.weight
        for request in download.requests:
            request.cancel()
        with contextlib.suppress(InvalidStateError):  # the caller may have cancelled it just now
            if isinstance(outcome, BaseException):
                download.result.set_exception(outcome)
            elif outcome is not None:
                download.result.set_result(outcome)

    def _monitor(self) -> None:
        """End cancelled downloads and hedge slow ones. It reschedules itself for as long as any download is active."""
        now = time.monotonic()
        delay_per_weight = self._hedge_delay_per_weight()
        hedge_allowance = self._hedge_allowance()
        for download in list(self._active):
            if download.result.cancelled():
                self._finish(download, None)
                continue
            # Past its deadline a download gets no new request, though one that is in flight may still succeed.
            is_past_deadline = now - download.failing_since > self._deadline
            if is_past_deadline or not download.requests or hedge_allowance <= 0:
                continue
            hedges_in_flight = len(download.requests) - 1
            delay = max(_MIN_HEDGE_DELAY, delay_per_weight * download.weight) * 2**hedges_in_flight
            if now - download.last_sent_at > delay:
                hedge_allowance -= download.weight
                self._send_request(download)
        self._start_queued()
        self._is_monitoring = bool(self._active)
        if self._is_monitoring:
            self._loop.call_later(_MONITOR_INTERVAL, self._monitor)

    def _hedge_delay_per_weight(self) -> float:
        """Return the seconds after which a request of weight 1 counts as slow."""
        if len(self._latencies) < _MIN_LATENCIES:
            return _INITIAL_HEDGE_DELAY
        return _HEDGE_AFTER_MEDIANS * statistics.median(self._latencies)

    def _hedge_allowance(self) -> int:
        """Return the weight of the hedges that may still be sent, beside those in flight."""
        limit = max(_MIN_HEDGES, int(_HEDGE_FRACTION * self._max_weight))
        in_flight = sum(len(download.requests[1:]) * download.weight for download in self._active)
        return limit - in_flight
