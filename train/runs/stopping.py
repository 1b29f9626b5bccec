"""Notices that a run was asked to save and stop: by SIGTERM, by Ctrl-C, or by a file named `stop` in its folder.

Nothing is interrupted here. The training loops check for a request between steps, and save a checkpoint first.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from roboshard.train.runs.folder import Run


@contextlib.contextmanager
def on_stop_signal(callback: Callable[[], object]) -> Iterator[None]:
    """Inside the `with` block, SIGTERM and Ctrl-C call `callback`. A second Ctrl-C raises KeyboardInterrupt.

    Outside the main thread this does nothing, since Python lets only that thread set signal handlers.
    """

    def handle(signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        callback()

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            previous_handlers[signal_number] = signal.signal(signal_number, handle)
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


@contextlib.contextmanager
def stop_requests(run: Run) -> Iterator[Callable[[], bool]]:
    """Watch for stop requests. Yields a function that says whether a signal has come or the run's stop file exists."""
    signal_received = threading.Event()
    with on_stop_signal(signal_received.set):
        yield lambda: signal_received.is_set() or run.stop_request.exists()
