"""What changed between two versions, for people who do not write ranges or recipes."""

from dataclasses import asdict, replace

from roboshard.maintenance.diff import compare
from roboshard.store.episode_ranges import Ranges
from roboshard.store.version import Version
from roboshard.train.console.datasets import Json

_SHOWN_AS_EPISODES = ("episodes", "exclude", "val_episodes", "val_ratio", "edits")
_MOST_CORRECTIONS = 100


def describe_difference(before: Version, after: Version) -> Json:
    found = compare(before, after)
    changed = dict(found.changed)
    moved, held_out = set(changed.pop("split", ())), set(after.numbers("val").tolist())
    kinds = {"added": found.added, "removed": found.removed}
    kinds |= {"to_val": sorted(moved & held_out), "to_train": sorted(moved - held_out)}
    kinds |= {f"changed:{part}": numbers for part, numbers in changed.items()}
    corrections = [
        (number, part, *(map(_first_to_last, sides) if part == "frames" else sides))
        for number, changes in found.corrected.items()
        for part, sides in changes.items()
    ]
    return asdict(replace(found, added=[], removed=[], changed={}, corrected={})) | {
        "episodes": [(kind, len(numbers), Ranges.of(numbers).spelled()) for kind, numbers in kinds.items() if numbers],
        "corrections": corrections[:_MOST_CORRECTIONS],
        "more_corrections": len(corrections[_MOST_CORRECTIONS:]),
        "recipe": {key: sides for key, sides in found.recipe.items() if key not in _SHOWN_AS_EPISODES},
    }


def _first_to_last(frames: str) -> str:
    start, stop = map(int, frames.split(":"))
    return Ranges(((start, stop),)).spelled()
