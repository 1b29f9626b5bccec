"""Writes a run's metrics to `metrics.jsonl`, to the log, and to its trackers (TensorBoard, and Weights & Biases).

`session.py` opens the writer, and the imitation and PPO loops add a line to it every so many steps.
"""

import contextlib
import json
import logging
import math
import os
from collections.abc import Mapping
from typing import Any

from roboshard.atomic import new_file
from roboshard.disk import writing_to
from roboshard.train.runs.folder import Start
from roboshard.train.runs.records import RunRecord, read_metrics
from roboshard.train.runs.trackers import TensorBoard, Tracker, WeightsAndBiases

_log = logging.getLogger("roboshard")


class MetricsWriter:
    """Starts `metrics.jsonl` anew, and appends a JSON object to it for each logged step.

    After a resume, the file begins with the resumed run's lines up to the checkpoint. Any later lines are dropped,
    since their steps will be trained again.
    """

    def __init__(self, start: Start, record: RunRecord) -> None:
        run = start.run
        self._folder = run.folder

        earlier_rows = []
        if start.source_run:
            earlier_rows = [row for row in read_metrics(start.source_run.metrics) if row["step"] <= start.step]
        with new_file(run.metrics) as draft:
            draft.write_text("".join(json.dumps(row) + "\n" for row in earlier_rows))
        self._file = open(run.metrics, "a")  # noqa: SIM115 - it stays open until `close`

        tensorboard_folder = run.folder / "tensorboard"
        trackers_have_earlier_rows = tensorboard_folder.exists()  # They do unless this is a branch's first session.
        wandb_project = record.settings.get("wandb")
        with writing_to(run.folder):
            self._trackers: list[Tracker] = [TensorBoard(tensorboard_folder, start.step)]
            if wandb_project:
                self._trackers.append(WeightsAndBiases(wandb_project, run.folder, record))
            if not trackers_have_earlier_rows:
                for row in earlier_rows:
                    self._send_to_trackers(row)

    def add(self, step: int, metrics: Mapping[str, float], shown: bool = True) -> None:
        """Record one step's metrics. With `shown`, they are also printed to the log."""
        row: dict[str, float | None] = {"step": step}
        for name, value in metrics.items():
            row[name] = value if math.isfinite(value) else None  # JSON has no NaN or infinity.
        with writing_to(self._folder):
            self._file.write(json.dumps(row) + "\n")
            self._file.flush()
            self._send_to_trackers(row)
        if shown:
            _log.info("step %d  %s", step, "  ".join(f"{name} {value:.4g}" for name, value in metrics.items()))

    def flush(self) -> None:
        """Force the lines onto the disk, so that no crash leaves a checkpoint without the metrics that led up to it."""
        with writing_to(self._folder):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # If a line could not be written, `add` has already raised for it.
            self._file.close()
        for tracker in self._trackers:
            tracker.close()

    def _send_to_trackers(self, row: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in row.items() if name != "step" and isinstance(value, int | float)}
        for tracker in self._trackers:
            tracker.add(row["step"], numbers)
