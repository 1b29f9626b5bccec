"""A run's folder: its settings, versions, status and list of checkpoints. Needs no torch."""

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


def take_lock(file: IO[Any]) -> bool:
    """It tries for a moment, since `is_locked` holds the lock while it looks."""
    for _ in range(20):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
            continue
        except OSError:  # a file system without locks
            pass
        return True
    return False


def is_locked(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by whatever must be written."""


class Run:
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
        return self.folder / "checkpoints" / f"{step:08d}"

    def steps(self) -> list[int]:
        """Of its checkpoints, in order. One that is being written has another name."""
        names = (path.name for path in (self.folder / "checkpoints").glob("*"))
        return sorted(int(name) for name in names if re.fullmatch(r"[0-9]{8,10}", name))

    def best(self, steps: Iterable[int]) -> int | None:
        """Of these, the one whose validation had the least error in its actions, if any has one."""
        errors = {row["step"]: row.get("val_action_error") for row in read_metrics(self.metrics)}
        judged = [(error, -step) for step in steps if isinstance(error := errors.get(step), int | float)]
        return -min(judged)[1] if judged else None

    def prune(self, keep_last: int) -> None:
        """Delete all but the last so many checkpoints, and the best."""
        steps = self.steps()
        for step in set(steps[:-keep_last]) - {self.best(steps)}:
            remove_folder(self.checkpoint(step))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Be the only writer. The lock ends with the process, however that ends."""
        with writing_to(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock.touch()
        with open(self.lock, "a") as lock:
            if not is_locked(self.lock):  # so it is left from an earlier run
                self.stop_request.unlink(missing_ok=True)
            if not take_lock(lock):
                raise ConfigError(f"Another process is training in {self.folder}.")
            with self._logged():
                yield

    @contextlib.contextmanager
    def _logged(self) -> Iterator[None]:
        logger, handler = logging.getLogger("roboshard"), _LogFile(self.log, encoding="utf-8")
        if not os.path.samestat(self.log.stat(), os.fstat(2)):  # the console sends all output there itself
            logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            with contextlib.suppress(OSError):
                handler.close()

    def report(self, status: Status) -> None:
        status = replace(status, time=round(time.time()))
        try:
            write_record(self.status, status)
        except DiskError:
            if not self.status.exists():
                raise
            # The file's own block is the one place on a full disk that is sure to be there.
            with writing_to(self.folder), self.status.open("r+") as file:
                file.write(record_text(replace(status, error=status.error and status.error[:500])))
                file.truncate()


@dataclass(frozen=True)
class Start:
    """Where training writes, and what it goes on from."""

    run: Run
    origin: Run | None = None  # whose checkpoint it starts from
    step: int = 0  # of the origin's checkpoint; 0 without one
    again: bool = False  # whether `run` is itself the one that is resumed

    @property
    def checkpoint(self) -> Path | None:
        """The folder of the one that it goes on from."""
        return self.origin.checkpoint(self.step) if self.origin and self.step else None

    def check_output(self) -> None:
        """Nothing that is in the folder may be lost."""
        folder = self.run.folder
        if self.again:
            if (last := max(self.run.steps(), default=0)) > self.step:
                found = f"{folder} has a checkpoint at step {last}, after step {self.step}"
                raise ConfigError(f"{found}. Give a new --output to branch from there.")
        elif self.run.config.exists() or self.run.metrics.exists() or self.run.steps():
            raise ConfigError(f"{folder} holds a run. Go on with `--resume {folder}`, or give another --output.")


def find_run(reference: str | os.PathLike[str]) -> tuple[Run, int | None]:
    """RUN[@STEP], with its latest step by default, or None before its first checkpoint."""
    name = os.fspath(reference)
    match = None if os.path.isdir(name) else re.fullmatch(r"(.+)@([0-9]{1,10}|latest|best)", name, re.DOTALL)
    run = Run(match[1] if match else name)
    if not run.config.is_file():
        raise ConfigError(f"There is no run at {run.folder}: it has no config.json.")
    steps = run.steps()
    if not match or match[2] == "latest":
        return run, max(steps, default=None)
    if match[2] == "best":
        if (best := run.best(steps)) is None:
            raise ConfigError(f"No checkpoint of {run.folder} is of a step with a validation, so none is the best.")
        return run, best
    if int(match[2]) not in steps:
        raise ConfigError(f"{run.folder} has no checkpoint at step {match[2]}. {suggest('', map(str, steps))}")
    return run, int(match[2])


def resuming(reference: str, output: str | None) -> tuple[Start, RunRecord]:
    """The start for --resume, and the resumed run's config.json."""
    resumed, step = find_run(reference)
    record = read_record(resumed.config, RunRecord)
    run = Run(output) if output else resumed
    origin = resumed
    if step is None and record.resumed_from:  # a branch that has not saved yet
        origin, step = find_run(record.resumed_from)
    return Start(run, origin, step or 0, run.folder.resolve() == resumed.folder.resolve()), record


def find_checkpoint(reference: str | os.PathLike[str]) -> Path:
    """The folder of RUN[@STEP]. A checkpoint's own folder, wherever it was copied, also names it."""
    if Path(reference, "checkpoint.json").is_file():
        return Path(reference)
    run, step = find_run(reference)
    if step is None:
        raise ConfigError(f"{run.folder} has no checkpoint.")
    return run.checkpoint(step)
