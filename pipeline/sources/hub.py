"""A read-only storage for datasets on the Hugging Face Hub: hf://datasets/OWNER/NAME[@REVISION][/FOLDER].

Sources list and read a repository's files through it as they would a bucket's, without downloading the repository.
"""

import logging
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from roboshard.errors import ConfigError, NotFoundError, SourceError, StorageError
from roboshard.pipeline.sources.hub_client import ApiPage, HubClient
from roboshard.pipeline.sources.lerobot.layout import INFO
from roboshard.store.storage import FileInfo, retry
from roboshard.store.storage.remote import RemoteStorage

_ADDRESS = re.compile(
    r"hf://datasets/(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?P<folder>(?:/[^/]+)*)/?"
)
# LeRobot tags a repository with the version of its format, and reads that tag and not the branch main. Newest first.
_LEROBOT_TAGS = ("v3.0", "v2.1", "v2.0")

_log = logging.getLogger("roboshard")


class HubStorage(RemoteStorage):
    """A folder of a dataset repository, pinned to the commit that the URL's revision names when it is opened.

    Args:
        url: hf://datasets/OWNER/NAME, optionally with @REVISION and /FOLDER. Without a revision, a LeRobot dataset is
            read at its newest format tag, and any other at the branch main.

    Raises:
        ConfigError: If the URL has another form.
        SourceError: If the repository or the revision does not exist, or is private.
    """

    def __init__(self, url: str) -> None:
        match = _ADDRESS.fullmatch(url)
        if not match or ".." in url.split("/"):
            raise ConfigError(f"{url} must look like hf://datasets/OWNER/NAME, optionally with @REVISION and /FOLDER.")
        super().__init__(url)
        self._repository = match["repository"]
        self._folder = match["folder"]  # empty, or with a leading slash
        self._hub = HubClient(retry.stall_seconds(self.deadline))
        self._api = f"{self._hub.endpoint}/api/datasets/{self._repository}"
        revision = match["revision"]
        self._commit = self._pin(unquote(revision)) if revision else self._pin_default()
        self.location = f"hf://datasets/{self._repository}@{self._commit}{self._folder}"

    def _pin(self, revision: str) -> str:
        """The hash of the commit to read for a branch, a tag or a hash. The user is told which it is."""
        if re.fullmatch("[0-9a-f]{40}", revision):
            return revision
        commit = self._commit_of(revision)
        _log.info("Reading %s at %s, which is commit %s.", self._repository, revision, commit)
        return commit

    def _pin_default(self) -> str:
        """The hash of the commit to read when the URL names no revision."""
        refs = self._call_api(f"{self._api}/refs").body
        names = {ref["name"] for ref in (*refs["branches"], *refs["tags"])}
        tag = next((tag for tag in _LEROBOT_TAGS if tag in names), None)
        if tag is None or not self._file_entry(tag, INFO):
            return self._pin("main")
        commit = self._pin(tag)
        if "main" in names and self._commit_of("main") != commit:
            _log.info("LeRobot reads that tag too. The branch main is at another commit, which @main would read.")
        return commit

    def _commit_of(self, revision: str) -> str:
        url = f"{self._api}/revision/{quote(revision, safe='')}?expand=sha"
        return str(self._call_api(url).body["sha"])

    def _call_api(self, url: str, form: dict[str, str] | None = None) -> ApiPage:
        """Call the hub's API, with retries."""

        def request() -> ApiPage:
            try:
                return self._hub.call_api(url, form)
            except (PermissionError, FileNotFoundError):
                problem = f"The hub has no dataset {self._repository} with that revision and folder, or it is private"
                raise SourceError(f"{problem}. Check the name, and set HF_TOKEN if it needs one.") from None

        return self._request("", request)

    def _path_in_repository(self, path: str) -> str:
        return f"{self._folder}/{path}".strip("/")

    def _file_entry(self, revision: str, path: str) -> Any:
        """The hub's record of a file (its path, size and git object id), or None if there is no such file."""
        entries = self._call_api(f"{self._api}/paths-info/{revision}", {"paths": path}).body
        return next((entry for entry in entries if entry["type"] == "file"), None)

    def _file_info(self, entry: Any) -> FileInfo:
        # The folder's leading slash is as long as the slash that follows the folder in the entry's path.
        path_in_folder = entry["path"][len(self._folder) :]
        return FileInfo(path_in_folder, entry["size"], stamp=entry["oid"])

    def stat(self, path: str) -> FileInfo | None:
        entry = self._file_entry(self._commit, self._path_in_repository(path))
        return self._file_info(entry) if entry else None

    def _list(self, folder: str) -> Iterator[FileInfo]:
        tree = f"{self._api}/tree/{self._commit}/{quote(self._path_in_repository(folder), safe='')}".rstrip("/")
        url: str | None = f"{tree}?recursive=true"
        while url:
            page = self._call_api(url)
            yield from (self._file_info(entry) for entry in page.body if entry["type"] == "file")
            url = page.next_url

    def modified(self, path: str) -> None:
        """Files have no modification time, since a commit never changes."""

    def read(self, path: str, limit: int) -> bytes:
        file = self.stat(path)
        if file is None:
            raise NotFoundError(f"{self.url(path)} does not exist.")
        return self.read_unchanged(file, limit)

    def _read_range(self, file: FileInfo, start: int, stop: int) -> memoryview:
        path = quote(self._path_in_repository(file.path))
        url = f"{self._hub.endpoint}/datasets/{self._repository}/resolve/{self._commit}/{path}"

        def request() -> bytes:
            try:
                return self._hub.download(url, start, stop)
            except PermissionError:
                remedy = "If the dataset is gated, accept its terms on the hub, and set HF_TOKEN"
                raise StorageError(f"The hub refuses to give {self.url(file.path)}. {remedy}.") from None

        return memoryview(self._request(file.path, request))
