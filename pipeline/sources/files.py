"""The file object through which decoders (PyAV, pyarrow, h5py, zipfile) read a dataset's files.

Its job is to tell a failing disk or network from damaged data. The first is retried, and only the second makes an
episode bad.
"""

import contextlib
import io
from collections.abc import Iterable, Iterator
from typing import Any

from roboshard.errors import RoboshardError
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.store.storage import FileInfo, Storage
from roboshard.store.storage.ranges import RangeReader, Span

LFS_POINTER_START = b"version https://git-lfs"  # what a clone holds in place of a file that Git LFS did not fetch


class SourceFile(io.RawIOBase):
    """A seekable, read-only file that remembers a failed read.

    A decoder may report a failed read as damaged data or as an early end of the file, and a good episode would then be
    skipped. So a failed read here returns no bytes, and `decoding` raises the original error afterwards. Always use
    the file inside `decoding`.

    Attributes:
        info: The file's path, size and stamp.
    """

    def __init__(self, storage: Storage, file: FileInfo) -> None:
        self.info = file
        self._read_error: BaseException | None = None
        self._stream: io.RawIOBase | None = None  # `close` runs on garbage collection even if the next line raises
        self._stream = storage.open(file)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        assert self._stream
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._stream.tell(), io.SEEK_END: self.info.size}[whence]
        # Damaged data can point before the start or absurdly far past the end. The position is clamped, because the
        # operating system's error for such a seek would look like a failing disk.
        return self._stream.seek(min(max(origin + offset, 0), 2 * self.info.size))

    def readinto(self, buffer: Any, /) -> int:
        assert self._stream
        try:
            return self._stream.readinto(buffer) or 0
        except BaseException as error:
            self._read_error = error
            return 0

    def preload(self, spans: Iterable[Span]) -> None:
        """Announce the (start, stop) byte ranges that will be read, so that a remote file needs few requests."""
        if isinstance(self._stream, RangeReader):
            self._stream.preload(spans)

    def read_ahead(self, count: int) -> None:
        """Set how many bytes a remote file fetches past the end of each read."""
        if isinstance(self._stream, RangeReader):
            self._stream.read_ahead = count

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        super().close()

    @contextlib.contextmanager
    def decoding(self, reason: str, *data_errors: type[Exception]) -> Iterator[None]:
        """Wrap the use of a decoder, so that its errors are blamed on the right thing.

        If any read of this file has failed, that read's error is raised, whatever the decoder made of it.

        Args:
            reason: The `BadEpisode.reason` to give for damaged data.
            *data_errors: The exceptions by which the decoder reports damaged data.

        Raises:
            BadEpisode: If the decoder raised one of `data_errors` although every read succeeded.
        """
        try:
            yield
        except MemoryError:
            raise
        except RoboshardError:
            self._raise_if_read_failed()
            raise
        except data_errors as error:
            self._raise_if_read_failed()
            raise BadEpisode(reason, f"{self.info.path} {self._diagnose(error)}") from None
        self._raise_if_read_failed()

    def _raise_if_read_failed(self) -> None:
        if self._read_error:
            raise self._read_error

    def _diagnose(self, error: Exception) -> str:
        """What is wrong with the file, as a phrase to follow its path."""
        self.seek(0)
        head = self.read(len(LFS_POINTER_START))
        self._raise_if_read_failed()
        if not head:
            return "is empty"
        if head == LFS_POINTER_START:
            return "is a Git LFS pointer, not the data; fetch it with `git lfs pull`"
        one_line = " ".join(str(error).split())[:200]
        cause = getattr(error, "strerror", None) or one_line
        return f"is cut short or damaged ({cause})"
