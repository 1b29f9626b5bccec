"""Episodes that are there already: in the version that is appended to, or in an earlier source."""

from collections.abc import Iterable, Mapping

from roboshard.errors import SourceError
from roboshard.store.episode_ranges import Ranges
from roboshard.store.identity import DROPPED, Identity, dropped, identities
from roboshard.store.origins import Origins
from roboshard.store.version import Version

_LISTED = 10


class Seen:
    """Episodes by their numbers and instruction as they were recorded, so that an edit does not make one new."""

    def __init__(self, base: Version | None) -> None:
        self._numbers: dict[tuple[int, ...], int] = {}
        if base:
            self.add([*dropped(base.manifest), *identities(base)])

    def add(self, episodes: Iterable[Identity]) -> None:
        self._numbers |= {episode.content: episode.number for episode in episodes}

    def among(self, episodes: Iterable[Identity]) -> dict[int, int]:
        """For each of these that was seen, the number that it had then."""
        return {each.number: self._numbers[each.content] for each in episodes if each.content in self._numbers}


def refusal(duplicates: Mapping[int, int], origins: Origins) -> SourceError:
    lines = [f"{len(duplicates):,} episode(s) have the numbers and the instruction of one that is there already:"]
    for number, earlier in list(duplicates.items())[:_LISTED]:
        same = "one that an edit dropped" if earlier == DROPPED else f"episode {earlier}{origins.aside(earlier)}"
        lines.append(f"  {origins.find(number) or number} equals {same}")
    if len(duplicates) > _LISTED:
        lines.append(f"  and more, which would be episodes {str(Ranges.of(list(duplicates)[_LISTED:]))[:200]}")
    return SourceError("\n".join((*lines, "Pass --duplicates skip to leave them out, or --duplicates keep.")))
