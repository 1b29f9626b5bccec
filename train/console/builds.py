"""Builds a new version of a store from a reviewer's marks, for the console's "Build a version" button.

The marks (approved, rejected, held out) and the corrections become options of `roboshard build`. That command runs as
a subprocess, with an existing version, the base, as its source. A thread reads its progress for the page to poll.
"""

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
from roboshard.train.console import Json
from roboshard.train.console.errors import ApiError, without_cli_advice
from roboshard.train.console.stores import StoreCatalog

_MAX_ERROR_LENGTH = 2000  # characters


class _ProgressEvent(msgspec.Struct, tag_field="event", tag="progress"):
    stage: Literal["checking", "writing"]
    done: int
    total: int


class _BuiltEvent(msgspec.Struct, tag_field="event", tag="built"):
    id: str


class _ErrorEvent(msgspec.Struct, tag_field="event", tag="error"):
    message: str


_BuildEvent = _ProgressEvent | _BuiltEvent | _ErrorEvent  # one line of the output of `roboshard build --json`


@dataclass
class BuildStatus:
    """How far a build has come. The page gets these fields as JSON."""

    state: Literal["checking", "writing", "built", "failed"] = "checking"
    done: int = 0  # `done` and `total` measure the progress of the current stage, in frames while writing
    total: int = 0
    id: str = ""  # the new version's id, once it is built
    error: str = ""
    marks_digest: str = ""  # the digest that the store's marks had when the build ended

    @property
    def has_ended(self) -> bool:
        return self.state in ("built", "failed")


class BuildManager:
    """Runs at most one build at a time in each store, and remembers the status of each store's latest build."""

    def __init__(self, stores: StoreCatalog) -> None:
        self._stores = stores
        self._start_lock = threading.Lock()
        # Both of these are keyed by the store's name.
        self._statuses: dict[str, BuildStatus] = {}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def describe_store(self, name: str) -> Json:
        """The store's description, with the status of its latest build under "build" unless that is outdated."""
        # The status is copied before the store is read, so that a finished build always finds its version listed.
        status = replace(self._statuses[name]) if name in self._statuses else None
        store = self._stores.describe(name)
        if status is None or _is_outdated(status, store):
            return store | {"build": None}
        return store | {"build": asdict(status)}

    def start(self, name: str, base_id: str, tag: str, include_unmarked: bool) -> None:
        """Start a build in the background.

        Args:
            name: The store's name.
            base_id: The id of the version to take the episodes from.
            tag: The new version's tag.
            include_unmarked: Whether to take episodes that have no mark, besides the approved and held-out ones.

        Raises:
            ApiError: If the store is being built already, or no episode would be left for training.
        """
        base = self._stores.version_for_subprocess(name, base_id)
        marks = self._stores.marks(name)
        options = _build_options(base, marks, include_unmarked) | {"tag": check_tag(tag)}
        with self._start_lock:
            if name in self._statuses and not self._statuses[name].has_ended:
                raise ApiError(409, "building")
            self._statuses[name] = BuildStatus()
        threading.Thread(target=self._build, args=(name, base, marks, options), daemon=True).start()

    def close(self) -> None:
        """End the builds that are still running."""
        for process in self._processes.values():
            process.terminate()

    def _build(self, name: str, base: Version, marks: Marks, options: dict[str, Any]) -> None:
        """Run a build to its end in this thread, and record how it ended. `marks` are those that it started from."""

        def set_built_flag(current_marks: Marks) -> Marks:
            # The flag stops the page from offering a build. It stays off if the marks changed during this one.
            return replace(current_marks, built=current_marks.digest() == marks.digest())

        try:
            version_id = self._run_command(name, base, options)
            base_has_all_approved = len(marks.on(base).numbers("approved")) >= marks.count("approved")
            if base_has_all_approved:
                self._stores.update_marks(name, set_built_flag)
            status = BuildStatus("built", id=version_id)
        except Exception as error:  # whatever went wrong, the page must not go on showing progress
            status = BuildStatus("failed", error=without_cli_advice(str(error))[:_MAX_ERROR_LENGTH])
        status.marks_digest = self._stores.describe(name).get("digest", "")
        self._statuses[name] = status

    def _run_command(self, name: str, base: Version, options: dict[str, Any]) -> str:
        """Run `roboshard build`, copy its progress into the store's status, and return the new version's id."""
        status = self._statuses[name]
        final_event = None
        with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as config:
            yaml.safe_dump(options, config, allow_unicode=True)
            config.flush()
            command = [*ROBOSHARD, "build", str(base), base.storage.location, "--config", config.name, "--json"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                self._processes[name] = process
                assert process.stdout is not None
                for line in process.stdout:
                    event = msgspec.convert(json.loads(line), _BuildEvent)
                    if isinstance(event, _ProgressEvent):
                        status.state = event.stage
                        status.done = event.done
                        status.total = event.total
                    else:
                        final_event = event
        if isinstance(final_event, _BuiltEvent):
            return final_event.id
        if isinstance(final_event, _ErrorEvent):
            raise ChildProcessError(final_event.message)
        raise ChildProcessError(
            f"The build ended with status {process.returncode}. The console's terminal has its messages."
        )


def _is_outdated(status: BuildStatus, store: Json) -> bool:
    """Whether the build has ended, and since then the marks have changed or its version has been deleted."""
    if not status.has_ended:
        return False
    version_ids = [version["id"] for version in store["versions"]]
    if status.id and status.id not in version_ids:
        return True
    return bool(status.marks_digest != store.get("digest", ""))


def _build_options(base: Version, marks: Marks, include_unmarked: bool) -> dict[str, Any]:
    """The options of `roboshard build` that apply the marks and the corrections to the episodes of `base`."""
    numbers = base.episodes["number"]
    base_marks = marks.on(base)
    is_held_out = np.isin(numbers, base_marks.numbers("held_out"))
    if include_unmarked:
        is_included = ~np.isin(numbers, base_marks.numbers("rejected"))
    else:
        is_included = is_held_out | np.isin(numbers, base_marks.numbers("approved"))
    # Approving a validation episode does not move it to training, so that a later mark never spoils a validation.
    is_validation = is_held_out | (is_included & base.in_split("val"))
    is_training = is_included & ~is_validation
    if not is_training.any():
        raise ApiError(400, "nothing_to_train")

    corrections = marks.corrections_on(base)
    corrected_numbers = np.intersect1d(numbers[is_included], list(corrections)).astype(int).tolist()
    edits = [_as_edit(Playback.of(base, number), corrections[number]) for number in corrected_numbers]
    return {
        "edits": edits or None,
        "episodes": str(Ranges.of(numbers[is_included])),
        "val_episodes": str(Ranges.of(numbers[is_validation])) or None,
    }


def _as_edit(episode: Playback, correction: Correction) -> dict[str, Any]:
    """A correction as an entry of the build's `edits` option.

    It may have been made on a version that has more of the episode's frames. A bound that lies outside the frames of
    `episode` has nothing to cut, and is left out.
    """
    end_frame = episode.first_frame + episode.length
    cuts_start = correction.start is not None and correction.start > episode.first_frame
    cuts_end = correction.stop is not None and correction.stop < end_frame
    return {
        "episode": episode.number,
        "instruction": correction.instruction,
        "start": correction.start if cuts_start else None,
        "stop": correction.stop if cuts_end else None,
    }
