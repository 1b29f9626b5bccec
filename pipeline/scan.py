"""The scan, which is a build's first pass over one source: it reads and checks every episode's numbers and text.

This is the driver's side. It divides the episodes into tasks, which workers run with `scan_task.py`. It moves the
arrays that come back into the spool, a temporary file, and then makes the checks that compare episodes with each other.
No picture is decoded. A track is an array with one row for each step, such as the state or the action.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from roboshard.cli.progress import Progress
from roboshard.pipeline import outliers
from roboshard.pipeline.context import Context
from roboshard.pipeline.edits import Edit
from roboshard.pipeline.faults import Faults, SpotCheck
from roboshard.pipeline.instructions import Texts, check_replacement, find_better_instruction
from roboshard.pipeline.scan_task import EpisodeData, ScanTask, run_scan_task
from roboshard.pipeline.schema import instruction_column
from roboshard.pipeline.sources import BadEpisode, Episode
from roboshard.pipeline.spool import Parked, Spool
from roboshard.store.identity import NO_SIGN, Identity, sign, text_sign
from roboshard.store.storage import FileInfo

_TASKS_PER_WORKER = 4  # so that the workers finish at about the same time
_MAX_EPISODES_PER_TASK = 512  # a task that has reached this many takes no further block


@dataclass(frozen=True, slots=True)
class Kept:
    """An episode whose numbers have passed the checks. Its arrays are in the spool.

    Attributes:
        source: The episode as its source lists it, with its number, uid, block and split.
        length: The number of its steps.
        first_frame: The frame number of its first step in the recording. It is above 0 if the start was cut.
        tracks: Arrays (steps, width) by name. The track "instruction" is uint32 (steps,) of positions in `texts`.
        column_widths: The name and the width of each column that went into a track.
        texts: Its distinct instructions.
        picture_refs: Where each camera's pictures are, in the form that `Source.frames` takes.
        files: The files that its columns were read from.
        is_skimmed: Whether its pictures were skipped, and with them the checksum of its numbers.
        source_index: The position of its source among the build's sources.
        original: If it was edited or trimmed, its identity as it was recorded.
    """

    source: Episode
    length: int
    first_frame: int
    tracks: dict[str, Parked]
    column_widths: tuple[tuple[str, int], ...]
    texts: Texts
    picture_refs: tuple[Any, ...]
    files: tuple[FileInfo, ...]
    is_skimmed: bool
    source_index: int = 0
    original: Identity | None = None

    @property
    def number(self) -> int:
        return self.source.number

    @property
    def last_frame(self) -> int:
        return self.first_frame + self.length - 1

    def steps_kept_by(self, edit: Edit) -> tuple[int, int]:
        """Turn an edit's range of frame numbers into (start, stop), counted from this episode's first step."""
        start = 0 if edit.start is None else edit.start - self.first_frame
        stop = self.length if edit.stop is None else edit.stop - self.first_frame
        return max(start, 0), min(stop, self.length)

    def sliced(self, start: int, stop: int) -> "Kept":
        """Return the episode with only the steps from `start` to `stop` - 1."""
        tracks = {name: handle.rows(start, stop) for name, handle in self.tracks.items()}
        return replace(self, length=stop - start, first_frame=self.first_frame + start, tracks=tracks)

    def with_track(self, name: str, values: Parked) -> "Kept":
        """Return the episode with one track added or replaced."""
        return replace(self, tracks=self.tracks | {name: values})

    def identity(self, spool: Spool, columns: int = NO_SIGN) -> Identity:
        """Return the hashes by which this episode, as it was recorded, is recognized in other versions.

        Args:
            spool: The spool that holds its arrays.
            columns: A hash of the names of its dimensions. Without one, the episode never matches an episode that
                was built from other columns.
        """
        if self.original:
            return self.original._replace(number=self.number, columns=columns)
        action_hash = sign(spool.fetch(self.tracks["action"]))
        state_hash = sign(spool.fetch(self.tracks["state"]))
        return Identity(self.number, action_hash, state_hash, columns, text_sign(self.texts[0]), self.length)

    def spot_check(self) -> SpotCheck:
        return SpotCheck(self.number, self.picture_refs, self.last_frame)


@dataclass(frozen=True)
class SourceScan:
    """The result of scanning one source. Episodes go by their numbers in that source.

    Attributes:
        context: The source. Its schema has the instruction column that the scan settled on.
        scanned_count: The number of episodes that were scanned: good, bad, or left out by a filter.
        episodes: The good episodes, in the order of their numbers.
        faults: What is wrong with each bad episode.
        warnings: Messages by kind and then by episode. Within a kind, the worst episode comes first.
        conflicting_tasks: The tasks that an episode's metadata lists, for each one whose steps have none of them.
        cache_keys: The keys under which the store keeps what was read from a remote source.
    """

    context: Context
    scanned_count: int
    episodes: list[Kept]
    faults: Faults
    warnings: dict[str, dict[int, str]]
    conflicting_tasks: dict[int, Texts]
    cache_keys: tuple[str, ...]

    @property
    def texts(self) -> dict[int, Texts]:
        """The distinct instructions of each good episode."""
        return {episode.number: episode.texts for episode in self.episodes}


class _Warning(NamedTuple):
    episode: int
    kind: str
    message: str
    severity: float


def scan_source(context: Context, episodes: list[Episode], edits: Mapping[int, Edit]) -> SourceScan:
    """Read and check some episodes of a source. Bad episodes are returned in the result, and raise nothing.

    If the default instruction column turns out to hold no real instructions, the scan is run again with a better one.

    Args:
        context: The source, and what is taken from it.
        episodes: The episodes to scan.
        edits: The user's edits, by the source's episode numbers. They are not applied here, but what an edit will cut
            off or replace does not make its episode bad.

    Raises:
        SourceError: The user must say which column is the instruction.
    """
    scan = _scan_once(context, episodes, edits)
    if context.schema.is_instruction_chosen:
        return scan

    settled_by_edit = {number for number, edit in edits.items() if edit.instruction or edit.drop}
    conflicting = {number: tasks for number, tasks in scan.conflicting_tasks.items() if number not in settled_by_edit}
    episodes_by_number = {episode.number: episode for episode in episodes}
    name = find_better_instruction(context, episodes_by_number, scan.texts, conflicting)
    if name is None:
        return scan

    schema = replace(context.schema, instruction=instruction_column(name, context.description))
    rescan = _scan_once(replace(context, schema=schema), episodes, edits)
    check_replacement(context, name, scan.texts, rescan.texts)
    return replace(rescan, cache_keys=scan.cache_keys + rescan.cache_keys)


def track_readers(episodes: list[Kept], track: str, spool: Spool) -> outliers.TrackReaders:
    """Return, by episode number, a function that reads one track of that episode from the spool."""
    return {episode.number: partial(spool.fetch, episode.tracks[track]) for episode in episodes}


def _scan_once(context: Context, episodes: list[Episode], edits: Mapping[int, Edit]) -> SourceScan:
    tasks = _make_tasks(context, episodes, edits)
    good: list[Kept] = []
    faults: Faults = {}
    warnings: list[_Warning] = []
    conflicting_tasks = {}
    large_dimensions: dict[str, set[int]] = defaultdict(set)  # by track
    with Progress("checking", len(episodes), "episodes", context.progress) as progress:
        for task_index, results in context.executor.run(run_scan_task, tasks):
            for episode, result in zip(tasks[task_index].episodes, results, strict=True):
                if result is None:  # a filter left the episode out
                    continue
                if isinstance(result, BadEpisode):
                    faults[episode.number] = result
                    continue
                good.append(_move_to_spool(episode, result, context.spool))
                for kind, message in result.warnings.items():
                    warnings.append(_Warning(episode.number, kind, message, result.warning_severities.get(kind, 0)))
                if result.conflicting_tasks:
                    conflicting_tasks[episode.number] = result.conflicting_tasks
                for track, dimension in result.large_dimensions:
                    large_dimensions[track].add(dimension)
            progress.advance(len(results))

    good.sort(key=lambda episode: episode.number)
    faults |= _find_unusual_widths(good)
    good = [episode for episode in good if episode.number not in faults]
    if not context.recipe.keep_outliers:
        faults |= _find_extreme_values(good, edits, large_dimensions, context.spool)
        good = [episode for episode in good if episode.number not in faults]
    return SourceScan(
        context=context,
        scanned_count=len(episodes),
        episodes=good,
        faults=faults,
        warnings=_group_by_kind(warnings),
        conflicting_tasks={number: listed for number, listed in conflicting_tasks.items() if number not in faults},
        cache_keys=tuple(task.cache_key for task in tasks if task.cache),
    )


def _make_tasks(context: Context, episodes: list[Episode], edits: Mapping[int, Edit]) -> list[ScanTask]:
    """Divide the episodes into tasks. Only a remote source is skimmed and cached, since local reads are cheap."""
    is_remote = context.source.storage.is_remote
    groups = _group_remote_episodes(episodes) if is_remote else _group_local_episodes(episodes, context.executor.slots)
    tasks = []
    for group in groups:
        numbers = [episode.number for episode in group]
        task = ScanTask(
            source=context.source,
            schema=context.schema,
            episodes=group,
            edits={number: edits[number] for number in numbers if number in edits},
            cache=context.scan_cache if is_remote else None,
            may_skim=frozenset(filter(context.may_skim, numbers)) if is_remote else frozenset(),
        )
        tasks.append(task)
    return tasks


def _group_remote_episodes(episodes: list[Episode]) -> list[list[Episode]]:
    """Make a group of each block of episodes, but keep those of one file together, so that it is fetched only once.

    The groups do not depend on the number of workers, so any rerun finds their reads in the cache.
    """
    groups: list[list[Episode]] = []
    for episode in episodes:
        if groups:
            group = groups[-1]
            shares_file = bool(episode.file) and episode.file == group[-1].file
            if shares_file or episode.block == group[0].block:
                group.append(episode)
                continue
        groups.append([episode])
    return groups


def _group_local_episodes(episodes: list[Episode], workers: int) -> list[list[Episode]]:
    """Make groups of several whole blocks of episodes, since each task has to open the source's metadata again."""
    target_size = min(_MAX_EPISODES_PER_TASK, len(episodes) // (_TASKS_PER_WORKER * workers))
    groups: list[list[Episode]] = []
    for _, block in groupby(episodes, lambda episode: episode.block):
        if not groups or len(groups[-1]) >= target_size:
            groups.append([])
        groups[-1] += block
    return groups


def _move_to_spool(episode: Episode, data: EpisodeData, spool: Spool) -> Kept:
    return Kept(
        # The source's own note of where the episode lies can be large, and is not needed again.
        source=Episode(episode.number, episode.uid, episode.block, None, episode.split),
        length=len(data.tracks["action"]),
        first_frame=data.first_frame,
        tracks={name: spool.park(values) for name, values in data.tracks.items()},
        column_widths=data.column_widths,
        texts=tuple(map(sys.intern, data.texts)),  # many episodes have the same instruction
        picture_refs=data.picture_refs,
        files=data.files,
        is_skimmed=data.is_skimmed,
    )


def _group_by_kind(warnings: list[_Warning]) -> dict[str, dict[int, str]]:
    grouped: dict[str, dict[int, str]] = defaultdict(dict)
    for warning in sorted(warnings, key=lambda warning: (-warning.severity, warning.episode, warning.kind)):
        grouped[warning.kind][warning.episode] = warning.message
    return grouped


def _find_unusual_widths(episodes: list[Kept]) -> Faults:
    """Find the episodes in which a column has another width than in most episodes."""
    if not episodes:
        return {}
    usual_widths, _ = Counter(episode.column_widths for episode in episodes).most_common(1)[0]
    faults: Faults = {}
    for episode in episodes:
        for (name, width), (_, usual) in zip(episode.column_widths, usual_widths, strict=True):
            if width != usual:
                detail = f"{name} in {episode.files[0].path} has {width} values a row, and {usual} in other episodes"
                faults[episode.number] = BadEpisode("uneven vectors", detail)
    return faults


def _find_extreme_values(
    episodes: list[Kept], edits: Mapping[int, Edit], large_dimensions: dict[str, set[int]], spool: Spool
) -> Faults:
    """Find the episodes with a value that would ruin the statistics, among the steps that the edits keep.

    `large_dimensions` has, for each track, the only dimensions in which such a value is possible.
    """
    if not episodes:
        return {}
    edited = []
    for episode in episodes:
        edit = edits.get(episode.number)
        edited.append(episode.sliced(*episode.steps_kept_by(edit)) if edit else episode)
    by_number = {episode.number: episode for episode in episodes}

    faults: Faults = {}
    for track, dimensions in sorted(large_dimensions.items()):
        width = episodes[0].tracks[track].shape[1]
        # A dimension past the width was reported by an episode that has since been found too wide.
        existing_dimensions = sorted(dimension for dimension in dimensions if dimension < width)
        extremes = outliers.find_extreme_values(track_readers(edited, track, spool), existing_dimensions)
        for extreme in sorted(extremes, key=lambda extreme: extreme.ratio):  # so that an episode's worst is set last
            path = by_number[extreme.episode].files[0].path
            detail = (
                f"dimension {extreme.dimension} of its {track} is {extreme.value:g} at step {extreme.step}, "
                f"in {path}, {extreme.ratio:,.0f} times as far out as ordinary values; "
                "if that is real, pass --keep-outliers"
            )
            faults[extreme.episode] = BadEpisode("value far out", detail, extreme.ratio)
    return faults
