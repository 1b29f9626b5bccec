"""The examination: a build's first pass, a look at the numbers, and a decoding of every frame."""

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
from roboshard.pipeline.doctor.ranking import rank
from roboshard.pipeline.doctor.watch import WatchTask, watch
from roboshard.pipeline.executors import Executor
from roboshard.pipeline.faults import refusal, spot_check_all, worst_first
from roboshard.pipeline.gather.matching import dimensions_of
from roboshard.pipeline.gather.parts import scan_chosen
from roboshard.pipeline.inventory import Item, warn_of_pictures
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.scan import Kept, values_of
from roboshard.pipeline.schema import resolve
from roboshard.pipeline.sources import SourceOptions, open_source
from roboshard.pipeline.spool import Spool
from roboshard.store.origins import Origins
from roboshard.transforms.chunking import Mask
from roboshard.transforms.normalization import IDLE, Floats, measure_all

Level = Literal["error", "warning", "note"]

LEVELS: tuple[Level, ...] = ("error", "warning", "note")
_WATCHED = 4000  # steps in a task
_MANY_IDLE = 0.2  # a share of an episode's steps


@dataclass(frozen=True)
class Finding:
    level: Level  # an error stops a build; a warning may harm a policy; a note is handled
    kind: str
    episodes: dict[int, str]  # what was found in each, the worst first; none if it is about the whole dataset
    detail: str  # the worst of those, or about the whole dataset


@dataclass
class Report:
    source: str
    episodes: int = 0
    usable_episodes: int = 0
    usable_steps: int = 0
    findings: list[Finding] = field(default_factory=list)
    inventory: tuple[Item, ...] = ()

    def add(self, level: Level, kind: str, detail: str) -> None:
        self.findings.append(Finding(level, kind, {}, detail))

    def add_each(self, level: Level, kind: str, details: dict[int, str]) -> None:
        if details:
            self.findings.append(Finding(level, kind, details, next(iter(details.values()))))


@contextlib.contextmanager
def _warnings_into(report: Report) -> Iterator[None]:
    def divert(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            report.add("warning", getattr(record, "kind", "dataset"), record.getMessage().rstrip("."))
        return record.levelno < logging.WARNING

    logger = logging.getLogger("roboshard")
    logger.addFilter(divert)
    try:
        yield
    finally:
        logger.removeFilter(divert)


def _add_outliers(report: Report, track: str, names: list[str], kept: list[Kept], spool: Spool) -> None:
    found = outliers.lesser(values_of(kept, track, spool), sum(episode.length for episode in kept))
    details: dict[str, dict[int, str]] = defaultdict(dict)
    for kind, each in sorted(found, key=lambda pair: -pair[1].times):
        what = f"dimension {each.dimension} ({names[each.dimension]}) {'changes by' if kind == 'jump' else 'is'}"
        details[kind][each.episode] = f"{what} {each.value:g} at step {each.step}, {each.times:,.0f} times the usual"
    for kind, own in details.items():
        report.add_each("warning", f"{kind} in the {track}", own)


class _Numbers:
    def __init__(self, report: Report, context: Context, kept: list[Kept]) -> None:
        self._spool = spool = context.spool
        self._spread: dict[str, Floats] = {}
        for track in ("state", "action"):
            names = list(dimensions_of(context, track, dict(kept[0].widths)).names)
            count = sum(episode.length for episode in kept)
            measured = measure_all(names, count, lambda: (spool.fetch(e.tracks[track]) for e in kept))  # noqa: B023
            self._spread[track] = measured.vector("std")
            _add_outliers(report, track, names, kept, spool)
            if constant := [dimension.name for dimension in measured.dimensions if dimension.min == dimension.max]:
                listed = ", ".join(constant[:20]) + ", ..." * (len(constant) > 20)
                detail = f"{len(constant)} of {len(names)} in the {track} never change: {listed}"
                report.add("warning", "constant dimensions", detail)

    def moves(self, episode: Kept, least: float) -> Mask:
        """For each step, whether the state or the action then changes by so many standard deviations."""
        moves = np.zeros(episode.length, bool)
        for track, spread in self._spread.items():
            moves[:-1] |= (abs(np.diff(self._spool.fetch(episode.tracks[track]), axis=0)) > least * spread).any(1)
        moves[-1] = episode.length == 1 or moves[-2]
        return moves


def _open(location: str, recipe: Recipe, executor: Executor, spool: Spool) -> Context:
    source = open_source(location, SourceOptions.of(recipe))
    description = source.describe()
    schema = resolve(recipe, description)
    executor.check_access([source.storage], None)
    return Context(source, description, recipe, schema, executor, spool, progress=True)


def ranked(location: str, recipe: Recipe, executor: Executor) -> Sequence[Row]:
    """A row for each episode, the worst first. No picture is decoded."""
    with temporary_file() as file:
        part = scan_chosen(_open(location, recipe, executor, Spool(file)))
        origins = Origins.of_episodes(part.origins())
        if not part.kept:
            raise refusal(part.faults, 0, origins) if part.faults else ConfigError("No episode is left to rank.")
        return rank(replace(part.found, kept=part.kept), origins)


def _examine(report: Report, recipe: Recipe, executor: Executor, spool: Spool, quick: bool) -> None:
    context = _open(report.source, recipe, executor, spool)
    source, schema = context.source, context.schema
    for kind, detail in getattr(source, "oddities", tuple)():
        report.add("note", kind, detail)
    report.inventory = context.inventory
    warn_of_pictures(report.inventory)
    scanned = scan_chosen(context).found
    report.inventory = scanned.context.inventory
    kept, faults = scanned.kept, scanned.faults
    warnings = defaultdict(dict, scanned.warnings)
    numbers = _Numbers(report, context, kept) if kept else None
    tasks: list[WatchTask] = []
    room, task_steps = 0, min(_WATCHED, sum(episode.length for episode in kept[:_WATCHED]) // (4 * executor.slots))
    for episode in kept:
        assert numbers
        number = episode.source.number
        if (idle := int((~numbers.moves(episode, IDLE)).sum())) > _MANY_IDLE * episode.length:
            warnings["idle steps"][number] = f"nothing moves in {idle:,} of {episode.length:,} steps; see drop_idle="
        if not all(map(str.strip, episode.texts)):
            warnings["missing instruction"][number] = "it is blank" + " in some steps" * (len(episode.texts) > 1)
        if schema.keys and not quick:
            if room <= 0:
                tasks.append(WatchTask(source, list(schema.cameras), schema.fps, []))
                room = task_steps
            tasks[-1].episodes.append((number, episode.footage, episode.first_frame, numbers.moves(episode, 5 * IDLE)))
            room -= episode.length
    if quick:
        faults |= spot_check_all(source, executor, [episode.ends for episode in kept])
    with Progress("decoding", sum(len(task.episodes) for task in tasks), "episodes") as progress:
        for place, (found, more_faults) in executor.run(watch, tasks):
            for number, kind, detail in found:
                warnings[kind][number] = detail
            faults |= more_faults
            progress.advance(len(tasks[place].episodes))
    errors: dict[str, dict[int, str]] = defaultdict(dict)
    for number, fault in worst_first(faults):
        errors[fault.reason][number] = fault.detail
    for level, kinds in zip(LEVELS, (errors, warnings), strict=False):
        for kind, details in sorted(kinds.items()):
            is_ranked = level == "error" or kind in scanned.warnings
            report.add_each(level, kind, details if is_ranked else dict(sorted(details.items())))
    usable = [episode.length for episode in kept if episode.source.number not in faults]
    report.episodes, report.usable_episodes, report.usable_steps = scanned.count, len(usable), sum(usable)


def examine(source: str, recipe: Recipe, executor: Executor, quick: bool) -> Report:
    report = Report(source)
    with _warnings_into(report), temporary_file() as file:
        try:
            _examine(report, recipe, executor, Spool(file), quick)
        except SourceError as error:
            report.add("error", "unusable dataset", str(error).rstrip("."))
    report.findings.sort(key=lambda finding: LEVELS.index(finding.level))
    return report
