"""A run's folder: the paths of its files, its list of checkpoints, and the lock that allows only one writer.

It also resolves references such as `runs/first@best`, and works out which checkpoint `--resume` starts from. The
trainers, the commands and the web console all use it, so it does not import torch.
"""

import contextlib
import fcntl
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from roboshard.atomic import remove_folder
from roboshard.disk import writing_to
from roboshard.errors import ConfigError, DiskError, suggest
from roboshard.store.storage import refuse_secrets
from roboshard.train.runs.records import RunRecord, Status, read_metrics, read_record, record_text, write_record

_CHECKPOINT_NAME = re.compile(r"[0-9]{8,10}")  # A checkpoint that is still being written has a temporary name.
_RUN_AT_STEP = re.compile(r"(?P<folder>.+)@(?P<step>[0-9]{1,10}|latest|best)", re.DOTALL)

_LOCK_ATTEMPTS = 20
_LOCK_RETRY_SECONDS = 0.01
_STDERR_DESCRIPTOR = 2
_ERROR_LENGTH_ON_FULL_DISK = 500  # characters, so that status.json still fits into the disk block that it has


def take_lock(file: IO[Any]) -> bool:
    """Lock an open file until it is closed. Returns False if another process holds the lock.

    It retries for a moment, because `is_locked` briefly takes the lock in order to test it.
    """
    for _ in range(_LOCK_ATTEMPTS):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_LOCK_RETRY_SECONDS)
        except OSError:
            return True  # The file system has no locks, so the caller goes on without one.
        else:
            return True
    return False


def is_locked(path: Path) -> bool:
    """Whether some process holds the lock of `take_lock` on this file. A missing file is not locked."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return False


class _QuietFileHandler(logging.FileHandler):
    """A log handler that ignores its failures. A full disk is reported once, by a write that the run needs."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass


class Run:
    """The folder of one training run. Making this object touches no file.

    Attributes:
        folder: Its absolute path.
        config: The path of `config.json`, a `RunRecord`. A folder counts as a run once it has this file.
        metrics: The path of `metrics.jsonl`, which has a line for each logged step.
        status: The path of `status.json`, a `Status`.
        stop_request: The path of a file that anyone can create, to ask the run to save and stop.
        log: The path of `log.txt`.
        lock: The path of the file that is locked while a process trains here.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        refuse_secrets(os.fspath(folder))
        if "://" in os.fspath(folder):
            raise ConfigError(f"A run is kept in a folder, and {folder} is a URL.")
        self.folder = Path(os.path.abspath(os.path.expanduser(folder)))
        self.config = self.folder / "config.json"
        self.metrics = self.folder / "metrics.jsonl"
        self.status = self.folder / "status.json"
        self.stop_request = self.folder / "stop"
        self.log = self.folder / "log.txt"
        self.lock = self.folder / ".lock"

    def checkpoint(self, step: int) -> Path:
        """The folder for this step's checkpoint, which need not exist."""
        return self.folder / "checkpoints" / f"{step:08d}"

    def steps(self) -> list[int]:
        """The steps that have a complete checkpoint, in ascending order."""
        paths = (self.folder / "checkpoints").glob("*")
        return sorted(int(path.name) for path in paths if _CHECKPOINT_NAME.fullmatch(path.name))

    def best_step(self, steps: Iterable[int]) -> int | None:
        """Of `steps`, the latest one with the lowest `val_action_error`, or None if none was validated."""
        errors: dict[int, Any] = {row["step"]: row.get("val_action_error") for row in read_metrics(self.metrics)}
        validated = [step for step in steps if isinstance(errors.get(step), int | float)]
        latest_first = sorted(validated, reverse=True)
        return min(latest_first, key=lambda step: errors[step], default=None)

    def delete_old_checkpoints(self, keep_last: int) -> None:
        """Delete every checkpoint except the last `keep_last` and the one with the best validation."""
        steps = self.steps()
        best = self.best_step(steps)
        for step in steps[:-keep_last]:
            if step != best:
                remove_folder(self.checkpoint(step))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Create and lock the folder, so that this process is its only writer, and copy the log into `log.txt`.

        The system releases the lock when the process ends, however it ends. Raises ConfigError if another has it.
        """
        with writing_to(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock.touch()
        with open(self.lock, "a") as lock_file:
            if not is_locked(self.lock):  # Nobody is training here, so any stop request was for an earlier process.
                self.stop_request.unlink(missing_ok=True)
            if not take_lock(lock_file):
                raise ConfigError(f"Another process is training in {self.folder}.")
            with self._logging_to_file():
                yield

    @contextlib.contextmanager
    def _logging_to_file(self) -> Iterator[None]:
        logger = logging.getLogger("roboshard")
        handler = _QuietFileHandler(self.log, encoding="utf-8")
        # The web console starts a run with stderr redirected to log.txt, where a handler would repeat every line.
        stderr_is_the_log = os.path.samestat(self.log.stat(), os.fstat(_STDERR_DESCRIPTOR))
        if not stderr_is_the_log:
            logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            with contextlib.suppress(OSError):
                handler.close()

    def report(self, status: Status) -> None:
        """Write `status.json`, with the current time. If that file exists already, this works even on a full disk."""
        status = replace(status, time=round(time.time()))
        try:
            write_record(self.status, status)
        except DiskError:
            if not self.status.exists():
                raise
            # There is no room for a new file, so the old one is overwritten in place.
            if status.error:
                status = replace(status, error=status.error[:_ERROR_LENGTH_ON_FULL_DISK])
            with writing_to(self.folder), self.status.open("r+") as file:
                file.write(record_text(status))
                file.truncate()


@dataclass(frozen=True)
class Start:
    """Where training will write, and the checkpoint that it starts from.

    A new run has only `run`. A resumed run goes on in its folder, or else branches: it writes to a new folder.
    """

    run: Run  # the folder to write to
    source_run: Run | None = None  # the run whose checkpoint and earlier metrics are loaded
    step: int = 0  # the step of that checkpoint, or 0 to start without one
    in_place: bool = False  # whether `run` is itself the run that is being resumed

    @property
    def checkpoint(self) -> Path | None:
        """The folder of the checkpoint to start from, or None to start from the beginning."""
        if self.source_run and self.step:
            return self.source_run.checkpoint(self.step)
        return None

    def check_output(self) -> None:
        """Raise ConfigError if training into `run` would overwrite another run, or this run's later checkpoints."""
        run = self.run
        if self.in_place:
            last_step = max(run.steps(), default=0)
            if last_step > self.step:
                problem = f"{run.folder} has a checkpoint at step {last_step}, after step {self.step}"
                raise ConfigError(f"{problem}. Give a new --output to branch from there.")
        elif run.config.exists() or run.metrics.exists() or run.steps():
            raise ConfigError(
                f"{run.folder} holds a run. Go on with `--resume {run.folder}`, or give another --output."
            )


def resuming(reference: str, output: str | None) -> tuple[Start, RunRecord]:
    """Resolve `--resume REFERENCE [--output OUTPUT]`. Returns where to start, and the resumed run's `config.json`."""
    resumed_run, step = _find_run_and_step(reference)
    record = read_record(resumed_run.config, RunRecord)
    output_run = Run(output) if output else resumed_run
    source_run = resumed_run
    if step is None and record.resumed_from:  # A branch with no checkpoint yet starts again where it branched off.
        source_run, step = _find_run_and_step(record.resumed_from)
    in_place = output_run.folder.resolve() == resumed_run.folder.resolve()
    return Start(output_run, source_run, step or 0, in_place), record


def find_checkpoint(reference: str | os.PathLike[str]) -> Path:
    """The checkpoint folder that RUN, RUN@STEP, RUN@latest or RUN@best names. A plain RUN means the latest.

    The reference can also be a checkpoint's folder itself, wherever that was copied.
    """
    if Path(reference, "checkpoint.json").is_file():
        return Path(reference)
    run, step = _find_run_and_step(reference)
    if step is None:
        raise ConfigError(f"{run.folder} has no checkpoint.")
    return run.checkpoint(step)


def _find_run_and_step(reference: str | os.PathLike[str]) -> tuple[Run, int | None]:
    """Resolve RUN[@STEP|@latest|@best]. The step is None if the latest is wanted and the run has not saved yet."""
    folder = os.fspath(reference)
    wanted = "latest"
    match = _RUN_AT_STEP.fullmatch(folder)
    if match and not os.path.isdir(folder):  # A folder's name may itself contain an @.
        folder = match["folder"]
        wanted = match["step"]

    run = Run(folder)
    if not run.config.is_file():
        raise ConfigError(f"There is no run at {run.folder}: it has no config.json.")
    steps = run.steps()
    if wanted == "latest":
        return run, max(steps, default=None)
    if wanted == "best":
        best = run.best_step(steps)
        if best is None:
            raise ConfigError(f"No checkpoint of {run.folder} is of a step with a validation, so none is the best.")
        return run, best
    if int(wanted) not in steps:
        raise ConfigError(f"{run.folder} has no checkpoint at step {wanted}. {suggest('', map(str, steps))}")
    return run, int(wanted)
