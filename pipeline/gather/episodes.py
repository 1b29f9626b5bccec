"""A build's first stage: scan every source, merge their good episodes into one list, and apply the edits.

No picture is stored yet. The episodes' tracks, which are arrays with one row for each step such as the state and the
action, are in the spool, a temporary file. The next stage plans the shards from what `gather` returns.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from roboshard.errors import ConfigError
from roboshard.pipeline.context import Context
from roboshard.pipeline.edits import Edit
from roboshard.pipeline.executors.base import attempt
from roboshard.pipeline.faults import Faults, bad_episodes_error, run_spot_checks
from roboshard.pipeline.gather import editing
from roboshard.pipeline.gather.duplicates import SeenEpisodes, duplicates_error
from roboshard.pipeline.gather.matching import Dimensions, dimension_order
from roboshard.pipeline.gather.numbering import check_episode_numbers, first_free_number
from roboshard.pipeline.gather.source_episodes import SourceEpisodes, scan_and_number
from roboshard.pipeline.scan import Kept
from roboshard.store.episode_ranges import format_numbers
from roboshard.store.identity import Identity
from roboshard.store.origins import Origins
from roboshard.store.version import Version

_MAX_LISTED_SOURCES = 5  # in a message

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class GatheredEpisodes:
    """The episodes of all a build's sources, under their numbers in the new version.

    Attributes:
        contexts: One for each source, with the instruction column that its scan settled on.
        episodes: The good episodes, in the order of their numbers. It is empty only if an append has nothing new.
        faults: What is wrong with each bad episode that --on-bad-episode skip leaves out.
        dimensions: The names of the dimensions of each track.
        origins: The source that each episode was recorded in, and its number there.
        edits: The edits that changed anything.
        dropped: The episodes that those edits dropped, and any that the edits of a source version had dropped.
        cache_keys: The keys under which the store keeps what was read from remote sources.
        listed_count: The number of episodes that the sources have, whether they were selected or not.
    """

    contexts: tuple[Context, ...]
    episodes: list[Kept]
    faults: Faults
    dimensions: dict[str, Dimensions]
    origins: Origins
    edits: list[Edit]
    dropped: list[Identity]
    cache_keys: tuple[str, ...]
    listed_count: int

    @property
    def context(self) -> Context:
        """The first source. The version takes its cameras and columns, and the other sources are matched to them."""
        return self.contexts[0]


def gather(contexts: Sequence[Context], base: Version | None, stats_version: Version | None) -> GatheredEpisodes:
    """Scan the sources in order, merge their episodes, and apply --edits and --trim-idle.

    Args:
        contexts: One for each source, all with their cameras in the same order.
        base: The version that is appended to, if any.
        stats_version: The version whose statistics the build applies, or None if it measures its own.

    Raises:
        SourceError: There are bad episodes or duplicates, and the recipe does not say to skip them.
        ConfigError: The sources do not agree, the recipe names episodes that do not exist, or no episode is left.
    """
    merger = _Merger(contexts, base)
    listings = [attempt(context.source.episodes, context.schema.camera_keys) for context in contexts]
    check_episode_numbers(listings, merger.next_number, contexts[0].recipe)
    for source_index, (context, listed) in enumerate(zip(contexts, listings, strict=True)):
        merger.add(scan_and_number(context, source_index, listed, merger.next_number))
    gathered = merger.finish(listed_count=sum(map(len, listings)))
    if not gathered.episodes:
        return gathered
    return _fill_missing_tracks(_apply_corrections(gathered, stats_version))


class _Merger:
    """Collects the episodes of one source after another, and checks each source against those before it.

    Attributes:
        next_number: The number that the next source's first episode gets, or None if that source keeps its numbers.
    """

    def __init__(self, contexts: Sequence[Context], base: Version | None) -> None:
        recipe = contexts[0].recipe
        self._recipe = recipe
        self._spool = contexts[0].spool
        self._sources: list[SourceEpisodes] = []
        self._dimensions = _version_dimensions(base) if base else {}
        self._origins = Origins.of_version(base) if base else Origins(())
        self._refused_duplicates: dict[int, int] = {}
        self._may_end_empty = False  # true after a source whose episodes were all skipped as duplicates
        self.next_number = first_free_number(base) if base and recipe.renumber else None
        may_have_duplicates = len(contexts) > 1 or recipe.renumber or recipe.duplicates
        self._seen = SeenEpisodes(base) if may_have_duplicates and recipe.duplicates != "keep" else None

    def add(self, source: SourceEpisodes) -> None:
        if source.episodes:
            source = self._match_dimensions(source)
            source = self._handle_duplicates(source)
        self._sources.append(source)
        if source.new_numbers:
            self._extend_origins(source)
            source.log_warnings(self._origins)
            self.next_number = source.next_number

    def finish(self, listed_count: int) -> GatheredEpisodes:
        """Return the episodes of all the sources, or raise if the build cannot go on with them."""
        episodes: list[Kept] = []
        faults: Faults = {}
        dropped: list[Identity] = []
        cache_keys: list[str] = []
        for source in self._sources:
            episodes += source.episodes
            faults |= source.faults
            dropped += source.previously_dropped()
            cache_keys += source.scan.cache_keys
        self._check_can_go_on(len(episodes), faults)
        self._log_remarks()
        return GatheredEpisodes(
            contexts=tuple(source.context for source in self._sources),
            episodes=episodes,
            faults=faults,
            dimensions=self._dimensions,
            origins=self._origins,
            edits=[],
            dropped=dropped,
            cache_keys=tuple(cache_keys),
            listed_count=listed_count,
        )

    def _match_dimensions(self, source: SourceEpisodes) -> SourceEpisodes:
        """Put a source's dimensions into the order of the earlier sources', and note any track that is new."""
        dimensions = source.dimensions()
        source = source.with_dimensions_reordered(dimensions, self._dimensions)
        if "action" in self._dimensions:
            action = dimensions["action"]
            earlier_action = self._dimensions["action"]
            order = dimension_order("action", action, earlier_action)
            if tuple(action.exempt[position] for position in order) != earlier_action.exempt:
                problem = f"{source.context.location} has other dimensions unnormalized than {earlier_action.location}"
                raise ConfigError(f"{problem}. Give both the same --preset.")
        self._dimensions = dimensions | self._dimensions
        return source

    def _handle_duplicates(self, source: SourceEpisodes) -> SourceEpisodes:
        """Leave out a source's duplicates if --duplicates says to skip them, and otherwise note them for the error."""
        if self._seen is None:
            return source
        identities = [episode.identity(self._spool) for episode in source.episodes]
        duplicates = self._seen.find_duplicates(identities)
        self._seen.add(identity for identity in identities if identity.number not in duplicates)
        if not duplicates:
            return source
        if self._recipe.duplicates != "skip":
            self._refused_duplicates |= duplicates
            return source

        has_nothing_new = len(duplicates) == len(source.episodes)
        self._may_end_empty = has_nothing_new
        if has_nothing_new and self.next_number is not None:
            # The source uses up no numbers. Otherwise a nightly job over all the folders would leave ever wider gaps.
            _log.info("Skipping %s, whose episodes are all there already.", source.context.location)
            return replace(source, new_numbers={}, episodes=[], faults={})
        _log.info("Skipping episodes %s, which are there already.", format_numbers(duplicates))
        return replace(source, episodes=[episode for episode in source.episodes if episode.number not in duplicates])

    def _extend_origins(self, source: SourceEpisodes) -> None:
        """Record where a source's episodes come from.

        In an append, a source that has grown also lists the episodes that the version has already, and their origins
        stay as they are. But the version's origins can cover numbers that it did not take, and a new episode with
        such a number gets its own.
        """
        first_new = self._origins.spans[-1].stop if self._origins.spans else 0
        if source.episodes and source.episodes[0].number < first_new:
            first_new = source.episodes[0].number
        added = Origins.of_episodes((number, origin) for number, origin in source.origins() if number >= first_new)
        self._origins = Origins([*self._origins.before(first_new).spans, *added.spans])

    def _check_can_go_on(self, good_count: int, faults: Faults) -> None:
        if self._refused_duplicates:
            raise duplicates_error(self._refused_duplicates, self._origins)
        is_wrongly_empty = good_count == 0 and not self._may_end_empty
        if faults and (self._recipe.on_bad_episode == "fail" or is_wrongly_empty):
            # The build fails anyway, so a quick look at the videos makes its list of bad episodes more complete.
            all_faults = dict(faults)
            for source in self._sources:
                checks = [episode.spot_check() for episode in source.episodes]
                all_faults |= run_spot_checks(source.context.source, source.context.executor, checks)
            raise bad_episodes_error(all_faults, good_count + len(faults), self._origins)
        if is_wrongly_empty:
            raise ConfigError("No episode is left. Loosen --episodes, --exclude, --where or --preset.")

        edits_without_episode = set(self._recipe.edits)
        for source in self._sources:
            edits_without_episode.difference_update(source.new_numbers.values())
        if edits_without_episode:
            number = min(edits_without_episode)
            raise self._recipe.edits[number].error(f"there is no episode {number}, once the duplicates are skipped.")

    def _log_remarks(self) -> None:
        """Say how many episodes the filters left out, and warn about flags that had no effect."""
        scans = [source.scan for source in self._sources]
        if self._recipe.instruction and scans[0].context.schema.instruction:
            has_text = any(any(episode.texts) for scan in scans for episode in scan.episodes)
            if not has_text:
                _log.warning("--instruction %s is blank in every episode.", self._recipe.instruction)
        scanned_count = sum(scan.scanned_count for scan in scans)
        filtered_count = scanned_count - sum(len(scan.episodes) + len(scan.faults) for scan in scans)
        if filtered_count:
            _log.info("The recipe's filters leave out %s of %s episodes.", f"{filtered_count:,}", f"{scanned_count:,}")
        for name in self._recipe.rename_dimension.values():
            if not any(name in dimensions.names for dimensions in self._dimensions.values()):
                _log.warning("--rename-dimension gives no dimension the name %s.", name)


def _version_dimensions(version: Version) -> dict[str, Dimensions]:
    dimensions = {}
    for track, statistics in (("state", version.manifest.state), ("action", version.manifest.action)):
        exempt = tuple(dimension.exempt for dimension in statistics.dimensions)
        dimensions[track] = Dimensions(str(version), tuple(statistics.names), exempt)
    return dimensions


def _apply_corrections(gathered: GatheredEpisodes, stats_version: Version | None) -> GatheredEpisodes:
    """Apply --edits, and then --trim-idle."""
    context = gathered.context
    edited = editing.apply_edits(gathered.episodes, context.recipe.edits, context.spool)
    episodes = edited.episodes
    if context.recipe.trim_idle:
        episodes = editing.trim_idle(episodes, context.spool, stats_version)
    if context.schema.pose_method == "composed":
        episodes = [editing.restart_composed_poses(episode, context.spool) for episode in episodes]
    return replace(gathered, episodes=episodes, edits=edited.applied, dropped=gathered.dropped + edited.dropped)


def _fill_missing_tracks(gathered: GatheredEpisodes) -> GatheredEpisodes:
    """Give every episode each track that any source has. It is float32, and NaN where the episode's source lacks it."""
    spool = gathered.context.spool
    episodes = list(gathered.episodes)
    for track, dimensions in gathered.dimensions.items():
        lacking = [context.location for context in gathered.contexts if track not in context.schema.track_columns]
        if not lacking:
            continue
        _log.warning("There is no %s in %s, so it is NaN there.", track, ", ".join(lacking[:_MAX_LISTED_SOURCES]))
        for position, episode in enumerate(episodes):
            if track in episode.tracks:
                values = spool.fetch(episode.tracks[track])
            else:
                values = np.full((episode.length, len(dimensions.names)), np.nan)
            episodes[position] = episode.with_track(track, spool.park(values.astype(np.float32)))
    return replace(gathered, episodes=episodes)
