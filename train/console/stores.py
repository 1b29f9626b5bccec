"""Opens the stores in the console's `--stores` folder, and describes them as JSON for the page.

A store holds the immutable versions of one dataset. It also holds marks, which are a reviewer's decisions about
episodes: approved, rejected or held out for validation.
"""

import re
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from roboshard.errors import RoboshardError
from roboshard.store import Store
from roboshard.store.marks import KINDS, Marks
from roboshard.store.store import manifest_path
from roboshard.store.version import Version
from roboshard.train.console import Json
from roboshard.train.console.errors import ApiError, error_json
from roboshard.train.console.folders import ConfinedStorage, ServedFolder

_VERSION_ID = re.compile("[0-9a-f]{64}")


class StoreCatalog:
    """The stores in the folder `root`. The methods take a store's folder name, and raise ApiError if it is unknown."""

    def __init__(self, root: Path) -> None:
        self.folder = ServedFolder(root, is_entry=lambda path: (path / "versions").is_dir())
        self._marks_lock = threading.Lock()

    def store(self, name: str) -> Store:
        return Store(ConfinedStorage(self.folder.find(name), self.folder))

    def version(self, name: str, version_id: str) -> Version:
        """Open a version by its full id. Tags and abbreviated ids are not accepted."""
        path = self.folder.find(name)
        if not _VERSION_ID.fullmatch(version_id) or not (path / manifest_path(version_id)).is_file():
            raise ApiError(404, "not_found", version_id)
        return _open_version(self.folder, path, version_id)

    def version_for_subprocess(self, name: str, version_id: str) -> Version:
        """Open a version, and check that none of its files is a link that leads out of the folder.

        A build or a trainer would follow such a link, so the check cannot wait until a file is read.
        """
        version = self.version(name, version_id)
        for path in version.files():
            version.storage.url(path)  # ConfinedStorage raises here for such a link
        return version

    def marks(self, name: str) -> Marks:
        return Marks.load(self.store(name).storage)

    def update_marks(self, name: str, update: Callable[[Marks], Marks]) -> None:
        """Replace a store's marks by `update(marks)`. A lock keeps concurrent requests from losing a change."""
        with self._marks_lock:
            new_marks = update(self.marks(name))
            new_marks.save(self.store(name).storage)

    def describe(self, name: str) -> Json:
        """A store's versions, newest first, and the counts of its marks.

        An error is returned in the description and not raised, so that one damaged store does not hide the others.
        """
        try:
            store = self.store(name)
            marks = self.marks(name)
            tags = store.tags()
            versions = [self._describe_version(name, store, version_id, tags, marks) for version_id in store.ids()]
        except (RoboshardError, OSError) as error:
            return {"name": name, "error": error_json(error), "versions": []}
        versions.sort(key=lambda version: version["created"], reverse=True)
        mark_counts = {kind: marks.count(kind) for kind in KINDS}
        is_target_reached = marks.target is not None and mark_counts["approved"] >= marks.target
        return {
            "name": name,
            "digest": marks.digest(),  # when this changes, the page fetches the marks that it shows again
            "versions": versions,
            "marks": mark_counts,
            "target": marks.target,  # how many approved episodes the reviewer wants to collect
            "ready": is_target_reached and not marks.built,  # whether the page should offer a build
        }

    def _describe_version(self, name: str, store: Store, version_id: str, tags: dict[str, str], marks: Marks) -> Json:
        """`tags` maps each tag of the store to a version's id. An unreadable version is described by its error."""
        description: Json = {
            "id": version_id,
            "tags": [tag for tag, tagged_id in tags.items() if tagged_id == version_id],
            "created": store.provenance(version_id).created,
        }
        try:
            version = self.version(name, version_id)
            manifest = version.manifest
            episode_count = len(version.episodes)
            version_marks = marks.on(version)
        except RoboshardError as error:
            return description | {"error": error_json(error)}
        training_episodes = version.numbers("train")
        return description | {
            "episodes": episode_count,
            "validation": episode_count - len(training_episodes),
            "frames": version.samples,
            "fps": manifest.fps,
            "source_format": manifest.source_format,
            "bytes": sum(shard.size for shard in manifest.all_shards()),
            "layers": list(manifest.layers),
            "leaked": version_marks.leaked(training_episodes).spelled(),  # held-out episodes in the training split
            "derived": manifest.is_derived,  # whether it was built from another version
            "marks": {kind: len(version_marks.numbers(kind)) for kind in KINDS},
        }


@lru_cache(maxsize=64)
def _open_version(folder: ServedFolder, store_path: Path, version_id: str) -> Version:
    """This is cached because the page polls, and a version never changes."""
    return Store(ConfinedStorage(store_path, folder)).open(version_id)
