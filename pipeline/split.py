"""Which episodes are held out."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.recipe import Recipe
from pipeline.sources import Episode
from roboshard.manifest import Split


def _draw(uid: str) -> float:
    """A number in [0, 1) that depends on this episode alone, so that adding others never moves it."""
    return int.from_bytes(hashlib.sha256(uid.encode()).digest()[:6], "big") / 2**48


def assign_splits(
    episodes: Sequence[Episode], recipe: Recipe, pinned: Mapping[str, Split]
) -> tuple[list[Split], dict[str, Split]]:
    """Each episode's split, and by uid those that go against their hash. `pinned` is the latter of an older version."""
    if recipe.val_episodes is not None:
        held = recipe.val_episodes.mask(np.array([episode.number for episode in episodes]))
        return ["val" if chosen else "train" for chosen in held], {}
    if any(episode.split for episode in episodes):
        return [episode.split or "train" for episode in episodes], {}
    draws = {episode.uid: _draw(episode.uid) for episode in episodes}
    splits: dict[str, Split] = {uid: "val" if draw < recipe.val_ratio else "train" for uid, draw in draws.items()}
    forced = {uid: split for uid, split in pinned.items() if recipe.val_ratio and splits.get(uid, split) != split}
    if recipe.append_to:  # they are not the whole dataset, so either split may stay empty
        return list(splits.values()), {}
    used = set((splits | forced).values())
    if "train" not in used:
        forced[max(draws, key=draws.__getitem__)] = "train"
    elif "val" not in used and recipe.val_ratio and len(draws) > 1:
        forced[min(draws, key=draws.__getitem__)] = "val"
    return list((splits | forced).values()), forced
