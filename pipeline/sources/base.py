"""The `Source` interface and its records. All knowledge of a dataset format stays behind this interface.

A build uses a source in this order:

1. The driver (the main process) calls `describe` to learn the cameras and columns, and `episodes` to list episodes.
2. Workers call `read` to get each episode's numbers and text. It also says where the episode's pictures are.
3. Workers call `frames` to decode those pictures while they write shards.

A *column* has numbers or text for each step of an episode. A *camera* has a picture for each step.
"""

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

# Matches the name of a split that is not for training, such as "val", "test_unseen" or "dev".
HELD_OUT_NAME = re.compile("(val(id(ation)?)?|test(ing|s)?|eval(uation)?|dev)(?![a-z])", re.IGNORECASE)
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi")
NUMERIC_KINDS = "biuf"  # NumPy's `dtype.kind` for booleans, signed and unsigned integers, and floats
EPISODES_PER_BLOCK = 64  # sets `Episode.block` in formats that have no grouping of their own

MAX_EPISODES = 10_000_000
MAX_STEPS = 1_000_000  # in one HDF5 or Zarr episode
MAX_CHUNK_BYTES = 1 << 30  # in one chunk of an HDF5 or Zarr array

# A track is a value that a store keeps for each step. These four are built in, and `--extra` adds others.
TRACKS = ("state", "action", "reward", "instruction")
# The column of the end effector's measured poses: 4x4 matrices, as (steps, 16). The parentheses keep this name apart
# from those of a recording's own columns.
POSE_COLUMN = "(measured poses)"

# One camera's picture at one step: a PyAV frame in any pixel format, or a uint8 RGB array of shape (H, W, 3).
# A camera with `CameraInfo.is_wide` gives an (H, W) array in its own dtype and unit instead.
Picture: TypeAlias = "VideoFrame | Array"


class BadEpisode(SourceError):
    """An episode's data is wrong, and would be wrong on every attempt.

    Never raise it for a failing disk or server. Those errors are retried, whereas a bad episode may be skipped.

    Attributes:
        reason: A short fixed phrase, such as "missing frames". It is stored in the manifest if the episode is skipped.
        detail: The file, and what was found in it.
        extent: How large the fault is, such as the number of missing frames. Messages list the largest first.
    """

    def __init__(self, reason: str, detail: str, extent: float = 0.0) -> None:
        super().__init__(reason, detail, extent)
        self.reason = reason
        self.detail = detail
        self.extent = extent

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


@dataclass(frozen=True)
class SourceOptions:
    """The build flags that tell a source what its files do not. A source gets them if it has a `configure` method.

    Attributes:
        fps: Steps per second, from `--fps`.
        spare_frames: "start" or "end": where an episode's surplus frames are, if it has more frames than steps.
        absent_chunks: "zeros" if the parts of a Zarr or HDF5 array that were never written stand for zeros. With None
            they make an episode bad.
    """

    fps: float | None = None
    spare_frames: str | None = None
    absent_chunks: str | None = None

    @classmethod
    def of(cls, recipe: object) -> "SourceOptions":
        """Copy the options from a build's settings.

        Args:
            recipe: Any object that has attributes named like this class's fields.
        """
        return cls(**{option.name: getattr(recipe, option.name) for option in fields(cls)})


@dataclass(frozen=True)
class Column:
    """What a dataset declares about one column.

    Attributes:
        is_text: Whether each step has a text. Otherwise each step has a vector of numbers.
        names: The names of the vector's dimensions, as far as the dataset gives them.
        width: The declared number of values in a step, or None if there is none.
        exempt: The indices of an action's dimensions that are never normalized, such as a gripper's.
    """

    is_text: bool
    names: tuple[str, ...] = ()
    width: int | None = None
    exempt: tuple[int, ...] = ()


@dataclass(frozen=True)
class CameraInfo:
    """Anything in a dataset that is shaped like a picture: a colour camera, a depth map, a mask and so on.

    Attributes:
        key: The dataset's own name for it, such as "observation.images.wrist".
        name: The key without the format's prefix, such as "wrist".
        has_files: False if the metadata declares it, but the dataset has none of its pictures.
        is_depth: Whether its name or the metadata says that it holds depth.
        size: The declared (height, width). It is empty, or has None for a side, where that is not declared.
        problem: Why its pictures cannot be read. Empty if they can.
        doubt: Why it is probably not a colour camera, as a phrase to follow its name, such as "holds a mask". A build
            leaves such a camera out unless it is asked for. Empty for a colour camera.
        is_wide: Whether it has one channel of more than 8 bits. It can then be stored as depth, but not as colour.
        depth_unit: The metres that a value of 1 stands for, if the dataset says.
        is_undeclared: Whether it has pictures although the metadata does not list it.
        is_bgr: Whether its channels are blue, green, red. None if nothing tells their order.
        is_upside_down: Whether its bottom row is stored first.
    """

    key: str
    name: str
    has_files: bool = True
    is_depth: bool = False
    size: tuple[int | None, ...] = ()
    problem: str = ""
    doubt: str = ""
    is_wide: bool = False
    depth_unit: float | None = None
    is_undeclared: bool = False
    is_bgr: bool | None = False
    is_upside_down: bool = False

    @property
    def is_colour(self) -> bool:
        """Whether it is an ordinary camera, which a build takes by default."""
        return not (self.is_depth or self.is_wide or self.doubt)


@dataclass(frozen=True)
class Description:
    """Everything that a dataset holds. The source only describes; the build chooses what to take.

    Attributes:
        format: The format's name, such as "lerobot v3.0".
        fps: Steps per second, or None if the dataset does not say.
        cameras: Everything that is shaped like a picture.
        columns: Everything that `Source.read` can return, by name.
        action: The columns that are joined into the action, unless the build names others.
        state: The columns that are joined into the state, unless the build names others.
        instruction: The default column for the instruction, if there is one.
        reward: The default column for the reward, if there is one.
        name: The dataset's own name, which helps to choose a preset (a set of conversions for a known dataset).
        taken: For data that an earlier build wrote, the records of how that build's preset converted the columns.
        needs_preset: Whether the columns follow no convention, so that a preset or `--action` must say what they mean.
        instructions: What `--instruction` can name besides the text columns. Each name maps to the column to ask
            `Source.read` for, which then comes as text.
        others: Everything that is neither a camera nor a column. Each name maps to a phrase that says why not.
        robot_type: The kind of robot, if the dataset says.
        preset: For a version that roboshard built, the name of the preset that made its columns.
        has_poses: Whether `Source.read` can return the end effector's measured poses, as the column `POSE_COLUMN`.
    """

    format: str
    fps: float | None
    cameras: tuple[CameraInfo, ...]
    columns: dict[str, Column]
    action: tuple[str, ...]
    state: tuple[str, ...]
    instruction: str | None
    reward: str | None
    name: str = ""
    taken: tuple[dict[str, Any], ...] = ()
    needs_preset: bool = False
    instructions: dict[str, str] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)
    robot_type: str = ""
    preset: str | None = None
    has_poses: bool = False


@dataclass(frozen=True, slots=True)
class Episode:
    """One entry in a dataset's list of episodes. It holds none of the episode's data.

    Attributes:
        number: The number by which flags and messages refer to the episode.
        uid: An identifier that is unique in the dataset and has no dot. It decides a random split, so it should stay
            the same when the dataset grows.
        block: The group that the episode belongs to. A shard never holds episodes of two blocks.
        place: Whatever the source needs in `Source.read` to find the episode and the chosen cameras again, such as a
            file and a range of rows. It must be picklable. The build passes it back without looking inside.
        split: "train" or "val" if the dataset assigns one, or None to let the build decide.
        file: The path of the file with the episode's numbers, if reading one episode from it costs as much as reading
            all of them. The build then gives that file's episodes to the same worker. Otherwise empty.
    """

    number: int
    uid: str
    block: int
    place: Any
    split: Split | None = None
    file: str = ""


@dataclass(frozen=True)
class Steps:
    """One episode's numbers and text, and references to its pictures.

    Attributes:
        length: The number of steps.
        columns: The requested columns, by name. Numbers have the shape (length, width). Text is an object array of
            str with the shape (length,).
        footage: One picture reference for each camera that was given to `Source.episodes`, in that order, or None
            where the episode lacks the camera. A reference is the source's own record of where the pictures are, and
            `Source.frames` gets it back. It must be picklable and convertible to JSON. It must also change whenever
            the pictures do, for example by holding their file's `FileInfo`, because its JSON is hashed into the key
            by which a rerun skips a finished shard.
        files: The files that the columns come from. There must be at least one, since messages name the first.
        absent: For each camera whose file is missing, the error to raise unless the build allows missing videos.
        warnings: A message for each kind of warning. A build shows one message of each kind.
        first_frame: The number of the first step. The `start` and `stop` of `Source.frames` use the same numbering.
        extents: For some kinds of warning, how large the fault is. A build shows the largest.
        listed_tasks: The tasks that the episode's own metadata lists. The default instruction must agree with them.
        ends_without_action: Whether the format allows the last step's action to be a meaningless filler.
        other_cameras: Colour cameras that this episode has and the dataset's `Description` does not list.
        is_skimmed: Whether the pictures were skipped, and with them a checksum that only `Source.frames` will check.
    """

    length: int
    columns: dict[str, Array]
    footage: tuple[Any, ...]
    files: tuple[FileInfo, ...]
    absent: dict[str, BadEpisode]
    warnings: dict[str, str]
    first_frame: int = 0
    extents: dict[str, float] = field(default_factory=dict)
    listed_tasks: tuple[str, ...] = ()
    ends_without_action: bool = False
    other_cameras: tuple[str, ...] = ()
    is_skimmed: bool = False


class Source(Protocol):
    """A reader of one dataset.

    `describe` and `episodes` run in the driver. The other methods run in workers, on a pickled copy that travels with
    every task and so should be small.

    A source may have two more methods. `configure(options)` receives the `SourceOptions` before any other call.
    `oddities()` yields (kind, message) pairs, which `roboshard doctor` prints as notes.

    Attributes:
        storage: Where the dataset's files are.
    """

    storage: Storage

    def describe(self) -> Description:
        """Return the dataset's cameras, columns and defaults."""

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        """List the episodes.

        Args:
            cameras: The keys of the cameras that the build takes. `read` refers to their pictures in this order.

        Returns:
            All episodes, in ascending order of number.
        """

    def read(self, episode: Episode, columns: Sequence[str]) -> Steps:
        """Read and check an episode's numbers and text, and find its pictures.

        Args:
            episode: One of those that `episodes` returned.
            columns: The names of the columns to read.

        Returns:
            The columns' values, and a reference to each camera's pictures.

        Raises:
            BadEpisode: If the episode's data is wrong.
        """

    def frames(
        self, picture_refs: Any, start: int, stop: int, threads: int
    ) -> Generator[Sequence["Picture | None"], None, None]:
        """Decode some of an episode's pictures.

        Args:
            picture_refs: A tuple of the picture references that `read` returned in `Steps.footage`: all of them, or
                those of some cameras only.
            start: The first step to decode, in the numbering of `Steps.first_frame`.
            stop: The step after the last one to decode.
            threads: How many threads a video decoder may use.

        Yields:
            For each step, one picture for each entry of `picture_refs`, or None where that entry is None.

        Raises:
            BadEpisode: If a picture is missing or damaged.
        """

    def close(self) -> None:
        """Release open files and cached rows. The source can still be used afterwards."""


class Skimmable(ABC):
    """The base class of a source that stores an episode's numbers between its pictures, under one checksum.

    To *skim* such an episode is to fetch its numbers and skip its pictures, which saves downloading them twice.
    """

    @abstractmethod
    def skim(self, episode: Episode, columns: Sequence[str]) -> Steps | None:
        """Read an episode as `Source.read` does, but without fetching its pictures or checking the checksum.

        Args:
            episode: One of those that `Source.episodes` returned.
            columns: The names of the columns to read.

        Returns:
            What `read` returns for a good episode, with `is_skimmed` set. None if the episode must be read whole.

        Raises:
            BadEpisode: If the episode looks wrong. Only `read` can say for sure.
        """


def zip_cameras(
    streams: Iterable[Generator[Picture, None, None] | None], steps: int
) -> Generator[Sequence["Picture | None"], None, None]:
    """Combine one stream of pictures per camera into what `Source.frames` yields, and close the streams afterwards.

    Args:
        streams: Each camera's pictures, or None for an absent camera.
        steps: How many pictures each stream has.

    Yields:
        For each step, every camera's picture, with None for an absent camera.
    """
    with contextlib.ExitStack() as stack:
        cameras: list[Iterable[Picture | None]] = []
        for stream in streams:
            if stream is None:
                cameras.append(repeat(None, steps))
            else:
                cameras.append(stack.enter_context(contextlib.closing(stream)))
        if cameras:
            # strict=True also runs every stream to its end, which is where a decoder reports late errors.
            yield from zip(*cameras, strict=True)
        else:
            yield from repeat((), steps)


def join_texts(values: Array) -> Array:
    """Turn (steps, n) of str or UTF-8 bytes into (steps,) of str, joining each step's texts with newlines."""
    joined = []
    for row in values.tolist():
        texts = [text.decode(errors="replace") if isinstance(text, bytes) else text for text in row]
        joined.append("\n".join(texts))
    return np.array(joined, object)


def size_of(picture: Picture) -> Size:
    """The (height, width) of an array or a PyAV frame."""
    return picture.shape[:2] if isinstance(picture, np.ndarray) else (picture.height, picture.width)
