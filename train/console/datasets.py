"""Stores, versions, episodes and marks, as the page shows them."""

import base64
import io
import re
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from roboshard.errors import RoboshardError
from roboshard.format.manifest import SPLITS
from roboshard.store import Store
from roboshard.store.marks import KINDS, Marks
from roboshard.store.origins import Origins
from roboshard.store.playback import Playback
from roboshard.store.version import Version
from roboshard.train.console.folders import Confined, Folder
from roboshard.train.console.guard import Refusal
from roboshard.transforms.geometry import Pixels

Json = dict[str, Any]

_CURVES, _POINTS = 32, 1000  # dimensions that are drawn, and points along each
_SIDE = 640  # pixels that a picture is sent with, at most


@lru_cache(maxsize=64)
def _open(folder: Folder, location: Path, id: str) -> Version:
    return Store(Confined(location, folder)).open(id)


def _picture(pixels: Pixels | None) -> str | None:
    if pixels is None:
        return None
    image, data = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.save(data, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"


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
            return {"name": name, "error": str(error), "versions": []}
        counts = {kind: marks.count(kind) for kind in KINDS}
        ready = marks.target is not None and counts["approved"] >= marks.target and not marks.built
        versions.sort(key=lambda version: version["created"], reverse=True)
        digest = hash(tuple(marks.episodes.items()))  # tells the page that its list is stale
        return {
            "name": name,
            "digest": str(digest),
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
            return known | {"error": str(error)}
        training = version.numbers("train")
        return known | {
            "episodes": len(episodes),
            "validation": len(episodes) - len(training),
            "frames": version.samples,
            "fps": manifest.fps,
            "source_format": manifest.source_format,
            "bytes": sum(shard.size for shard in manifest.all_shards()),
            "layers": list(manifest.layers),
            "leaked": str(marked.leaked(training))[:100],
            "marks": {kind: len(marked.numbers(kind)) for kind in KINDS},
        }

    def episodes(self, name: str, id: str, offset: int, limit: int, mark: str | None) -> Json:
        version = self.version(name, id)
        marks = self.marks(name).on(version)
        rows = version.episodes
        if mark:
            marked = np.array(list(marks.episodes), np.int64) if mark == "unmarked" else marks.numbers(mark)
            rows = rows[np.isin(rows["number"], marked, invert=mark == "unmarked")]
        page, texts = rows[offset : offset + limit], version.instructions()
        said = version.track("instruction").take(page["start"]).tolist()
        listed = [
            {"number": number, "frames": length, "split": SPLITS[split], "mark": marks.episodes.get(number)}
            | {"instruction": texts[text][:300]}
            for (number, length, split), text in zip(page[["number", "length", "split"]].tolist(), said, strict=True)
        ]
        return {"total": len(rows), "episodes": listed}

    def episode(self, name: str, id: str, number: int) -> Json:
        version = self.version(name, id)
        episode, manifest, numbers = Playback.of(version, number), version.manifest, version.episodes["number"]
        place = int(numbers.searchsorted(number))
        origin = Origins.of_version(version).find(number)
        steps = np.linspace(0, episode.length - 1, min(episode.length, _POINTS)).round().astype(int)
        curves = {
            track: {"names": statistics.names[:_CURVES], "width": statistics.width}
            | {"values": episode.track(track)[steps, :_CURVES].T.tolist()}
            for track, statistics in (("state", manifest.state), ("action", manifest.action))
        }
        return {
            "frames": episode.length,
            "first_frame": episode.first_frame,
            "origin": origin and origin._asdict(),
            "fps": manifest.fps,
            "split": episode.split,
            "mark": self.marks(name).on(version).episodes.get(number),
            "cameras": [{"name": c.name, "height": c.height, "width": c.width} for c in manifest.cameras],
            "place": place,
            "previous": int(numbers[place - 1]) if place else None,
            "next": int(numbers[place + 1]) if place + 1 < len(numbers) else None,
            "steps": steps.tolist(),
            **curves,
        }

    def steps(self, name: str, id: str, number: int, start: int, count: int) -> list[Json]:
        """Each step's pictures, numbers and instruction together, so that the page cannot show them apart."""
        episode = Playback.of(self.version(name, id), number)
        steps, texts = range(episode.length)[start : start + count], episode.version.instructions()
        state, action, said = map(episode.track, ("state", "action", "instruction"))
        return [
            {"pictures": list(map(_picture, pictures)), "instruction": texts[said[step]]}
            | {"state": state[step, :_CURVES].tolist(), "action": action[step, :_CURVES].tolist()}
            for step, pictures in zip(steps, episode.pictures(steps), strict=True)
        ]
