"""One stretch of training in a run's folder, from taking the folder to saying how it ended."""

import contextlib
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from roboshard.atomic import remove_drafts
from roboshard.train.runs.folder import Start
from roboshard.train.runs.metrics import Metrics
from roboshard.train.runs.records import RunRecord, Status, read_record, write_record


@contextlib.contextmanager
def session(start: Start, record: RunRecord, reached: Callable[[], int], steps: int) -> Iterator[Metrics]:
    """`record` is for config.json. `reached` gives the step that training has got to, of `steps`."""
    run = start.run
    with run.held():
        start.check_output()
        remove_drafts(run.folder / "checkpoints")
        origin = f"{start.origin.folder}@{start.step}" if start.origin and start.step else None
        origin = read_record(run.config, RunRecord).resumed_from if start.again else origin
        write_record(run.config, replace(record, resumed_from=origin))
        run.report(Status("running", host=platform.node(), pid=os.getpid()))
        try:
            with contextlib.closing(Metrics(start, record)) as metrics:
                yield metrics
        except BaseException as error:
            run.report(Status("failed", step=reached(), error=str(error) or type(error).__name__))
            raise
        run.report(Status("finished" if reached() >= steps else "stopped", step=reached()))
        run.stop_request.unlink(missing_ok=True)


@dataclass(frozen=True)
class Trained:
    run: Path
    step: int
    finished: bool  # false if it was asked to stop
