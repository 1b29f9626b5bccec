"""Works out a training run's state from its folder: starting, running, stopping, stopped, finished or crashed.

A run's process is alive while it holds a lock on `.lock` (the trainer, once it trains) or on log.txt (any process that
the console launched). Once it has ended, the trainer's status.json says how. If the trainer died without updating that,
the exit status that the console's wrapper script appended to the log is used.
"""

import os
import re
import signal
from pathlib import Path

from roboshard.train.console import Json
from roboshard.train.console.errors import without_cli_advice
from roboshard.train.console.processes import EXIT_LINE_PREFIX, LAUNCH_FILE, LaunchRecord
from roboshard.train.runs.folder import Run, is_locked
from roboshard.train.runs.records import Status, read_record

_LOG_TAIL_BYTES = 64 << 10
_CAUSE_BY_ERROR_CLASS = {
    "ConfigError": "settings",
    "DivergedError": "diverged",
    "DiskError": "disk",
    "DataError": "data",
    "OutOfMemoryError": "memory",
}
_EXIT_BAD_SETTINGS = 2
_EXIT_SIGNAL_BASE = 128  # a shell reports a process that a signal ended as this plus the signal's number
_EXIT_SIGTERM = _EXIT_SIGNAL_BASE + signal.SIGTERM
_EXIT_SIGKILL = _EXIT_SIGNAL_BASE + signal.SIGKILL


def describe_state(run: Run, launch: LaunchRecord | None) -> Json:
    """The run's `state`. A crashed run also has an `error` text, and a `cause` that selects a message of the page."""
    if is_locked(run.lock):
        return {"state": "stopping" if run.stop_request.exists() else "running"}
    if is_locked(run.log):  # the process is alive, but either does not train yet or has ceased to
        return {"state": "stopping" if _status_is_current(run) else "starting"}

    if run.status.is_file() and _status_is_current(run):
        status = read_record(run.status, Status)
        if status.state in ("finished", "stopped"):
            return {"state": status.state}
        if status.state == "failed":
            cause = _CAUSE_BY_ERROR_CLASS.get(status.error_type or "", "error")
            return _crashed(cause, without_cli_advice(status.error or ""))
    return _state_from_log(run, launch)


def read_tail(path: Path, start: int = 0, max_bytes: int = _LOG_TAIL_BYTES) -> str:
    """The last lines of a file, from no earlier than the byte offset `start`. A missing file has none."""
    if not path.is_file():
        return ""
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        offset = max(start, size - max_bytes)
        file.seek(offset)
        text = file.read(max_bytes).decode(errors="replace")
    if offset > start:  # the first line is probably incomplete
        return text.partition("\n")[2]
    return text


def modified_time(path: Path) -> float:
    """In seconds since 1970, or 0 for a missing file."""
    return path.stat().st_mtime if path.exists() else 0.0


def _status_is_current(run: Run) -> bool:
    """False if status.json was last written before the latest launch, by an earlier process."""
    return modified_time(run.status) >= modified_time(run.folder / LAUNCH_FILE)


def _state_from_log(run: Run, launch: LaunchRecord | None) -> Json:
    """The state of a run whose process ended without saying how in status.json."""
    log = read_tail(run.log, start=launch.log_start if launch else 0)
    output, exit_status = _split_exit_status(log)
    if exit_status == _EXIT_SIGTERM:
        return {"state": "stopped"}
    if exit_status in (None, _EXIT_SIGKILL) and run.stop_request.exists():  # it was killed after a request to stop
        return {"state": "stopped"}
    if exit_status is None:
        return _crashed("vanished", None)

    signal_number = exit_status - _EXIT_SIGNAL_BASE
    if signal_number in signal.valid_signals():
        cause = "killed" if exit_status == _EXIT_SIGKILL else "signal"
        return _crashed(cause, signal.strsignal(signal_number))
    cause = "settings" if exit_status == _EXIT_BAD_SETTINGS else "error"
    return _crashed(cause, _last_error(output))


def _split_exit_status(log: str) -> tuple[str, int | None]:
    """Split a log into the trainer's output and the exit status on its last line, which is None if it has none."""
    output, prefix, after_prefix = log.rstrip().rpartition(EXIT_LINE_PREFIX)
    match = re.fullmatch(r"(\d+)\.", after_prefix)
    if prefix and match:
        return output, int(match[1])
    return log, None


def _last_error(output: str) -> str:
    """The last message that starts a line with "error: ", or else the last three lines, such as a traceback's."""
    _, prefix, message = f"\n{output}".rpartition("\nerror: ")
    if prefix:
        return without_cli_advice(message.strip())
    return "\n".join(output.splitlines()[-3:])


def _crashed(cause: str, error: str | None) -> Json:
    return {"state": "crashed", "cause": cause, "error": error}
