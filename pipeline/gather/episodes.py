"""A build's first stage as a whole: the good episodes of all its sources, as they will be in the version."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from roboshard.errors import ConfigError
from roboshard.pipeline.context import Context
from roboshard.pipeline.edits import Edit
from roboshard.pipeline.executors.base import attempt
from roboshard.pipeline.faults import Faults, refusal, spot_check_all
from roboshard.pipeline.gather import duplicates, editing
from roboshard.pipeline.gather.matching import Dimensions, order_of
from roboshard.pipeline.gather.numbering import check_named, number_after
from roboshard.pipeline.gather.parts import Part, in_order, scan_part
from roboshard.pipeline.scan import Kept
from roboshard.store.episode_ranges import Ranges
from roboshard.store.identity import DROPPED, Identity
from roboshard.store.origins import Origin, Origins
from roboshard.store.version import Version

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class Gathered:
    contexts: tuple[Context, ...]  # one for each source, with the instruction that was settled on
    kept: list[Kept]  # by number. None is left only if an append has nothing new
    faults: Faults  # that the recipe skips
    dimensions: dict[str, Dimensions]  # by track
    origins: Origins
    edits: list[Edit]  # as far as they changed anything
    dropped: list[Identity]  # by those, or by the edits of a version that is a source
    saved: tuple[str, ...]  # the keys under which the store has what was read
    listed: int  # episodes in the sources, chosen or not

    @property
    def context(self) -> Context:
        """That of the first source, whose cameras and columns the others are matched to."""
        return self.contexts[0]


def gather(contexts: Sequence[Context], base: Version | None, pinned: Version | None) -> Gathered:
    """Raises if the build cannot go on.

    Args:
        contexts: One for each source, with their cameras in one order.
        base: The version that is appended to.
        pinned: The version whose statistics apply.
    """
    merger = _Merger(contexts, base)
    listings = [attempt(context.source.episodes, context.schema.keys) for context in contexts]
    check_named(listings, merger.next_number, contexts[0].recipe)
    for place, (context, listed) in enumerate(zip(contexts, listings, strict=True)):
        merger.add(scan_part(context, place, listed, merger.next_number))
    gathered = merger.finish(sum(map(len, listings)))
    return _edited(gathered, pinned) if gathered.kept else gathered


class _Merger:
    """Takes the sources' parts in order."""

    def __init__(self, contexts: Sequence[Context], base: Version | None) -> None:
        self._recipe = recipe = contexts[0].recipe
        self._spool = contexts[0].spool
        self._parts: list[Part] = []
        self._dimensions = _dimensions_of(base) if base else {}
        self._origins = Origins.of_version(base) if base else Origins(())
        self._duplicates: dict[int, int] = {}
        self._is_up_to_date = False  # whether a source had nothing new
        self.next_number = number_after(base) if base and recipe.renumber else None
        looks_for_duplicates = len(contexts) > 1 or recipe.renumber or recipe.duplicates
        self._seen = duplicates.Seen(base) if looks_for_duplicates and recipe.duplicates != "keep" else None

    def add(self, part: Part) -> None:
        if part.kept:
            part = self._without_duplicates(self._matched(part))
        if not part.numbers:
            self._parts.append(part)
            return
        self._origins = Origins([*self._origins.spans, *Origins.of_episodes(self._new_origins(part)).spans])
        part.warn(self._origins)
        self._parts.append(part)
        self.next_number = part.next_number

    def _new_origins(self, part: Part) -> list[tuple[int, Origin]]:
        """A source that has grown also lists the episodes that were taken from it before."""
        taken = self._origins.spans[-1].stop if self._origins.spans else 0
        if part.kept and part.kept[0].source.number < taken:
            self._origins = self._origins.before(part.kept[0].source.number)
            taken = part.kept[0].source.number
        return [(number, origin) for number, origin in part.origins() if number >= taken]

    def _matched(self, part: Part) -> Part:
        ours = part.dimensions()
        part = in_order(part, ours, self._dimensions)
        if "action" in self._dimensions:
            wanted = self._dimensions["action"]
            if ours["action"].reordered(order_of("action", ours["action"], wanted)).exempt != wanted.exempt:
                found = f"{part.context.location} has other dimensions unnormalized than {wanted.owner}"
                raise ConfigError(f"{found}. Give both the same --preset.")
        self._dimensions = ours | self._dimensions
        return part

    def _without_duplicates(self, part: Part) -> Part:
        if self._seen is None:
            return part
        identities = [episode.identity(self._spool) for episode in part.kept]
        found = self._seen.among(identities)
        self._seen.add(identity for identity in identities if identity.number not in found)
        if self._recipe.duplicates != "skip":
            self._duplicates |= found
        elif len(found) == len(part.kept) and self.next_number is not None:
            # It takes no numbers, or a nightly job over all the folders would leave ever wider gaps.
            _log.info("Skipping %s, whose episodes are all there already.", part.context.location)
            self._is_up_to_date = True
            return replace(part, numbers={}, kept=[], faults={})
        elif found:
            _log.info("Skipping episodes %s, which are there already.", str(Ranges.of(found))[:200])
            self._is_up_to_date = len(found) == len(part.kept)
            return replace(part, kept=[episode for episode in part.kept if episode.source.number not in found])
        return part

    def finish(self, listed: int) -> Gathered:
        parts, recipe = self._parts, self._recipe
        kept = [episode for part in parts for episode in part.kept]
        faults = {number: fault for part in parts for number, fault in part.faults.items()}
        if self._duplicates:
            raise duplicates.refusal(self._duplicates, self._origins)
        if faults and (recipe.on_bad_episode == "fail" or not (kept or self._is_up_to_date)):
            # The build fails anyway, so make its list of bad episodes as full as a quick look can.
            count = len(faults) + len(kept)
            for part in parts:
                faults |= spot_check_all(part.context.source, part.context.executor, [e.ends for e in part.kept])
            raise refusal(faults, count, self._origins)
        if not kept and not self._is_up_to_date:
            raise ConfigError("No episode is left. Loosen --episodes, --exclude, --where or --preset.")
        for number in sorted(recipe.edits.keys() - {number for part in parts for number in part.numbers.values()}):
            raise recipe.edits[number].refusal(f"there is no episode {number}, once the duplicates are skipped.")
        self._report()
        return Gathered(
            contexts=tuple(part.context for part in parts),
            kept=kept,
            faults=faults,
            dimensions=self._dimensions,
            origins=self._origins,
            edits=[],
            dropped=[identity for part in parts for identity in part.dropped_earlier()],
            saved=tuple(key for part in parts for key in part.found.saved),
            listed=listed,
        )

    def _report(self) -> None:
        findings = [part.found for part in self._parts]
        instruction = self._recipe.instruction
        has_text = any(any(texts) for found in findings for texts in found.said.values())
        if instruction and findings[0].context.schema.instruction and not has_text:
            _log.warning("--instruction %s is blank in every episode.", instruction)
        count = sum(found.count for found in findings)
        if filtered := count - sum(len(found.kept) + len(found.faults) for found in findings):
            _log.info("The recipe's filters leave out %s of %s episodes.", f"{filtered:,}", f"{count:,}")
        for name in self._recipe.rename_dimension.values():
            if not any(name in dimensions.names for dimensions in self._dimensions.values()):
                _log.warning("--rename-dimension gives no dimension the name %s.", name)


def _dimensions_of(version: Version) -> dict[str, Dimensions]:
    tracks = {"state": version.manifest.state, "action": version.manifest.action}
    return {
        track: Dimensions(str(version), tuple(statistics.names), tuple(each.exempt for each in statistics.dimensions))
        for track, statistics in tracks.items()
    }


def _edited(gathered: Gathered, pinned: Version | None) -> Gathered:
    recipe, spool = gathered.context.recipe, gathered.context.spool
    kept = []
    done = {number: Edit(number, drop=True) for number, edit in recipe.edits.items() if edit.drop}
    dropped = list(gathered.dropped)
    for episode in gathered.kept:
        edit = recipe.edits.get(episode.source.number)
        if edit and edit.check:
            editing.check_is_for(edit, episode.identity(spool))
        if edit and edit.drop:
            dropped.append(episode.identity(spool)._replace(number=DROPPED))
            continue
        if edit:
            episode, changed = editing.apply_edit(episode, edit, spool)
            done |= {edit.episode: changed} if changed else {}
        kept.append(episode)
    if not kept:
        raise ConfigError("No episode is left, since the edits drop them all.")
    if recipe.edits:
        _log.info("The edits change %s episode(s), and drop %s.", *_counts(done))
    if recipe.trim_idle:
        kept = editing.trim_idle(kept, spool, pinned)
    if gathered.context.schema.pose_method == "composed":
        kept = [editing.with_poses_from_start(each, spool) if each.original else each for each in kept]
    edits = [done[number] for number in sorted(done)]
    return replace(gathered, kept=_with_every_track(kept, gathered), edits=edits, dropped=dropped)


def _counts(edits: dict[int, Edit]) -> tuple[str, str]:
    drops = sum(edit.drop for edit in edits.values())
    return f"{len(edits) - drops:,}", f"{drops:,}"


def _with_every_track(episodes: list[Kept], gathered: Gathered) -> list[Kept]:
    """Where a source lacks a track that another has, it is NaN, for unknown."""
    spool = gathered.context.spool
    for track, dimensions in gathered.dimensions.items():
        lacking = [context.location for context in gathered.contexts if track not in context.schema.vectors]
        if not lacking:
            continue
        _log.warning("There is no %s in %s, so it is NaN there.", track, ", ".join(lacking[:5]))
        for place, episode in enumerate(episodes):
            shape = (episode.length, len(dimensions.names))
            values = spool.fetch(episode.tracks[track]) if track in episode.tracks else np.full(shape, np.nan)
            episodes[place] = replace(episode, tracks=episode.tracks | {track: spool.park(values.astype(np.float32))})
    return episodes
