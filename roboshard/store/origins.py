"""Where each episode of a version was recorded: its source, and its number there. That is outside the id."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from roboshard.store.provenance import Span
from roboshard.store.store import Store
from roboshard.store.version import Version


class Origin(NamedTuple):
    source: str  # a folder or a URL
    episode: int

    def __str__(self) -> str:
        return f"episode {self.episode} of {self.source}"


class Origins:
    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = sorted(spans, key=lambda span: span.start)

    @classmethod
    def of_episodes(cls, episodes: Iterable[tuple[int, Origin]]) -> "Origins":
        """From each episode's number and origin, in order."""
        spans: list[Span] = []
        for number, (source, own) in episodes:
            if spans and (spans[-1].source, spans[-1].offset) == (source, number - own):
                spans[-1] = replace(spans[-1], stop=number + 1)
            else:
                spans.append(Span(source, number, number + 1, number - own))
        return cls(spans)

    @classmethod
    def of_version(cls, version: Version) -> "Origins":
        provenance = Store(version.storage).provenance(version.id)
        if provenance.origins or not provenance.source or "appended" in version.manifest.recipe:
            return cls(provenance.origins)
        return cls([Span(provenance.source, 0, int(version.episodes["number"][-1]) + 1, 0)])

    def find(self, number: int) -> Origin | None:
        before = bisect_right(self.spans, number, key=lambda span: span.start)
        span = self.spans[before - 1] if before else None
        return Origin(span.source, number - span.offset) if span and number < span.stop else None

    def before(self, number: int) -> "Origins":
        return Origins(replace(span, stop=min(span.stop, number)) for span in self.spans if span.start < number)

    def aside(self, number: int) -> str:
        """What a message adds after an episode's number, if that alone would not lead to it."""
        origin = self.find(number)
        is_plain = len(self.spans) == 1 and not self.spans[0].offset
        return f" ({origin})" if origin and not is_plain else ""
