"""Locates roboshard's cache folder, and turns the errors of a full or read-only disk into messages with a remedy."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from typing import IO

import platformdirs

from roboshard.errors import DiskError

_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PERMISSION_ERRORS = (errno.EACCES, errno.EPERM)


def home_folder() -> str:
    """Return the folder for files that can be fetched or computed again: ROBOSHARD_HOME, or the user's cache."""
    folder = os.environ.get("ROBOSHARD_HOME") or platformdirs.user_cache_dir("roboshard")
    return os.path.expanduser(folder)


@contextlib.contextmanager
def writing_to(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """Wrap a block that writes to a folder, so that a failure to write there tells the user which folder to fix.

    Args:
        folder: Where the block writes, or None for the system's temporary folder.

    Raises:
        DiskError: The disk is full, or the folder is not writable. Any other OSError passes through unchanged.
    """
    try:
        yield
    except OSError as error:
        path = os.path.abspath(tempfile.gettempdir() if folder is None else folder)
        if error.errno in _DISK_FULL_ERRORS:
            remedy = "Make room there"
        elif error.errno == errno.EROFS or _is_permission_error_for(error, path):
            remedy = "Make it writable"
        else:
            raise
        if folder is None:
            remedy += ", or name another folder in TMPDIR"
        elif _is_within(path, os.path.abspath(home_folder())):
            remedy += ", or name another folder in ROBOSHARD_HOME"
        reason = os.strerror(error.errno or 0).lower()
        raise DiskError(f"Cannot write to {path}: {reason}. {remedy}.") from None


@contextlib.contextmanager
def temporary_file() -> Iterator[IO[bytes]]:
    """Yield an unnamed temporary file. If the disk fills up within the block, a DiskError says what to do."""
    with writing_to(None), tempfile.TemporaryFile() as file:
        yield file


def _is_within(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


def _is_permission_error_for(error: OSError, folder: str) -> bool:
    """Whether permission was denied for this folder, and not for some other file that the block was reading."""
    if error.errno not in _PERMISSION_ERRORS or not isinstance(error.filename, str | os.PathLike):
        return False
    denied_path = os.path.abspath(error.filename)
    # Making the folder also means making its missing parents, or a draft beside it. Those are entries of an ancestor.
    is_entry_of_ancestor = _is_within(os.path.dirname(folder), os.path.dirname(denied_path))
    return _is_within(denied_path, folder) or is_entry_of_ancestor
