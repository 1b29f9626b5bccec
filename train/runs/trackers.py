"""The experiment trackers to which `metrics.py` copies a run's metrics: TensorBoard, and Weights & Biases.

Each tracker's library is imported only when that tracker is made.
"""

import os
import platform
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from roboshard.atomic import new_file
from roboshard.errors import ConfigError, summary
from roboshard.train.runs.records import RunRecord


class Tracker(Protocol):
    """A destination for the metrics of each logged step."""

    def add(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Writes a TensorBoard event file, unbuffered and in the calling thread.

    The usual SummaryWriter writes in a background thread, where a full disk would only print a traceback.

    Args:
        folder: Where the event files are. Each session of a run adds one.
        start_step: The step that training starts from. TensorBoard is told to hide any events of later steps.
    """

    def __init__(self, folder: Path, start_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        is_resumed = folder.exists()
        folder.mkdir(exist_ok=True)
        path = folder / f"events.out.tfevents.{time.time():.6f}.{platform.node()}.{os.getpid()}"
        self._writer = RecordWriter(open(path, "wb", buffering=0))  # noqa: SIM115 - it stays open until `close`
        self._write_event(file_version="brain.Event:2")
        if is_resumed:  # A START event makes TensorBoard discard what it has read for that step and later ones.
            self._write_event(step=start_step + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._write_event(step=step, summary={"value": scalars})

    def close(self) -> None:
        self._writer.close()

    def _write_event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())


class WeightsAndBiases:
    """Logs to a W&B run. A resumed run continues the same W&B run, where steps that are trained again appear twice.

    Args:
        project: PROJECT or ENTITY/PROJECT, from `--wandb`.
        folder: The run's folder. The W&B run's id is kept there, in the file `wandb-id`.
        record: The run's datasets and settings, which become the W&B run's config.
    """

    def __init__(self, project: str, folder: Path, record: RunRecord) -> None:
        import wandb

        id_file = folder / "wandb-id"
        if not id_file.exists():
            with new_file(id_file) as draft:
                draft.write_text(secrets.token_hex(8))
        entity, _, project_name = project.rpartition("/")
        version_ids = [ref.rpartition("@")[2] for ref in record.refs]
        try:
            self._run = wandb.init(
                entity=entity or None,
                project=project_name,
                dir=folder,
                id=id_file.read_text(),
                resume="allow",
                name=record.settings.get("job_name"),
                config={"refs": record.refs, "version_ids": version_ids, **record.settings},
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise ConfigError(f"--wandb: {summary(error)} Run `wandb login`, or set WANDB_MODE=offline.") from None
        # W&B's built-in step cannot go back after a resume, so the charts use the logged "step" as their x axis.
        self._run.define_metric("*", step_metric="step")

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        self._run.finish()
