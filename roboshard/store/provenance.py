"""Where and when a version was first built. It is kept beside the manifest, and is no part of the id."""

from dataclasses import dataclass, field
from typing import Any

FORMAT = 1


@dataclass(frozen=True)
class Span:
    """Episodes start .. stop - 1 of a version, which are from one source."""

    source: str
    start: int
    stop: int
    offset: int  # an episode's number here, less that in the source


@dataclass(frozen=True)
class Provenance:
    """Every field has a default, for a record that is lost or older than the field."""

    format: int = FORMAT
    created: str = ""  # ISO 8601
    host: str = ""
    libraries: dict[str, str] = field(default_factory=dict)  # their versions
    source: str = ""  # its location, or STORE@ID; empty if there were several
    stats_from: str | None = None
    preset: str | None = None
    skipped: dict[str, str] = field(default_factory=dict)  # what was wrong, by episode number
    unused_cameras: list[str] = field(default_factory=list)
    has_recorded_size: bool = False  # for one that was built from a version: whether neither resized its pictures
    origins: list[Span] = field(default_factory=list)  # the recordings, also through appends and other versions
    robot_types: list[str] = field(default_factory=list)  # as those name them
    flags: dict[str, Any] = field(default_factory=dict)  # that its build was given, but for the edits
    like: dict[str, Any] = field(default_factory=dict)  # that would make such a version straight from a recording
    # These two are known only after `build --config`.
    default_cameras: bool | None = None  # whether a build that named no camera gave this version
    fingerprints: list[str] = field(default_factory=list)  # of the sources that gave it
