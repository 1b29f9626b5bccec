"""A build's first stage: choose the episodes, have workers read and check their numbers, and gather the results."""

import logging
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from roboshard.cli.progress import Progress
from roboshard.config.settings import flag
from roboshard.errors import ConfigError
from roboshard.pipeline import outliers
from roboshard.pipeline.context import Context
from roboshard.pipeline.executors.base import attempt
from roboshard.pipeline.faults import Ends, Faults, refusal, spot_check_all
from roboshard.pipeline.instructions import better_instruction, check_replacement
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.scan_task import Scanned, ScanTask, scan_episodes
from roboshard.pipeline.schema import instruction_column
from roboshard.pipeline.sources import BadEpisode, Episode
from roboshard.pipeline.spool import Parked, Spool
from roboshard.store.episode_ranges import Ranges
from roboshard.store.storage import FileInfo

_MOST_IN_A_TASK = 512  # episodes

_log = logging.getLogger("roboshard")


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
    listed: int  # episodes in the source, chosen or not

    @property
    def said(self) -> dict[int, tuple[str, ...]]:
        return {episode.source.number: episode.texts for episode in self.kept}


def scan(context: Context) -> Findings:
    """The good episodes, and the bad ones if the recipe skips them. Raises if the build cannot go on."""
    found = scan_all(context)
    kept, faults = found.kept, found.faults
    for texts in found.warnings.values():
        worst = next(iter(texts))
        more = f" (and {len(texts) - 1:,} more like it)" if len(texts) > 1 else ""
        _log.warning("Episode %d%s: %s.", worst, more, texts[worst])
    if faults and (context.recipe.on_bad_episode == "fail" or not kept):
        # The build fails anyway, so make its list of bad episodes as full as a quick look can.
        more_faults = spot_check_all(context.source, context.executor, [episode.ends for episode in kept])
        raise refusal(faults | more_faults, len(faults) + len(kept))
    if not kept:
        raise ConfigError("No episode is left. Loosen --episodes, --exclude, --where or --preset.")
    if context.recipe.instruction and found.context.schema.instruction and not any(map(any, found.said.values())):
        _log.warning("--instruction %s is blank in every episode.", context.recipe.instruction)
    if filtered := found.count - len(kept) - len(faults):
        _log.info("The recipe's filters leave out %s of %s episodes.", f"{filtered:,}", f"{found.count:,}")
    return found


def scan_all(context: Context) -> Findings:
    """All that is found in the chosen episodes, good or bad."""
    listed = attempt(context.source.episodes, context.schema.keys)
    episodes = _choose(listed, context.recipe)
    found = _scan(context, episodes, len(listed))
    if context.schema.is_instruction_chosen:
        return found
    name = better_instruction(context, {episode.number: episode for episode in episodes}, found.said, found.disputed)
    if name is None:
        return found
    schema = replace(context.schema, instruction=instruction_column(name, context.description))
    again = _scan(replace(context, schema=schema), episodes, len(listed))
    check_replacement(context, name, found.said, again.said)
    return replace(again, saved=found.saved + again.saved)


def _scan(context: Context, episodes: list[Episode], listed: int) -> Findings:
    tasks = _tasks(context, episodes)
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
        faults |= _far_out(kept, large, context.spool)
        kept = [episode for episode in kept if episode.source.number not in faults]
    warnings: dict[str, dict[int, str]] = defaultdict(dict)
    for _, number, kind, text in sorted(warned):
        warnings[kind][number] = text
    disputed = {number: tasks for number, tasks in disputed.items() if number not in faults}
    saved = tuple(task.key for task in tasks if task.saved_in)
    return Findings(context, len(episodes), kept, faults, warnings, disputed, saved, listed)


def values_of(episodes: list[Kept], track: str, spool: Spool) -> outliers.Values:
    return {episode.source.number: partial(spool.fetch, episode.tracks[track]) for episode in episodes}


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


def _choose(episodes: list[Episode], recipe: Recipe) -> list[Episode]:
    numbers = np.array(_numbers(episodes))
    for key in ("episodes", "val_episodes", "exclude"):
        given = getattr(recipe, key)
        if given and (unmatched := given.unmatched(numbers)).spans:
            found = f"{flag(key)} names {unmatched}, but the dataset's episodes are {str(Ranges.of(numbers))[:200]}."
            if key != "exclude":
                raise ConfigError(found)
            _log.warning("%s", found)
    chosen = recipe.episodes.mask(numbers) if recipe.episodes else np.ones(len(numbers), bool)
    if recipe.exclude:
        chosen &= ~recipe.exclude.mask(numbers)
    return [episode for episode, wanted in zip(episodes, chosen, strict=True) if wanted]


def _tasks(context: Context, episodes: list[Episode]) -> list[ScanTask]:
    source, schema = context.source, context.schema
    if not source.storage.is_remote:
        batches = _local_batches(episodes, context.executor.slots)
        return [ScanTask(source, schema, batch, None, frozenset()) for batch in batches]
    return [
        ScanTask(source, schema, batch, context.saved_in, frozenset(filter(context.may_skim, _numbers(batch))))
        for batch in _remote_batches(episodes)
    ]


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
