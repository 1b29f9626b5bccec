"""Assigning each episode to the training or the validation split.

The first of these rules that applies decides:

1. --val-episodes holds out exactly the episodes that it names.
2. A source's own splits are kept.
3. An episode is held out if the hash of its uid, which is the name that its samples are stored under, is below
   --val-ratio. So adding other episodes never moves it.

Under the third rule an episode can be forced into the other split, so that neither split is empty, or so that it stays
where an earlier version had it. The manifest records these forced splits.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from roboshard.format.manifest import SPLITS, Split
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.scan import Kept
from roboshard.pipeline.spool import Spool
from roboshard.store.identity import Known, identities
from roboshard.store.version import Version


class SplitAssignment(NamedTuple):
    """The splits of a build's episodes.

    Attributes:
        by_episode: Each episode's split, by its number.
        forced: By uid, the splits that differ from what the hash gives.
    """

    by_episode: dict[int, Split]
    forced: dict[str, Split]


def assign_splits(
    episodes: Sequence[Kept], recipe: Recipe, stats_version: Version | None, spool: Spool
) -> SplitAssignment:
    """Decide which episodes are held out.

    Args:
        episodes: The build's episodes.
        recipe: The build's settings.
        stats_version: The version whose statistics the build applies, if any. If it is an earlier version of the same
            dataset, its episodes keep their splits.
        spool: The spool that holds the episodes' arrays.
    """
    numbers = [episode.number for episode in episodes]
    if recipe.val_episodes is not None:
        is_held_out = recipe.val_episodes.mask(np.array(numbers))
        splits: list[Split] = ["val" if held_out else "train" for held_out in is_held_out]
        return SplitAssignment(dict(zip(numbers, splits, strict=True)), forced={})

    inherited: dict[str, Split] = {}
    if stats_version and _should_inherit_splits(stats_version, recipe):
        inherited = _splits_in_version(stats_version, episodes, spool)
    if any(episode.source.split for episode in episodes):
        return SplitAssignment(_source_splits(episodes, recipe, inherited), forced={})
    forced_earlier = stats_version.manifest.forced_splits if stats_version else {}
    return _hashed_splits(episodes, recipe, inherited, forced_earlier)


def _hash_fraction(uid: str) -> float:
    """Return a number in [0, 1) that depends on this uid alone."""
    return int.from_bytes(hashlib.sha256(uid.encode()).digest()[:6], "big") / 2**48


def _should_inherit_splits(version: Version, recipe: Recipe) -> bool:
    """What an earlier version held out stays held out as its dataset grows, unless another ratio is asked for."""
    if recipe.append_to or not version.in_split("val").any():
        return False
    return recipe.val_ratio in (None, version.manifest.recipe.get("val_ratio"))


def _splits_in_version(version: Version, episodes: Sequence[Kept], spool: Spool) -> dict[str, Split]:
    """Return, by uid, the splits that these episodes have in a version. For another dataset's version it is empty."""
    version_identities = identities(version)
    version_splits = [SPLITS[code] for code in version.episodes["split"].tolist()]
    split_by_identity = dict(zip(version_identities, version_splits, strict=True))
    version_episodes = Known(version_identities)
    recognized = {}
    for episode in episodes:
        match = version_episodes.find(episode.identity(spool))
        if match:
            recognized[episode.source.uid] = split_by_identity[match]
    if not recognized:
        return {}

    # It is the same dataset. So an episode that was changed too much to be recognized is still known by its uid.
    version_uids = [uid.decode() for uid in version.episodes["uid"].tolist()]
    split_by_uid = dict(zip(version_uids, version_splits, strict=True))
    uids = [episode.source.uid for episode in episodes]
    return {uid: split_by_uid[uid] for uid in uids if uid in split_by_uid} | recognized


def _source_splits(episodes: Sequence[Kept], recipe: Recipe, inherited: Mapping[str, Split]) -> dict[int, Split]:
    """Keep the sources' own splits. In a merge, the episodes of a source that has none go by their hashes."""
    sources_with_splits = {episode.source_index for episode in episodes if episode.source.split}
    splits: dict[int, Split] = {}
    for episode in episodes:
        uid = episode.source.uid
        if episode.source_index in sources_with_splits:
            is_held_out = episode.source.split == "val"
        else:
            is_held_out = _hash_fraction(uid) < recipe.ratio
        splits[episode.number] = "val" if is_held_out or inherited.get(uid) == "val" else "train"
    return splits


def _hashed_splits(
    episodes: Sequence[Kept],
    recipe: Recipe,
    inherited: Mapping[str, Split],
    forced_earlier: Mapping[str, Split],
) -> SplitAssignment:
    """Split by hash, but keep the splits that an earlier version had or forced, and leave neither split empty."""
    fractions = {episode.source.uid: _hash_fraction(episode.source.uid) for episode in episodes}
    by_hash: dict[str, Split] = {uid: "val" if value < recipe.ratio else "train" for uid, value in fractions.items()}

    forced: dict[str, Split] = {}
    if not recipe.append_to:  # appended episodes are not the whole dataset, so either split may stay empty among them
        required = {**forced_earlier, **inherited} if recipe.ratio else inherited
        forced = {uid: split for uid, split in required.items() if uid in by_hash and by_hash[uid] != split}
        used_splits = set((by_hash | forced).values())
        if "train" not in used_splits and not inherited:
            forced[max(fractions, key=lambda uid: fractions[uid])] = "train"
        elif "val" not in used_splits and recipe.ratio and len(fractions) > 1:
            forced[min(fractions, key=lambda uid: fractions[uid])] = "val"

    split_by_uid = by_hash | forced
    return SplitAssignment({episode.number: split_by_uid[episode.source.uid] for episode in episodes}, forced)
