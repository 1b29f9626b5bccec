"""One stretch of training in a run's folder, from taking the folder to saying how it ended."""

import contextlib
import os
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from roboshard.atomic import remove_drafts
from roboshard.train.runs.folder import Start
from roboshard.train.runs.metrics import Metrics
from roboshard.train.runs.records import RunRecord, Status, read_record, write_record


def _with_history(record: RunRecord, start: Start) -> RunRecord:
    """A run that is resumed keeps where and when it began."""
    if start.again:
        earlier = read_record(start.run.config, RunRecord)
        started = earlier.started or start.run.config.stat().st_mtime
        return replace(record, resumed_from=earlier.resumed_from, started=started)
    origin = f"{start.origin.folder}@{start.step}" if start.origin and start.step else None
    return replace(record, resumed_from=origin, started=time.time())


@contextlib.contextmanager
def session(start: Start, record: RunRecord, reached: Callable[[], int], steps: int) -> Iterator[Metrics]:
    """`record` is for config.json. `reached` gives the step that training has got to, of `steps`."""
    run = start.run
    with run.held():
        start.check_output()
        remove_drafts(run.folder / "checkpoints")
        write_record(run.config, _with_history(record, start))
        run.report(Status("running", host=platform.node(), pid=os.getpid()))
        try:
            with contextlib.closing(Metrics(start, record)) as metrics:
                yield metrics
        except BaseException as error:
            kind = type(error).__name__
            run.report(Status("failed", step=reached(), error=str(error) or kind, error_type=kind))
            raise
        run.report(Status("finished" if reached() >= steps else "stopped", step=reached()))
        run.stop_request.unlink(missing_ok=True)


@dataclass(frozen=True)
class Trained:
    run: Path
    step: int
    finished: bool  # false if it was asked to stop
