"""Choosing which of a source's cameras a build stores, as colour or as depth, and naming them.

A camera has a key, by which its source knows it, such as `observation.images.Wrist`, and a name, which is the key
without the format's prefix. In a store it has a stored name, such as `wrist`, which is safe as part of a file name.
A camera is "wide" if it has one channel of more than 8 bits: it can then be stored as depth, and not as colour.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from roboshard.errors import ConfigError, SourceError, suggest
from roboshard.pipeline.recipe import Names, Recipe
from roboshard.pipeline.sources import CameraInfo, Description

MAX_CAMERA_NAME = 40  # together with a sample's key, it must fit the 100 characters of a tar header
_HASH_DIGITS = 8


def _plain_name(camera: CameraInfo) -> str:
    return re.sub(r"[^a-z0-9_]", "_", camera.name.lower())


def _hashed_name(camera: CameraInfo) -> str:
    """Return the end of the camera's name and a hash of its key, in at most MAX_CAMERA_NAME characters."""
    suffix = "_" + hashlib.sha256(ascii(camera.key).encode()).hexdigest()[:_HASH_DIGITS]
    words = re.findall(r"[a-z0-9]+", camera.name.lower())
    room = MAX_CAMERA_NAME - len(suffix)
    stem = "_".join(words)[-room:].lstrip("_")
    return (stem or "camera") + suffix


def is_called(camera: CameraInfo, name: str) -> bool:
    """Return whether `name` is the camera's key, its name, or a name that it could have in a store."""
    return name in (camera.key, camera.name, _plain_name(camera), _hashed_name(camera))


def rename_cameras(description: Description, renames: Mapping[str, str]) -> Description:
    """Apply --rename-camera to a source's description. Each camera keeps its key.

    Args:
        description: What the source has.
        renames: New names by old ones. An old name that no camera has is ignored.

    Raises:
        ConfigError: Two cameras of the same kind would have one name.
    """
    cameras = []
    for camera in description.cameras:
        new_names = [new for old, new in renames.items() if is_called(camera, old)]
        cameras.append(replace(camera, name=new_names[0]) if new_names else camera)
    for before, camera in zip(description.cameras, cameras, strict=True):
        if camera.name == before.name:
            continue
        keys = [other.key for other in cameras if other.name == camera.name and other.is_wide == camera.is_wide]
        if len(keys) > 1:
            raise ConfigError(f"--rename-camera would give {' and '.join(keys)} one name, {camera.name!r}.")
    return replace(description, cameras=tuple(cameras))


def short_names(chosen: Sequence[CameraInfo], description: Description) -> dict[str, str]:
    """Give each chosen camera its stored name. One that would be too long, empty or ambiguous ends in a hash.

    Args:
        chosen: The cameras to store, in order.
        description: What the source has, including the cameras that are not chosen.

    Returns:
        Each camera's key by its stored name, in the order of `chosen`.

    Raises:
        ConfigError: A camera is chosen twice.
    """
    count_among_chosen = Counter(map(_plain_name, chosen))
    count_among_all = Counter(map(_plain_name, description.cameras))
    keys = {}
    for camera in chosen:
        name = _plain_name(camera)
        # Letters beyond ASCII become underscores, so different cameras can get one plain name. Such a name is compared
        # with all the source's cameras, so that it stands for the same camera whichever of them are built.
        counts = count_among_chosen if camera.name.isascii() else count_among_all
        if counts[name] != 1 or not name.strip("_") or len(name) > MAX_CAMERA_NAME:
            name = _hashed_name(camera)
        keys[name] = camera.key
    if len(keys) < len(chosen):
        raise ConfigError(f"A camera is named twice in {', '.join(camera.key for camera in chosen)}.")
    return keys


def choose_colour_cameras(names: Names | None, description: Description, allow_missing: bool) -> list[CameraInfo]:
    """Return the cameras to store as RGB pictures.

    Args:
        names: The cameras' names or keys, in order. None takes every colour camera that has files.
        description: What the source has.
        allow_missing: Whether a named camera may have no files.

    Raises:
        ConfigError: A name is unknown or ambiguous, or names a depth camera.
        SourceError: A camera cannot be read, or the source does not make clear which cameras are meant.
    """
    if names is None:
        return _default_cameras(description)
    chosen = [_find_camera(name, description, allow_missing, prefer_wide=False) for name in names]
    for camera in chosen:
        if camera.is_wide:
            problem = f"The camera {camera.key} {camera.doubt or 'holds depth'}, which cannot be stored as RGB"
            raise ConfigError(f"{problem}. Leave it out, or name it in --depth.")
    return chosen


def choose_depth_cameras(recipe: Recipe, description: Description) -> list[CameraInfo]:
    """Return the cameras that --depth names.

    Raises:
        ConfigError: One of them holds no depth, its unit is unknown, or --depth-unit contradicts the source.
    """
    chosen = [_find_camera(name, description, recipe.allow_missing_video, prefer_wide=True) for name in recipe.depth]
    for camera in chosen:
        if not camera.is_wide:
            raise ConfigError(f"--depth needs one channel of more than 8 bits, and {camera.key} has not that.")
        if not (camera.depth_unit or recipe.depth_unit):
            raise ConfigError(f"Nothing says in which unit {camera.key} is. Pass --depth-unit m, cm or mm.")
    source_units = [camera.depth_unit for camera in chosen]
    if recipe.depth_unit and None not in source_units and recipe.depth_unit not in source_units:
        raise ConfigError(f"The dataset gives its own unit for {chosen[0].key}, and another. Leave out --depth-unit.")
    return chosen


def _check_readable(camera: CameraInfo) -> None:
    if camera.problem:
        raise SourceError(f"{camera.problem}. To build without {camera.key}, name the others in --cameras, or none.")


def _default_cameras(description: Description) -> list[CameraInfo]:
    cameras = [camera for camera in description.cameras if camera.is_colour]
    for camera in cameras:
        _check_readable(camera)
    for camera in cameras:
        if camera.is_undeclared and camera.has_files:
            problem = f"The camera {camera.key} has pictures, and the dataset's metadata does not declare it"
            choices = ", ".join(choice.name for choice in cameras)
            raise SourceError(f"{problem}. Say which are meant with --cameras: {choices}.")
    with_files = [camera for camera in cameras if camera.has_files]
    if cameras and not with_files:
        problem = f"None of the declared cameras has a file: {', '.join(camera.key for camera in cameras)}"
        raise SourceError(f"{problem}. Download the videos, or pass --cameras none for the numbers alone.")
    return with_files


def _find_camera(name: str, description: Description, allow_missing: bool, prefer_wide: bool) -> CameraInfo:
    """Find a camera by its key, or else by a name. `prefer_wide` decides between colour and depth of one name."""
    matches = [camera for camera in description.cameras if camera.key == name]
    if not matches:
        matches = [camera for camera in description.cameras if is_called(camera, name)]
    if not matches:
        known_names = [camera.name for camera in description.cameras]
        raise ConfigError(f"The dataset has no camera {name!r}. {suggest(name, known_names)}")
    preferred = [camera for camera in matches if camera.is_wide == prefer_wide]
    matches = preferred or matches
    if len(matches) > 1:
        raise ConfigError(f"{name!r} could be {' or '.join(camera.key for camera in matches)}. Give the whole key.")
    camera = matches[0]
    _check_readable(camera)
    if not camera.has_files and not allow_missing:
        raise SourceError(f"The camera {camera.key} is declared but has no files. Download them or leave it out.")
    return camera
