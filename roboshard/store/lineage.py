"""What is known of a version only from the one that it was built from."""

import contextlib
from collections.abc import Iterable
from typing import Any

from roboshard.errors import RoboshardError
from roboshard.format.manifest import Camera
from roboshard.store.store import Store
from roboshard.store.version import Version
from roboshard.transforms.geometry import Size

# For each of the presets' gripper rules that changes values: what was recorded for closed, and for open.
_RECORDED_GRIPPER: dict[str | None, tuple[float, float]] = {
    "inverted": (1.0, -1.0),
    "relative_gripper": (1.0, -1.0),
    "clipped": (-1.0, 1.0),
    "one_minus": (1.0, 0.0),
}


def parent(version: Version) -> Version | None:
    """The version whose shards this one was built from, if it is in the same store or where it was then."""
    if not version.manifest.is_derived:
        return None
    location, _, id = Store(version.storage).provenance(version.id).source.rpartition("@")
    for place in (version.storage, location) if id != version.id else ():
        with contextlib.suppress(RoboshardError):
            return Store(place).open(id)
    return None


def first_built(version: Version) -> Version:
    """The earliest version that it goes back to and that is still there."""
    earlier = parent(version)
    return first_built(earlier) if earlier else version


def taken(version: Version) -> dict[str, dict[str, Any]]:
    """The action's columns that a preset made, each with its `column` and `rule`.

    A version that was built from another records them as inherited, but format 1 did not at first.
    """
    manifest = version.manifest
    transforms = [*manifest.recipe.get("inherited", ()), *manifest.recipe.get("transforms", ())]
    own = {transform["into"]: transform for transform in transforms if transform.get("name") == "take"}
    earlier = parent(version) if not own and manifest.source_format == "rlds shards" else None
    return taken(earlier) if earlier else own


def joined_columns(version: Version, track: str) -> list[str]:
    """The recording's columns that make up the state or the action."""
    manifest = version.manifest
    columns = list(manifest.recipe.get(track, ()))
    if not manifest.is_derived or columns != [track]:
        return columns
    if earlier := parent(version):
        return joined_columns(earlier, track)
    # A build names the dimensions of a column that has no names of its own `column[0]`, or `column` if it is one.
    return list(dict.fromkeys(name.partition("[")[0] for name in getattr(manifest, track).names))


def has_recorded_size(version: Version) -> bool:
    """Whether its pictures were never resized."""
    if not version.manifest.is_derived:
        return version.manifest.recipe.get("image_size") == "native"
    if Store(version.storage).provenance(version.id).has_recorded_size:
        return True
    earlier = parent(version)
    return earlier is not None and keeps_recorded_size(earlier, version.manifest.cameras + version.manifest.depth)


def keeps_recorded_size(earlier: Version, cameras: Iterable[Camera]) -> bool:
    """Whether a build of these cameras from that version has pictures that were never resized."""
    return set(cameras) <= {*earlier.manifest.cameras, *earlier.manifest.depth} and has_recorded_size(earlier)


def obstacle_to_resizing(version: Version, camera: Camera, size: Size, mode: str) -> str | None:
    """Why a camera's pictures cannot be resized again. A robot resizes once, and that must come to the same."""
    earlier, (height, width) = version.manifest.resize, size
    same_aspect = height * camera.width == width * camera.height
    if (mode == earlier and (same_aspect or mode == "stretch")) or has_recorded_size(version):
        return None
    found = f"{camera.name} of {version} was resized to {camera.height}x{camera.width} by {earlier}"
    return f"{found}. No robot could match resizing it again to {height}x{width} by {mode}"


def recorded_gripper(version: Version) -> tuple[float, float] | None:
    """If a preset changed the action "gripper" to run from 0 to 1: what was recorded for each of the two."""
    rule = taken(version).get("gripper", {}).get("rule")
    return _RECORDED_GRIPPER.get(rule) if "gripper" in version.manifest.action.names else None
