"""Compare-and-swap of a small file, made of renames alone, since `flock` is local to one machine on many mounts.

The lock is a folder beside the file, and it holds the file's next content:

1. A writer puts the new content in a staging folder of its own.
2. It takes the lock by renaming that folder to the lock's name. This fails while another writer's content is there.
3. It compares the file's current content with what it expects.
4. It renames the new content onto the file. That empties the lock folder, and so also releases the lock.

A waiting writer breaks a stale lock by deleting the content in it. If the holder was only asleep, its step 4 then
fails, so it cannot overwrite a later writer's work.
"""

import contextlib
import errno
import os
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path

STALE_LOCK_SECONDS = 5.0  # a lock that has had the same holder for this long is broken
_POLL_SECONDS = 0.01


def swap_file(path: Path, expected: Callable[[bytes | None], bool], data: bytes) -> bool:
    """Replace a file's content if it is as expected.

    Args:
        path: The file to replace.
        expected: Takes the file's current content, or None if it is absent, and says whether to replace it.
        data: The new content.

    Returns:
        Whether the content was replaced.
    """
    lock = path.with_name(f".{path.name}.lock")
    while True:
        token = secrets.token_hex(16)  # names both this writer's staging folder and the content in it
        staging = path.with_name(f".{token}")
        staging.mkdir(parents=True)
        try:
            with open(staging / token, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            _acquire(lock, staging)
            if not expected(_read_if_exists(path)):
                return False
            with contextlib.suppress(FileNotFoundError):  # another writer broke the lock, so start again
                (lock / token).rename(path)
                return True
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            (lock / token).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # another writer may have taken the lock by now
                lock.rmdir()


def _acquire(lock: Path, staging: Path) -> None:
    """Rename `staging` to `lock`, waiting for the current holder, or breaking its lock once that is stale."""
    last_holder: list[str] | None = None
    held_since = time.monotonic()
    while True:
        try:
            staging.rename(lock)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        holder = _tokens_in(lock)
        if holder != last_holder:
            last_holder = holder
            held_since = time.monotonic()
        elif time.monotonic() - held_since > STALE_LOCK_SECONDS:
            for token in holder:
                (lock / token).unlink(missing_ok=True)
        time.sleep(_POLL_SECONDS)


def _tokens_in(lock: Path) -> list[str]:
    try:
        return os.listdir(lock)
    except FileNotFoundError:
        return []


def _read_if_exists(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
