"""Finds the training runs in the console's `--runs` folder, and describes them as JSON for the page.

Everything is read from a run's own folder, so runs that were started in a terminal or by another console show too.
"""

import contextlib
import json
from pathlib import Path

from roboshard.errors import ConfigError
from roboshard.train.console import Json
from roboshard.train.console.curves import read_curves
from roboshard.train.console.folders import ServedFolder
from roboshard.train.console.processes import LAUNCH_FILE, last_launch
from roboshard.train.console.run_state import describe_state, modified_time, read_tail
from roboshard.train.runs.folder import Run
from roboshard.train.runs.records import RunRecord, read_record

# What the console may read or write in a run's folder. None of these may be a link that leads elsewhere.
_RUN_FILES = ("config.json", "status.json", "metrics.jsonl", "log.txt", "checkpoints", "stop", ".lock", LAUNCH_FILE)
_METRICS_TAIL_BYTES = 8192  # enough for the last few lines of metrics.jsonl


class RunCatalog:
    """The runs in the folder `root`. A run's name is its folder's name."""

    def __init__(self, root: Path) -> None:
        self.folder = ServedFolder(root, is_entry=self._is_run)

    def find(self, name: str) -> Run:
        """Raises ApiError if there is no such run."""
        return Run(self.folder.find(name))

    def summaries(self) -> list[Json]:
        """Every run's summary, newest first."""
        summaries = [summarize_run(Run(path)) for path in self.folder.entries().values()]
        return sorted(summaries, key=lambda summary: summary["started"], reverse=True)

    def details(self, name: str, cursor: str) -> Json:
        """A run's summary, the end of its log, and the metrics after `cursor`, which is from the previous answer."""
        run = self.find(name)
        return summarize_run(run) | {"curves": read_curves(run.metrics, cursor), "log": read_tail(run.log)}

    def _is_run(self, path: Path) -> bool:
        """Whether a run was started in this folder, and none of its files is a link that leads out of `root`."""
        was_started = (path / "config.json").is_file() or (path / LAUNCH_FILE).is_file()
        return was_started and all(self.folder.contains(path / name) for name in _RUN_FILES)


def summarize_run(run: Run) -> Json:
    """A run's settings, progress, checkpoints and state.

    A run whose files cannot be read gets the state "unreadable", so that it does not hide the other runs.
    """
    # These values stand in for whatever the run's files do not give.
    defaults: Json = {
        "name": run.folder.name,
        "folder": str(run.folder),
        "job_name": run.folder.name,
        "started": modified_time(run.config) or modified_time(run.folder / LAUNCH_FILE),
        "settings": {},
        "refs": [],
        "step": 0,
        "latest": {},
        "checkpoints": [],
    }
    try:
        # A trainer that is still starting has not written its config.json.
        config = read_record(run.config, RunRecord) if run.config.is_file() else RunRecord(refs=[], settings={})
        launch = last_launch(run)  # how the console started it, or None if it was started in a terminal
        latest_metrics = _latest_metrics(run)
        checkpoint_steps = run.steps()
        launch_job_name = launch.job_name if launch else defaults["job_name"]
        return defaults | {
            "job_name": config.settings.get("job_name") or launch_job_name,
            "started": config.started or defaults["started"],
            "command": config.command,
            "settings": config.settings,
            "refs": config.refs,  # STORE@ID of each version that it trains on
            "resumed_from": config.resumed_from,
            "step": max([latest_metrics.get("step", 0), *checkpoint_steps]),
            "latest": latest_metrics,
            "checkpoints": [{"step": step, "bytes": _folder_bytes(run.checkpoint(step))} for step in checkpoint_steps],
            **describe_state(run, launch),
        }
    except (ConfigError, OSError, TypeError, ValueError) as error:
        # `cause` chooses the page's explanation.
        return defaults | {"state": "unreadable", "cause": "files", "error": str(error)}


def _latest_metrics(run: Run) -> Json:
    """The last complete line of metrics.jsonl. NaN and infinity become None, since JSON has no such numbers."""
    lines = read_tail(run.metrics, max_bytes=_METRICS_TAIL_BYTES).splitlines()
    for line in reversed(lines):
        with contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(line, parse_constant=lambda _: None))
    return {}


def _folder_bytes(folder: Path) -> int:
    return sum(file.lstat().st_size for file in folder.iterdir())
