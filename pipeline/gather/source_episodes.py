"""The episodes that one source contributes to a build.

A source is scanned under its own episode numbers. This module runs that scan, and then gives the episodes the numbers
that they will have in the new version.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from roboshard.pipeline.context import Context
from roboshard.pipeline.executors.base import attempt
from roboshard.pipeline.faults import Faults
from roboshard.pipeline.gather.matching import Dimensions, dimension_order, track_dimensions
from roboshard.pipeline.gather.numbering import assign_numbers, check_episode_numbers, select_episodes
from roboshard.pipeline.presets.poses import POSES
from roboshard.pipeline.scan import Kept, SourceScan, scan_source
from roboshard.pipeline.sources import Episode
from roboshard.pipeline.sources.stored import StoredSource
from roboshard.store.identity import Identity, dropped, originals
from roboshard.store.origins import Origin, Origins

# A block is a group of episodes that may share a shard. Each source gets its own range of this many block numbers, so
# no shard has episodes of two sources.
_BLOCKS_PER_SOURCE = 1 << 32

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class SourceEpisodes:
    """One source's scanned episodes, under their numbers in the new version.

    Attributes:
        scan: The result of the scan, in which episodes still have the source's numbers.
        new_numbers: The new number of every episode that the source lists, by the source's number.
        episodes: The good episodes.
        faults: What is wrong with each bad episode.
    """

    scan: SourceScan
    new_numbers: dict[int, int]
    episodes: list[Kept]
    faults: Faults

    @property
    def context(self) -> Context:
        return self.scan.context

    @property
    def next_number(self) -> int:
        """The number at which the next source begins."""
        return max(self.new_numbers.values()) + 1

    def origins(self) -> list[tuple[int, Origin]]:
        """Pair each new number with where that episode was recorded. A version is traced back to its own sources."""
        source = self.context.source
        location = self.context.location
        earlier_origins = Origins.of_version(source.version) if isinstance(source, StoredSource) else Origins(())
        origins = []
        for source_number, number in self.new_numbers.items():
            origin = earlier_origins.find(source_number) or Origin(location, source_number)
            origins.append((number, origin))
        return origins

    def previously_dropped(self) -> list[Identity]:
        """If the source is a version, return the episodes that its edits dropped."""
        source = self.context.source
        return dropped(source.version.manifest) if isinstance(source, StoredSource) else []

    def dimensions(self) -> dict[str, Dimensions]:
        """Return the names of each track's dimensions. There must be at least one good episode."""
        widths = dict(self.episodes[0].column_widths)
        tracks = [track for track in self.context.schema.track_columns if track != POSES]
        return {track: track_dimensions(self.context, track, widths) for track in tracks}

    def log_warnings(self, origins: Origins) -> None:
        """Log the scan's worst warning of each kind, and how many more there are."""
        for messages in self.scan.warnings.values():
            source_number, message = next(iter(messages.items()))
            number = self.new_numbers[source_number]
            more = f" (and {len(messages) - 1:,} more like it)" if len(messages) > 1 else ""
            _log.warning("Episode %d%s%s: %s.", number, origins.parenthesis(number), more, message)

    def with_dimensions_reordered(
        self, current: Mapping[str, Dimensions], wanted: Mapping[str, Dimensions]
    ) -> "SourceEpisodes":
        """Put the dimensions of each track into the order that the build's earlier sources have.

        Args:
            current: This source's dimensions, by track.
            wanted: Those of the earlier sources. A track that only one side has is left as it is.

        Raises:
            ConfigError: A track does not have the same dimensions on both sides.
        """
        orders = {}
        for track in current.keys() & wanted.keys():
            if track == "reward" and len(current[track].names) == len(wanted[track].names):
                continue  # each format has its own name for the reward, so names cannot be compared
            order = dimension_order(track, current[track], wanted[track])
            if order != tuple(range(len(order))):
                orders[track] = order
        if not orders:
            return self
        _log.info("The %s of %s is put in the order of the names.", " and ".join(sorted(orders)), self.context.location)
        episodes = []
        for episode in self.episodes:
            reordered = {track: replace(episode.tracks[track], column_order=order) for track, order in orders.items()}
            episodes.append(replace(episode, tracks=episode.tracks | reordered))
        return replace(self, episodes=episodes)


def scan_and_number(
    context: Context, source_index: int, listed: list[Episode], first_number: int | None
) -> SourceEpisodes:
    """Scan those of a source's episodes that the recipe selects, and give them their numbers in the new version.

    Args:
        context: The source.
        source_index: Its position among the build's sources.
        listed: All its episodes.
        first_number: The number that the first of them gets, or None if they keep their own numbers.
    """
    source_numbers = [episode.number for episode in listed]
    new_numbers = dict(zip(source_numbers, assign_numbers(listed, first_number), strict=True))

    # The edits and `never_skim` name episodes by their new numbers, and the scan needs the source's.
    all_edits = context.recipe.edits
    edits = {old: all_edits[new] for old, new in new_numbers.items() if new in all_edits}
    if context.never_skim:
        never_skim = frozenset(old for old, new in new_numbers.items() if new in context.never_skim)
        context = replace(context, never_skim=never_skim)
    selected = select_episodes(listed, list(new_numbers.values()), context.recipe)
    scan = scan_source(context, selected, edits)

    episodes = scan.episodes
    if isinstance(context.source, StoredSource):
        # An episode that was edited in that version keeps the identity with which it was recorded.
        recorded = originals(context.source.version.manifest)
        if recorded:
            episodes = [replace(episode, original=recorded.get(episode.number)) for episode in episodes]
    if first_number is not None:
        episodes = [_renumber(episode, source_index, new_numbers[episode.number]) for episode in episodes]

    dropped_by_edit = {number for number, edit in edits.items() if edit.drop}
    faults = {new_numbers[number]: fault for number, fault in scan.faults.items() if number not in dropped_by_edit}
    return SourceEpisodes(scan, new_numbers, episodes, faults)


def scan_single_source(context: Context) -> SourceEpisodes:
    """List and scan the selected episodes of a source that is not merged with any other. They keep their numbers."""
    listed = attempt(context.source.episodes, context.schema.camera_keys)
    check_episode_numbers([listed], None, context.recipe)
    return scan_and_number(context, source_index=0, listed=listed, first_number=None)


def _renumber(episode: Kept, source_index: int, number: int) -> Kept:
    block = source_index * _BLOCKS_PER_SOURCE + episode.source.block
    renumbered = replace(episode.source, number=number, uid=str(number), block=block)
    return replace(episode, source=renumbered, source_index=source_index)
