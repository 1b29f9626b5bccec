"""`Storage`, the file interface that local folders and object stores both implement.

Paths are relative to the storage's root and use forward slashes. Every write is atomic: the bytes go to a temporary
file, called a draft, which appears under its final name only when it is complete.
"""

import contextlib
import hashlib
import io
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO

from roboshard.disk import temporary_file, writing_to
from roboshard.errors import StorageError, StoreError
from roboshard.store.storage.saved_reads import SavedReads

BLOCK_BYTES = 8 << 20  # how much `Storage.blocks` yields at a time


@dataclass(frozen=True, slots=True)
class FileInfo:
    """A file as it was when it was listed.

    Attributes:
        path: Its path, relative to the storage's root.
        size: Its size in bytes.
        stamp: Its ETag or modification time, which changes when the file does. A reader of an object store that checks
            the content's hash instead leaves it empty.
    """

    path: str
    size: int
    stamp: str


def changed(url: str) -> StorageError:
    """Return the error for a file that was modified between its listing and a read."""
    return StorageError(f"{url} changed while it was in use. Run the command again.")


def is_hidden(name: str) -> bool:
    """Whether listings skip this name. They skip dotfiles, except the one by which a Zarr array is recognized."""
    return name.startswith(".") and name != ".zarray"


class Draft:
    """A file that is being written, and hashed on the way. No reader sees any of it before `publish`.

    Args:
        file: The temporary file that receives the bytes.
        commit: Moves or uploads the temporary file to the path that it is given.

    Attributes:
        size: The number of bytes written so far.
    """

    def __init__(self, file: IO[bytes], commit: Callable[[str], None]) -> None:
        self.size = 0
        self._file = file
        self._commit = commit
        self._hash = hashlib.sha256()

    def write(self, data: bytes | memoryview) -> None:
        self._hash.update(data)
        self.size += self._file.write(data)

    @property
    def sha256(self) -> str:
        """The hexadecimal hash of the bytes written so far."""
        return self._hash.hexdigest()

    def publish(self, path: str) -> None:
        """Put the whole file at `path` in one step, replacing what is there."""
        self._file.flush()
        self._commit(path)


class Storage(ABC):
    """The files below one folder or URL. It can be pickled, and works on any machine that sees the same location.

    Attributes:
        location: The absolute path or the URL of the root.
        can_list: Whether `list` works. It does not on a web server.
        is_local: Whether `url` gives paths that this machine can open.
        is_remote: Whether each read costs a network request.
    """

    location: str
    can_list = True
    is_local = False
    is_remote = False

    @abstractmethod
    def stat(self, path: str) -> FileInfo | None:
        """Describe a file, or return None if there is none at `path`."""

    @abstractmethod
    def list(self, folder: str = "") -> Iterator[FileInfo]:
        """Yield every file below `folder` that is not hidden, at any depth and in any order."""

    @abstractmethod
    def modified(self, path: str) -> float | None:
        """Return when a file was last written, in Unix seconds by the storage's own clock, or None if it is absent."""

    @abstractmethod
    def open(self, file: FileInfo) -> io.RawIOBase:
        """Return a seekable reader, whose reads raise StorageError if the file no longer matches `file`."""

    @abstractmethod
    def read(self, path: str, limit: int) -> bytes:
        """Read a whole file.

        Raises:
            NotFoundError: There is no such file.
            StoreError: The file has more than `limit` bytes.
        """

    @abstractmethod
    def draft(self) -> AbstractContextManager[Draft]:
        """Begin a new file. It is discarded at the end of the `with` block unless it has been published."""

    @abstractmethod
    def swap(self, path: str, expected: Callable[[bytes | None], bool], data: bytes) -> bool:
        """Compare and swap a small file. No other swap can come between the comparison and the write.

        Args:
            path: The file to replace.
            expected: Takes the file's current content, or None if it is absent, and says whether to replace it.
            data: The new content.

        Returns:
            Whether the swap took place.
        """

    @abstractmethod
    def delete(self, path: str) -> None:
        """Delete a file, if it exists."""

    @abstractmethod
    def sweep(self, alone: Callable[[], bool] | None = None) -> None:
        """Remove the drafts that dead writers left behind.

        Args:
            alone: Says whether the caller is the only live writer. Without it, other writers are assumed to exist.
        """

    def scratch(self) -> AbstractContextManager[IO[bytes]]:
        """Open a local temporary file that vanishes when it is closed, or when the process dies."""
        return temporary_file()

    def free_bytes(self) -> float:
        """Return how many more bytes the storage can hold."""
        return math.inf

    def saving_reads(self, saved: SavedReads | None) -> AbstractContextManager[None]:
        """Within the `with` block, use `saved` as a cache of the byte ranges that are read. None turns the cache off.

        Only remote storage has such a cache.
        """
        return contextlib.nullcontext()

    def is_mounted(self) -> bool:
        """Whether this machine has the storage's folder. Always true for a URL."""
        return True

    def is_at(self, location: str) -> bool:
        """Whether `location` names this storage's root."""
        return location == self.location

    def last_change(self, paths: Sequence[str]) -> float:
        """Return when any of these files last changed, in Unix seconds by the storage's own clock."""
        return max(self.modified(path) or 0 for path in paths)

    @contextlib.contextmanager
    def on_disk(self, file: FileInfo) -> Iterator[str]:
        """Yield a local path that has the file's content, for a library that can open only paths."""
        with writing_to(None), tempfile.NamedTemporaryFile() as copy:
            copy.writelines(self.blocks(file))
            copy.flush()
            yield copy.name

    def write(self, path: str, data: bytes) -> None:
        """Write a whole file atomically, replacing what is there."""
        with self.draft() as draft:
            draft.write(data)
            draft.publish(path)

    def blocks(self, file: FileInfo) -> Iterator[bytes]:
        """Yield a whole file, a few megabytes at a time."""
        with self.open(file) as stream:
            while block := stream.read(BLOCK_BYTES):
                yield block

    def read_unchanged(self, file: FileInfo, limit: int) -> bytes:
        """Like `read`, but also raise StorageError if the file no longer matches `file`."""
        if file.size > limit:
            raise self._too_large(file.path, limit)
        with self.open(file) as stream:
            return stream.read(file.size)

    def url(self, path: str) -> str:
        """Return the absolute path or the full URL of a file."""
        return f"{self.location}/{path}"

    def _too_large(self, path: str, limit: int) -> StoreError:
        return StoreError(f"{self.url(path)} is larger than the limit of {limit:,} bytes.")
