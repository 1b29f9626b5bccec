"""`Storage` in a folder, which may be on a mount that several machines share.

A new file is first written as a draft in work/drafts/, and then renamed into place. Its writer holds a `flock` on the
draft meanwhile, which lets `sweep` tell the draft of a live writer from that of a dead one.
"""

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

_DRAFTS_FOLDER = "work/drafts"
_WRITE_BUFFER_BYTES = 1 << 20
_WRITEBACK_BYTES = 16 << 20
_MINUTE = 60
_DAY = 24 * 3600


class _DraftFile(io.FileIO):
    """A file that has the kernel write it to disk as it grows, so that the final fsync has little left to wait for.

    POSIX_FADV_DONTNEED starts that writeback, and also frees the pages that are already on disk. Freed pages are
    quicker to fill again than new ones, and a build does not push a trainer's data out of the page cache.
    """

    _advised_until = 0  # the offset up to which writeback has been started

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        end = self.tell()
        if end - self._advised_until >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fileno(), 0, end, os.POSIX_FADV_DONTNEED)
            self._advised_until = end
        return count


def _file_info(path: str, status: os.stat_result) -> FileInfo:
    return FileInfo(path, status.st_size, stamp=str(status.st_mtime_ns))


class _UnchangedFile(io.FileIO):
    """A reader that raises after any read if the file has been modified, as when another file is copied over it."""

    def __init__(self, name: str, expected: FileInfo) -> None:
        super().__init__(name)
        self._expected = expected

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._check_unchanged()
        return data

    def readinto(self, buffer: Any, /) -> int:
        count = super().readinto(buffer)
        self._check_unchanged()
        return count

    def _check_unchanged(self) -> None:
        if _file_info(self._expected.path, os.fstat(self.fileno())) != self._expected:
            raise changed(str(self.name))


class LocalStorage(Storage):
    """The files below the folder `root`, which need not exist yet."""

    is_local = True

    def __init__(self, root: str) -> None:
        self.location = os.path.abspath(os.path.expanduser(root))

    def stat(self, path: str) -> FileInfo | None:
        try:
            status = os.stat(self.url(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return _file_info(path, status) if stat.S_ISREG(status.st_mode) else None

    def list(self, folder: str = "") -> Iterator[FileInfo]:
        return self._walk(folder, frozenset())

    def _walk(self, folder: str, ancestors: frozenset[str]) -> Iterator[FileInfo]:
        """Yield the files below a folder. Symbolic links are followed, since a Hugging Face cache is made of them.

        `ancestors` has the real paths of the folders above this one, so that a link which loops back is skipped.
        """
        real_path = os.path.realpath(self.url(folder))
        if real_path in ancestors or not os.path.isdir(real_path):
            return
        with os.scandir(real_path) as scan:
            entries = [entry for entry in scan if not is_hidden(entry.name)]
        for entry in entries:
            path = f"{folder}/{entry.name}" if folder else entry.name
            if entry.is_dir():
                yield from self._walk(path, ancestors | {real_path})
            elif entry.is_file():
                with contextlib.suppress(FileNotFoundError):  # it was deleted after the scan
                    yield _file_info(path, entry.stat())

    def modified(self, path: str) -> float | None:
        file = self.stat(path)
        return int(file.stamp) / 1e9 if file else None  # the stamp is the modification time in nanoseconds

    def open(self, file: FileInfo) -> io.FileIO:
        with self._reporting_not_found(file.path):
            return _UnchangedFile(self.url(file.path), file)

    def read(self, path: str, limit: int) -> bytes:
        with self._reporting_not_found(path), io.FileIO(self.url(path)) as stream:
            if os.fstat(stream.fileno()).st_size > limit:
                raise self._too_large(path, limit)
            return stream.readall()

    @contextlib.contextmanager
    def _reporting_not_found(self, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise NotFoundError(f"{self.url(path)} does not exist.") from None

    def swap(self, path: str, expected: Callable[[bytes | None], bool], data: bytes) -> bool:
        target = Path(self.url(path))
        with writing_to(self.location):
            swapped = swap_file(target, expected, data)
            flush(target.parent)
        return swapped

    @contextlib.contextmanager
    def draft(self) -> Iterator[Draft]:
        with writing_to(self.location):
            draft_path, raw_file = self._create_locked_draft()
            try:
                with io.BufferedWriter(raw_file, _WRITE_BUFFER_BYTES) as file:
                    yield Draft(file, partial(self._commit, raw_file, draft_path))
            finally:
                draft_path.unlink(missing_ok=True)

    def _create_locked_draft(self) -> tuple[Path, _DraftFile]:
        os.makedirs(self.url(_DRAFTS_FOLDER), exist_ok=True)
        while True:
            draft_path = Path(self.url(_DRAFTS_FOLDER), f"{machine_id()}.{secrets.token_hex(16)}")
            file = _DraftFile(draft_path, "xb")
            # On a file system without locks `sweep` cannot get one either, and so deletes nothing.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            # A sweep may have deleted the file between its creation and its lock. Then make another.
            if os.fstat(file.fileno()).st_nlink > 0:
                return draft_path, file
            file.close()

    def _commit(self, file: io.FileIO, draft_path: Path, path: str) -> None:
        target = Path(self.url(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        os.fsync(file.fileno())
        move_into_place(draft_path, target)

    def sweep(self, alone: Callable[[], bool] | None = None) -> None:
        """Delete the drafts that no writer has locked.

        On NFS and Lustre a lock may be visible only on the machine that holds it. So another machine's draft must
        also have been idle: for a day, or for a minute if `alone` says that no other writer is alive.
        """
        drafts = list(Path(self.url(_DRAFTS_FOLDER)).glob("*"))
        from_other_machines = {draft for draft in drafts if not draft.name.startswith(machine_id())}
        # `alone` is called after the listing, because whoever began a large file in the list had registered as a
        # writer by then. Small files are also written without registering, but take far less than a minute.
        is_only_writer = bool(from_other_machines) and alone is not None and alone()
        min_idle_seconds = _MINUTE if is_only_writer else _DAY
        for draft in drafts:
            with contextlib.suppress(OSError):  # it is locked, or already gone
                if draft in from_other_machines and time.time() - draft.stat().st_mtime < min_idle_seconds:
                    continue
                with open(draft, "r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    draft.unlink()

    @contextlib.contextmanager
    def scratch(self) -> Iterator[IO[bytes]]:
        # The file goes on the storage's own disk, since /tmp is often small or held in memory.
        with writing_to(self.location), tempfile.TemporaryFile(dir=self._nearest_existing_folder()) as file:
            yield file

    def delete(self, path: str) -> None:
        with writing_to(self.location):
            Path(self.url(path)).unlink(missing_ok=True)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._nearest_existing_folder()).free

    def is_mounted(self) -> bool:
        return os.path.isdir(self.location)

    def is_at(self, location: str) -> bool:
        return os.path.realpath(location) == os.path.realpath(self.location)

    def last_change(self, paths: Sequence[str]) -> float:
        """Return the latest ctime of these files and of the root. An mtime would not do: mv and rsync preserve it."""
        return max(os.stat(path).st_ctime for path in (self.location, *map(self.url, paths)))

    @contextlib.contextmanager
    def on_disk(self, file: FileInfo) -> Iterator[str]:
        with self.open(file) as stream:
            stream.read(0)  # raises if the file has changed
        yield self.url(file.path)

    def _nearest_existing_folder(self) -> Path:
        root = Path(self.location)
        return next(folder for folder in (root, *root.parents) if folder.exists())
