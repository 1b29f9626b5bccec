"""Starting and stopping trainers, which are processes of their own and outlive the console."""

import contextlib
import os
import platform
import re
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from roboshard.cli import ROBOSHARD
from roboshard.train.console.guard import Refusal
from roboshard.train.runs.folder import Run, is_locked, take_lock
from roboshard.train.runs.records import RunRecord, Status, read_record, write_record

LAUNCH = "launch.json"
ENDED = "The process ended with status "
# The shell outlasts the trainer to write down how it ended. The command is in its arguments, and never in its text.
_WATCHER = f'trap : TERM; "$@"; echo "{ENDED}$?."'


@dataclass(frozen=True)
class Launch:
    """launch.json: how the console last started a run."""

    job_name: str
    arguments: list[str]  # of the roboshard command
    gpus: list[str]  # UUIDs
    host: str
    pid: int  # of the watching shell, which leads the trainer's process group
    log_start: int  # the log's length before


def last_launch(run: Run) -> Launch | None:
    """None if it was only ever started from a terminal."""
    path = run.folder / LAUNCH
    return read_record(path, Launch) if path.is_file() else None


def new_run(root: Path, job_name: str) -> Run:
    words = re.sub(r"\W+", "-", job_name).strip("-")[:40] or "run"
    root.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        with contextlib.suppress(FileExistsError):
            (folder := root / f"{words}-{number}").mkdir()
            break
    return Run(folder)


def is_alive(run: Run) -> bool:
    return is_locked(run.lock) or is_locked(run.log)


def launch(run: Run, job_name: str, arguments: Sequence[str], gpus: Sequence[str]) -> None:
    """`gpus` are UUIDs, since CUDA and nvidia-smi may number the cards differently."""
    devices: Mapping[str, str] = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    with open(run.log, "ab") as log:
        # The trainer inherits this lock with its output, so it shows as alive from now on, to any console.
        if not take_lock(log):
            raise Refusal(409, "running")
        log_start = log.tell()
        process = subprocess.Popen(
            ["sh", "-c", _WATCHER, "sh", *ROBOSHARD, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **devices, "PYTHONUNBUFFERED": "1"},
            start_new_session=True,
        )
        record = Launch(job_name, list(arguments), list(gpus), platform.node(), process.pid, log_start)
        write_record(run.folder / LAUNCH, record)
    threading.Thread(target=process.wait, daemon=True).start()


def would_lose_progress(run: Run) -> bool:
    """Whether it is training, and saves nothing when it is stopped."""
    if not is_locked(run.lock) or not run.config.is_file():
        return False
    return read_record(run.config, RunRecord).settings.get("save_checkpoint") is False


def stop(run: Run) -> None:
    if is_locked(run.lock):
        run.stop_request.touch()
    elif is_locked(run.log):  # still starting, so it has nothing to save and does not look for the file yet
        record = read_record(run.folder / LAUNCH, Launch)
        if record.host == platform.node():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(record.pid, signal.SIGTERM)


def kill(run: Run) -> None:
    """For a trainer that hangs. While the lock is held, the id in its status is still its own."""
    status = read_record(run.status, Status)
    if not is_locked(run.lock) or not run.stop_request.exists() or status.host != platform.node() or not status.pid:
        raise Refusal(409, "cannot_kill")
    with contextlib.suppress(ProcessLookupError):
        os.kill(status.pid, signal.SIGKILL)
