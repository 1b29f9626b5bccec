"""Where a run's figures go beside metrics.jsonl: TensorBoard's files, and Weights & Biases."""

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
    def add(self, step: int, figures: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """It writes at once. SummaryWriter has a thread for that, in which a full disk is only a traceback.

    Args:
        folder: For its files.
        step: The one that training goes on from. What is there of later ones is hidden.
    """

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        is_resumed = folder.exists()
        folder.mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{platform.node()}.{os.getpid()}"
        self._file = RecordWriter(open(folder / name, "wb", buffering=0))  # noqa: SIM115 - until `close`
        self._write(file_version="brain.Event:2")
        if is_resumed:
            self._write(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def _write(self, **event: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._file.write(Event(wall_time=time.time(), **event).SerializeToString())

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": name, "simple_value": v} for name, v in figures.items()]})

    def close(self) -> None:
        self._file.close()


class WeightsAndBiases:
    """A run that is resumed goes on in the same one there. Steps that are taken again are logged again."""

    def __init__(self, project: str, folder: Path, record: RunRecord) -> None:
        import wandb

        id_file = folder / "wandb-id"
        if not id_file.exists():
            with new_file(id_file) as draft:
                draft.write_text(secrets.token_hex(8))
        entity, _, name = project.rpartition("/")
        config = {"refs": record.refs, "version_ids": [ref.rpartition("@")[2] for ref in record.refs]}
        try:
            self._run = wandb.init(
                entity=entity or None,
                project=name,
                dir=folder,
                id=id_file.read_text(),
                resume="allow",
                name=record.settings.get("job_name"),
                config=config | record.settings,
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise ConfigError(f"--wandb: {summary(error)} Run `wandb login`, or set WANDB_MODE=offline.") from None
        self._run.define_metric("*", step_metric="step")

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        self._run.log({"step": step, **figures})

    def close(self) -> None:
        self._run.finish()
