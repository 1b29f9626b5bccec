"""Facts about how a version relates to the original recording, such as whether its images were ever resized.

A version is either built from a recording, or derived from another version's shards. A derived version's own manifest
does not have these facts, so the functions here follow the chain of parents.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

from roboshard.errors import RoboshardError
from roboshard.format.manifest import Camera
from roboshard.store.store import Store
from roboshard.store.version import Version
from roboshard.transforms.geometry import Size

# Presets convert gripper actions to run from 0 (closed) to 1 (open). These are the recorded values for (closed, open),
# by the name of each conversion rule that changes them.
_RECORDED_GRIPPER: dict[str | None, tuple[float, float]] = {
    "inverted": (1.0, -1.0),
    "relative_gripper": (1.0, -1.0),
    "clipped": (-1.0, 1.0),
    "one_minus": (1.0, 0.0),
}


def parent(version: Version) -> Version | None:
    """Return the version that this one was derived from, or None if there is none or it cannot be found.

    The parent is looked for in the same store, and then in the store that it was in at the time of the build.
    """
    if not version.manifest.is_derived:
        return None
    parent_ref = Store(version.storage).provenance(version.id).source
    parent_location, _, parent_id = parent_ref.rpartition("@")
    if parent_id == version.id:
        return None
    for location in (version.storage, parent_location):
        with contextlib.suppress(RoboshardError):
            return Store(location).open(parent_id)
    return None


def first_built(version: Version) -> Version:
    """Return the oldest ancestor that can still be found, which may be the version itself."""
    parent_version = parent(version)
    return first_built(parent_version) if parent_version else version


def taken(version: Version) -> dict[str, dict[str, Any]]:
    """Return the "take" transforms with which a dataset preset made the action's columns.

    Returns:
        Each transform's record, by the name of the column that it made. The record has the source's `column`, and the
        `rule` that converted its values.
    """
    manifest = version.manifest
    transforms = [*manifest.recipe.get("inherited", ()), *manifest.recipe.get("transforms", ())]
    takes = {transform["into"]: transform for transform in transforms if transform.get("name") == "take"}
    if takes or manifest.source_format != "rlds shards":
        return takes
    # Some derived versions of format 1 lack "inherited", so only their parent knows.
    parent_version = parent(version)
    return taken(parent_version) if parent_version else {}


def joined_columns(version: Version, track: str) -> list[str]:
    """Return the recording's columns that were concatenated into `track`, which is "state" or "action"."""
    manifest = version.manifest
    columns = list(manifest.recipe.get(track, ()))
    is_copied_from_parent = manifest.is_derived and columns == [track]
    if not is_copied_from_parent:
        return columns
    parent_version = parent(version)
    if parent_version:
        return joined_columns(parent_version, track)
    # The parent is gone, so guess from the dimensions' names. Where the recording named none, a build calls them
    # `column[0]`, `column[1]` and so on, or just `column` if there is only one.
    dimension_names = getattr(manifest, track).names
    return list(dict.fromkeys(name.partition("[")[0] for name in dimension_names))


def has_recorded_size(version: Version) -> bool:
    """Whether the version's images have the recording's own size: neither it nor an ancestor resized them."""
    manifest = version.manifest
    if not manifest.is_derived:
        return manifest.recipe.get("image_size") == "native"
    if Store(version.storage).provenance(version.id).has_recorded_size:
        return True
    parent_version = parent(version)
    return parent_version is not None and keeps_recorded_size(parent_version, manifest.cameras + manifest.depth)


def keeps_recorded_size(earlier: Version, cameras: Iterable[Camera]) -> bool:
    """Whether a version that is derived from `earlier`, with these cameras and sizes, has the recording's own size."""
    earlier_cameras = {*earlier.manifest.cameras, *earlier.manifest.depth}
    return set(cameras) <= earlier_cameras and has_recorded_size(earlier)


def obstacle_to_resizing(version: Version, camera: Camera, size: Size, mode: str) -> str | None:
    """Say why a camera's stored images must not be resized again, if they must not.

    A deployed robot resizes its camera's image once. So two resizes are allowed only if together they frame the image
    as a single one would.

    Args:
        version: The version that stores the images.
        camera: The camera, with its stored size.
        size: The new (height, width).
        mode: How to resize: "stretch", "pad" or "crop".

    Returns:
        The reason, as text for an error message, or None if the resize is allowed.
    """
    height, width = size
    stored_mode = version.manifest.resize
    has_same_aspect = height * camera.width == width * camera.height
    is_like_one_resize = mode == stored_mode and (has_same_aspect or mode == "stretch")
    if is_like_one_resize or has_recorded_size(version):
        return None
    return (
        f"{camera.name} of {version} was resized to {camera.height}x{camera.width} by {stored_mode}. "
        f"No robot could match resizing it again to {height}x{width} by {mode}"
    )


def recorded_gripper(version: Version) -> tuple[float, float] | None:
    """Return the recording's values for a (closed, open) gripper, or None unless a preset changed them to 0 and 1."""
    rule = taken(version).get("gripper", {}).get("rule")
    return _RECORDED_GRIPPER.get(rule) if "gripper" in version.manifest.action.names else None
