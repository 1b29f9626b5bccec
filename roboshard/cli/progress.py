"""Showing the progress of long work on standard error: as a bar on a terminal, and as plain lines in a log.

It also formats byte counts and durations for messages.
"""

import sys
import time
from collections.abc import Callable
from datetime import timedelta

from typing_extensions import Self

# Whether progress is shown. A function is called with (stage, done, total) instead, and nothing is shown.
Reporting = bool | Callable[[str, int, int], object]

_SECONDS_BETWEEN_LINES = 5.0


def format_bytes(count: float) -> str:
    """A number of bytes in decimal units, such as "512 B" or "1.5 GB"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.95 or unit == "TB":  # from 999.95 up it would be rounded to "1000.0"
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def format_seconds(seconds: float) -> str:
    """A duration in hours, minutes and seconds, such as "1:02:03"."""
    return str(timedelta(seconds=round(seconds)))


class Progress:
    """A context manager that shows how far one stage of work is. Call `advance` as parts of it finish.

    Args:
        label: The stage's name, such as "writing".
        total: How many units of work it has.
        unit: What is counted, in the plural, such as "samples".
        reporting: Whether to show anything, or a function to call with (label, done, total) instead.
    """

    def __init__(self, label: str, total: int, unit: str, reporting: Reporting = True) -> None:
        self._label = label
        self._total = total
        self._unit = unit
        self._callback = reporting if callable(reporting) else None
        self._is_shown = bool(reporting) and not self._callback and total > 0
        self._done = 0
        self._start_time = time.monotonic()
        self._last_line_time = 0.0
        self._bar = None
        if self._is_shown and sys.stderr.isatty():
            from rich import console, progress

            columns = (progress.SpinnerColumn(), label, progress.BarColumn(), "{task.description}")
            self._bar = progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False)
            self._bar_task = self._bar.add_task(self._status(), total=total)

    def __enter__(self) -> Self:
        if self._callback:
            self._callback(self._label, 0, self._total)
        elif self._bar:
            self._bar.start()
        elif self._is_shown:
            self._print_line()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, count: int) -> None:
        """Record that `count` more units of work are done."""
        self._done += count
        if self._callback:
            self._callback(self._label, self._done, self._total)
        elif self._bar:
            self._bar.update(self._bar_task, completed=self._done, description=self._status())
        elif self._is_shown:
            now = time.monotonic()
            if self._done >= self._total or now - self._last_line_time >= _SECONDS_BETWEEN_LINES:
                self._last_line_time = now
                self._print_line()

    def _print_line(self) -> None:
        print(f"{self._label}: {self._status()}", file=sys.stderr, flush=True)

    def _status(self) -> str:
        counts = f"{self._done:,}/{self._total:,} {self._unit}"
        if not self._done:
            return counts
        elapsed = max(time.monotonic() - self._start_time, 1e-6)
        rate = self._done / elapsed
        seconds_left = (self._total - self._done) / rate
        return f"{counts}, {rate:,.0f} {self._unit}/s, {format_seconds(seconds_left)} left"
