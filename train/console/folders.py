"""Keeps the console inside the two folders that it serves, `--stores` and `--runs`.

A name from a request is looked up in the folder's listing and never joined to a path, so `..` leads nowhere. A symbolic
link is followed only if its target is in the folder too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from roboshard.errors import StorageError
from roboshard.store.storage import LocalStorage
from roboshard.train.console.errors import ApiError


@dataclass(frozen=True)
class ServedFolder:
    """A folder whose entries are stores, or runs. The entries are its direct children, and may include itself.

    Attributes:
        root: The folder's absolute path, with symbolic links resolved.
        is_entry: Says whether a path is a store, or a run.
    """

    root: Path
    is_entry: Callable[[Path], bool]

    def contains(self, path: Path) -> bool:
        """Whether `path` is inside the folder once its symbolic links are followed."""
        try:
            return path.resolve().is_relative_to(self.root)
        except (RuntimeError, OSError, ValueError):  # such as a loop of links
            return False

    def entries(self) -> dict[str, Path]:
        """Every entry's path by its name, in sorted order."""
        candidates = sorted([self.root, *self.root.glob("*")])
        return {path.name: path for path in candidates if self._is_served(path)}

    def find(self, name: str) -> Path:
        """The path of the entry with this name. Raises ApiError if there is none."""
        for path in [*self.root.glob("*"), self.root]:
            if path.name == name and self._is_served(path):
                return path
        raise ApiError(404, "not_found", name)

    def _is_served(self, path: Path) -> bool:
        try:
            return path.name.isprintable() and self.contains(path) and self.is_entry(path)
        except OSError:  # such as another user's folder that cannot be read
            return False


class ConfinedStorage(LocalStorage):
    """The files of the store at `path`. It refuses any file whose symbolic link leads out of `folder`."""

    def __init__(self, path: Path, folder: ServedFolder) -> None:
        super().__init__(str(path))
        self._folder = folder

    def url(self, path: str) -> str:
        """LocalStorage gets a file's full path from this method, so the check here covers its reads and writes."""
        full_path = super().url(path)
        if not self._folder.contains(Path(full_path)):
            raise StorageError(f"{full_path} is a link that leads out of {self._folder.root}.")
        return full_path
