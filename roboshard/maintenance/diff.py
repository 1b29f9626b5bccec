"""`roboshard diff`: what changed from one version to another."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import msgspec
import numpy as np

from roboshard.cli import Command, show
from roboshard.cli.progress import format_bytes
from roboshard.store import load_version
from roboshard.store.episode_ranges import Ranges
from roboshard.store.version import Version

Changes = dict[str, tuple[Any, Any]]  # before and after

_SHOWN = 12  # lines of statistics, and of corrections
# How a source was read. A version that is built from another has these for reading that one, whatever its data is.
_OF_READING = (
    *("state", "action", "instruction", "bgr", "upside_down", "transforms", "inherited", "depth_units"),
    *("allow_missing_video", "skipped", "appends"),
)


@dataclass(frozen=True)
class Difference:
    before: str
    after: str
    added: list[int]  # episode numbers
    removed: list[int]
    changed: dict[str, list[int]]  # by what differs: split, length, pictures, instruction, or a track
    corrected: dict[int, Changes]  # for each of those with other frames or instructions: which
    recipe: Changes
    statistics: Changes
    shared_bytes: int
    removed_bytes: int
    added_bytes: int

    def __str__(self) -> str:
        kinds = {"added": self.added, "removed": self.removed} | {f"other {k}": v for k, v in self.changed.items()}
        episodes = [f"{kind}: {Ranges.of(found)} ({len(found):,})" for kind, found in kinds.items() if found]
        corrections = [
            f"episode {number}: {part} {was!r} -> {now!r}"
            for number, changes in self.corrected.items()
            for part, (was, now) in changes.items()
        ]
        episodes += _first_few(corrections)
        recipe, statistics = ([f"{k}: {a} -> {b}" for k, (a, b) in c.items()] for c in (self.recipe, self.statistics))
        sizes = {"shared": self.shared_bytes, "only before": self.removed_bytes, "only after": self.added_bytes}
        parts = {"before": [self.before], "after": [self.after], "episodes": episodes, "recipe": recipe}
        parts["statistics"] = _first_few(statistics)
        parts["bytes"] = [", ".join(f"{format_bytes(size)} {words}" for words, size in sizes.items())]
        return "\n".join(
            f"{'' if place else label:<12}{line}"
            for label, lines in parts.items()
            for place, line in enumerate(lines or ["the same"])
        )


def _first_few(lines: list[str]) -> list[str]:
    return lines[:_SHOWN] + [f"and {len(lines) - _SHOWN:,} more, which --json lists"] * (len(lines) > _SHOWN)


def _changes(before: dict[str, Any], after: dict[str, Any]) -> Changes:
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def _recipe(version: Version) -> dict[str, Any]:
    manifest = version.manifest
    source_format = manifest.source_format.removesuffix(" shards")
    stated = {"source_format": source_format, "fps": manifest.fps, "skipped": manifest.exclusions}
    layers = {
        f"{name}.{key}": value
        for name, layer in manifest.layers.items()
        for key, value in asdict(replace(layer, shards=())).items()
        if key not in ("shards", "index")
    }
    # What edits and appends did shows in the episodes.
    own = {key: value for key, value in manifest.recipe.items() if key not in ("originals", "edits", "appended")}
    edited = sorted(edit["episode"] for recipe in manifest.recipes() for edit in recipe.get("edits", ()))
    stated |= {"edits": str(Ranges.of(edited)) or None, "appends": len(manifest.recipes()) - 1}
    sizes = sorted({f"{camera.height}x{camera.width}" for camera in manifest.cameras})
    stated["image_size"] = ", ".join(sizes) or None  # the same size can be asked for as "native"
    return dict(msgspec.to_builtins(own | stated | layers))


def _recipe_changes(before: Version, after: Version) -> Changes:
    changes = _changes(_recipe(before), _recipe(after))
    if before.manifest.is_derived == after.manifest.is_derived:
        return changes
    return {key: sides for key, sides in changes.items() if key not in _OF_READING}


def _statistics(version: Version) -> dict[str, Any]:
    return {
        f"{track}[{place}].{field}": value
        for track in ("state", "action")
        for place, dimension in enumerate(getattr(version.manifest, track).dimensions)
        for field, value in asdict(dimension).items()
    }


def _contents(version: Version, other: Version, episodes: Any) -> Iterator[dict[str, object]]:
    """Each episode's parts that both versions have, in a form that is equal when they are."""
    ours, theirs = version.manifest, other.manifest
    tracks = [name for name in ours.tracks if name in theirs.tracks and ours.tracks[name] != theirs.tracks[name]]
    if not np.array_equal(version.episodes, other.episodes):
        tracks = [name for name in ours.tracks if name in theirs.tracks]
    names, others = ([field.name for field in manifest.fields] for manifest in (ours, theirs))
    fields = [names.index(name) for name in sorted({*names} & {*others})]
    texts = np.array(version.instructions(), object)
    for _, start, length, first_frame, split, _ in episodes.tolist():
        content: dict[str, object] = {"split": split, "length": (first_frame, length)}
        content |= {name: version.track(name).span(start, start + length).tobytes() for name in tracks}
        content["instruction"] = texts[version.track("instruction").span(start, start + length)].tolist()
        yield content | {"pictures": version.index.span(start, start + length)["xxh3"][:, fields].tobytes()}


def _editable(content: dict[str, Any]) -> dict[str, str]:
    first, length = content["length"]
    return {"frames": f"{first}:{first + length}", "instruction": " > ".join(dict.fromkeys(content["instruction"]))}


def compare(before: Version, after: Version) -> Difference:
    """Episodes are matched by uid. Pictures are compared by their checksums, so no shard is read."""
    old, new = before.episodes, after.episodes
    _, in_old, in_new = np.intersect1d(old["uid"], new["uid"], return_indices=True)
    changed = defaultdict(list)
    corrected = {}
    pairs = zip(_contents(before, after, old[in_old]), _contents(after, before, new[in_new]), strict=True)
    for number, (was, now) in zip(new["number"][in_new].tolist(), pairs, strict=True):
        for part in ["length"] if was["length"] != now["length"] else _changes(was, now):
            changed[part].append(number)
        if corrections := _changes(_editable(was), _editable(now)):
            corrected[number] = corrections
    had, has = before.files(), after.files()
    shared = sum(has[path].size for path in had.keys() & has.keys())
    return Difference(
        str(before),
        str(after),
        np.delete(new["number"], in_new).tolist(),
        np.delete(old["number"], in_old).tolist(),
        {part: sorted(numbers) for part, numbers in changed.items()},
        dict(sorted(corrected.items())),
        _recipe_changes(before, after),
        _changes(_statistics(before), _statistics(after)),
        shared,
        *(sum(blob.size for blob in files.values()) - shared for files in (had, has)),
    )


def _declare_diff(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="REF")
    parser.add_argument("after", metavar="REF")
    parser.add_argument("--json", action="store_true", help="print every change as JSON")


def _diff(arguments: argparse.Namespace) -> None:
    difference = compare(load_version(arguments.before), load_version(arguments.after))
    show(json.dumps(asdict(difference), indent=2) if arguments.json else difference)


DIFF = Command("Show what changed from one version to another.", _declare_diff, _diff)
