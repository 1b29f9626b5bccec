"""Reshapes the result of `roboshard diff` into the tables of the console's "Compare two versions"."""

from dataclasses import asdict, replace

from roboshard.maintenance.diff import compare
from roboshard.store.episode_ranges import Ranges
from roboshard.store.version import Version
from roboshard.train.console import Json

# A version's recipe is the options that it was built with. These ones are left out of the recipe's table, because the
# tables of episodes and corrections show their effect.
_EPISODE_OPTIONS = ("episodes", "exclude", "val_episodes", "val_ratio", "edits")
_MAX_CORRECTIONS = 100


def describe_difference(before: Version, after: Version) -> Json:
    """What changed from one version to another.

    Returns:
        The fields of `compare`'s result, in which two tables take the place of the lists of episodes. `episodes` has
        rows of (kind of change, how many episodes, their numbers as text). `corrections` has rows of (episode number,
        "frames" or "instruction", before, after), and `more_corrections` counts the rows that were left out.
    """
    difference = compare(before, after)

    changed = dict(difference.changed)  # episode numbers, by the part that differs
    changed_split = set(changed.pop("split", ()))
    validation_after = set(after.numbers("val").tolist())
    numbers_by_kind = {
        "added": difference.added,
        "removed": difference.removed,
        "to_val": sorted(changed_split & validation_after),
        "to_train": sorted(changed_split - validation_after),
    }
    for part, numbers in changed.items():
        numbers_by_kind[f"changed:{part}"] = numbers
    episode_rows = [
        (kind, len(numbers), Ranges.of(numbers).spelled()) for kind, numbers in numbers_by_kind.items() if numbers
    ]

    correction_rows = []
    for number, changes in difference.corrected.items():
        for part, (old, new) in changes.items():
            if part == "frames":
                correction_rows.append((number, part, _as_inclusive_range(old), _as_inclusive_range(new)))
            else:
                correction_rows.append((number, part, old, new))

    without_episode_lists = replace(difference, added=[], removed=[], changed={}, corrected={})
    return asdict(without_episode_lists) | {
        "episodes": episode_rows,
        "corrections": correction_rows[:_MAX_CORRECTIONS],
        "more_corrections": max(0, len(correction_rows) - _MAX_CORRECTIONS),
        "recipe": {option: values for option, values in difference.recipe.items() if option not in _EPISODE_OPTIONS},
    }


def _as_inclusive_range(frames: str) -> str:
    """Rewrite "START:STOP", which excludes STOP, as the first and the last frame with a dash between them."""
    start, stop = frames.split(":")
    span = (int(start), int(stop))
    return Ranges((span,)).spelled()
