"""The interface behind which all knowledge of a dataset format stays."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field, fields
from itertools import repeat
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from roboshard.errors import SourceError
from roboshard.format.manifest import Split
from roboshard.format.npy import Array
from roboshard.store.storage import FileInfo, Storage
from roboshard.transforms.geometry import Size

if TYPE_CHECKING:
    from av import VideoFrame

HELD_OUT = re.compile("(val(id(ation)?)?|test(ing|s)?|eval(uation)?|dev)(?![a-z])", re.IGNORECASE)  # a split's name
VIDEO_FILES = (".mp4", ".mov", ".mkv", ".webm", ".avi")
BLOCK = 64  # episode numbers in a block, for a format that has no grouping of its own

MAX_EPISODES = 10_000_000
MAX_STEPS = 1_000_000  # in an episode of arrays
MAX_CHUNK_BYTES = 1 << 30  # of such an array

# A decoded frame in any pixel format, or uint8 RGB (H, W, 3). From a camera that is wide, (H, W) in its own unit.
Picture: TypeAlias = "VideoFrame | Array"


class BadEpisode(SourceError):
    """An episode's data is wrong, and would be on every attempt. Never raised for a failing disk or server."""

    def __init__(self, reason: str, detail: str, extent: float = 0.0) -> None:
        super().__init__(reason, detail, extent)
        self.reason = reason  # a fixed phrase, which goes into the manifest
        self.detail = detail  # the file and what was found in it
        self.extent = extent  # how bad, among those with the same reason, so that a message can quote the worst

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


@dataclass(frozen=True)
class SourceOptions:
    """The build's flags that tell a source what its files do not. It gets them through `configure`, if it has that."""

    fps: float | None = None
    spare_frames: str | None = None  # "start" or "end"
    absent_chunks: str | None = None  # "zeros"

    @classmethod
    def of(cls, recipe: object) -> "SourceOptions":
        return cls(**{entry.name: getattr(recipe, entry.name) for entry in fields(cls)})


@dataclass(frozen=True)
class Column:
    is_text: bool
    names: tuple[str, ...] = ()  # of a vector's dimensions, as far as the source gives them
    width: int | None = None  # as declared
    exempt: tuple[int, ...] = ()  # dimensions of an action that are never normalized


@dataclass(frozen=True)
class CameraInfo:
    """Anything that is shaped like a picture."""

    key: str
    name: str  # the key without the format's prefix
    has_files: bool = True
    is_depth: bool = False  # by its name or by the metadata
    size: tuple[int | None, ...] = ()  # as declared
    problem: str = ""  # why its pictures cannot be read, if they cannot
    doubt: str = ""  # why it is not taken for colour unless it is asked for
    is_wide: bool = False  # one channel of more than 8 bits, which can be depth and cannot be colour
    depth_unit: float | None = None  # the metres in a value of 1, where the source says
    is_undeclared: bool = False  # it has pictures, and the metadata does not list it
    is_bgr: bool | None = False  # None where nothing tells
    is_upside_down: bool = False  # its last row comes first

    @property
    def is_colour(self) -> bool:
        return not (self.is_depth or self.is_wide or self.doubt)


@dataclass(frozen=True)
class Description:
    format: str
    fps: float | None
    cameras: tuple[CameraInfo, ...]
    columns: dict[str, Column]
    action: tuple[str, ...]  # the columns to take when the recipe names none
    state: tuple[str, ...]
    instruction: str | None
    reward: str | None
    name: str = ""
    taken: tuple[dict[str, Any], ...] = ()  # what a preset did to its columns, in a copy of an earlier version
    needs_preset: bool = False  # its columns follow no convention, so a preset or --action must say what they mean
    # Beside the text columns, what --instruction can name, each with the column that `read` then gives as text.
    instructions: dict[str, str] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)  # all that is neither a camera nor a column, and why not
    robot_type: str = ""
    preset: str | None = None  # in a version, the one that its columns were made by
    has_poses: bool = False  # whether `read` gives measured poses of the end effector, as POSE_COLUMN


@dataclass(frozen=True, slots=True)
class Episode:
    number: int
    uid: str  # without a dot
    block: int  # shards never span blocks
    place: Any  # the source's own note of where the episode is
    split: Split | None = None  # where the source assigns one
    file: str = ""  # with its numbers, if reading them costs as much as reading those of all the file's episodes


@dataclass(frozen=True)
class Steps:
    length: int
    columns: dict[str, Array]  # numbers are (length, width); text is (length,) of str
    footage: tuple[Any, ...]  # where each camera's pictures are, file included; as JSON it is part of a receipt's key
    files: tuple[FileInfo, ...]  # that the columns come from
    absent: dict[str, BadEpisode]  # cameras whose file is missing
    warnings: dict[str, str]  # by kind; a build shows one of each kind
    first_frame: int = 0  # the number of the first step, from which `frames` counts too
    extents: dict[str, float] = field(default_factory=dict)  # of some warnings, as of a BadEpisode
    listed_tasks: tuple[str, ...] = ()  # in the episode's own record, which the default instruction must agree with
    ends_without_action: bool = False  # the format lets the last step's action be a filler
    other_cameras: tuple[str, ...] = ()  # that this episode has, and the description does not
    is_skimmed: bool = False  # its pictures were skipped, and with them a checksum that only `frames` will check


class Source(Protocol):
    """`describe` and `episodes` run in the driver. A pickled copy, which should be small, does the rest."""

    storage: Storage

    def describe(self) -> Description: ...

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        """All episodes, by number."""

    def read(self, episode: Episode, columns: Sequence[str]) -> Steps:
        """An episode's numbers and text, checked. Raises BadEpisode."""

    def frames(
        self, footage: Any, start: int, stop: int, threads: int
    ) -> Generator[Sequence["Picture | None"], None, None]:
        """For steps start .. stop - 1, each camera's picture, or None for an absent camera. Raises BadEpisode."""

    def close(self) -> None:
        """Let go of open files and cached rows. The source can still be used."""


class Skimmable(ABC):
    """The base of a source whose numbers lie between its pictures, under one checksum."""

    @abstractmethod
    def skim(self, episode: Episode, columns: Sequence[str]) -> Steps | None:
        """What `read` gives for a good episode, fetching less. None if the episode must be read whole."""


def side_by_side(
    streams: Iterable[Generator[Picture, None, None] | None], steps: int
) -> Generator[Sequence["Picture | None"], None, None]:
    """For `Source.frames`: a step at a time, from each camera's pictures or from None for an absent camera."""
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(contextlib.closing(own)) if own else repeat(None, steps) for own in streams]
        # Strictness also runs every stream to its end, where a decoder reports late errors.
        yield from zip(*opened, strict=True) if opened else repeat((), steps)


def texts_of(values: Array) -> Array:
    """(steps,) of str, from (steps, n) of str or UTF-8 bytes. A step's texts are joined."""
    rows = (
        [text.decode(errors="replace") if isinstance(text, bytes) else text for text in row] for row in values.tolist()
    )
    return np.array(["\n".join(row) for row in rows], object)


def size_of(picture: Picture) -> Size:
    return picture.shape[:2] if isinstance(picture, np.ndarray) else (picture.height, picture.width)


POSE_COLUMN = "(measured poses)"  # 4x4 matrices. No recording has a column of this name
TRACKS = ("state", "action", "reward", "instruction")
