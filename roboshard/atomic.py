"""Writing a file or a folder that appears whole or not at all, even after a kill or a power cut."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from roboshard.disk import writing_to
from roboshard.errors import ConfigError

_DRAFT = ".draft"


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move_into_place(draft: Path, target: Path) -> None:
    """The draft must be on the disk already."""
    draft.replace(target)
    flush(target.parent)  # or a power cut could keep a later file, and lose this one that it names


def _draft_beside(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f"{_DRAFT}-{secrets.token_hex(8)}{target.suffix}")  # libraries choose a format by it


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a path to write, which then replaces `path` unless the block raises."""
    with writing_to(path.parent):
        draft = _draft_beside(path)
        try:
            yield draft
            flush(draft)
            move_into_place(draft, path)
        finally:
            with contextlib.suppress(OSError):  # it has been moved, or could not be made
                draft.unlink()


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which then becomes `folder` unless the block raises."""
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
    """It vanishes in one step. If this is cut short, `remove_drafts` takes the rest."""
    shutil.rmtree(folder.rename(_draft_beside(folder)))


def remove_drafts(folder: Path) -> None:
    """Delete what killed writers left in a folder. No other process may be writing there."""
    for draft in folder.glob(f"{_DRAFT}*"):
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)
