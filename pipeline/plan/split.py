"""Which episodes are held out."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from roboshard.format.manifest import SPLITS, Split
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.sources import Episode
from roboshard.store.identity import Identity, Known, identities
from roboshard.store.version import Version


def _draw(uid: str) -> float:
    """A number in [0, 1) that depends on this episode alone, so that adding others never moves it."""
    return int.from_bytes(hashlib.sha256(uid.encode()).digest()[:6], "big") / 2**48


def earlier_splits(pinned: Version, episodes: Mapping[str, Identity]) -> dict[str, Split]:
    """By uid, the split that these episodes have in an earlier version. It is empty for another dataset's version."""
    theirs = identities(pinned)
    splits = [SPLITS[code] for code in pinned.episodes["split"].tolist()]
    known, by_identity = Known(theirs), dict(zip(theirs, splits, strict=True))
    same = {uid: by_identity[match] for uid, episode in episodes.items() if (match := known.find(episode))}
    # In a dataset that is the same, an episode that was repaired past recognition still has its uid.
    by_uid = dict(zip(map(bytes.decode, pinned.episodes["uid"].tolist()), splits, strict=True))
    return {uid: by_uid[uid] for uid in episodes if same and uid in by_uid} | same


def with_drawn_splits(episodes: Sequence[tuple[int, Episode]], recipe: Recipe) -> list[Episode]:
    """Of episodes with their sources' positions. Beside a source with splits of its own, the others' are drawn."""
    with_splits = {part for part, episode in episodes if episode.split}
    return [
        replace(episode, split="val" if _draw(episode.uid) < recipe.ratio else "train")
        if with_splits and part not in with_splits
        else episode
        for part, episode in episodes
    ]


def assign_splits(
    episodes: Sequence[Episode], recipe: Recipe, pinned: Mapping[str, Split], kept: Mapping[str, Split]
) -> tuple[list[Split], dict[str, Split]]:
    """Each episode's split, and by uid those that go against their hash.

    `pinned` is the latter of an earlier version, and `kept` the splits that must stay as they are.
    """
    if recipe.val_episodes is not None:
        held = recipe.val_episodes.mask(np.array([episode.number for episode in episodes]))
        return ["val" if chosen else "train" for chosen in held], {}
    if any(episode.split for episode in episodes):
        return ["val" if "val" in (episode.split, kept.get(episode.uid)) else "train" for episode in episodes], {}
    draws = {episode.uid: _draw(episode.uid) for episode in episodes}
    splits: dict[str, Split] = {uid: "val" if draw < recipe.ratio else "train" for uid, draw in draws.items()}
    wanted = {**(pinned if recipe.ratio else {}), **kept}
    forced = {uid: split for uid, split in wanted.items() if splits.get(uid, split) != split}
    if recipe.append_to:  # they are not the whole dataset, so either split may stay empty
        return list(splits.values()), {}
    used = set((splits | forced).values())
    if "train" not in used and not kept:
        forced[max(draws, key=draws.__getitem__)] = "train"
    elif "val" not in used and recipe.ratio and len(draws) > 1:
        forced[min(draws, key=draws.__getitem__)] = "val"
    return list((splits | forced).values()), forced
