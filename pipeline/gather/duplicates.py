"""Finding episodes that a build already has, in the version that it appends to or in one of its earlier sources.

Two episodes are duplicates if they were recorded with the same state, action and first instruction. They are compared
by their `Identity`, which holds hashes of those from before any edit, so editing an episode does not make it new.
"""

from collections.abc import Iterable, Mapping

from roboshard.errors import SourceError
from roboshard.store.episode_ranges import format_numbers
from roboshard.store.identity import DROPPED, Identity, dropped, identities
from roboshard.store.origins import Origins
from roboshard.store.version import Version

_MAX_LISTED = 10  # episodes that get a line of their own in the error


class SeenEpisodes:
    """The episodes that a build has so far.

    Args:
        base: The version that is appended to, if any. Its episodes count as seen, and so do those that its edits
            dropped.
    """

    def __init__(self, base: Version | None) -> None:
        self._number_by_content: dict[tuple[int, ...], int] = {}
        if base:
            self.add([*dropped(base.manifest), *identities(base)])

    def add(self, episodes: Iterable[Identity]) -> None:
        for episode in episodes:
            self._number_by_content[episode.content] = episode.number

    def find_duplicates(self, episodes: Iterable[Identity]) -> dict[int, int]:
        """Map the number of each of these episodes that was seen before to the number that it had then."""
        seen = self._number_by_content
        return {episode.number: seen[episode.content] for episode in episodes if episode.content in seen}


def duplicates_error(duplicates: Mapping[int, int], origins: Origins) -> SourceError:
    """Make the error that stops a build because of duplicates.

    Args:
        duplicates: For the number of each duplicate, that of the earlier episode which it equals.
        origins: The source that each episode comes from.
    """
    lines = [f"{len(duplicates):,} episode(s) have the numbers and the instruction of one that is there already:"]
    numbers = list(duplicates)
    for number in numbers[:_MAX_LISTED]:
        earlier = duplicates[number]
        original = (
            "one that an edit dropped" if earlier == DROPPED else f"episode {earlier}{origins.parenthesis(earlier)}"
        )
        lines.append(f"  {origins.find(number) or number} equals {original}")
    if len(numbers) > _MAX_LISTED:
        lines.append(f"  and more, which would be episodes {format_numbers(numbers[_MAX_LISTED:])}")
    lines.append("Pass --duplicates skip to leave them out, or --duplicates keep.")
    return SourceError("\n".join(lines))
