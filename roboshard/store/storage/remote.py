"""`Storage` behind a URL, through the obstore library.

`RemoteStorage` reads from a web server, and is also the base class of every provider. It retries failed requests, and
reloads credentials that are rotated during a run. gs:// and az:// differ from it only in their client, and are at the
end of this file. s3:// needs more, and is in s3.py.
"""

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
from roboshard.store.storage.base import BLOCK_BYTES, Draft, FileInfo, Storage, changed, is_hidden
from roboshard.store.storage.buckets import bucket_of
from roboshard.store.storage.clients import Client, Timeouts, azure_client, google_client, web_client
from roboshard.store.storage.ranges import RangeReader
from roboshard.store.storage.saved_reads import SavedReads

T = TypeVar("T")

PARALLEL_PARTS = 4  # of a multipart upload
_PART_BYTES = 8 << 20
_PART_SECONDS = 900  # obstore does not report an upload's progress, so each part gets this long in all
_SMALL_UPLOAD_BYTES = 64 << 10  # even a slow connection carries this much before a request counts as stalled

_UNPROVEN_CREDENTIALS_SECONDS = 0.3  # for how long credentials that have never worked are retried
_SECONDS_BETWEEN_RELOADS = 0.5  # hundreds of requests can fail together, and one reload serves them all
_SECONDS_BETWEEN_WARNINGS = 60

_log = logging.getLogger("roboshard")


def _file_info(path: str, metadata: Any) -> FileInfo:
    stamp = metadata["e_tag"] or f"{metadata['last_modified']:%F %T}"
    return FileInfo(path, metadata["size"], stamp.strip('"'))


class RemoteStorage(Storage):
    """The files below a URL. This class itself speaks plain HTTP, so it can neither list nor write.

    Attributes:
        deadline: Seconds for which a failing request is retried.
    """

    is_remote = True

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        self.can_list = not url.startswith("http")
        self.deadline = retry.default_deadline()
        bucket_and_prefix = self.location.partition("://")[2]
        self._prefix = bucket_and_prefix.partition("/")[2].strip("/")
        self._clients: dict[Timeouts, Client] = {}
        self._saved_reads: SavedReads | None = None

        self._uses_credentials = False
        # Once credentials have worked, a rejection means that they have been rotated, and not that they are wrong.
        self._credentials_have_worked = False
        self._first_rejected_at = math.inf  # by the monotonic clock, like the next
        self._last_reload_at = -math.inf

    def __getstate__(self) -> dict[str, Any]:
        # Each process connects for itself, with its own credentials and its own clock.
        return vars(self) | {
            "_clients": {},
            "_saved_reads": None,
            "_first_rejected_at": math.inf,
            "_last_reload_at": -math.inf,
        }

    # Clients and retries.

    @property
    def client(self) -> Client:
        """The obstore client for ordinary requests. It does not retry them."""
        return self.client_with(Timeouts(retry.stall_seconds(self.deadline)))

    def client_with(self, timeouts: Timeouts) -> Client:
        """Return an obstore client with these timeouts, which is made on first use."""
        clients = self._clients  # another thread may replace the attribute meanwhile
        if timeouts not in clients:
            with self._reporting_connect_errors():
                clients[timeouts] = self._connect(timeouts)
        return clients[timeouts]

    def _connect(self, timeouts: Timeouts) -> Client:
        return web_client(self.location, timeouts)

    @contextlib.contextmanager
    def _reporting_connect_errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, ValueError) as error:
            if self._credentials_have_worked:  # their file may be half rewritten, so raise an error that is retried
                raise retry.KeysError(summary(error)) from None
            raise ConfigError(f"Cannot use {self.location}: {summary(error)}") from None

    def _request(self, path: str, request: Callable[[], T]) -> T:
        """Call `request`, with retries. `path` is for messages."""
        result = retry.with_retries(self.url(path), self.deadline, request, self.recover)
        self._credentials_have_worked = True
        return result

    def recover(self, error: BaseException, url: str) -> None:
        """Prepare to retry a failed request, by reloading the credentials if they were the cause.

        Args:
            error: What the request raised.
            url: What was requested, for messages.

        Raises:
            NotFoundError: There is no such file.
            StorageError: A retry cannot help for another reason.
        """
        if not self._uses_credentials:
            retry.raise_if_permanent(error, url)
            return

        is_rejected = retry.is_invalid_credentials(error)
        if not is_rejected and not retry.is_missing_credentials(error):
            if retry.is_not_found(error):  # the server accepted the credentials before it looked for the file
                self._credentials_have_worked = True
            retry.raise_if_permanent(error, url)
            return

        now = time.monotonic()
        if is_rejected and not self._credentials_have_worked:
            # They are most likely wrong. But this process may have cached them for another bucket before they were
            # rotated, so they are reloaded for a moment all the same.
            self._first_rejected_at = min(self._first_rejected_at, now)
            if now - self._first_rejected_at > _UNPROVEN_CREDENTIALS_SECONDS:
                retry.raise_if_permanent(error, url)
        elif now - self._last_reload_at > _SECONDS_BETWEEN_WARNINGS:
            problem = f"The keys for {self.location} are missing or out of date, and are read again"
            _log.warning("%s for up to %g s. (%s)", problem, self.deadline, summary(error))

        if time.monotonic() - self._last_reload_at > _SECONDS_BETWEEN_RELOADS:
            self._last_reload_at = time.monotonic()
            self._forget_credentials()

    def _forget_credentials(self) -> None:
        """Make the next request read the credentials again."""
        self._clients = {}

    def _refuse_on_web_server(self, action: str) -> None:
        if not self.can_list:
            raise StoreError(f"{self.location} is on a web server, which cannot be {action}.")

    # Metadata.

    def stat(self, path: str) -> FileInfo | None:
        metadata = self._head(path)
        return _file_info(path, metadata) if metadata else None

    def modified(self, path: str) -> float | None:
        metadata = self._head(path)
        return metadata["last_modified"].timestamp() if metadata else None

    def _head(self, path: str) -> Any:
        """Return obstore's metadata of a file, or None if there is no such file."""

        def request() -> Any:
            try:
                return self.client.head(path)
            except (exceptions.BaseError, OSError) as error:
                if not retry.is_refusal(error):
                    raise
            # A refused HEAD has no body to say why, so ask again with a GET, whose refusal has one.
            return self.client.get(path).meta

        try:
            return self._request(path, request)
        except NotFoundError:
            return None

    def list(self, folder: str = "") -> Iterator[FileInfo]:
        self._refuse_on_web_server("listed")
        return (file for file in self._list(folder) if not any(map(is_hidden, file.path.split("/"))))

    def _list(self, folder: str) -> Iterator[FileInfo]:
        """Yield the files below a folder, hidden ones included."""
        retrying_each_page = Timeouts(retry.stall_seconds(self.deadline), retry_for=self.deadline)
        listing = self._request(folder, lambda: self.client_with(retrying_each_page).list(folder or None).collect())
        for metadata in listing:
            yield _file_info(metadata["path"], metadata)

    # Reading.

    def open(self, file: FileInfo) -> io.RawIOBase:
        has_doubled_slash = "" in file.path.split("/")
        has_control_character = any(character < " " for character in file.path)
        if has_doubled_slash or has_control_character:
            raise StorageError(
                f"{self.url(file.path)!r} has a doubled slash or a control character in its name, "
                "and cannot be read. Rename or move it."
            )
        return RangeReader(file.size, partial(self._read_range_cached, file))

    @contextlib.contextmanager
    def saving_reads(self, saved: SavedReads | None) -> Iterator[None]:
        previous = self._saved_reads
        self._saved_reads = saved
        try:
            yield
        finally:
            self._saved_reads = previous

    def blocks(self, file: FileInfo) -> Iterator[bytes]:
        for start in range(0, file.size, BLOCK_BYTES):
            yield bytes(self._read_range(file, start, min(start + BLOCK_BYTES, file.size)))

    def _read_range_cached(self, file: FileInfo, start: int, stop: int) -> memoryview:
        fetch = partial(self._read_range, file, start, stop)
        if self._saved_reads is None:
            return fetch()
        return self._saved_reads.get((file.path, file.size, file.stamp, start, stop), fetch)

    def _read_range(self, file: FileInfo, start: int, stop: int) -> memoryview:
        """Fetch bytes start .. stop - 1 of a file, and raise if it no longer matches `file`."""

        def request() -> memoryview:
            response = self.client.get(file.path, options={"range": (start, stop)})
            current = _file_info(file.path, response.meta)
            # A web server's ETags are not compared, since they can differ from one mirror to the next.
            compares_stamps = self.can_list and file.stamp != ""
            if current.size != file.size or (compares_stamps and current.stamp != file.stamp):
                raise changed(self.url(file.path))
            data = memoryview(response.bytes())
            if len(data) != stop - start:
                raise OSError(f"got {len(data)} of {stop - start} bytes")
            return data

        return self._request(file.path, request)

    def read(self, path: str, limit: int) -> bytes:
        def request() -> bytes:
            response = self.client.get(path)
            if response.meta["size"] > limit:
                raise self._too_large(path, limit)
            return response.bytes().to_bytes()

        return self._request(path, request)

    # Writing.

    def write(self, path: str, data: bytes) -> None:
        self._refuse_on_web_server("written to")
        self._upload(path, io.BytesIO(data))

    @contextlib.contextmanager
    def draft(self) -> Iterator[Draft]:
        self._refuse_on_web_server("written to")
        with self.scratch() as file:
            yield Draft(file, partial(self._upload, file=file))

    def _upload(self, path: str, file: IO[bytes]) -> None:
        size = file.seek(0, io.SEEK_END)

        def request() -> None:
            file.seek(0)
            if size > _SMALL_UPLOAD_BYTES:
                self._upload_large(path, file, size)
            else:
                self.client.put(path, file.read(), use_multipart=False)

        self._request(path, request)

    def _upload_large(self, path: str, file: IO[bytes], size: int) -> None:
        """Upload in parts. The object appears only when its last part is in, so a killed upload publishes nothing."""
        retrying_each_part = Timeouts(_PART_SECONDS, retry_for=self.deadline)
        self.client_with(retrying_each_part).put(path, file, chunk_size=_PART_BYTES, max_concurrency=PARALLEL_PARTS)

    def swap(self, path: str, expected: Callable[[bytes | None], bool], data: bytes) -> bool:
        def request() -> bool:
            # The put is conditional: on the file still being absent, or on its still being the one that is read here.
            condition: Any = "create"
            content = None
            with contextlib.suppress(FileNotFoundError, exceptions.NotFoundError):
                response = self.client.get(path)
                condition = {key: response.meta.get(key) for key in ("e_tag", "version") if response.meta.get(key)}
                content = response.bytes().to_bytes()
            if content == data:  # which is also how a retry ends after a put whose response was lost
                return True
            if not expected(content):
                return False
            try:
                self.client.put(path, data, mode=condition, use_multipart=False)
            except (exceptions.PreconditionError, exceptions.AlreadyExistsError):
                # Another put came first (412), or is under way and may yet fail (409). An OSError is retried, and the
                # next attempt's read tells which it was.
                raise OSError("another writer got in between") from None
            return True

        self._refuse_on_web_server("written to")
        return self._request(path, request)

    def sweep(self, alone: Callable[[], bool] | None = None) -> None:
        """Do nothing, since unfinished uploads can be listed only on S3."""

    def delete(self, path: str) -> None:
        self._refuse_on_web_server("written to")
        with contextlib.suppress(NotFoundError):
            self._request(path, lambda: self.client.delete(path))


class BucketStorage(RemoteStorage):
    """The base class of the providers that have buckets, and credentials for them."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._bucket = bucket_of(url)
        self._uses_credentials = not self._bucket.is_anonymous


class GoogleStorage(BucketStorage):
    """The files below a gs:// URL."""

    def _connect(self, timeouts: Timeouts) -> Client:
        return google_client(self._bucket, self._prefix, timeouts)


class AzureStorage(BucketStorage):
    """The files below an az:// URL."""

    def _connect(self, timeouts: Timeouts) -> Client:
        return azure_client(self._bucket, self._prefix, timeouts)
