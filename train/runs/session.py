"""The bookkeeping around a training loop, which imitation and PPO have in common.

A session lasts from the moment a process starts or resumes a run until that process finishes, stops or fails. It locks
the run's folder, writes `config.json`, opens the metrics, and keeps `status.json` up to date.
"""

import contextlib
import os
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from roboshard.atomic import remove_drafts
from roboshard.train.runs.folder import Start
from roboshard.train.runs.metrics import MetricsWriter
from roboshard.train.runs.records import RunRecord, Status, read_record, write_record


@dataclass(frozen=True)
class Trained:
    """The result of training, as `fit` returns it.

    Attributes:
        run: The run's folder, as an absolute path. `load_policy` and `resume=` take it.
        step: The step that training reached.
        finished: True if that is the last step, and False if the run was asked to stop before it.
    """

    run: Path
    step: int
    finished: bool


@contextlib.contextmanager
def session(
    start: Start, record: RunRecord, current_step: Callable[[], int], total_steps: int
) -> Iterator[MetricsWriter]:
    """Prepare a run's folder for the training loop in the `with` block, and afterwards record how that loop ended.

    Args:
        start: The folder to write to, and the checkpoint that training starts from.
        record: What to write to `config.json`.
        current_step: Returns the step that training has reached.
        total_steps: The step at which the run counts as finished. If the block ends earlier, it counts as stopped.

    Yields:
        The writer for the run's metrics.
    """
    run = start.run
    with run.held():
        start.check_output()  # Another process may have written here between the caller's check and the lock.
        remove_drafts(run.folder / "checkpoints")  # A killed process may have left half of a checkpoint.
        write_record(run.config, _with_provenance(record, start))
        run.report(Status("running", host=platform.node(), pid=os.getpid()))
        try:
            with contextlib.closing(MetricsWriter(start, record)) as metrics_writer:
                yield metrics_writer
        except BaseException as error:
            error_type = type(error).__name__
            run.report(Status("failed", step=current_step(), error=str(error) or error_type, error_type=error_type))
            raise
        step = current_step()
        run.report(Status("finished" if step >= total_steps else "stopped", step=step))
        run.stop_request.unlink(missing_ok=True)


def _with_provenance(record: RunRecord, start: Start) -> RunRecord:
    """Fill in `resumed_from` and `started`. A run that is resumed in its own folder keeps the values that it had."""
    if start.in_place:
        previous = read_record(start.run.config, RunRecord)
        started = previous.started or start.run.config.stat().st_mtime  # An older config.json has no start time.
        return replace(record, resumed_from=previous.resumed_from, started=started)
    resumed_from = None
    if start.source_run and start.step:
        resumed_from = f"{start.source_run.folder}@{start.step}"
    return replace(record, resumed_from=resumed_from, started=time.time())
