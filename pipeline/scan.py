"""The first pass over one source: workers read and check its episodes' numbers, which are then parked in the spool."""

import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from roboshard.cli.progress import Progress
from roboshard.pipeline import outliers
from roboshard.pipeline.context import Context
from roboshard.pipeline.edits import Edit
from roboshard.pipeline.faults import Ends, Faults
from roboshard.pipeline.instructions import better_instruction, check_replacement
from roboshard.pipeline.scan_task import Scanned, ScanTask, scan_episodes
from roboshard.pipeline.schema import instruction_column
from roboshard.pipeline.sources import BadEpisode, Episode
from roboshard.pipeline.spool import Parked, Spool
from roboshard.store.identity import NO_SIGN, Identity, sign, text_sign
from roboshard.store.storage import FileInfo

_MOST_IN_A_TASK = 512  # episodes


@dataclass(frozen=True, slots=True)
class Kept:
    """An episode whose numbers are good."""

    source: Episode
    length: int
    first_frame: int
    tracks: dict[str, Parked]
    widths: tuple[tuple[str, int], ...]
    texts: tuple[str, ...]
    footage: tuple[Any, ...]
    files: tuple[FileInfo, ...]
    is_skimmed: bool
    part: int = 0  # its source's position among the build's
    original: Identity | None = None  # if it was edited, as it was recorded

    def span(self, start: int | None, stop: int | None) -> tuple[int, int]:
        """Which of its steps have these frame numbers."""
        end = self.length if stop is None else stop - self.first_frame
        return max((start or 0) - self.first_frame, 0), min(end, self.length)

    def steps(self, start: int, stop: int) -> "Kept":
        tracks = {name: parked.rows(start, stop) for name, parked in self.tracks.items()}
        return replace(self, length=stop - start, first_frame=self.first_frame + start, tracks=tracks)

    def identity(self, spool: Spool, columns: int = NO_SIGN) -> Identity:
        """Without `columns`, it is never taken for an episode that was built from other columns."""
        if self.original:
            return self.original._replace(number=self.source.number, columns=columns)
        action, state = (sign(spool.fetch(self.tracks[track])) for track in ("action", "state"))
        return Identity(self.source.number, action, state, columns, text_sign(self.texts[0]), self.length)

    @property
    def ends(self) -> Ends:
        return self.source.number, self.footage, self.first_frame + self.length - 1


@dataclass(frozen=True)
class Findings:
    context: Context  # with the instruction that was settled on
    count: int  # of the episodes that were chosen, some of which a filter may have left out
    kept: list[Kept]  # by number
    faults: Faults
    warnings: dict[str, dict[int, str]]  # by kind and episode, the worst first
    disputed: dict[int, tuple[str, ...]]  # the tasks that an episode's record lists, if its steps have none of them
    saved: tuple[str, ...]  # the keys under which the store has what was read

    @property
    def said(self) -> dict[int, tuple[str, ...]]:
        return {episode.source.number: episode.texts for episode in self.kept}


def scan_all(context: Context, episodes: list[Episode], edits: Mapping[int, Edit]) -> Findings:
    """All that is found in these episodes, good or bad. What an edit will cut off or replace makes none bad."""
    found = _scan(context, episodes, edits)
    if context.schema.is_instruction_chosen:
        return found
    settled = {number for number, edit in edits.items() if edit.instruction or edit.drop}
    disputed = {number: tasks for number, tasks in found.disputed.items() if number not in settled}
    name = better_instruction(context, {episode.number: episode for episode in episodes}, found.said, disputed)
    if name is None:
        return found
    schema = replace(context.schema, instruction=instruction_column(name, context.description))
    again = _scan(replace(context, schema=schema), episodes, edits)
    check_replacement(context, name, found.said, again.said)
    return replace(again, saved=found.saved + again.saved)


def _scan(context: Context, episodes: list[Episode], edits: Mapping[int, Edit]) -> Findings:
    tasks = _tasks(context, episodes, edits)
    kept: list[Kept] = []
    faults: Faults = {}
    warned: list[tuple[float, int, str, str]] = []
    disputed = {}
    large: dict[str, set[int]] = defaultdict(set)
    with Progress("checking", len(episodes), "episodes", context.progress) as progress:
        for place, results in context.executor.run(scan_episodes, tasks):
            for episode, result in zip(tasks[place].episodes, results, strict=True):
                if isinstance(result, BadEpisode):
                    faults[episode.number] = result
                elif result:
                    kept.append(_keep(episode, result, context.spool))
                    warned += [(-result.extents.get(k, 0), episode.number, k, t) for k, t in result.warnings.items()]
                    if result.disputed:
                        disputed[episode.number] = result.disputed
                    for track, dimension in result.large:
                        large[track].add(dimension)
            progress.advance(len(results))

    kept = _same_widths(sorted(kept, key=lambda episode: episode.source.number), faults)
    if not context.recipe.keep_outliers:
        faults |= _far_out([_as_edited(episode, edits) for episode in kept], large, context.spool)
        kept = [episode for episode in kept if episode.source.number not in faults]
    warnings: dict[str, dict[int, str]] = defaultdict(dict)
    for _, number, kind, text in sorted(warned):
        warnings[kind][number] = text
    disputed = {number: tasks for number, tasks in disputed.items() if number not in faults}
    saved = tuple(task.key for task in tasks if task.saved_in)
    return Findings(context, len(episodes), kept, faults, warnings, disputed, saved)


def values_of(episodes: list[Kept], track: str, spool: Spool) -> outliers.Values:
    return {episode.source.number: partial(spool.fetch, episode.tracks[track]) for episode in episodes}


def _as_edited(episode: Kept, edits: Mapping[int, Edit]) -> Kept:
    edit = edits.get(episode.source.number)
    return episode.steps(*episode.span(edit.start, edit.stop)) if edit else episode


def _far_out(episodes: list[Kept], large: dict[str, set[int]], spool: Spool) -> Faults:
    """`large` has the dimensions of each track in which any value is large enough to be looked at."""
    by_number = {episode.source.number: episode for episode in episodes}
    faults: Faults = {}
    for track, dimensions in sorted(large.items()) if episodes else ():
        present = sorted(dimension for dimension in dimensions if dimension < episodes[0].tracks[track].shape[1])
        for each in sorted(outliers.far_out(values_of(episodes, track, spool), present), key=lambda each: each.times):
            found = f"dimension {each.dimension} of its {track} is {each.value:g} at step {each.step}"
            where = f"in {by_number[each.episode].files[0].path}, {each.times:,.0f} times as far out as ordinary values"
            detail = f"{found}, {where}; if that is real, pass --keep-outliers"
            faults[each.episode] = BadEpisode("value far out", detail, each.times)
    return faults


def _tasks(context: Context, episodes: list[Episode], edits: Mapping[int, Edit]) -> list[ScanTask]:
    is_remote = context.source.storage.is_remote
    tasks = []
    for batch in _remote_batches(episodes) if is_remote else _local_batches(episodes, context.executor.slots):
        own_edits = {number: edits[number] for number in _numbers(batch) if number in edits}
        may_skim = frozenset(filter(context.may_skim, _numbers(batch) if is_remote else ()))
        saved_in = context.saved_in if is_remote else None
        tasks.append(ScanTask(context.source, context.schema, batch, own_edits, saved_in, may_skim))
    return tasks


def _numbers(episodes: list[Episode]) -> list[int]:
    return [episode.number for episode in episodes]


def _remote_batches(episodes: list[Episode]) -> list[list[Episode]]:
    """No file is fetched by two tasks. Another run, with any number of workers, has the same ones."""
    batches: list[list[Episode]] = []
    for episode in episodes:
        shares_file = bool(batches and episode.file) and episode.file == batches[-1][-1].file
        if not batches or (episode.block != batches[-1][0].block and not shares_file):
            batches.append([])
        batches[-1].append(episode)
    return batches


def _local_batches(episodes: list[Episode], slots: int) -> list[list[Episode]]:
    """Whole blocks, several to a task, since each task opens the metadata again."""
    enough = min(_MOST_IN_A_TASK, len(episodes) // (4 * slots))
    batches: list[list[Episode]] = []
    for _, block in groupby(episodes, lambda episode: episode.block):
        if not batches or len(batches[-1]) >= enough:
            batches.append([])
        batches[-1] += block
    return batches


def _keep(episode: Episode, scanned: Scanned, spool: Spool) -> Kept:
    return Kept(
        Episode(episode.number, episode.uid, episode.block, None, episode.split),
        len(scanned.tracks["action"]),
        scanned.first_frame,
        {name: spool.park(values) for name, values in scanned.tracks.items()},
        scanned.widths,
        tuple(map(sys.intern, scanned.texts)),
        scanned.footage,
        scanned.files,
        scanned.is_skimmed,
    )


def _same_widths(episodes: list[Kept], faults: Faults) -> list[Kept]:
    """The episodes whose columns are as wide as most episodes' are. The others join `faults`."""
    if not episodes:
        return []
    usual = Counter(episode.widths for episode in episodes).most_common(1)[0][0]
    for episode in episodes:
        for (name, width), (_, expected) in zip(episode.widths, usual, strict=True):
            if width != expected:
                found = f"{name} in {episode.files[0].path} has {width} values a row, and {expected} in other episodes"
                faults[episode.source.number] = BadEpisode("uneven vectors", found)
    return [episode for episode in episodes if episode.widths == usual]
