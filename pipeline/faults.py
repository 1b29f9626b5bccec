"""Reporting bad episodes, and quickly finding more of them.

A fault is the `BadEpisode` error that says what is wrong with one episode's data. A build collects the faults of all
its episodes, and then either stops with a list of them or, with --on-bad-episode skip, leaves those episodes out.
"""

import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from roboshard.errors import SourceError
from roboshard.pipeline.executors import Executor
from roboshard.pipeline.sources import BadEpisode, Source
from roboshard.store.episode_ranges import Ranges
from roboshard.store.origins import Origins

Faults = dict[int, BadEpisode]  # by episode number

_MAX_LISTED_PER_REASON = 20  # episodes
_SPOT_CHECKS_PER_TASK = 64


class SkimmedEpisodesAreBad(Exception):
    """Tells the build to start again, and to read these episodes whole.

    They were skimmed, which means that their numbers were read without the checksum that also covers their pictures,
    and decoding has shown them to be bad. Had they been read whole, as those of a local source are, they might never
    have been planned. The version's id must not depend on where the source lies, so the plan is made again.
    """

    def __init__(self, episodes: frozenset[int]) -> None:
        self.episodes = episodes


class SpotCheck(NamedTuple):
    """An episode whose first and last frames are to be decoded."""

    episode: int
    picture_refs: Any  # where its pictures are, in the form that `Source.frames` takes
    last_frame: int


@dataclass(frozen=True)
class _SpotCheckTask:
    source: Source
    checks: list[SpotCheck]


def worst_first(faults: Mapping[int, BadEpisode]) -> list[tuple[int, BadEpisode]]:
    """Return (episode number, fault) pairs, the most severe first, and those of equal severity by number."""
    return sorted(faults.items(), key=lambda item: (-item[1].extent, item[0]))


def bad_episodes_error(faults: Mapping[int, BadEpisode], total_episodes: int, origins: Origins) -> SourceError:
    """Make the error that stops a build because of bad episodes.

    Args:
        faults: What is wrong with each bad episode, by its number.
        total_episodes: The number of episodes, good and bad. If none is good, the error suggests no way to go on.
        origins: The source that each episode comes from, which the error names in a merge.
    """
    listing = _list_faults(faults, origins)
    if len(faults) >= total_episodes:
        return SourceError(f"No usable episode is left. There are {len(faults)} bad episode(s):\n{listing}")
    remedy = f"Repair them, or go on without them: --on-bad-episode skip, or --exclude {Ranges.of(faults)}"
    return SourceError(f"{len(faults)} bad episode(s):\n{listing}\n{remedy}")


def _list_faults(faults: Mapping[int, BadEpisode], origins: Origins) -> str:
    """Give a line to the worst episodes of each reason, and count the rest."""
    count_by_reason: Counter[str] = Counter()
    lines = []
    for number, fault in worst_first(faults):
        count_by_reason[fault.reason] += 1
        if count_by_reason[fault.reason] <= _MAX_LISTED_PER_REASON:
            lines.append(f"  episode {number}{origins.parenthesis(number)}: {fault}")
    for reason, count in count_by_reason.items():
        if count > _MAX_LISTED_PER_REASON:
            lines.append(f"  and {count - _MAX_LISTED_PER_REASON:,} more: {reason}")
    return "\n".join(lines)


def run_spot_checks(source: Source, executor: Executor, checks: list[SpotCheck]) -> Faults:
    """Decode the first and the last frame of some episodes, which quickly finds an empty, cut or short video."""
    starts = range(0, len(checks), _SPOT_CHECKS_PER_TASK)
    tasks = (_SpotCheckTask(source, checks[start : start + _SPOT_CHECKS_PER_TASK]) for start in starts)
    faults: Faults = {}
    for _, task_faults in executor.run(_run_spot_check_task, tasks):
        faults |= task_faults
    return faults


def _run_spot_check_task(task: _SpotCheckTask) -> Faults:
    faults: Faults = {}
    with contextlib.closing(task.source):
        for check in task.checks:
            try:
                for frame in (0, check.last_frame):
                    list(task.source.frames(check.picture_refs, frame, frame + 1, 1))
            except BadEpisode as error:
                faults[check.episode] = error.with_traceback(None)
    return faults
