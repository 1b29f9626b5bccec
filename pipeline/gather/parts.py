"""One source's part of a build: its episodes, scanned under their own numbers and then given the version's."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from roboshard.pipeline.context import Context
from roboshard.pipeline.executors.base import attempt
from roboshard.pipeline.faults import Faults
from roboshard.pipeline.gather.matching import Dimensions, dimensions_of, order_of
from roboshard.pipeline.gather.numbering import check_named, choose, numbers_of
from roboshard.pipeline.presets.poses import POSES
from roboshard.pipeline.scan import Findings, Kept, scan_all
from roboshard.pipeline.sources import Episode
from roboshard.pipeline.sources.stored import StoredSource
from roboshard.store.identity import Identity, dropped, originals
from roboshard.store.origins import Origin, Origins

_BLOCKS = 1 << 32  # for each source

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class Part:
    """All but `found` goes by the version's numbers."""

    found: Findings
    numbers: dict[int, int]  # of every episode that the source lists, by its own
    kept: list[Kept]
    faults: Faults

    @property
    def context(self) -> Context:
        return self.found.context

    @property
    def next_number(self) -> int:
        return max(self.numbers.values()) + 1

    def origins(self) -> list[tuple[int, Origin]]:
        """A version's episodes are traced on to its own sources."""
        source, location = self.context.source, self.context.location
        earlier = Origins.of_version(source.version) if isinstance(source, StoredSource) else Origins(())
        return [(number, earlier.find(own) or Origin(location, own)) for own, number in self.numbers.items()]

    def dropped_earlier(self) -> list[Identity]:
        source = self.context.source
        return dropped(source.version.manifest) if isinstance(source, StoredSource) else []

    def dimensions(self) -> dict[str, Dimensions]:
        tracks = (track for track in self.context.schema.vectors if track != POSES)
        return {track: dimensions_of(self.context, track, dict(self.kept[0].widths)) for track in tracks}

    def warn(self, origins: Origins) -> None:
        for texts in self.found.warnings.values():
            worst = next(iter(texts))
            more = f" (and {len(texts) - 1:,} more like it)" if len(texts) > 1 else ""
            number = self.numbers[worst]
            _log.warning("Episode %d%s%s: %s.", number, origins.aside(number), more, texts[worst])


def scan_part(context: Context, place: int, listed: list[Episode], first: int | None) -> Part:
    """Scan the episodes that the recipe chooses.

    Args:
        context: The source's.
        place: Its position among the sources.
        listed: All its episodes.
        first: The number that the first of them gets, or None if they keep theirs.
    """
    numbers = dict(zip((episode.number for episode in listed), numbers_of(listed, first), strict=True))
    edits = {own: context.recipe.edits[number] for own, number in numbers.items() if number in context.recipe.edits}
    if context.read_whole:
        whole = frozenset(own for own, number in numbers.items() if number in context.read_whole)
        context = replace(context, read_whole=whole)
    found = scan_all(context, choose(listed, list(numbers.values()), context.recipe), edits)
    kept = found.kept
    if isinstance(context.source, StoredSource) and (known := originals(context.source.version.manifest)):
        kept = [replace(episode, original=known.get(episode.source.number)) for episode in kept]
    if first is not None:
        kept = [_renumbered(episode, place, numbers[episode.source.number]) for episode in kept]
    faults = {numbers[own]: fault for own, fault in found.faults.items() if not (own in edits and edits[own].drop)}
    return Part(found, numbers, kept, faults)


def scan_chosen(context: Context) -> Part:
    """Of a source by itself, with no edits."""
    listed = attempt(context.source.episodes, context.schema.keys)
    check_named([listed], None, context.recipe)
    return scan_part(context, 0, listed, None)


def _renumbered(episode: Kept, place: int, number: int) -> Kept:
    """Its blocks are the source's own, so no shard has episodes of two sources."""
    source = Episode(number, str(number), place * _BLOCKS + episode.source.block, None, episode.source.split)
    return replace(episode, source=source, part=place)


def in_order(part: Part, ours: Mapping[str, Dimensions], wanted: Mapping[str, Dimensions]) -> Part:
    """With each track's dimensions in the wanted order. Raises if they are not the same ones."""
    orders = {}
    for track in ours.keys() & wanted.keys():
        if track == "reward" and len(ours[track].names) == len(wanted[track].names):  # each format has its own name
            continue
        order = order_of(track, ours[track], wanted[track])
        if order != tuple(range(len(order))):
            orders[track] = order
    if not orders:
        return part
    _log.info("The %s of %s is put in the order of the names.", " and ".join(sorted(orders)), part.context.location)
    kept = [
        replace(episode, tracks=episode.tracks | {t: replace(episode.tracks[t], order=o) for t, o in orders.items()})
        for episode in part.kept
    ]
    return replace(part, kept=kept)
