"""Runs as the page shows them, read from their folders alone."""

import contextlib
import json
import re
import signal
from pathlib import Path

from roboshard.errors import ConfigError
from roboshard.train.console.curves import read_curves
from roboshard.train.console.datasets import Json
from roboshard.train.console.folders import Folder
from roboshard.train.console.guard import Refusal
from roboshard.train.console.launch import ENDED, LAUNCH, Launch, last_launch
from roboshard.train.console.problems import without_advice
from roboshard.train.runs.folder import Run, is_locked
from roboshard.train.runs.records import RunRecord, Status, read_record

_TAIL = 64 << 10  # bytes of a log
_CAUSES = {  # by the class of a trainer's error
    "ConfigError": "settings",
    "DivergedError": "diverged",
    "DiskError": "disk",
    "DataError": "data",
    "OutOfMemoryError": "memory",
}
_FILES = ("config.json", "status.json", "metrics.jsonl", "log.txt", "checkpoints", "stop", ".lock", LAUNCH)


def _tail(path: Path, start: int = 0, size: int = _TAIL) -> str:
    if not path.is_file():
        return ""
    with open(path, "rb") as file:
        cut = file.seek(max(start, file.seek(0, 2) - size)) > start
        text = file.read(size).decode(errors="replace")
    return text.partition("\n")[2] if cut else text


def _changed(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0.0


def _ending(run: Run, launch: Launch | None) -> Json:
    """Of a run with no process. A status that is older than the launch is of an earlier one."""
    if run.status.is_file() and _changed(run.status) >= _changed(run.folder / LAUNCH):
        status = read_record(run.status, Status)
        if status.state in ("finished", "stopped"):
            return {"state": status.state}
        if status.state == "failed":
            cause = _CAUSES.get(status.error_type or "", "error")
            return {"state": "crashed", "cause": cause, "error": without_advice(status.error or "")}
    said, ended, rest = _tail(run.log, launch.log_start if launch else 0).rstrip().rpartition(ENDED)
    code = int(match[1]) if ended and (match := re.fullmatch(r"(\d+)\.", rest)) else None
    if code == 128 + signal.SIGTERM or (code in (None, 128 + signal.SIGKILL) and run.stop_request.exists()):
        return {"state": "stopped"}
    if code is None or code - 128 in signal.valid_signals():
        name = signal.strsignal(code - 128) if code else None
        return {
            "state": "crashed",
            "cause": "killed" if code == 137 else "signal" if code else "vanished",
            "error": name,
        }
    _, found, message = f"\n{said}".rpartition("\nerror: ")
    error = without_advice(message.strip()) if found else "\n".join(said.splitlines()[-3:])
    return {"state": "crashed", "cause": "settings" if code == 2 else "error", "error": error}


def _state(run: Run, launch: Launch | None) -> Json:
    if is_locked(run.lock):
        return {"state": "stopping" if run.stop_request.exists() else "running"}
    if is_locked(run.log):
        return {"state": "starting" if _changed(run.status) < _changed(run.folder / LAUNCH) else "stopping"}
    return _ending(run, launch)


def _latest(run: Run) -> Json:
    for line in reversed(_tail(run.metrics, size=8192).splitlines()):
        with contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(line, parse_constant=lambda _: None))
    return {}


class Runs:
    def __init__(self, root: Path) -> None:
        self.folder = Folder(root, self._is_run)

    def _is_run(self, path: Path) -> bool:
        started = (path / "config.json").is_file() or (path / LAUNCH).is_file()
        return started and all(self.folder.holds(path / name) for name in _FILES)

    def find(self, name: str) -> Run:
        return Run(self.folder.find(name))

    def all(self) -> list[Json]:
        runs = [self.summary(Run(path)) for path in self.folder.entries().values()]
        return sorted(runs, key=lambda run: run["started"], reverse=True)

    def summary(self, run: Run) -> Json:
        started = _changed(run.config) or _changed(run.folder / LAUNCH)
        known = {"name": run.folder.name, "folder": str(run.folder), "started": started}
        try:
            config = read_record(run.config, RunRecord) if run.config.is_file() else RunRecord([], {})
            launch, latest, steps = last_launch(run), _latest(run), run.steps()
            sizes = [sum(file.lstat().st_size for file in run.checkpoint(step).iterdir()) for step in steps]
            return known | {
                "job_name": config.settings.get("job_name") or (launch.job_name if launch else run.folder.name),
                "started": config.started or started,
                "command": config.command,
                "settings": config.settings,
                "refs": config.refs,
                "resumed_from": config.resumed_from,
                "step": max([latest.get("step", 0), *steps]),
                "latest": latest,
                "checkpoints": [{"step": step, "bytes": size} for step, size in zip(steps, sizes, strict=True)],
                **_state(run, launch),
            }
        except (ConfigError, OSError, TypeError, ValueError) as error:
            empty: Json = {"settings": {}, "refs": [], "step": 0, "latest": {}, "checkpoints": []}
            return (
                known
                | empty
                | {"job_name": run.folder.name, "state": "unreadable", "cause": "files", "error": str(error)}
            )

    def details(self, name: str, cursor: str = "") -> Json:
        """`cursor` is that of the curves which the page has."""
        run = self.find(name)
        return self.summary(run) | {"curves": read_curves(run.metrics, cursor), "log": _tail(run.log)}

    def require_config(self, run: Run) -> RunRecord:
        if not run.config.is_file():
            raise Refusal(409, "never_started")
        return read_record(run.config, RunRecord)
