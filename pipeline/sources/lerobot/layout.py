"""Finds a LeRobot dataset's files: it fills in info.json's path templates, and looks the paths up in a listing.

Some downloads are *flattened*: all files lie in one folder, with "__" in their names for each "/", as in
meta__info.json. Paths are therefore always compared in that form.
"""

import re
import string
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from roboshard.errors import SourceError
from roboshard.store.storage import FileInfo

INFO = "meta/info.json"

# From each placeholder that writers use in a path template to the name that `PathTemplate.pattern` has for it.
_PLACEHOLDERS = {
    "episode_chunk": "chunk",
    "chunk_index": "chunk",
    "chunk": "chunk",
    "file_index": "file",
    "episode_file": "file",
    "file": "file",
    "video_key": "camera",
    "camera_key": "camera",
    "image_key": "camera",
    "episode_index": "episode",
}


def _flatten(path: str) -> str:
    """The form in which paths are compared. Accents are normalized too, since file systems differ in those."""
    return unicodedata.normalize("NFC", path).removeprefix("./").replace("/", "__")


class Listing:
    """The dataset's files. Only these are ever opened, so no path in the metadata can lead outside the dataset.

    Attributes:
        files: All of them, sorted by path.
    """

    def __init__(self, files: Iterable[FileInfo]) -> None:
        self.files = sorted(files, key=lambda file: file.path)
        self._by_path = {_flatten(file.path): file for file in self.files}
        # A flattened file is also found by its name alone, whichever folder it lies in.
        self._by_name: dict[str, list[FileInfo]] = {}
        for file in self.files:
            name = file.path.rpartition("/")[2]
            if "__" in name:
                self._by_name.setdefault(_flatten(name), []).append(file)

    def find(self, path: str) -> FileInfo | None:
        """The file that the metadata means by this path, or None if it does not exist.

        Raises:
            SourceError: If several folders have a flattened file of that name.
        """
        flattened = _flatten(path)
        if flattened in self._by_path:
            return self._by_path[flattened]
        files = self._by_name.get(flattened, [])
        if len(files) > 1:
            raise SourceError(
                f"Both {files[0].path} and {files[1].path} could be the dataset's {path}. "
                "If their folders are datasets of their own, give those as the sources. Otherwise remove one."
            )
        return files[0] if files else None

    def below(self, folder: str, suffix: str | tuple[str, ...]) -> list[FileInfo]:
        """The files at any depth in a folder whose lower-case names have this suffix, or one of these, in order."""
        prefix = _flatten(folder + "/")
        known = self._by_path.keys() | self._by_name.keys()
        paths = sorted(path for path in known if path.startswith(prefix) and path.lower().endswith(suffix))
        files = [file for file in map(self.find, paths) if file]
        return list(dict.fromkeys(files))  # a flattened file can match twice: by its name and by its whole path


@dataclass(frozen=True)
class PathTemplate:
    """info.json's `data_path` or `video_path`, checked to be safe.

    Attributes:
        pattern: A format string whose only placeholders are chunk, file, episode and camera.
    """

    pattern: str

    @classmethod
    def parse(cls, key: str, text: object) -> "PathTemplate":
        """Check the value `text` that info.json has under `key`, and rename its placeholders.

        Raises:
            SourceError: If it is no template, leads out of the dataset, or has a wrong placeholder.
        """
        subject = f"{INFO}: {key} is {text!r}, which"  # each error below finishes this sentence
        if not isinstance(text, str):
            raise SourceError(f"{subject} is not a path template.")
        text = text.replace("\\", "/")
        if text.startswith("/") or ":/" in text or ".." in text.split("/"):
            raise SourceError(f"{subject} leads out of the dataset. Make it a path inside the dataset's folder.")
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise SourceError(f"{subject} is not a path template: {error}.") from None
        pattern = ""
        for literal, name, spec, conversion in parts:
            pattern += literal.replace("{", "{{").replace("}", "}}")
            if name is None:
                continue
            if name not in _PLACEHOLDERS:
                raise SourceError(f"{subject} has the unknown placeholder {name!r}. Known: {', '.join(_PLACEHOLDERS)}.")
            # A number may be padded, as by "06d". A width of over three digits could make a string of gigabytes.
            allowed_spec = "s?" if _PLACEHOLDERS[name] == "camera" else r"\d{0,3}d?"
            if conversion or not re.fullmatch(allowed_spec, spec or ""):
                raise SourceError(f"{subject} formats {name!r} wrongly. Only a number's width may be given, as in 06d.")
            pattern += "{" + f"{_PLACEHOLDERS[name]}:{spec}" + "}"
        return cls(pattern)

    def camera_of(self, path: str) -> str | None:
        """The camera's key in a video's path, or None if the path does not fit or the template has no camera."""
        regex = ""
        for literal, name, _, _ in string.Formatter().parse(self.pattern):
            regex += re.escape(_flatten(literal))
            if name == "camera":
                regex += "(.+?)"
            elif name:
                regex += r"\d+"
        match = re.fullmatch(regex, _flatten(path))
        return match[1] if match and match.groups() else None

    def path(self, episode: int, chunk: int, file: int, camera: str = "") -> str:
        """Fill the template in with an episode's number, the numbers of its chunk folder and file, and a camera."""
        return self.pattern.format(episode=episode, chunk=chunk, file=file, camera=camera)
