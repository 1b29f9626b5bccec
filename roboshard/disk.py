"""The folders that roboshard uses by itself, and what is said when a folder cannot be written to."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from typing import IO

import platformdirs

from roboshard.errors import DiskError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_RIGHT = (errno.EACCES, errno.EPERM)


def home_folder() -> str:
    """Where this machine keeps what it can fetch or work out again."""
    return os.path.expanduser(os.environ.get("ROBOSHARD_HOME") or platformdirs.user_cache_dir("roboshard"))


@contextlib.contextmanager
def writing_to(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """Turn a full or read-only disk's error into one that names this folder. None is that of temporary files."""
    try:
        yield
    except OSError as error:
        path = os.path.abspath(tempfile.gettempdir() if folder is None else folder)
        if error.errno in _NO_ROOM:
            remedy = "Make room there"
        elif error.errno == errno.EROFS or (error.errno in _NO_RIGHT and _concerns(error, path)):
            remedy = "Make it writable"
        else:
            raise
        if folder is None:
            remedy += ", or name another folder in TMPDIR"
        elif _is_within(path, os.path.abspath(home_folder())):
            remedy += ", or name another folder in ROBOSHARD_HOME"
        raise DiskError(f"Cannot write to {path}: {os.strerror(error.errno or 0).lower()}. {remedy}.") from None


@contextlib.contextmanager
def temporary_file() -> Iterator[IO[bytes]]:
    with writing_to(None), tempfile.TemporaryFile() as file:
        yield file


def _is_within(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


def _concerns(error: OSError, folder: str) -> bool:
    """A refusal may also be for a source that was being read."""
    if not isinstance(error.filename, str | os.PathLike):
        return False
    refused = os.path.abspath(error.filename)
    return _is_within(refused, folder) or _is_within(os.path.dirname(folder), os.path.dirname(refused))
