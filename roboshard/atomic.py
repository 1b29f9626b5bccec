"""Writes a file or a folder so that it appears whole or not at all, even after a kill or a power cut.

The content first goes to a "draft", which is a hidden temporary path beside the target. The finished draft is synced to
the disk and then renamed to the target.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from roboshard.disk import writing_to
from roboshard.errors import ConfigError

_DRAFT_PREFIX = ".draft"


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk (fsync)."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move_into_place(draft: Path, target: Path) -> None:
    """Rename a draft that was already flushed, and wait until the rename is on the disk too."""
    draft.replace(target)
    # Without this, a power cut could lose the target but keep a file that was written later and refers to it.
    flush(target.parent)


def _draft_beside(target: Path) -> Path:
    """Create the target's parent folder, and return an unused path in it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # The draft keeps the target's suffix, because some libraries choose the format to write by it.
    return target.with_name(f"{_DRAFT_PREFIX}-{secrets.token_hex(8)}{target.suffix}")


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a draft path to write to. It replaces `path` when the block ends, or is deleted if the block raises.

    Raises:
        DiskError: The disk is full, or the folder is not writable.
    """
    with writing_to(path.parent):
        draft = _draft_beside(path)
        try:
            yield draft
            flush(draft)
            move_into_place(draft, path)
        finally:
            with contextlib.suppress(OSError):  # the draft is absent if it was renamed or never written
                draft.unlink()


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty draft folder. It becomes `folder` when the block ends, or is deleted if the block raises.

    Raises:
        ConfigError: `folder` exists and is not empty.
        DiskError: The disk is full, or its parent is not writable.
    """
    if folder.exists() and any(folder.iterdir()):
        raise ConfigError(f"{folder} is not empty. Name a new folder.")
    folder = folder.absolute()
    with writing_to(folder):
        draft = _draft_beside(folder)
        draft.mkdir()
        try:
            yield draft
            for path in (*draft.rglob("*"), draft):
                flush(path)
            move_into_place(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Delete a folder so that it is never seen half deleted. After a kill, `remove_drafts` deletes what is left."""
    hidden = folder.rename(_draft_beside(folder))
    shutil.rmtree(hidden)


def remove_drafts(folder: Path) -> None:
    """Delete the drafts that killed writers left in a folder. No other process may be writing there."""
    for draft in folder.glob(f"{_DRAFT_PREFIX}*"):
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)
