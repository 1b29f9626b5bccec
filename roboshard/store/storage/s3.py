"""`Storage` on S3, or on a server that speaks its API.

Reads and small writes go through obstore, which is the faster client. Listings and large uploads go through botocore,
a page or a part at a time: obstore cannot list past a key such as `logs//x.txt`, and cannot tell a slow upload from a
stalled one. If the configured region proves wrong, the server is asked for the right one.
"""

import contextlib
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import IO, Any

from roboshard.errors import NotFoundError, RoboshardError
from roboshard.store.storage import retry
from roboshard.store.storage.aws import account_for, forget_accounts
from roboshard.store.storage.base import FileInfo
from roboshard.store.storage.buckets import first_env
from roboshard.store.storage.clients import Client, Timeouts
from roboshard.store.storage.remote import PARALLEL_PARTS, BucketStorage

_PART_BYTES = 16 << 20
# Added to an upload's stall timeout. The kernel buffers 4 MB at once, and no progress shows while that is sent.
_SEND_BUFFER_SECONDS = 200
# For this long after the region is corrected, requests that were sent to the wrong one may still come back.
_REGION_GRACE_SECONDS = 30
_WRONG_REGION = re.compile("without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint")
# If any of these variables is set, large uploads go through obstore too, since only obstore reads them.
_OBSTORE_ONLY_VARIABLES = ("AWS_SSE_CUSTOMER_KEY_BASE64", "AWS_SSE_BUCKET_KEY_ENABLED", "AWS_CHECKSUM_ALGORITHM")
# The paths, below a store's root, of the files that roboshard names by a hash.
_HASH_NAMED_PATH = r"(shards/|objects/|work/\w+/)[0-9a-f]{64}(\.\w+)?"


def _encryption_arguments() -> dict[str, str]:
    """Return botocore's arguments for the server-side encryption that obstore's environment variables ask for."""
    arguments = {
        "ServerSideEncryption": first_env("AWS_SERVER_SIDE_ENCRYPTION"),
        "SSEKMSKeyId": first_env("AWS_SSE_KMS_KEY_ID"),
    }
    return {name: value for name, value in arguments.items() if value}


class S3Storage(BucketStorage):
    """The files below an s3:// URL."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._discovered_region = ""  # what the server reported, once the configured region had proved wrong
        self._discovered_at = 0.0

    @property
    def _region(self) -> str:
        return self._discovered_region or account_for(self._bucket).region or "us-east-1"

    def _connect(self, timeouts: Timeouts) -> Client:
        return account_for(self._bucket).obstore_client(self._prefix, self._region, timeouts)

    def _forget_credentials(self) -> None:
        forget_accounts()
        super()._forget_credentials()

    def recover(self, error: BaseException, url: str) -> None:
        """Prepare to retry a failed request, also by switching to the bucket's own region if it went to another."""
        if _WRONG_REGION.search(str(error)):
            if not self._discovered_region:
                self._discovered_region = self._discover_region()
                self._discovered_at = time.time()
                self._clients = {}
            if self._discovered_region and time.time() - self._discovered_at < _REGION_GRACE_SECONDS:
                return
        super().recover(error, url)

    def _discover_region(self) -> str:
        """Return the bucket's region, or "". Every response to HeadBucket names it in a header, even a refusal."""
        from botocore.exceptions import BotoCoreError, ClientError

        def request() -> Any:
            try:
                return self._botocore_client().head_bucket(Bucket=self._bucket.name)
            except ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                if status >= 500:
                    raise retry.status_error(status, str(error)) from None
                return error.response
            except BotoCoreError as error:
                raise OSError(str(error)) from None

        response = retry.with_retries(self.location, self.deadline, request, super().recover)
        return str(response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", ""))

    def _botocore_client(self, is_upload: bool = False) -> Any:
        stall = retry.stall_seconds(self.deadline)
        if is_upload:
            stall += _SEND_BUFFER_SECONDS
        with self._reporting_connect_errors():
            return account_for(self._bucket).botocore_client(self._region, stall)

    def _call(self, operation: str, **arguments: Any) -> Any:
        """Make one request through botocore, with no retry. It fails with an OSError that `retry` can classify."""
        from botocore.exceptions import BotoCoreError, ClientError

        if first_env("AWS_REQUEST_PAYER").lower() in ("true", "requester"):
            arguments["RequestPayer"] = "requester"
        try:
            client = self._botocore_client(is_upload="Body" in arguments)
            return getattr(client, operation)(Bucket=self._bucket.name, **arguments)
        except ClientError as error:
            raise retry.status_error(error.response["ResponseMetadata"]["HTTPStatusCode"], str(error)) from None
        except BotoCoreError as error:
            raise OSError(f"{type(error).__name__}: {error}") from None

    @property
    def _root_key(self) -> str:
        """What the S3 key of each of this storage's files starts with."""
        return f"{self._prefix}/" if self._prefix else ""

    def _key(self, path: str) -> str:
        return self._root_key + path

    def _list(self, folder: str) -> Iterator[FileInfo]:
        arguments = {"Prefix": self._key(f"{folder}/") if folder else self._root_key}
        while True:
            page = self._request(folder, partial(self._call, "list_objects_v2", **arguments))
            for entry in page.get("Contents", ()):
                if entry["Key"].endswith("/"):  # an empty object with which a web console marks a folder
                    continue
                path = entry["Key"].removeprefix(self._root_key)
                yield FileInfo(path, entry["Size"], entry["ETag"].strip('"'))
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def _upload_large(self, path: str, file: IO[bytes], size: int) -> None:
        if first_env(*_OBSTORE_ONLY_VARIABLES):
            super()._upload_large(path, file, size)
        elif size > _PART_BYTES:
            self._upload_parts(path, file, size)
        else:
            self._call("put_object", Key=self._key(path), Body=file.read(), **_encryption_arguments())

    def _upload_parts(self, path: str, file: IO[bytes], size: int) -> None:
        """Upload parts in parallel, each with its own retries. The object appears only when the last one is in."""
        upload = self._call("create_multipart_upload", Key=self._key(path), **_encryption_arguments())
        call = partial(self._call, Key=self._key(path), UploadId=upload["UploadId"])
        file_lock = threading.Lock()

        def upload_part(number: int) -> dict[str, Any]:
            with file_lock:
                file.seek((number - 1) * _PART_BYTES)
                data = file.read(_PART_BYTES)
            response = self._request(path, lambda: call("upload_part", PartNumber=number, Body=data))
            return {"PartNumber": number, "ETag": response["ETag"]}

        part_numbers = range(1, math.ceil(size / _PART_BYTES) + 1)  # S3 counts them from 1
        pool = ThreadPoolExecutor(PARALLEL_PARTS)
        try:
            parts = list(pool.map(upload_part, part_numbers))
            self._request(path, lambda: call("complete_multipart_upload", MultipartUpload={"Parts": parts}))
        except NotFoundError:
            # This also happens after a completion whose response was lost. An OSError makes the caller start again.
            raise OSError("the server no longer knows the upload") from None
        except RoboshardError:
            pool.shutdown(cancel_futures=True)
            with contextlib.suppress(OSError):  # if the abort fails too, a later sweep does it
                call("abort_multipart_upload")
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def sweep(self, alone: Callable[[], bool] | None = None) -> None:
        """Abort the store's unfinished multipart uploads, which are billed although no listing of files shows them."""
        if alone is None or self._bucket.is_anonymous:
            return
        our_keys = re.compile(re.escape(self._root_key) + _HASH_NAMED_PATH)
        with contextlib.suppress(OSError):  # the credentials may not allow listing or aborting uploads
            uploads = [upload for upload in self._unfinished_uploads() if our_keys.fullmatch(upload["Key"])]
            # `alone` is called after the listing, since whoever began one of these had registered as a writer by then.
            if uploads and alone():
                for upload in uploads:
                    self._call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])

    def _unfinished_uploads(self) -> Iterator[dict[str, Any]]:
        page_markers: dict[str, str] = {}
        while True:
            page = self._call("list_multipart_uploads", Prefix=self._root_key, **page_markers)
            yield from page.get("Uploads", ())
            if not page.get("IsTruncated"):
                return
            page_markers = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}
