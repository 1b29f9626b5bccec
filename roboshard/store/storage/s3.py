"""Storage on S3.

Reads go through obstore, which is the faster client. Listings and uploads go through botocore, a page or a part at a
time: obstore cannot list past a key such as `logs//x.txt`, and cannot tell a slow upload from a stalled one.
"""

import contextlib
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
from roboshard.store.storage.buckets import variable
from roboshard.store.storage.clients import Client, Patience
from roboshard.store.storage.remote import PARTS_AT_ONCE, BucketStorage

_PART = 16 << 20
_IN_FLIGHT = 30  # seconds
_DRAINING = 200  # seconds. The kernel takes 4 MB of an upload at once, and no progress shows while that leaves it
_WRONG_REGION = re.compile("without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint")
# obstore's variables for an upload that are not passed on to botocore.
_ONLY_OBSTORE = ("AWS_SSE_CUSTOMER_KEY_BASE64", "AWS_SSE_BUCKET_KEY_ENABLED", "AWS_CHECKSUM_ALGORITHM")


def _encryption() -> dict[str, str]:
    """What obstore's variables ask of each new object."""
    asked = {"ServerSideEncryption": "AWS_SERVER_SIDE_ENCRYPTION", "SSEKMSKeyId": "AWS_SSE_KMS_KEY_ID"}
    return {argument: variable(name) for argument, name in asked.items() if variable(name)}


class S3Storage(BucketStorage):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._found_region = ""  # the server's word, once the configured region has proved wrong
        self._found_at = 0.0

    @property
    def _region(self) -> str:
        return self._found_region or account_for(self._bucket).region or "us-east-1"

    def _connect(self, patience: Patience) -> Client:
        return account_for(self._bucket).obstore_client(self._prefix, self._region, patience)

    def _forget_keys(self) -> None:
        forget_accounts()
        super()._forget_keys()

    def recover(self, error: BaseException, url: str) -> None:
        is_elsewhere = _WRONG_REGION.search(str(error))
        if is_elsewhere and not self._found_region:
            self._found_region = self._ask_region()
            self._found_at = time.time()
            self._clients = {}
        # For a moment, other requests that were sent to the wrong region come back too.
        if not (is_elsewhere and self._found_region and time.time() - self._found_at < _IN_FLIGHT):
            super().recover(error, url)

    def _ask_region(self) -> str:
        """S3 names a bucket's region in a header of every answer to this request, even a refusal."""
        from botocore.exceptions import BotoCoreError, ClientError

        def request() -> Any:
            try:
                return self._botocore().head_bucket(Bucket=self._bucket.name)
            except ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                if status >= 500:
                    raise retry.status_error(status, str(error)) from None
                return error.response
            except BotoCoreError as error:
                raise OSError(str(error)) from None

        answer = retry.retrying(self.location, self.deadline, request, super().recover)
        return str(answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", ""))

    def _botocore(self, is_upload: bool = False) -> Any:
        stall = retry.stall_seconds(self.deadline) + (_DRAINING if is_upload else 0)
        with self._connecting():
            return account_for(self._bucket).botocore_client(self._region, stall)

    def _call(self, operation: str, **arguments: Any) -> Any:
        """One request through botocore, whose failures are put as `retry` knows them."""
        from botocore.exceptions import BotoCoreError, ClientError

        if variable("AWS_REQUEST_PAYER").lower() in ("true", "requester"):
            arguments["RequestPayer"] = "requester"
        try:
            return getattr(self._botocore(is_upload="Body" in arguments), operation)(
                Bucket=self._bucket.name, **arguments
            )
        except ClientError as error:
            raise retry.status_error(error.response["ResponseMetadata"]["HTTPStatusCode"], str(error)) from None
        except BotoCoreError as error:
            raise OSError(f"{type(error).__name__}: {error}") from None

    def _key(self, path: str) -> str:
        return f"{self._prefix}/{path}" if self._prefix else path

    def _list(self, folder: str) -> Iterator[FileInfo]:
        arguments = {"Prefix": self._key(f"{folder}/" if folder else "")}
        while True:
            page = self._request(folder, partial(self._call, "list_objects_v2", **arguments))
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):  # as consoles mark a folder
                    yield FileInfo(entry["Key"].removeprefix(self._key("")), entry["Size"], entry["ETag"].strip('"'))
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def _upload_large(self, path: str, file: IO[bytes], size: int) -> None:
        if variable(*_ONLY_OBSTORE):
            super()._upload_large(path, file, size)
        elif size > _PART:
            self._upload_parts(path, file, size)
        else:
            self._call("put_object", Key=self._key(path), Body=file.read(), **_encryption())

    def _upload_parts(self, path: str, file: IO[bytes], size: int) -> None:
        """An object appears only when its last part is in, so a killed upload publishes nothing."""
        begun = self._call("create_multipart_upload", Key=self._key(path), **_encryption())
        call = partial(self._call, Key=self._key(path), UploadId=begun["UploadId"])
        reading = threading.Lock()

        def send(number: int) -> dict[str, Any]:
            with reading:
                file.seek((number - 1) * _PART)
                data = file.read(_PART)
            answer = self._request(path, lambda: call("upload_part", PartNumber=number, Body=data))
            return {"PartNumber": number, "ETag": answer["ETag"]}

        pool = ThreadPoolExecutor(PARTS_AT_ONCE)
        try:
            parts = list(pool.map(send, range(1, -(-size // _PART) + 1)))
            self._request(path, lambda: call("complete_multipart_upload", MultipartUpload={"Parts": parts}))
        except NotFoundError:  # also after a completion whose answer was lost
            raise OSError("the server no longer knows the upload") from None
        except RoboshardError:
            pool.shutdown(cancel_futures=True)
            with contextlib.suppress(OSError):  # a later sweep does it
                call("abort_multipart_upload")
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def sweep(self, alone: Callable[[], bool] | None = None) -> None:
        """Drop the store's unfinished uploads, which are billed and never listed."""
        if alone is None or self._bucket.is_anonymous:
            return
        ours = re.compile(re.escape(self._key("")) + r"(shards/|objects/|work/\w+/)[0-9a-f]{64}(\.\w+)?")
        with contextlib.suppress(OSError):  # the keys may not allow it
            found = [upload for upload in self._uploads() if ours.fullmatch(upload["Key"])]
            # Asked after the listing: whoever began one of these held a lease by then.
            for upload in found if found and alone() else ():
                self._call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])

    def _uploads(self) -> Iterator[dict[str, Any]]:
        after: dict[str, str] = {}
        while True:
            page = self._call("list_multipart_uploads", Prefix=self._key(""), **after)
            yield from page.get("Uploads", ())
            if not page.get("IsTruncated"):
                return
            after = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}
