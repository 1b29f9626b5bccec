"""Tracing each episode of a version back to its recording: which source it came from, and its number there.

A version can merge several sources and renumber their episodes, so a number alone may not lead a user to the recorded
episode. The mapping is stored in the version's provenance, and does not affect the version's id.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from roboshard.store.provenance import OriginSpan
from roboshard.store.store import Store
from roboshard.store.version import Version


class Origin(NamedTuple):
    """Where one episode was recorded.

    Attributes:
        source: The source dataset's folder or URL.
        episode: The episode's number in that source.
    """

    source: str
    episode: int

    def __str__(self) -> str:
        return f"episode {self.episode} of {self.source}"


class Origins:
    """The origin of each episode of a version.

    Attributes:
        spans: Runs of episodes that have the same source and the same `offset`, sorted by start. The offset is an
            episode's number in the version minus its number in the source. A span may include numbers that are unused.
    """

    def __init__(self, spans: Iterable[OriginSpan]) -> None:
        self.spans = sorted(spans, key=lambda span: span.start)

    @classmethod
    def of_episodes(cls, episodes: Iterable[tuple[int, Origin]]) -> "Origins":
        """Make the mapping from (number in the version, origin) pairs, which must be sorted by number."""
        spans: list[OriginSpan] = []
        for number, (source, source_number) in episodes:
            offset = number - source_number
            if spans and spans[-1].source == source and spans[-1].offset == offset:
                spans[-1] = replace(spans[-1], stop=number + 1)
            else:
                spans.append(OriginSpan(source, start=number, stop=number + 1, offset=offset))
        return cls(spans)

    @classmethod
    def of_version(cls, version: Version) -> "Origins":
        """Read the mapping from a version's provenance. It is empty if the origins are unknown."""
        provenance = Store(version.storage).provenance(version.id)
        if provenance.origins:
            return cls(provenance.origins)
        # An older record names only the source. If nothing was appended, every episode has its number there.
        if provenance.source and "appended" not in version.manifest.recipe:
            last_number = int(version.episodes["number"][-1])
            return cls([OriginSpan(provenance.source, start=0, stop=last_number + 1, offset=0)])
        return cls([])

    def find(self, number: int) -> Origin | None:
        """Return the origin of the version's episode `number`, or None if it is unknown."""
        index = bisect_right(self.spans, number, key=lambda span: span.start) - 1
        if index < 0 or number >= self.spans[index].stop:
            return None
        span = self.spans[index]
        return Origin(span.source, number - span.offset)

    def before(self, number: int) -> "Origins":
        """Return the mapping of only the episodes below `number`."""
        return Origins(replace(span, stop=min(span.stop, number)) for span in self.spans if span.start < number)

    def parenthesis(self, number: int) -> str:
        """Return " (episode N of SOURCE)" to follow an episode's number in a message, or "" if that adds nothing."""
        origin = self.find(number)
        is_numbered_like_its_source = len(self.spans) == 1 and self.spans[0].offset == 0
        if origin is None or is_numbered_like_its_source:
            return ""
        return f" ({origin})"
