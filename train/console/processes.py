"""Starts and stops the console's training processes, which are detached so that they outlive the console.

The console keeps nothing about them in memory. Two file locks in a run's folder say whether its process is alive:
- The lock on log.txt is held from launch to exit, if a console launched the process.
- The lock on `.lock` is held by the trainer itself while it trains, however it was started.
"""

import contextlib
import itertools
import os
import platform
import re
import signal
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from roboshard.cli import ROBOSHARD
from roboshard.train.console.errors import ApiError
from roboshard.train.runs.folder import Run, is_locked, take_lock
from roboshard.train.runs.records import RunRecord, Status, read_record, write_record

LAUNCH_FILE = "launch.json"
EXIT_LINE_PREFIX = "The process ended with status "
# The trainer runs inside this shell script, which survives SIGTERM and appends the trainer's exit status to the log.
# The trainer's command line is passed as the script's arguments ("$@"), so the shell never interprets it.
_WRAPPER_SCRIPT = f'trap : TERM; "$@"; echo "{EXIT_LINE_PREFIX}$?."'
_MAX_FOLDER_NAME = 40  # characters taken from the job's name


@dataclass(frozen=True)
class LaunchRecord:
    """The content of launch.json: how the console last started a run."""

    job_name: str
    arguments: list[str]  # the command line after `roboshard`
    gpus: list[str]  # UUIDs
    host: str
    pid: int  # the wrapper shell's, which is also the id of the trainer's process group
    log_start: int  # the byte offset in log.txt at which this launch's output begins


def last_launch(run: Run) -> LaunchRecord | None:
    """Read the run's launch.json. Returns None if the run was only ever started from a terminal."""
    path = run.folder / LAUNCH_FILE
    return read_record(path, LaunchRecord) if path.is_file() else None


def create_run_folder(root: Path, job_name: str) -> Run:
    """Make the folder `root/NAME-N`, with the lowest N that is free."""
    name = re.sub(r"\W+", "-", job_name).strip("-")[:_MAX_FOLDER_NAME] or "run"
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = root / f"{name}-{number}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return Run(folder)


def is_alive(run: Run) -> bool:
    return is_locked(run.lock) or is_locked(run.log)


def launch(run: Run, job_name: str, arguments: Sequence[str], gpu_uuids: Sequence[str]) -> None:
    """Start a trainer in the background, with its output appended to the run's log, and write launch.json.

    Args:
        run: The run's folder, which must exist.
        job_name: What the page calls the run until the trainer has written its config.json.
        arguments: The command line after `roboshard`.
        gpu_uuids: The only GPUs that the trainer will see. They are UUIDs because CUDA and nvidia-smi may number the
            GPUs differently.

    Raises:
        ApiError: If a process that a console launched for this run is still alive.
    """
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(gpu_uuids), "PYTHONUNBUFFERED": "1"}
    with open(run.log, "ab") as log:
        # The process inherits this lock with its stdout, and so holds it until it exits.
        if not take_lock(log):
            raise ApiError(409, "running")
        log_start = log.tell()
        process = subprocess.Popen(
            ["sh", "-c", _WRAPPER_SCRIPT, "sh", *ROBOSHARD, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
        )
        record = LaunchRecord(job_name, list(arguments), list(gpu_uuids), platform.node(), process.pid, log_start)
        write_record(run.folder / LAUNCH_FILE, record)
    threading.Thread(target=process.wait, daemon=True).start()  # so that it does not stay a zombie when it exits


def stop_would_lose_progress(run: Run) -> bool:
    """Whether the run is training with checkpoints turned off."""
    if not is_locked(run.lock) or not run.config.is_file():
        return False
    return read_record(run.config, RunRecord).settings.get("save_checkpoint") is False


def stop(run: Run) -> None:
    """Ask the trainer to finish its step and exit. This does not wait for it."""
    if is_locked(run.lock):
        run.stop_request.touch()
    elif is_locked(run.log):
        # The trainer is still starting. It does not look for the stop file yet, and has nothing to save.
        record = read_record(run.folder / LAUNCH_FILE, LaunchRecord)
        if record.host == platform.node():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(record.pid, signal.SIGTERM)


def kill(run: Run) -> None:
    """Send SIGKILL to a trainer on this machine that was asked to stop and has not. Raises ApiError for any other."""
    status = read_record(run.status, Status)
    # While the trainer holds its lock it is alive, so the pid in its status cannot have passed to another process.
    is_stopping = is_locked(run.lock) and run.stop_request.exists()
    if not is_stopping or status.host != platform.node() or not status.pid:
        raise ApiError(409, "cannot_kill")
    with contextlib.suppress(ProcessLookupError):
        os.kill(status.pid, signal.SIGKILL)
