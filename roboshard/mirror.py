"""Local copies of a remote store's tables, fetched once per machine so that they can be memory-mapped."""

import fcntl
import os
from pathlib import Path

from roboshard.errors import DamagedError, NotFoundError
from roboshard.manifest import Blob
from roboshard.storage import FileInfo, LocalStorage, Storage


def mirror_root() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("ROBOSHARD_HOME") or f"{caches}/roboshard").expanduser()


def local_path(storage: Storage, path: str, blob: Blob) -> str:
    """Where an object can be opened on this machine. Objects are named by content, so a copy never goes stale."""
    if isinstance(storage, LocalStorage):
        return storage.url(path)
    mirror = LocalStorage(str(mirror_root()))
    if mirror.stat(path) is None:
        os.makedirs(mirror.location, exist_ok=True)
        with open(mirror.url("lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # one rank downloads while the machine's others wait
            if mirror.stat(path) is None:
                _fetch(storage, mirror, path, blob)
    return mirror.url(path)


def _fetch(storage: Storage, mirror: LocalStorage, path: str, blob: Blob) -> None:
    mirror.sweep()
    with mirror.draft() as draft:
        try:
            for block in storage.blocks(FileInfo(path, blob.size, "")):
                draft.write(block)
        except NotFoundError:
            raise DamagedError(f"{storage.url(path)} is missing. Run the version's build again.") from None
        if draft.sha256 != blob.sha256:
            raise DamagedError(f"{storage.url(path)} does not match its hash. Run the version's build again.")
        draft.publish(path)
