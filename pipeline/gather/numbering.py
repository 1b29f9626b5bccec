"""Which number each episode has in the version, and which episodes the recipe chooses by those numbers."""

import logging
from collections.abc import Sequence

import numpy as np

from roboshard.config.settings import flag
from roboshard.errors import ConfigError
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.sources import Episode
from roboshard.store.episode_ranges import Ranges
from roboshard.store.version import Version

_log = logging.getLogger("roboshard")


def number_after(version: Version) -> int:
    """The first that is free. That of an episode which was skipped or dropped is not used again."""
    manifest = version.manifest
    edited = (edit["episode"] for recipe in manifest.recipes() for edit in recipe.get("edits", ()))
    return 1 + max(int(version.episodes["number"][-1]), *edited, *(each.episode for each in manifest.exclusions), 0)


def numbers_of(episodes: Sequence[Episode], first: int | None) -> list[int]:
    """Counted from `first`, or for None the source's own."""
    return [episode.number for episode in episodes] if first is None else list(range(first, first + len(episodes)))


def check_named(sources: Sequence[Sequence[Episode]], first: int | None, recipe: Recipe) -> None:
    """Refuse numbers in the recipe that no episode of these sources will have."""
    numbers: list[int] = []
    for episodes in sources:
        numbers += numbers_of(episodes, numbers[-1] + 1 if numbers else first)
    whose = "dataset's" if len(sources) == 1 and first is None else "new version's"
    known = f"the {whose} episodes are {str(Ranges.of(numbers))[:200]}"
    for key in ("episodes", "val_episodes", "exclude"):
        given = getattr(recipe, key)
        if given and (unmatched := given.unmatched(np.array(numbers))).spans:
            found = f"{flag(key)} names {unmatched}, but {known}."
            if key != "exclude":
                raise ConfigError(found)
            _log.warning("%s", found)
    for number in sorted(recipe.edits.keys() - set(numbers)):
        if recipe.append_to and number < numbers[0]:
            raise recipe.edits[number].refusal(
                f"an append cannot change episode {number}, which is there already. Build from the version to edit it."
            )
        raise recipe.edits[number].refusal(f"there is no episode {number}; {known}.")


def choose(episodes: Sequence[Episode], numbers: Sequence[int], recipe: Recipe) -> list[Episode]:
    """Those that --episodes and --exclude leave, if they have these numbers."""
    chosen = recipe.episodes.mask(np.array(numbers)) if recipe.episodes else np.ones(len(numbers), bool)
    if recipe.exclude:
        chosen &= ~recipe.exclude.mask(np.array(numbers))
    return [episode for episode, wanted in zip(episodes, chosen, strict=True) if wanted]
