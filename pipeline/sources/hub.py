"""Datasets on the Hugging Face Hub: hf://datasets/OWNER/NAME[@REVISION][/FOLDER]."""

import logging
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from roboshard.errors import ConfigError, NotFoundError, SourceError, StorageError
from roboshard.pipeline.sources.hub_client import HubClient
from roboshard.pipeline.sources.lerobot.layout import INFO
from roboshard.store.storage import FileInfo, retry
from roboshard.store.storage.remote import RemoteStorage

_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?((?:/[^/]+)*)/?")
_FORMAT_TAGS = ("v3.0", "v2.1", "v2.0")  # LeRobot reads the one of its format, whatever main holds

_log = logging.getLogger("roboshard")


class HubStorage(RemoteStorage):
    """Read-only, and pinned to the commit that the revision names when it is opened."""

    def __init__(self, url: str) -> None:
        match = _ADDRESS.fullmatch(url)
        if not match or ".." in url.split("/"):
            raise ConfigError(f"{url} must look like hf://datasets/OWNER/NAME, optionally with @REVISION and /FOLDER.")
        super().__init__(url)
        self._repository = match[1]
        self._folder = match[3]
        self._hub = HubClient(retry.stall_seconds(self.deadline))
        self._api = f"{self._hub.endpoint}/api/datasets/{self._repository}"
        self._commit = self._pin(unquote(match[2])) if match[2] else self._pin_default()
        self.location = f"hf://datasets/{self._repository}@{self._commit}{self._folder}"

    def _pin(self, revision: str) -> str:
        if re.fullmatch("[0-9a-f]{40}", revision):
            return revision
        commit = self._commit_of(revision)
        _log.info("Reading %s at %s, which is commit %s.", self._repository, revision, commit)
        return commit

    def _pin_default(self) -> str:
        refs = self._ask(f"{self._api}/refs")[0]
        names = {ref["name"] for ref in (*refs["branches"], *refs["tags"])}
        tag = next((tag for tag in _FORMAT_TAGS if tag in names), None)
        if tag is None or not self._entry(tag, INFO):
            return self._pin("main")
        commit = self._pin(tag)
        if "main" in names and self._commit_of("main") != commit:
            _log.info("LeRobot reads that tag too. The branch main is at another commit, which @main would read.")
        return commit

    def _commit_of(self, revision: str) -> str:
        return str(self._ask(f"{self._api}/revision/{quote(revision, safe='')}?expand=sha")[0]["sha"])

    def _ask(self, url: str, form: dict[str, str] | None = None) -> tuple[Any, str | None]:
        def request() -> tuple[Any, str | None]:
            try:
                return self._hub.ask(url, form)
            except (PermissionError, FileNotFoundError):
                found = f"The hub has no dataset {self._repository} with that revision and folder, or it is private"
                raise SourceError(f"{found}. Check the name, and set HF_TOKEN if it needs one.") from None

        return self._request("", request)

    def _in_repository(self, path: str) -> str:
        return f"{self._folder}/{path}".strip("/")

    def _entry(self, revision: str, path: str) -> Any:
        """What the hub knows of a file, or None."""
        entries = self._ask(f"{self._api}/paths-info/{revision}", {"paths": path})[0]
        return next((entry for entry in entries if entry["type"] == "file"), None)

    def _info(self, entry: Any) -> FileInfo:
        return FileInfo(entry["path"][len(self._folder) :], entry["size"], entry["oid"])

    def stat(self, path: str) -> FileInfo | None:
        entry = self._entry(self._commit, self._in_repository(path))
        return self._info(entry) if entry else None

    def _list(self, folder: str) -> Iterator[FileInfo]:
        tree = f"{self._api}/tree/{self._commit}/{quote(self._in_repository(folder), safe='')}".rstrip("/")
        page: str | None = f"{tree}?recursive=true"
        while page:
            entries, page = self._ask(page)
            yield from (self._info(entry) for entry in entries if entry["type"] == "file")

    def modified(self, path: str) -> None:
        """A commit never changes."""

    def read(self, path: str, limit: int) -> bytes:
        file = self.stat(path)
        if file is None:
            raise NotFoundError(f"{self.url(path)} does not exist.")
        return self.read_unchanged(file, limit)

    def _read_range(self, file: FileInfo, start: int, stop: int) -> memoryview:
        path = quote(self._in_repository(file.path))
        url = f"{self._hub.endpoint}/datasets/{self._repository}/resolve/{self._commit}/{path}"

        def request() -> bytes:
            try:
                return self._hub.download(url, start, stop)
            except PermissionError:
                remedy = "If the dataset is gated, accept its terms on the hub, and set HF_TOKEN"
                raise StorageError(f"The hub refuses to give {self.url(file.path)}. {remedy}.") from None

        return memoryview(self._request(file.path, request))
