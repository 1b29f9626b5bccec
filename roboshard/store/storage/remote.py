"""Storage behind a URL: what all providers share, and all that https://, gs:// and az:// need."""

import contextlib
import io
import logging
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, TypeVar

from obstore import exceptions

from roboshard.errors import ConfigError, NotFoundError, StorageError, StoreError, summary
from roboshard.store.storage import retry
from roboshard.store.storage.base import Draft, FileInfo, Storage, changed, is_hidden
from roboshard.store.storage.buckets import bucket_of
from roboshard.store.storage.clients import Client, Patience, azure_client, google_client, web_client
from roboshard.store.storage.ranges import RangeReader
from roboshard.store.storage.saved_reads import SavedReads

T = TypeVar("T")

PARTS_AT_ONCE = 4
_PART = 8 << 20
_PART_SECONDS = 900  # obstore tells nothing of an upload's progress, so a part gets this long in all
_SMALL_UPLOAD = 64 << 10  # any link carries it before a request counts as stalled
_SECOND_CHANCE = 0.3  # seconds

_log = logging.getLogger("roboshard")


def _info(path: str, meta: Any) -> FileInfo:
    return FileInfo(path, meta["size"], (meta["e_tag"] or f"{meta['last_modified']:%F %T}").strip('"'))


class RemoteStorage(Storage):
    """A web server's folder, and the base of the other providers."""

    is_remote = True

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        self.can_list = not url.startswith("http")
        self.deadline = retry.default_deadline()
        self._prefix = self.location.partition("://")[2].partition("/")[2].strip("/")  # below the bucket
        self._has_keys = False
        self._was_accepted = False  # once it was, keys that fail have been rotated, and are not simply wrong
        self._first_rejected = math.inf
        self._clients: dict[Patience, Client] = {}
        self._keys_read = -math.inf  # when they were last read anew
        self._saved: SavedReads | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Each process connects for itself, with its own credentials.
        return vars(self) | {"_clients": {}, "_keys_read": -math.inf, "_first_rejected": math.inf, "_saved": None}

    @property
    def client(self) -> Client:
        return self.client_with(Patience(retry.stall_seconds(self.deadline)))

    def client_with(self, patience: Patience) -> Client:
        clients = self._clients  # another thread may replace them meanwhile
        if patience not in clients:
            with self._connecting():
                clients[patience] = self._connect(patience)
        return clients[patience]

    def _connect(self, patience: Patience) -> Client:
        return web_client(self.location, patience)

    @contextlib.contextmanager
    def _connecting(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, ValueError) as error:
            if self._was_accepted:  # a file of keys may be half written
                raise retry.KeysError(summary(error)) from None
            raise ConfigError(f"Cannot use {self.location}: {summary(error)}") from None

    def _forget_keys(self) -> None:
        self._clients = {}

    def recover(self, error: BaseException, url: str) -> None:
        """Get ready to try a failed request again, or raise if that is of no use."""
        if not self._has_keys:
            retry.raise_if_final(error, url)
            return
        now = time.monotonic()
        if retry.rejects_keys(error) and not self._was_accepted:
            # They are wrong, unless this process read them for another bucket and they have been rotated since.
            self._first_rejected = min(self._first_rejected, now)
            if now - self._first_rejected > _SECOND_CHANCE:
                retry.raise_if_final(error, url)
        elif not (retry.lacks_keys(error) or retry.rejects_keys(error)):
            self._was_accepted |= retry.is_absence(error)
            retry.raise_if_final(error, url)
            return
        elif now - self._keys_read > 60:
            found = f"The keys for {self.location} are missing or out of date, and are read again"
            _log.warning("%s for up to %g s. (%s)", found, self.deadline, summary(error))
        self._read_keys_again()

    def _read_keys_again(self) -> None:
        if time.monotonic() - self._keys_read > 0.5:  # hundreds of requests fail together
            self._keys_read = time.monotonic()
            self._forget_keys()

    def _request(self, path: str, request: Callable[[], T]) -> T:
        answer = retry.retrying(self.url(path), self.deadline, request, self.recover)
        self._was_accepted = True
        return answer

    def _refuse_web(self, what: str) -> None:
        if not self.can_list:
            raise StoreError(f"{self.location} is on a web server, which cannot be {what}.")

    def _head(self, path: str) -> Any:
        def request() -> Any:
            try:
                return self.client.head(path)
            except (exceptions.BaseError, OSError) as error:
                if not retry.is_refusal(error):
                    raise
            return self.client.get(path).meta  # whose refusal has a body, which says why

        try:
            return self._request(path, request)
        except NotFoundError:
            return None

    def stat(self, path: str) -> FileInfo | None:
        return _info(path, meta) if (meta := self._head(path)) else None

    def list(self, folder: str = "") -> Iterator[FileInfo]:
        self._refuse_web("listed")
        return (file for file in self._list(folder) if not any(map(is_hidden, file.path.split("/"))))

    def _list(self, folder: str) -> Iterator[FileInfo]:
        by_page = Patience(retry.stall_seconds(self.deadline), retry_for=self.deadline)
        for meta in self._request(folder, lambda: self.client_with(by_page).list(folder or None).collect()):
            yield _info(meta["path"], meta)

    def modified(self, path: str) -> float | None:
        return meta["last_modified"].timestamp() if (meta := self._head(path)) else None

    def open(self, file: FileInfo) -> io.RawIOBase:
        if "" in file.path.split("/") or min(file.path) < " ":
            found = f"{self.url(file.path)!r} has a doubled slash or a control character in its name"
            raise StorageError(f"{found}, and cannot be read. Rename or move it.")
        return RangeReader(file.size, partial(self._saved_or_read, file))

    @contextlib.contextmanager
    def saving_reads(self, saved: SavedReads | None) -> Iterator[None]:
        before = self._saved
        self._saved = saved
        try:
            yield
        finally:
            self._saved = before

    def _saved_or_read(self, file: FileInfo, start: int, stop: int) -> memoryview:
        read = partial(self._read_range, file, start, stop)
        return self._saved.get((file.path, file.size, file.stamp, start, stop), read) if self._saved else read()

    def blocks(self, file: FileInfo) -> Iterator[bytes]:
        for start in range(0, file.size, _PART):
            yield bytes(self._read_range(file, start, min(start + _PART, file.size)))

    def _read_range(self, file: FileInfo, start: int, stop: int) -> memoryview:
        def request() -> memoryview:
            result = self.client.get(file.path, options={"range": (start, stop)})
            found = _info(file.path, result.meta)
            # A web server's ETags can differ from one mirror to the next.
            if found.size != file.size or (self.can_list and file.stamp not in ("", found.stamp)):
                raise changed(self.url(file.path))
            data = memoryview(result.bytes())
            if len(data) != stop - start:
                raise OSError(f"got {len(data)} of {stop - start} bytes")
            return data

        return self._request(file.path, request)

    def read(self, path: str, limit: int) -> bytes:
        def request() -> bytes:
            result = self.client.get(path)
            if result.meta["size"] > limit:
                raise self._too_large(path, limit)
            return result.bytes().to_bytes()

        return self._request(path, request)

    def write(self, path: str, data: bytes) -> None:
        self._refuse_web("written to")
        self._upload(path, io.BytesIO(data))

    def _upload(self, path: str, file: IO[bytes]) -> None:
        size = file.seek(0, io.SEEK_END)

        def request() -> None:
            file.seek(0)
            if size > _SMALL_UPLOAD:
                self._upload_large(path, file, size)
            else:
                self.client.put(path, file.read(), use_multipart=False)

        self._request(path, request)

    def _upload_large(self, path: str, file: IO[bytes], size: int) -> None:
        """An object appears only when its last part is in, so a killed upload publishes nothing."""
        by_part = self.client_with(Patience(_PART_SECONDS, retry_for=self.deadline))
        by_part.put(path, file, chunk_size=_PART, max_concurrency=PARTS_AT_ONCE)

    def swap(self, path: str, expected: Callable[[bytes | None], bool], data: bytes) -> bool:
        def request() -> bool:
            condition: Any = "create"
            content = None
            with contextlib.suppress(FileNotFoundError, exceptions.NotFoundError):
                result = self.client.get(path)
                condition = {key: value for key, value in result.meta.items() if key in ("e_tag", "version") and value}
                content = result.bytes().to_bytes()
            if content == data:  # also after a put whose answer was lost
                return True
            if not expected(content):
                return False
            try:
                self.client.put(path, data, mode=condition, use_multipart=False)
            except (exceptions.PreconditionError, exceptions.AlreadyExistsError):
                # Another put came first (412), or is under way and may yet fail (409). Reading again tells which.
                raise OSError("another writer got in between") from None
            return True

        self._refuse_web("written to")
        return self._request(path, request)

    @contextlib.contextmanager
    def draft(self) -> Iterator[Draft]:
        self._refuse_web("written to")
        with self.scratch() as file:
            yield Draft(file, partial(self._upload, file=file))

    def sweep(self, alone: Callable[[], bool] | None = None) -> None:
        """Only S3's unfinished uploads can be found."""

    def delete(self, path: str) -> None:
        self._refuse_web("written to")
        with contextlib.suppress(NotFoundError):
            self._request(path, lambda: self.client.delete(path))


class BucketStorage(RemoteStorage):
    """The base of the providers that have buckets, and keys for them."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._bucket = bucket_of(url)
        self._has_keys = not self._bucket.is_anonymous


class GoogleStorage(BucketStorage):
    def _connect(self, patience: Patience) -> Client:
        return google_client(self._bucket, self._prefix, patience)


class AzureStorage(BucketStorage):
    def _connect(self, patience: Patience) -> Client:
        return azure_client(self._bucket, self._prefix, patience)
