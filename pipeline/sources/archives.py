"""Read-only storages for a dataset that is a single file: that file by itself, or the members of a zip.

With these, a source reads such a dataset just as it reads a folder.
"""

import io
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from roboshard.errors import NotFoundError, SourceError, StoreError, summary
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.files import SourceFile
from roboshard.store.storage import FileInfo, Storage
from roboshard.store.storage.base import is_hidden
from roboshard.store.storage.saved_reads import SavedReads

MAX_MEMBER_BYTES = 2 << 30
_ENCRYPTED_FLAG = 0x1
# What zipfile raises for a damaged archive.
_DATA_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError)


class OneFile(Storage):
    """A storage that lists one file alone, whatever else is in that file's folder.

    Attributes:
        folder: The storage that really holds the file.
        file: The file.
    """

    def __init__(self, folder: Storage, file: FileInfo) -> None:
        self.folder = folder
        self.file = file
        self.location = folder.url(file.path)
        self.is_remote = folder.is_remote

    def stat(self, path: str) -> FileInfo | None:
        return self.file if path == self.file.path else None

    def list(self, folder: str = "") -> Iterator[FileInfo]:
        return iter(() if folder else (self.file,))

    def open(self, file: FileInfo) -> io.RawIOBase:
        return self.folder.open(file)

    def read(self, path: str, limit: int) -> bytes:
        file = self.stat(path)
        if not file:
            raise NotFoundError(f"{self.url(path)} does not exist.")
        return self.read_unchanged(file, limit)

    def modified(self, path: str) -> float | None:
        return self.folder.modified(self.file.path)

    def saving_reads(self, saved: SavedReads | None) -> AbstractContextManager[None]:
        return self.folder.saving_reads(saved)

    def is_mounted(self) -> bool:
        return self.folder.is_mounted()

    def _refuse_to_write(self, *_: Any, **__: Any) -> NoReturn:
        raise StoreError(f"{self.location} is a source, and is never written to.")

    draft = swap = delete = sweep = _refuse_to_write


class ZipArchive(OneFile):
    """A storage whose files are the members of a zip. They are unpacked in memory, one at a time, and never to disk."""

    # Each task unpickles its own copy. Comparing by value lets them all find the same entry in `_open_zip`'s cache.
    def __hash__(self) -> int:
        return hash((self.location, self.file))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ZipArchive) and (self.location, self.file) == (other.location, other.file)

    def _file_info(self, member: zipfile.ZipInfo) -> FileInfo:
        return FileInfo(member.filename, member.file_size, stamp=f"{member.CRC:08x}")

    def stat(self, path: str) -> FileInfo | None:
        member = _open_zip(self).zip_file.NameToInfo.get(path)
        return self._file_info(member) if member else None

    def list(self, folder: str = "") -> Iterator[FileInfo]:
        prefix = f"{folder}/" if folder else ""
        for name, member in _open_zip(self).zip_file.NameToInfo.items():
            self._check_member(member)
            is_visible_file = not member.is_dir() and not any(map(is_hidden, name.split("/")))
            if is_visible_file and name.startswith(prefix):
                yield self._file_info(member)

    def _check_member(self, member: zipfile.ZipInfo) -> None:
        """Refuse the whole archive if a member is unsafe or cannot be unpacked."""
        name = member.filename
        subject = f"{self.location} has the member {name!r}, which"
        is_absolute = name.startswith(("/", "\\")) or name[1:2] == ":"  # the colon follows a Windows drive letter
        if is_absolute or ".." in name.replace("\\", "/").split("/"):
            raise SourceError(f"{subject} leads out of the archive.")
        unix_mode = member.external_attr >> 16
        if stat.S_ISLNK(unix_mode):
            raise SourceError(f"{subject} is a link, and could lead out of the archive. Zip the files themselves.")
        if member.file_size > MAX_MEMBER_BYTES:
            raise SourceError(f"{subject} unpacks to {member.file_size:,} bytes; the limit is {MAX_MEMBER_BYTES:,}.")
        is_encrypted = member.flag_bits & _ENCRYPTED_FLAG
        if is_encrypted or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise SourceError(f"{subject} is encrypted, or packed by another method than deflate. Unzip it first.")

    def open(self, file: FileInfo) -> Any:
        stream, zip_file = _open_zip(self)
        try:
            with stream.decoding("unreadable chunk", *_DATA_ERRORS), zip_file.open(file.path) as member:
                # Asking for one byte more reaches the member's end, where zipfile checks its CRC.
                return io.BytesIO(member.read(file.size + 1))
        except BadEpisode as error:
            raise BadEpisode(error.reason, f"at {file.path}, {error.detail}") from None
        except BaseException:
            _open_zip.cache_clear()  # the stream remembers a failed read, so the next attempt needs a new stream
            raise


class _OpenZip(NamedTuple):
    stream: SourceFile
    zip_file: zipfile.ZipFile  # reads from `stream`


@lru_cache(maxsize=1)
def _open_zip(archive: ZipArchive) -> _OpenZip:
    """Each process keeps its last zip open, since a directory of a million members takes seconds to read."""
    stream = SourceFile(archive.folder, archive.file)
    try:
        with stream.decoding("unreadable zip", *_DATA_ERRORS):
            return _OpenZip(stream, zipfile.ZipFile(stream))
    except BadEpisode as error:
        raise SourceError(f"{summary(error)}.") from None
