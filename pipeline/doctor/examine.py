"""What `roboshard doctor` does: find what is damaged or odd in a dataset, without writing anything.

It scans the episodes' numbers as a build would, looks for outliers, constant dimensions and idle steps in them, and
decodes the frames. The findings go into a `Report`, which the command prints.
"""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from roboshard.cli.progress import Progress
from roboshard.disk import temporary_file
from roboshard.errors import ConfigError, SourceError
from roboshard.maintenance.episodes import Row
from roboshard.pipeline import outliers
from roboshard.pipeline.context import Context
from roboshard.pipeline.doctor.camera_check import CameraCheckTask, EpisodeToCheck, check_cameras
from roboshard.pipeline.doctor.ranking import rank_episodes
from roboshard.pipeline.executors import Executor
from roboshard.pipeline.faults import Faults, bad_episodes_error, run_spot_checks, worst_first
from roboshard.pipeline.gather.matching import track_dimensions
from roboshard.pipeline.gather.source_episodes import scan_single_source
from roboshard.pipeline.inventory import Item, warn_about_unused_data
from roboshard.pipeline.plan.statistics import measure_track
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.scan import Kept, track_readers
from roboshard.pipeline.schema import resolve_schema
from roboshard.pipeline.sources import SourceOptions, open_source
from roboshard.pipeline.spool import Spool
from roboshard.store.origins import Origins
from roboshard.transforms.chunking import Mask
from roboshard.transforms.normalization import IDLE, Floats

Level = Literal["error", "warning", "note"]
_Details = dict[str, dict[int, str]]  # messages, by their kind and then by episode number

LEVELS: tuple[Level, ...] = ("error", "warning", "note")
_MAX_STEPS_PER_TASK = 4000  # a decoding task that has reached this many takes no further episode
_TASKS_PER_WORKER = 4  # so that the workers finish at about the same time
_MAX_IDLE_FRACTION = 0.2  # an episode gets a warning if nothing moves in more of its steps than this
_VISIBLE_MOVE = 5 * IDLE  # in standard deviations: a change between two steps that a camera should show
_MAX_LISTED_DIMENSIONS = 20


@dataclass(frozen=True)
class Finding:
    """One kind of problem, in the whole dataset or in some of its episodes.

    Attributes:
        level: An "error" stops a build, a "warning" may harm a policy, and a "note" is something that a build handles.
        kind: A short name for the problem.
        episodes: What was found in each episode, by number. The worst comes first, where one can be worse than
            another. It is empty for a finding about the whole dataset.
        detail: What was found in the first of those episodes, or in the whole dataset.
    """

    level: Level
    kind: str
    episodes: dict[int, str]
    detail: str


@dataclass
class Report:
    """All that was found in a dataset. `roboshard doctor --json` prints these fields.

    Attributes:
        source: The dataset's folder or URL.
        episodes: The number of episodes that were examined.
        usable_episodes: How many of them a build could take.
        usable_steps: The number of steps in those.
        findings: The errors, then the warnings, and then the notes.
        inventory: Everything in the dataset, with what a build would use it for or why it would be left out.
    """

    source: str
    episodes: int = 0
    usable_episodes: int = 0
    usable_steps: int = 0
    findings: list[Finding] = field(default_factory=list)
    inventory: tuple[Item, ...] = ()

    def add(self, level: Level, kind: str, detail: str) -> None:
        """Add a finding about the whole dataset."""
        self.findings.append(Finding(level, kind, {}, detail))

    def add_for_episodes(self, level: Level, kind: str, details: dict[int, str]) -> None:
        """Add a finding about the episodes in `details`, if there are any."""
        if details:
            self.findings.append(Finding(level, kind, details, next(iter(details.values()))))


def examine(source: str, recipe: Recipe, executor: Executor, quick: bool) -> Report:
    """Examine a dataset. One that cannot be read at all gives a report with that error.

    Args:
        source: The dataset's folder or URL.
        recipe: The build settings that choose its cameras, columns and episodes.
        executor: Runs the tasks.
        quick: Whether to decode only the first and the last frame of each episode.
    """
    report = Report(source)
    with _warnings_as_findings(report), temporary_file() as file:
        try:
            _fill_report(report, _open_context(source, recipe, executor, Spool(file)), quick)
        except SourceError as error:
            report.add("error", "unusable dataset", str(error).rstrip("."))
    report.findings.sort(key=lambda finding: LEVELS.index(finding.level))
    return report


def ranked(location: str, recipe: Recipe, executor: Executor) -> Sequence[Row]:
    """Make the table of `roboshard doctor --rank`: a row for each episode, the worst first. No picture is decoded.

    Args:
        location: The dataset's folder or URL, or a version.
        recipe: The build settings that choose its columns and episodes.
        executor: Runs the tasks.

    Raises:
        SourceError: Every episode is bad.
        ConfigError: The recipe selects no episode.
    """
    with temporary_file() as file:
        source = scan_single_source(_open_context(location, recipe, executor, Spool(file)))
        origins = Origins.of_episodes(source.origins())
        if not source.episodes:
            if source.faults:
                raise bad_episodes_error(source.faults, len(source.faults), origins)
            raise ConfigError("No episode is left to rank.")
        # Unlike the scan's own episodes, these have the identities from before any edit that a version made to them.
        return rank_episodes(replace(source.scan, episodes=source.episodes), origins)


@contextlib.contextmanager
def _warnings_as_findings(report: Report) -> Iterator[None]:
    """Put the warnings that a build would log into the report, and not into the log."""

    def should_log(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        report.add("warning", getattr(record, "kind", "dataset"), record.getMessage().rstrip("."))
        return False

    logger = logging.getLogger("roboshard")
    logger.addFilter(should_log)
    try:
        yield
    finally:
        logger.removeFilter(should_log)


def _open_context(location: str, recipe: Recipe, executor: Executor, spool: Spool) -> Context:
    source = open_source(location, SourceOptions.of(recipe))
    description = source.describe()
    schema = resolve_schema(recipe, description)
    executor.check_access([source.storage], None)
    return Context(source, description, recipe, schema, executor, spool, progress=True)


def _fill_report(report: Report, context: Context, quick: bool) -> None:
    if hasattr(context.source, "oddities"):  # not every format looks for them
        for kind, detail in context.source.oddities():
            report.add("note", kind, detail)
    report.inventory = context.inventory
    warn_about_unused_data(report.inventory)
    scan = scan_single_source(context).scan
    report.inventory = scan.context.inventory  # the scan may have settled on another instruction column

    episodes = scan.episodes
    faults = dict(scan.faults)
    warnings: _Details = defaultdict(dict, scan.warnings)
    stds = _examine_dimensions(report, context, episodes) if episodes else {}
    for episode in episodes:
        for kind, detail in _episode_warnings(episode, stds, context.spool).items():
            warnings[kind][episode.number] = detail

    tasks = []
    if quick:
        faults |= run_spot_checks(context.source, context.executor, [episode.spot_check() for episode in episodes])
    elif context.schema.camera_keys:
        tasks = _make_camera_tasks(context, episodes, stds)
    faults |= _run_camera_tasks(context.executor, tasks, warnings)

    errors: _Details = defaultdict(dict)
    for number, fault in worst_first(faults):
        errors[fault.reason][number] = fault.detail
    for kind, details in sorted(errors.items()):
        report.add_for_episodes("error", kind, details)
    for kind, details in sorted(warnings.items()):
        is_worst_first = kind in scan.warnings  # the other kinds have no severity, and go by episode number
        report.add_for_episodes("warning", kind, details if is_worst_first else dict(sorted(details.items())))

    usable = [episode for episode in episodes if episode.number not in faults]
    report.episodes = scan.scanned_count
    report.usable_episodes = len(usable)
    report.usable_steps = sum(episode.length for episode in usable)


def _examine_dimensions(report: Report, context: Context, episodes: list[Kept]) -> dict[str, Floats]:
    """Report the outliers and the constant dimensions of the state and the action. Return their standard deviations."""
    stds = {}
    for track in ("state", "action"):
        names = track_dimensions(context, track, dict(episodes[0].column_widths)).names
        statistics = measure_track(track, names, episodes, context.spool)
        stds[track] = statistics.vector("std")
        _report_outliers(report, track, names, episodes, context.spool)
        constant = [dimension.name for dimension in statistics.dimensions if dimension.min == dimension.max]
        if constant:
            listed = ", ".join(constant[:_MAX_LISTED_DIMENSIONS])
            if len(constant) > _MAX_LISTED_DIMENSIONS:
                listed += ", ..."
            detail = f"{len(constant)} of {len(names)} in the {track} never change: {listed}"
            report.add("warning", "constant dimensions", detail)
    return stds


def _report_outliers(report: Report, track: str, names: Sequence[str], episodes: list[Kept], spool: Spool) -> None:
    total_steps = sum(episode.length for episode in episodes)
    found = outliers.find_outliers_and_jumps(track_readers(episodes, track, spool), total_steps)
    details_by_kind: _Details = defaultdict(dict)
    for kind, outlier in sorted(found, key=lambda pair: -pair[1].ratio):
        verb = "changes by" if kind == "jump" else "is"
        details_by_kind[kind][outlier.episode] = (
            f"dimension {outlier.dimension} ({names[outlier.dimension]}) {verb} {outlier.value:g} "
            f"at step {outlier.step}, {outlier.ratio:,.0f} times the usual"
        )
    for kind, details in details_by_kind.items():
        report.add_for_episodes("warning", f"{kind} in the {track}", details)


def _is_moving(episode: Kept, stds: dict[str, Floats], threshold: float, spool: Spool) -> Mask:
    """Return, for each step, whether any dimension changes by over `threshold` standard deviations before the next."""
    is_moving = np.zeros(episode.length, bool)
    for track, std in stds.items():
        changes = abs(np.diff(spool.fetch(episode.tracks[track]), axis=0))
        is_moving[:-1] |= (changes > threshold * std).any(axis=1)
    is_moving[-1] = episode.length == 1 or is_moving[-2]  # the last step has no next one
    return is_moving


def _episode_warnings(episode: Kept, stds: dict[str, Floats], spool: Spool) -> dict[str, str]:
    """Return the warnings about an episode's idle steps and blank instructions, by kind."""
    warnings = {}
    idle_steps = np.count_nonzero(~_is_moving(episode, stds, IDLE, spool))
    if idle_steps > _MAX_IDLE_FRACTION * episode.length:
        warnings["idle steps"] = f"nothing moves in {idle_steps:,} of {episode.length:,} steps; see drop_idle="
    if not all(text.strip() for text in episode.texts):
        warnings["missing instruction"] = "it is blank in some steps" if len(episode.texts) > 1 else "it is blank"
    return warnings


def _make_camera_tasks(context: Context, episodes: list[Kept], stds: dict[str, Floats]) -> list[CameraCheckTask]:
    # The first episodes are enough to tell whether the dataset is too small for full tasks.
    counted_steps = sum(episode.length for episode in episodes[:_MAX_STEPS_PER_TASK])
    steps_per_task = min(_MAX_STEPS_PER_TASK, counted_steps // (_TASKS_PER_WORKER * context.executor.slots))
    tasks: list[CameraCheckTask] = []
    steps_in_task = 0
    for episode in episodes:
        if not tasks or steps_in_task >= steps_per_task:
            tasks.append(CameraCheckTask(context.source, list(context.schema.cameras), context.schema.fps, episodes=[]))
            steps_in_task = 0
        is_moving = _is_moving(episode, stds, _VISIBLE_MOVE, context.spool)
        tasks[-1].episodes.append(EpisodeToCheck(episode.number, episode.picture_refs, episode.first_frame, is_moving))
        steps_in_task += episode.length
    return tasks


def _run_camera_tasks(executor: Executor, tasks: list[CameraCheckTask], warnings: _Details) -> Faults:
    """Add the blank and frozen cameras to `warnings`, and return the episodes that could not be decoded."""
    faults: Faults = {}
    with Progress("decoding", sum(len(task.episodes) for task in tasks), "episodes") as progress:
        for task_index, (task_warnings, task_faults) in executor.run(check_cameras, tasks):
            for warning in task_warnings:
                warnings[warning.kind][warning.episode] = warning.detail
            faults |= task_faults
            progress.advance(len(tasks[task_index].episodes))
    return faults
