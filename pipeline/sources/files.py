"""Source files as decoders read them, keeping a failing disk apart from damaged data."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Any

from roboshard.errors import RoboshardError
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.store.storage import FileInfo, Storage
from roboshard.store.storage.ranges import RangeReader, Span

_LFS = b"version https://git-lfs"


class SourceFile(io.RawIOBase):
    """Remembers a failed read. A decoder may report one as bad data or an early end, which would cost an episode."""

    def __init__(self, storage: Storage, file: FileInfo) -> None:
        self.info = file
        self._failure: BaseException | None = None
        self._stream: io.RawIOBase | None = None
        self._stream = storage.open(file)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        assert self._stream
        # Damaged data can point before the start. That is no fault of the disk.
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._stream.tell(), io.SEEK_END: self.info.size}[whence]
        return self._stream.seek(min(max(origin + offset, 0), 2 * self.info.size))

    def readinto(self, buffer: Any, /) -> int:
        assert self._stream
        try:
            return self._stream.readinto(buffer) or 0
        except BaseException as error:
            self._failure = error
            return 0

    def preload(self, spans: Iterable[Span]) -> None:
        """Say which parts will be read, so that a remote file can fetch them in few requests."""
        if isinstance(self._stream, RangeReader):
            self._stream.preload(spans)

    def read_ahead(self, count: int) -> None:
        """Say how many bytes a remote file should fetch past each read."""
        if isinstance(self._stream, RangeReader):
            self._stream.read_ahead = count

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        super().close()

    @contextlib.contextmanager
    def decoding(self, reason: str, *data_errors: type[Exception]) -> Iterator[None]:
        """Turn a decoder's complaints into BadEpisode, unless a read failed, in which case raise that."""
        try:
            yield
        except MemoryError:
            raise
        except RoboshardError:
            self._raise_failure()
            raise
        except data_errors as error:
            self._raise_failure()
            raise BadEpisode(reason, f"{self.info.path} {self._diagnose(error)}") from None
        self._raise_failure()

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _diagnose(self, error: Exception) -> str:
        self.seek(0)
        head = self.read(len(_LFS))
        self._raise_failure()
        if not head:
            return "is empty"
        if head == _LFS:
            return "is a Git LFS pointer, not the data; fetch it with `git lfs pull`"
        return f"is cut short or damaged ({getattr(error, 'strerror', None) or ' '.join(str(error).split())[:200]})"
