"""Bad episodes: finding more of them quickly, and saying what is wrong with them."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from roboshard.errors import SourceError
from roboshard.pipeline.executors import Executor
from roboshard.pipeline.sources import BadEpisode, Source
from roboshard.store.episode_ranges import Ranges
from roboshard.store.origins import Origins

Faults = dict[int, BadEpisode]  # by episode number
Ends = tuple[int, Any, int]  # an episode's number, footage and last step

_LISTED = 20  # episodes with one reason


class SkimmedFaults(Exception):
    """These episodes were planned from a skim, and have turned out bad.

    Read whole they might never have been planned, and the id must not depend on where the source lies.
    """

    def __init__(self, episodes: frozenset[int]) -> None:
        self.episodes = episodes


def worst_first(faults: Mapping[int, BadEpisode]) -> list[tuple[int, BadEpisode]]:
    return sorted(faults.items(), key=lambda item: (-item[1].extent, item[0]))


def listing(faults: Mapping[int, BadEpisode], origins: Origins) -> str:
    """For each reason the worst episodes, the very worst first."""
    seen: Counter[str] = Counter()
    lines = []
    for number, fault in worst_first(faults):
        seen[fault.reason] += 1
        if seen[fault.reason] <= _LISTED:
            lines.append(f"  episode {number}{origins.aside(number)}: {fault}")
    lines += [f"  and {count - _LISTED:,} more: {reason}" for reason, count in seen.items() if count > _LISTED]
    return "\n".join(lines)


def refusal(faults: Mapping[int, BadEpisode], episodes: int, origins: Origins) -> SourceError:
    """`episodes` counts the good and the bad."""
    listed = listing(faults, origins)
    if len(faults) >= episodes:
        return SourceError(f"No usable episode is left. There are {len(faults)} bad episode(s):\n{listed}")
    remedy = f"Repair them, or go on without them: --on-bad-episode skip, or --exclude {Ranges.of(faults)}"
    return SourceError(f"{len(faults)} bad episode(s):\n{listed}\n{remedy}")


@dataclass(frozen=True)
class SpotCheck:
    source: Source
    episodes: list[Ends]


def spot_check_all(source: Source, executor: Executor, episodes: list[Ends]) -> Faults:
    tasks = (SpotCheck(source, episodes[start : start + 64]) for start in range(0, len(episodes), 64))
    return {number: fault for _, faults in executor.run(_spot_check, tasks) for number, fault in faults.items()}


def _spot_check(task: SpotCheck) -> Faults:
    """Decode each episode's first and last step, which finds an empty, cut or short video in moments."""
    faults: Faults = {}
    with contextlib.closing(task.source):
        for number, footage, last in task.episodes:
            try:
                for step in (0, last):
                    list(task.source.frames(footage, step, step + 1, 1))
            except BadEpisode as error:
                faults[number] = error.with_traceback(None)
    return faults
