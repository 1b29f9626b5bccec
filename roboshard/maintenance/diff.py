"""`roboshard diff`: what changed from one version to another.

It compares their episodes, the settings that built them (their recipes), their statistics and their files. Pictures are
compared by the checksums in each version's index, so no shard is read. The console shows the same comparison.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import msgspec
import numpy as np

from roboshard.cli import Command, Example, show
from roboshard.cli.progress import format_bytes
from roboshard.format.npy import Array
from roboshard.store import load_version
from roboshard.store.episode_ranges import Ranges
from roboshard.store.version import Version

Changes = dict[str, tuple[Any, Any]]  # (before, after) for each key whose value differs

_MAX_LINES = 12  # of corrections, and of statistics

# The keys of a recipe that say how its source was read. In a version that was built from another version they describe
# the reading of that one, and not of the recording. So they are not compared between versions of the two kinds.
_SOURCE_READING_KEYS = (
    "state",
    "action",
    "instruction",
    "bgr",
    "upside_down",
    "transforms",
    "inherited",
    "depth_units",
    "allow_missing_video",
    "skipped",
    "appends",
)


@dataclass(frozen=True)
class Difference:
    """How two versions differ. `roboshard diff` prints it as text, or with --json as these fields.

    Attributes:
        before: The first version, as STORE@ID.
        after: The second version, as STORE@ID.
        added: The numbers of the episodes that only `after` has.
        removed: The numbers of the episodes that only `before` has.
        changed: The numbers of the episodes that both have but that differ, by what differs: "split", "length",
            "pictures", "instruction", or the name of a track (a numeric column, such as "action").
        corrected: For each episode that was cut or relabelled, its "frames" or "instruction" before and after.
        recipe: The build settings that differ.
        statistics: The figures that differ, by keys such as "state[0].mean".
        shared_bytes: The size of the files that both versions use.
        removed_bytes: The size of the files that only `before` uses.
        added_bytes: The size of the files that only `after` uses.
    """

    before: str
    after: str
    added: list[int]
    removed: list[int]
    changed: dict[str, list[int]]
    corrected: dict[int, Changes]
    recipe: Changes
    statistics: Changes
    shared_bytes: int
    removed_bytes: int
    added_bytes: int

    def __str__(self) -> str:
        sizes = (
            f"{format_bytes(self.shared_bytes)} shared, {format_bytes(self.removed_bytes)} only before, "
            f"{format_bytes(self.added_bytes)} only after"
        )
        sections = {
            "before": [self.before],
            "after": [self.after],
            "episodes": self._episode_lines() + _first_lines(self._correction_lines()),
            "recipe": _change_lines(self.recipe),
            "statistics": _first_lines(_change_lines(self.statistics)),
            "bytes": [sizes],
        }
        output = []
        for label, lines in sections.items():
            for index, line in enumerate(lines or ["the same"]):
                margin = label if index == 0 else ""
                output.append(f"{margin:<12}{line}")
        return "\n".join(output)

    def _episode_lines(self) -> list[str]:
        groups = {"added": self.added, "removed": self.removed}
        for part, numbers in self.changed.items():
            groups[f"other {part}"] = numbers
        return [f"{label}: {Ranges.of(numbers)} ({len(numbers):,})" for label, numbers in groups.items() if numbers]

    def _correction_lines(self) -> list[str]:
        lines = []
        for number, changes in self.corrected.items():
            for part, (old, new) in changes.items():
                lines.append(f"episode {number}: {part} {old!r} -> {new!r}")
        return lines


def _change_lines(changes: Changes) -> list[str]:
    return [f"{key}: {old} -> {new}" for key, (old, new) in changes.items()]


def _first_lines(lines: list[str]) -> list[str]:
    if len(lines) <= _MAX_LINES:
        return lines
    return [*lines[:_MAX_LINES], f"and {len(lines) - _MAX_LINES:,} more, which --json lists"]


def compare(before: Version, after: Version) -> Difference:
    """Compare two versions, which may be in different stores. Their episodes are paired by uid."""
    _, rows_before, rows_after = np.intersect1d(before.episodes["uid"], after.episodes["uid"], return_indices=True)
    common_numbers = after.episodes["number"][rows_after].tolist()
    old_contents = _episode_contents(before, before.episodes[rows_before], other=after)
    new_contents = _episode_contents(after, after.episodes[rows_after], other=before)

    changed = defaultdict(list)
    corrected = {}
    for number, old, new in zip(common_numbers, old_contents, new_contents, strict=True):
        # An episode that was cut differs in every other part too, which is not worth listing.
        changed_parts = ["length"] if old["length"] != new["length"] else list(_changes(old, new))
        for part in changed_parts:
            changed[part].append(number)
        corrections = _changes(_editable_parts(old), _editable_parts(new))
        if corrections:
            corrected[number] = corrections

    old_files = before.files()
    new_files = after.files()
    shared_bytes = sum(new_files[path].size for path in old_files.keys() & new_files.keys())
    return Difference(
        before=str(before),
        after=str(after),
        added=np.delete(after.episodes["number"], rows_after).tolist(),
        removed=np.delete(before.episodes["number"], rows_before).tolist(),
        changed={part: sorted(numbers) for part, numbers in changed.items()},
        corrected=dict(sorted(corrected.items())),
        recipe=_recipe_changes(before, after),
        statistics=_changes(_flat_statistics(before), _flat_statistics(after)),
        shared_bytes=shared_bytes,
        removed_bytes=sum(blob.size for blob in old_files.values()) - shared_bytes,
        added_bytes=sum(blob.size for blob in new_files.values()) - shared_bytes,
    )


def _changes(before: dict[str, Any], after: dict[str, Any]) -> Changes:
    """A key that one side lacks counts as None there."""
    changes = {}
    for key in before | after:
        if before.get(key) != after.get(key):
            changes[key] = (before.get(key), after.get(key))
    return changes


def _tracks_to_compare(version: Version, other: Version) -> list[str]:
    """The tracks that both versions have, less those that cannot differ in any episode."""
    tracks = version.manifest.tracks
    other_tracks = other.manifest.tracks
    common = [name for name in tracks if name in other_tracks]
    if not np.array_equal(version.episodes, other.episodes):
        return common
    return [name for name in common if tracks[name] != other_tracks[name]]  # these compare by their hashes


def _episode_contents(version: Version, episodes: Array, other: Version) -> Iterator[dict[str, Any]]:
    """Yield each episode's parts by name, as values that are equal between two versions if the parts are.

    `episodes` are rows of the version's table of episodes. Only tracks and cameras that `other` has too are included.
    """
    tracks = _tracks_to_compare(version, other)
    field_names = [field.name for field in version.manifest.fields]  # one for each camera and each depth map
    other_field_names = {field.name for field in other.manifest.fields}
    field_positions = [field_names.index(name) for name in sorted(other_field_names.intersection(field_names))]
    texts = np.array(version.instructions(), object)

    for start, length, first_frame, split in episodes[["start", "length", "first_frame", "split"]].tolist():
        stop = start + length
        content = {"split": split, "length": (first_frame, length)}
        for name in tracks:
            content[name] = version.track(name).span(start, stop).tobytes()
        # This track holds positions in each version's own list of texts, so the texts are compared instead.
        content["instruction"] = texts[version.track("instruction").span(start, stop)].tolist()
        content["pictures"] = version.index.span(start, stop)["xxh3"][:, field_positions].tobytes()
        yield content


def _editable_parts(content: dict[str, Any]) -> dict[str, str]:
    """The parts of an episode's content that `build --edits` can change, as text."""
    first_frame, length = content["length"]
    distinct_instructions = dict.fromkeys(content["instruction"])
    return {"frames": f"{first_frame}:{first_frame + length}", "instruction": " > ".join(distinct_instructions)}


def _flat_recipe(version: Version) -> dict[str, Any]:
    """How a version was built, as one level of keys with plain values."""
    manifest = version.manifest
    # What edits and appends did shows in the episodes, so they are only summed up below.
    flat = {key: value for key, value in manifest.recipe.items() if key not in ("originals", "edits", "appended")}
    edited_episodes = []
    for recipe in manifest.recipes():
        edited_episodes += [edit["episode"] for edit in recipe.get("edits", ())]
    # The stored sizes replace the size that was asked for, since "native" and a number can mean the same.
    image_sizes = sorted({f"{camera.height}x{camera.width}" for camera in manifest.cameras})
    flat |= {
        "source_format": manifest.source_format.removesuffix(" shards"),
        "fps": manifest.fps,
        "skipped": manifest.exclusions,
        "edits": str(Ranges.of(edited_episodes)) or None,
        "appends": len(manifest.recipes()) - 1,
        "image_size": ", ".join(image_sizes) or None,
    }
    for name, layer in manifest.layers.items():
        for key, value in asdict(replace(layer, shards=())).items():
            if key not in ("shards", "index"):
                flat[f"{name}.{key}"] = value
    return dict(msgspec.to_builtins(flat))


def _recipe_changes(before: Version, after: Version) -> Changes:
    changes = _changes(_flat_recipe(before), _flat_recipe(after))
    if before.manifest.is_derived == after.manifest.is_derived:
        return changes
    return {key: change for key, change in changes.items() if key not in _SOURCE_READING_KEYS}


def _flat_statistics(version: Version) -> dict[str, Any]:
    """Each figure of each dimension, by keys such as "state[0].mean"."""
    flat = {}
    for track, statistics in (("state", version.manifest.state), ("action", version.manifest.action)):
        for position, dimension in enumerate(statistics.dimensions):
            for name, value in asdict(dimension).items():
                flat[f"{track}[{position}].{name}"] = value
    return flat


def _declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help="The first version: STORE, STORE@tag or STORE@id.")
    parser.add_argument("after", metavar="AFTER", help="The second version, which may be in another store.")
    parser.add_argument("--json", action="store_true", help="Print every change as JSON.")


def _run(arguments: argparse.Namespace) -> None:
    difference = compare(load_version(arguments.before), load_version(arguments.after))
    show(json.dumps(asdict(difference), indent=2) if arguments.json else difference)


DIFF = Command(
    usage="BEFORE AFTER [--json]",
    description="Show what changed from one version to another: episodes, build settings, statistics and bytes.",
    examples=[Example("Compare a tagged version with the latest.", "stores/arm@paper stores/arm")],
    declare=_declare,
    run=_run,
)
