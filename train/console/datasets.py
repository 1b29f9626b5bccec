"""Stores, their versions and their marks, as the page shows them."""

import re
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from roboshard.errors import RoboshardError
from roboshard.store import Store
from roboshard.store.marks import KINDS, Marks
from roboshard.store.version import Version
from roboshard.train.console.folders import Confined, Folder
from roboshard.train.console.guard import Refusal
from roboshard.train.console.problems import problem

Json = dict[str, Any]


@lru_cache(maxsize=64)
def _open(folder: Folder, location: Path, id: str) -> Version:
    return Store(Confined(location, folder)).open(id)


class Datasets:
    def __init__(self, root: Path) -> None:
        self.folder = Folder(root, lambda path: (path / "versions").is_dir())
        self._marking = threading.Lock()

    def store(self, name: str) -> Store:
        return Store(Confined(self.folder.find(name), self.folder))

    def version(self, name: str, id: str) -> Version:
        path = self.folder.find(name)
        if not re.fullmatch("[0-9a-f]{64}", id) or not (path / f"versions/{id}.json").is_file():
            raise Refusal(404, "not_found", id)
        return _open(self.folder, path, id)

    def whole(self, name: str, id: str) -> Version:
        """For another process to read, which follows any link. So all its files are looked at here."""
        version = self.version(name, id)
        for path in version.files():
            version.storage.url(path)
        return version

    def marks(self, name: str) -> Marks:
        return Marks.load(self.store(name).storage)

    def change_marks(self, name: str, change: Callable[[Marks], Marks]) -> None:
        with self._marking:
            change(self.marks(name)).save(self.store(name).storage)

    def describe(self, name: str) -> Json:
        """One damaged store or version must not hide the others, so its error is part of the answer."""
        try:
            store, marks = self.store(name), self.marks(name)
            tags = store.tags()
            versions = [self._describe_version(name, id, tags, marks) for id in store.ids()]
        except (RoboshardError, OSError) as error:
            return {"name": name, "error": problem(error), "versions": []}
        counts = {kind: marks.count(kind) for kind in KINDS}
        ready = marks.target is not None and counts["approved"] >= marks.target and not marks.built
        versions.sort(key=lambda version: version["created"], reverse=True)
        return {
            "name": name,
            "digest": marks.digest(),  # tells the page that its list is stale
            "versions": versions,
            "marks": counts,
            "target": marks.target,
            "ready": ready,
        }

    def _describe_version(self, name: str, id: str, tags: dict[str, str], marks: Marks) -> Json:
        created = self.store(name).provenance(id).created
        known = {"id": id, "tags": [tag for tag in tags if tags[tag] == id], "created": created}
        try:
            version = self.version(name, id)
            manifest, episodes, marked = version.manifest, version.episodes, marks.on(version)
        except RoboshardError as error:
            return known | {"error": problem(error)}
        training = version.numbers("train")
        return known | {
            "episodes": len(episodes),
            "validation": len(episodes) - len(training),
            "frames": version.samples,
            "fps": manifest.fps,
            "source_format": manifest.source_format,
            "bytes": sum(shard.size for shard in manifest.all_shards()),
            "layers": list(manifest.layers),
            "leaked": marked.leaked(training).spelled(),
            "derived": manifest.is_derived,
            "marks": {kind: len(marked.numbers(kind)) for kind in KINDS},
        }
