"""Making a version from marks. It is built from another version's shards, by the same command that a user would run."""

import json
import subprocess
import tempfile
import threading
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import msgspec
import numpy as np
import yaml

from roboshard.cli import ROBOSHARD
from roboshard.store import check_tag
from roboshard.store.episode_ranges import Ranges
from roboshard.store.marks import Correction, Marks
from roboshard.store.playback import Playback
from roboshard.store.version import Version
from roboshard.train.console.datasets import Datasets, Json
from roboshard.train.console.guard import Refusal
from roboshard.train.console.problems import without_advice

_MOST_SHOWN = 2000  # characters of an error


class _Progress(msgspec.Struct, tag_field="event", tag="progress"):
    stage: Literal["checking", "writing"]
    done: int
    total: int


class _Built(msgspec.Struct, tag_field="event", tag="built"):
    id: str


class _Error(msgspec.Struct, tag_field="event", tag="error"):
    message: str


_Event = _Progress | _Built | _Error  # a line of `roboshard build --json`


@dataclass
class Build:
    state: Literal["checking", "writing", "built", "failed"] = "checking"
    done: int = 0
    total: int = 0
    id: str = ""
    error: str = ""
    marks: str = ""  # their digest when it ended

    @property
    def has_ended(self) -> bool:
        return self.state in ("built", "failed")


def _edit(episode: Playback, correction: Correction) -> dict[str, Any]:
    """A bound that was set on a longer cut of the episode cuts nothing more from this one."""
    start = correction.start if (correction.start or 0) > episode.first_frame else None
    stop = correction.stop if (correction.stop or 0) < episode.first_frame + episode.length else None
    return {"episode": episode.number, "instruction": correction.instruction, "start": start, "stop": stop}


def recipe(base: Version, all_marks: Marks, unmarked: bool) -> dict[str, Any]:
    """What `base` holds out stays held out, so a model's validation is never spoiled by a later mark."""
    numbers, marks = base.episodes["number"], all_marks.on(base)
    held_out = np.isin(numbers, marks.numbers("held_out"))
    taken = held_out | np.isin(numbers, marks.numbers("approved"))
    if unmarked:
        taken = ~np.isin(numbers, marks.numbers("rejected"))
    held_out |= taken & base.in_split("val")
    if not (taken & ~held_out).any():
        raise Refusal(400, "nothing_to_train")
    corrections = all_marks.corrections_on(base)
    corrected = np.intersect1d(numbers[taken], list(corrections)).astype(int).tolist()
    return {
        "edits": [_edit(Playback.of(base, number), corrections[number]) for number in corrected] or None,
        "episodes": str(Ranges.of(numbers[taken])),
        "val_episodes": str(Ranges.of(numbers[held_out])) or None,
    }


class Builds:
    """The latest of each store."""

    def __init__(self, datasets: Datasets) -> None:
        self._datasets, self._starting = datasets, threading.Lock()
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self.latest: dict[str, Build] = {}

    def describe(self, name: str) -> Json:
        """The store with its build. One that has ended is told of until the marks change again, or its version goes."""
        # The build is read first, so that one which has ended always finds its version listed.
        build = replace(self.latest[name]) if name in self.latest else None
        store = self._datasets.describe(name)
        if build and build.has_ended:
            is_gone = build.id and build.id not in (version["id"] for version in store["versions"])
            build = None if is_gone or build.marks != store.get("digest", "") else build
        return store | {"build": build and asdict(build)}

    def start(self, name: str, id: str, tag: str, unmarked: bool) -> None:
        base, marks = self._datasets.whole(name, id), self._datasets.marks(name)
        options = recipe(base, marks, unmarked) | {"tag": check_tag(tag)}
        with self._starting:
            if name in self.latest and not self.latest[name].has_ended:
                raise Refusal(409, "building")
            self.latest[name] = Build()
        threading.Thread(target=self._run, args=(name, base, marks, options), daemon=True).start()

    def _run(self, name: str, base: Version, marks: Marks, options: dict[str, Any]) -> None:
        try:
            id = self._follow(name, base, options)
            if len(marks.on(base).numbers("approved")) >= marks.count("approved"):
                self._datasets.change_marks(name, lambda now: replace(now, built=now.digest() == marks.digest()))
            outcome = Build("built", id=id)
        except Exception as error:  # whatever it was, the page must not go on showing progress
            outcome = Build("failed", error=without_advice(str(error))[:_MOST_SHOWN])
        self.latest[name] = replace(outcome, marks=self._datasets.describe(name).get("digest", ""))

    def _follow(self, name: str, base: Version, options: dict[str, Any]) -> str:
        """Run the command, keep the store's progress up to date, and return the new version's id."""
        build = self.latest[name]
        outcome = None
        with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as config:
            yaml.safe_dump(options, config, allow_unicode=True)
            config.flush()
            command = [*ROBOSHARD, "build", str(base), base.storage.location, "--config", config.name, "--json"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                self._processes[name] = process
                for line in process.stdout or ():
                    event = msgspec.convert(json.loads(line), _Event)
                    if isinstance(event, _Progress):
                        build.state, build.done, build.total = event.stage, event.done, event.total
                    else:
                        outcome = event
        if isinstance(outcome, _Built):
            return outcome.id
        ended = f"The build ended with status {process.returncode}. The console's terminal has its messages."
        raise ChildProcessError(outcome.message if outcome else ended)

    def close(self) -> None:
        for process in self._processes.values():
            process.terminate()
