"""Storage in a folder."""

import contextlib
import fcntl
import io
import os
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

from roboshard.atomic import flush, move_into_place
from roboshard.disk import writing_to
from roboshard.errors import NotFoundError
from roboshard.machine import machine_id
from roboshard.store.storage.base import Draft, FileInfo, Storage, changed, is_hidden
from roboshard.store.storage.swapping import swap_file

_DRAFTS = "work/drafts"
_WRITEBACK = 16 << 20
_MINUTE = 60
_DAY = 24 * 3600


class _DraftFile(io.FileIO):
    """Starts the disk on each part as it is written, so that the closing fsync has little left to wait for.

    The same advice frees the parts that are done. Their pages are quicker to fill again than new ones, and a build
    does not push a trainer's data out of the page cache.
    """

    _started = 0

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        end = self.tell()
        if end - self._started >= _WRITEBACK and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fileno(), 0, end, os.POSIX_FADV_DONTNEED)
            self._started = end
        return count


def _info(path: str, status: os.stat_result) -> FileInfo:
    return FileInfo(path, status.st_size, str(status.st_mtime_ns))


class _UnchangedFile(io.FileIO):
    """Looks after each read whether the file was written to, as when another is copied over it."""

    def __init__(self, name: str, expected: FileInfo) -> None:
        super().__init__(name)
        self._expected = expected

    def _check(self) -> None:
        if _info(self._expected.path, os.fstat(self.fileno())) != self._expected:
            raise changed(str(self.name))

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._check()
        return data

    def readinto(self, buffer: Any, /) -> int:
        count = super().readinto(buffer)
        self._check()
        return count


class LocalStorage(Storage):
    is_local = True

    def __init__(self, root: str) -> None:
        self.location = os.path.abspath(os.path.expanduser(root))

    def stat(self, path: str) -> FileInfo | None:
        try:
            status = os.stat(self.url(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return _info(path, status) if stat.S_ISREG(status.st_mode) else None

    def list(self, folder: str = "") -> Iterator[FileInfo]:
        return self._walk(folder, frozenset())

    def _walk(self, folder: str, above: frozenset[str]) -> Iterator[FileInfo]:
        # Links are followed, since hub caches are made of them; `above` stops one that loops.
        real = os.path.realpath(self.url(folder))
        if real in above or not os.path.isdir(real):
            return
        with os.scandir(real) as scan:
            entries = [entry for entry in scan if not is_hidden(entry.name)]
        for entry in entries:
            path = f"{folder}/{entry.name}" if folder else entry.name
            if entry.is_dir():
                yield from self._walk(path, above | {real})
            elif entry.is_file():
                with contextlib.suppress(FileNotFoundError):  # deleted meanwhile
                    yield _info(path, entry.stat())

    def modified(self, path: str) -> float | None:
        file = self.stat(path)
        return int(file.stamp) / 1e9 if file else None

    def open(self, file: FileInfo) -> io.FileIO:
        with self._finding(file.path):
            return _UnchangedFile(self.url(file.path), file)

    @contextlib.contextmanager
    def _finding(self, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise NotFoundError(f"{self.url(path)} does not exist.") from None

    def read(self, path: str, limit: int) -> bytes:
        with self._finding(path), io.FileIO(self.url(path)) as stream:
            if os.fstat(stream.fileno()).st_size > limit:
                raise self._too_large(path, limit)
            return stream.readall()

    def swap(self, path: str, expected: Callable[[bytes | None], bool], data: bytes) -> bool:
        target = Path(self.url(path))
        with writing_to(self.location):
            swapped = swap_file(target, expected, data)
            flush(target.parent)
        return swapped

    @contextlib.contextmanager
    def draft(self) -> Iterator[Draft]:
        with writing_to(self.location), self._draft() as draft:
            yield draft

    @contextlib.contextmanager
    def _draft(self) -> Iterator[Draft]:
        os.makedirs(self.url(_DRAFTS), exist_ok=True)
        while True:
            name = Path(self.url(_DRAFTS), f"{machine_id()}.{secrets.token_hex(16)}")
            raw = _DraftFile(name, "xb")
            with contextlib.suppress(OSError):  # a file system without locks is never swept either
                fcntl.flock(raw, fcntl.LOCK_EX)
            if os.fstat(raw.fileno()).st_nlink:  # not swept between its creation and its lock
                break
            raw.close()
        try:
            with io.BufferedWriter(raw, 1 << 20) as file:
                yield Draft(file, partial(self._commit, raw, name))
        finally:
            name.unlink(missing_ok=True)

    def _commit(self, file: io.FileIO, name: Path, path: str) -> None:
        target = Path(self.url(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        os.fsync(file.fileno())
        move_into_place(name, target)

    def sweep(self, alone: Callable[[], bool] | None = None) -> None:
        """A live writer holds a lock on its draft, but on NFS and Lustre only its own machine may see that lock."""
        drafts = list(Path(self.url(_DRAFTS)).glob("*"))
        foreign = {name for name in drafts if not name.name.startswith(machine_id())}
        # Asked after the listing: whoever began a large file held a lease by then. A small one takes moments.
        longest_pause = _MINUTE if foreign and alone and alone() else _DAY
        for name in drafts:
            with contextlib.suppress(OSError):
                if name in foreign and time.time() - name.stat().st_mtime < longest_pause:
                    continue
                with open(name, "r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    name.unlink()

    @contextlib.contextmanager
    def scratch(self) -> Iterator[IO[bytes]]:
        # On the store's own disk, since /tmp is often small, or memory.
        with writing_to(self.location), tempfile.TemporaryFile(dir=self._nearest_folder()) as file:
            yield file

    def delete(self, path: str) -> None:
        with writing_to(self.location):
            Path(self.url(path)).unlink(missing_ok=True)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._nearest_folder()).free

    def is_mounted(self) -> bool:
        return os.path.isdir(self.location)

    def is_at(self, location: str) -> bool:
        return os.path.realpath(location) == os.path.realpath(self.location)

    def last_change(self, paths: Sequence[str]) -> float:
        """By ctime, and with the folder's own, since mv and rsync keep a file's mtime."""
        return max(os.stat(path).st_ctime for path in (self.location, *map(self.url, paths)))

    @contextlib.contextmanager
    def on_disk(self, file: FileInfo) -> Iterator[str]:
        with self.open(file) as stream:
            stream.read(0)  # fails if the file has changed
        yield self.url(file.path)

    def _nearest_folder(self) -> Path:
        root = Path(self.location)
        return next(folder for folder in (root, *root.parents) if folder.exists())
