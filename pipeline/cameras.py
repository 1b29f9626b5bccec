"""Which of a source's cameras a build takes, as colour or as depth, and what they are called in a store."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from roboshard.errors import ConfigError, SourceError, suggest
from roboshard.pipeline.recipe import Names, Recipe
from roboshard.pipeline.sources import CameraInfo, Description

MAX_CAMERA_NAME = 40  # with the key, it must fit a tar header's 100 characters


def _plain_name(camera: CameraInfo) -> str:
    return re.sub(r"[^a-z0-9_]", "_", camera.name.lower())


def _hashed_name(camera: CameraInfo) -> str:
    stem = "_".join(re.findall(r"[a-z0-9]+", camera.name.lower()))[-(MAX_CAMERA_NAME - 9) :].lstrip("_")
    return f"{stem or 'camera'}_{hashlib.sha256(ascii(camera.key).encode()).hexdigest()[:8]}"


def is_called(camera: CameraInfo, name: str) -> bool:
    return name in (camera.key, camera.name, _plain_name(camera), _hashed_name(camera))


def renamed(source: Description, renames: Mapping[str, str]) -> Description:
    """With the new names of --rename-camera. A camera keeps its key, by which the source knows it."""
    cameras = tuple(
        replace(camera, name=next((new for old, new in renames.items() if is_called(camera, old)), camera.name))
        for camera in source.cameras
    )
    for before, camera in zip(source.cameras, cameras, strict=True):
        namesakes = [other.key for other in cameras if (other.name, other.is_wide) == (camera.name, camera.is_wide)]
        if camera.name != before.name and len(namesakes) > 1:
            raise ConfigError(f"--rename-camera would give {' and '.join(namesakes)} one name, {camera.name!r}.")
    return replace(source, cameras=cameras)


def short_names(chosen: Sequence[CameraInfo], source: Description) -> dict[str, str]:
    """Each camera's key, by its name in a store. A name that is too long, empty or another's gets a hash of its key."""
    among_chosen = Counter(map(_plain_name, chosen))
    among_all = Counter(map(_plain_name, source.cameras))
    names = {}
    for camera in chosen:
        name = _plain_name(camera)
        # Letters that became underscores are all that tells some cameras apart, whichever of them are built.
        namesakes = among_chosen[name] if camera.name.isascii() else among_all[name]
        is_fit = namesakes == 1 and name.strip("_") and len(name) <= MAX_CAMERA_NAME
        names[name if is_fit else _hashed_name(camera)] = camera.key
    if len(names) < len(chosen):
        raise ConfigError(f"A camera is named twice in {', '.join(camera.key for camera in chosen)}.")
    return names


def colour_cameras(wanted: Names | None, source: Description, allow_missing: bool) -> list[CameraInfo]:
    """Those that are named, or else every one that has colour pictures."""
    if wanted is None:
        return _usable(source)
    chosen = [_find(name, source, allow_missing, is_wide=False) for name in wanted]
    for camera in chosen:
        if camera.is_wide:
            found = f"The camera {camera.key} {camera.doubt or 'holds depth'}, which cannot be stored as RGB"
            raise ConfigError(f"{found}. Leave it out, or name it in --depth.")
    return chosen


def depth_cameras(recipe: Recipe, source: Description) -> list[CameraInfo]:
    chosen = [_find(name, source, recipe.allow_missing_video, is_wide=True) for name in recipe.depth]
    for camera in chosen:
        if not camera.is_wide:
            raise ConfigError(f"--depth needs one channel of more than 8 bits, and {camera.key} has not that.")
        if not (camera.depth_unit or recipe.depth_unit):
            raise ConfigError(f"Nothing says in which unit {camera.key} is. Pass --depth-unit m, cm or mm.")
    stated = [camera.depth_unit for camera in chosen]
    if recipe.depth_unit and None not in stated and recipe.depth_unit not in stated:
        raise ConfigError(f"The dataset gives its own unit for {chosen[0].key}, and another. Leave out --depth-unit.")
    return chosen


def _check_readable(camera: CameraInfo) -> None:
    if camera.problem:
        raise SourceError(f"{camera.problem}. To build without {camera.key}, name the others in --cameras, or none.")


def _usable(source: Description) -> list[CameraInfo]:
    colour = [camera for camera in source.cameras if camera.is_colour]
    for camera in colour:
        _check_readable(camera)
    for camera in colour:
        if camera.is_undeclared and camera.has_files:
            found = f"The camera {camera.key} has pictures, and the dataset's metadata does not declare it"
            raise SourceError(f"{found}. Say which are meant with --cameras: {', '.join(c.name for c in colour)}.")
    if colour and not any(camera.has_files for camera in colour):
        found = f"None of the declared cameras has a file: {', '.join(camera.key for camera in colour)}"
        raise SourceError(f"{found}. Download the videos, or pass --cameras none for the numbers alone.")
    return [camera for camera in colour if camera.has_files]


def _find(name: str, source: Description, allow_missing: bool, is_wide: bool) -> CameraInfo:
    matches = [camera for camera in source.cameras if name == camera.key]
    matches = matches or [camera for camera in source.cameras if is_called(camera, name)]
    matches = [camera for camera in matches if camera.is_wide == is_wide] or matches
    if not matches:
        raise ConfigError(f"The dataset has no camera {name!r}. {suggest(name, (c.name for c in source.cameras))}")
    if len(matches) > 1:
        raise ConfigError(f"{name!r} could be {' or '.join(camera.key for camera in matches)}. Give the whole key.")
    _check_readable(matches[0])
    if not matches[0].has_files and not allow_missing:
        raise SourceError(f"The camera {matches[0].key} is declared but has no files. Download them or leave it out.")
    return matches[0]
