"""What every kind of storage offers. Paths are relative to its root and use forward slashes."""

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


@dataclass(frozen=True, slots=True)
class FileInfo:
    path: str
    size: int
    stamp: str  # ETag or modification time, which changes when the file does; empty where a hash is checked instead


def changed(url: str) -> StorageError:
    return StorageError(f"{url} changed while it was in use. Run the command again.")


def is_hidden(name: str) -> bool:
    """From listings. Zarr's arrays are known by a name with a dot."""
    return name.startswith(".") and name != ".zarray"


class Draft:
    """A file being written, hashed on the way. No reader sees any of it before `publish`."""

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
        return self._hash.hexdigest()

    def publish(self, path: str) -> None:
        """Put the whole file at `path` in one step, replacing what is there."""
        self._file.flush()
        self._commit(path)


class Storage(ABC):
    """Picklable, and valid on any machine that sees the same location."""

    location: str
    can_list = True
    is_local = False  # whether `url` gives paths that this machine can open
    is_remote = False  # whether each read costs a request

    @abstractmethod
    def stat(self, path: str) -> FileInfo | None: ...

    @abstractmethod
    def list(self, folder: str = "") -> Iterator[FileInfo]:
        """Every file below `folder`, at any depth and in any order."""

    @abstractmethod
    def modified(self, path: str) -> float | None:
        """When a file was last written, in seconds by the storage's own clock."""

    @abstractmethod
    def open(self, file: FileInfo) -> io.RawIOBase:
        """A seekable reader, whose reads fail once the file has changed since `file` was taken."""

    @abstractmethod
    def read(self, path: str, limit: int) -> bytes:
        """A whole file of at most `limit` bytes."""

    @abstractmethod
    def draft(self) -> AbstractContextManager[Draft]: ...

    @abstractmethod
    def swap(self, path: str, expected: Callable[[bytes | None], bool], data: bytes) -> bool:
        """Write a small file if what it holds (None if it is absent) is `expected`, with no other swap in between."""

    @abstractmethod
    def delete(self, path: str) -> None: ...

    @abstractmethod
    def sweep(self, alone: Callable[[], bool] | None = None) -> None:
        """Remove the drafts of writers that died. `alone` says whether no other writer is alive, if that is known."""

    def scratch(self) -> AbstractContextManager[IO[bytes]]:
        """A local temporary file that vanishes when closed, or when the process dies."""
        return temporary_file()

    def free_bytes(self) -> float:
        """How much more it can hold."""
        return math.inf

    def saving_reads(self, saved: SavedReads | None) -> AbstractContextManager[None]:
        """While it is open, a remote storage takes ranges from `saved` or adds them to it. None pauses that."""
        return contextlib.nullcontext()

    def is_mounted(self) -> bool:
        """False on a machine that does not have its folder."""
        return True

    def is_at(self, location: str) -> bool:
        return location == self.location

    def last_change(self, paths: Sequence[str]) -> float:
        """When any of these files last changed, in seconds by the storage's own clock."""
        return max(self.modified(path) or 0 for path in paths)

    @contextlib.contextmanager
    def on_disk(self, file: FileInfo) -> Iterator[str]:
        """A path on this machine that has the file as it was listed, for a library that opens only paths."""
        with writing_to(None), tempfile.NamedTemporaryFile() as copy:
            copy.writelines(self.blocks(file))
            copy.flush()
            yield copy.name

    def write(self, path: str, data: bytes) -> None:
        with self.draft() as draft:
            draft.write(data)
            draft.publish(path)

    def blocks(self, file: FileInfo) -> Iterator[bytes]:
        """A whole file, a few megabytes at a time."""
        with self.open(file) as stream:
            while block := stream.read(8 << 20):
                yield block

    def read_unchanged(self, file: FileInfo, limit: int) -> bytes:
        """A whole file of at most `limit` bytes, as it was when `file` was taken."""
        if file.size > limit:
            raise self._too_large(file.path, limit)
        with self.open(file) as stream:
            return stream.read(file.size)

    def _too_large(self, path: str, limit: int) -> StoreError:
        return StoreError(f"{self.url(path)} is larger than the limit of {limit:,} bytes.")

    def url(self, path: str) -> str:
        return f"{self.location}/{path}"
