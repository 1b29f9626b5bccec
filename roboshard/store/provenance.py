"""The record of where, when and from what a version was first built.

It is stored as provenance/ID.json, apart from the manifest. So paths, dates and library versions do not affect the
version's id, and the same data gets the same id anywhere.
"""

from dataclasses import dataclass, field
from typing import Any

FORMAT = 1


@dataclass(frozen=True)
class OriginSpan:
    """A run of a version's episodes that came from one source.

    Attributes:
        source: The source's folder or URL.
        start: The first episode's number in the version.
        stop: One more than the last episode's number in the version.
        offset: An episode's number in the version, minus its number in the source.
    """

    source: str
    start: int
    stop: int
    offset: int


@dataclass(frozen=True)
class Provenance:
    """How a version was first built. Every field has a default, for a record that is lost or is older than the field.

    Attributes:
        format: The version of this record's layout.
        created: The time of the build, in ISO 8601.
        host: The machine that ran it.
        libraries: The versions of roboshard and of the main libraries that it used, by name.
        source: The source's location, or STORE@ID if the source was a version. Empty if there were several.
        stats_from: STORE@ID of the version whose normalization statistics were reused, if any.
        preset: The name of the dataset preset that was applied, if any.
        skipped: What was wrong with each skipped episode, by its number.
        unused_cameras: The source's cameras that the build left out.
        has_recorded_size: For a version that was built from another: whether neither of them resized the images.
        origins: Which recording each episode came from, traced through appends and earlier versions.
        robot_types: The robot types that those recordings name.
        flags: The flags that the build was given, except for its edits, which the manifest has.
        like: The flags that would build such a version straight from a recording, which `--like` uses.
        default_cameras: Whether a build that named no camera gave this version. Only `build --config` sets it.
        fingerprints: The fingerprints of the sources that gave this version. Only `build --config` sets them.
    """

    format: int = FORMAT
    created: str = ""
    host: str = ""
    libraries: dict[str, str] = field(default_factory=dict)
    source: str = ""
    stats_from: str | None = None
    preset: str | None = None
    skipped: dict[str, str] = field(default_factory=dict)
    unused_cameras: list[str] = field(default_factory=list)
    has_recorded_size: bool = False
    origins: list[OriginSpan] = field(default_factory=list)
    robot_types: list[str] = field(default_factory=list)
    flags: dict[str, Any] = field(default_factory=dict)
    like: dict[str, Any] = field(default_factory=dict)
    default_cameras: bool | None = None
    fingerprints: list[str] = field(default_factory=list)
