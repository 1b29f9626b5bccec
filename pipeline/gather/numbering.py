"""Giving episodes their numbers in the new version, and selecting episodes by those numbers.

A build's first source keeps its own episode numbers, unless --renumber makes it continue after the version that is
appended to. Each later source continues after the one before. --episodes, --exclude, --val-episodes and the edits all
use the new numbers.
"""

import logging
from collections.abc import Sequence

import numpy as np

from roboshard.config.settings import flag
from roboshard.errors import ConfigError
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.sources import Episode
from roboshard.store.episode_ranges import format_numbers
from roboshard.store.version import Version

_log = logging.getLogger("roboshard")


def first_free_number(version: Version) -> int:
    """Return the number after all that a version has used, including those of episodes that it skipped or dropped."""
    used = [0, int(version.episodes["number"][-1])]
    used += [exclusion.episode for exclusion in version.manifest.exclusions]
    for recipe in version.manifest.recipes():
        used += [edit["episode"] for edit in recipe.get("edits", ())]
    return max(used) + 1


def assign_numbers(episodes: Sequence[Episode], first_number: int | None) -> list[int]:
    """Number a source's episodes consecutively from `first_number`. With None they keep the source's own numbers."""
    if first_number is None:
        return [episode.number for episode in episodes]
    return list(range(first_number, first_number + len(episodes)))


def check_episode_numbers(sources: Sequence[Sequence[Episode]], first_number: int | None, recipe: Recipe) -> None:
    """Check that the episodes which the recipe names by number will exist. For --exclude, only warn if one will not.

    Args:
        sources: The episodes of each source, in the order of the sources.
        first_number: The number that the first source's first episode gets, or None if that source keeps its numbers.
        recipe: The build's settings.

    Raises:
        ConfigError: --episodes, --val-episodes or an edit names a number that no episode will have.
    """
    numbers: list[int] = []
    for episodes in sources:
        next_number = numbers[-1] + 1 if numbers else first_number
        numbers += assign_numbers(episodes, next_number)
    owner = "dataset's" if len(sources) == 1 and first_number is None else "new version's"
    existing = f"the {owner} episodes are {format_numbers(numbers)}"

    for key in ("episodes", "val_episodes", "exclude"):
        ranges = getattr(recipe, key)
        if not ranges:
            continue
        unmatched = ranges.unmatched(np.array(numbers))
        if unmatched.spans:
            message = f"{flag(key)} names {unmatched}, but {existing}."
            if key != "exclude":
                raise ConfigError(message)
            _log.warning("%s", message)

    unknown = recipe.edits.keys() - set(numbers)
    if unknown:
        number = min(unknown)
        if recipe.append_to and number < numbers[0]:
            raise recipe.edits[number].error(
                f"an append cannot change episode {number}, which is there already. Build from the version to edit it."
            )
        raise recipe.edits[number].error(f"there is no episode {number}; {existing}.")


def select_episodes(episodes: Sequence[Episode], numbers: Sequence[int], recipe: Recipe) -> list[Episode]:
    """Return the episodes that --episodes and --exclude leave. `numbers` has each one's number in the new version."""
    is_selected = np.ones(len(numbers), bool)
    if recipe.episodes:
        is_selected &= recipe.episodes.mask(np.array(numbers))
    if recipe.exclude:
        is_selected &= ~recipe.exclude.mask(np.array(numbers))
    return [episode for episode, selected in zip(episodes, is_selected, strict=True) if selected]
