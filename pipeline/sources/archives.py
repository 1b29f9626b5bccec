"""A source that is a single file, as a storage: the file by itself, or the members of a zip."""

import io
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NoReturn

from roboshard.errors import NotFoundError, SourceError, StoreError, summary
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.files import SourceFile
from roboshard.store.storage import FileInfo, Storage
from roboshard.store.storage.base import is_hidden
from roboshard.store.storage.saved_reads import SavedReads

MAX_MEMBER_BYTES = 2 << 30
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError)


class OneFile(Storage):
    """It lists that file alone, whatever else is in its folder."""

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
        if not (file := self.stat(path)):
            raise NotFoundError(f"{self.url(path)} does not exist.")
        return self.read_unchanged(file, limit)

    def modified(self, path: str) -> float | None:
        return self.folder.modified(self.file.path)

    def saving_reads(self, saved: SavedReads | None) -> AbstractContextManager[None]:
        return self.folder.saving_reads(saved)

    def is_mounted(self) -> bool:
        return self.folder.is_mounted()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise StoreError(f"{self.location} is a source, and is never written to.")

    draft = swap = delete = sweep = _refuse


class ZipArchive(OneFile):
    """Members are read where they lie. Nothing is unpacked to a disk."""

    def __hash__(self) -> int:
        return hash((self.location, self.file))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ZipArchive) and (self.location, self.file) == (other.location, other.file)

    def _info(self, member: zipfile.ZipInfo) -> FileInfo:
        return FileInfo(member.filename, member.file_size, f"{member.CRC:08x}")

    def stat(self, path: str) -> FileInfo | None:
        member = _opened(self)[1].NameToInfo.get(path)
        return self._info(member) if member else None

    def list(self, folder: str = "") -> Iterator[FileInfo]:
        for name, member in _opened(self)[1].NameToInfo.items():
            self._check(member)
            is_listed = not member.is_dir() and not any(map(is_hidden, name.split("/")))
            if is_listed and name.startswith(f"{folder}/" if folder else ""):
                yield self._info(member)

    def _check(self, member: zipfile.ZipInfo) -> None:
        name, found = member.filename, f"{self.location} has the member {member.filename!r}, which"
        if name.startswith(("/", "\\")) or ".." in name.replace("\\", "/").split("/") or name[1:2] == ":":
            raise SourceError(f"{found} leads out of the archive.")
        if stat.S_ISLNK(member.external_attr >> 16):
            raise SourceError(f"{found} is a link, and could lead out of the archive. Zip the files themselves.")
        if member.file_size > MAX_MEMBER_BYTES:
            raise SourceError(f"{found} unpacks to {member.file_size:,} bytes; the limit is {MAX_MEMBER_BYTES:,}.")
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise SourceError(f"{found} is encrypted, or packed by another method than deflate. Unzip it first.")

    def open(self, file: FileInfo) -> Any:
        stream, archive = _opened(self)
        try:
            with stream.decoding("unreadable chunk", *_DAMAGE), archive.open(file.path) as member:
                return io.BytesIO(member.read(file.size + 1))
        except BadEpisode as error:
            raise BadEpisode(error.reason, f"at {file.path}, {error.detail}") from None
        except BaseException:
            _opened.cache_clear()  # the stream remembers its failure, and the next attempt needs a new one
            raise


@lru_cache(maxsize=1)
def _opened(archive: ZipArchive) -> tuple[SourceFile, zipfile.ZipFile]:
    """A worker keeps it open, since the list of a million members takes seconds to read."""
    stream = SourceFile(archive.folder, archive.file)
    try:
        with stream.decoding("unreadable zip", *_DAMAGE):
            return stream, zipfile.ZipFile(stream)
    except BadEpisode as error:
        raise SourceError(f"{summary(error)}.") from None
