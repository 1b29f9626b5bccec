"""A run's figures, in metrics.jsonl, in its trackers and in the log."""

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


def _numbers(row: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in row.items() if name != "step" and isinstance(value, int | float)}


class Metrics:
    def __init__(self, start: Start, record: RunRecord) -> None:
        """It begins with the origin's lines up to the start. Later ones are of steps that will be taken again."""
        run, origin = start.run, start.origin
        self._folder = run.folder
        earlier = [row for row in read_metrics(origin.metrics) if row["step"] <= start.step] if origin else []
        with new_file(run.metrics) as draft:
            draft.write_text("".join(json.dumps(row) + "\n" for row in earlier))
        self._file = open(run.metrics, "a")  # noqa: SIM115 - until `close`
        is_new = not (run.folder / "tensorboard").exists()
        with writing_to(run.folder):
            self._trackers: list[Tracker] = [TensorBoard(run.folder / "tensorboard", start.step)]
            if project := record.settings.get("wandb"):
                self._trackers.append(WeightsAndBiases(project, run.folder, record))
            for row in earlier if is_new else ():
                self._track(row)

    def _track(self, row: Mapping[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.add(row["step"], _numbers(row))

    def add(self, step: int, figures: Mapping[str, float], shown: bool = True) -> None:
        row = {"step": step} | {name: value if math.isfinite(value) else None for name, value in figures.items()}
        with writing_to(self._folder):
            self._file.write(json.dumps(row) + "\n")
            self._file.flush()
            self._track(row)
        if shown:
            _log.info("step %d  %s", step, "  ".join(f"{name} {value:.4g}" for name, value in figures.items()))

    def flush(self) -> None:
        with writing_to(self._folder):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `add` has raised for the line that it could not write
            self._file.close()
        for tracker in self._trackers:
            tracker.close()
