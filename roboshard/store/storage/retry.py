"""Which failures of a request are worth another try, and for how long.

obstore tells most failures apart only in their text, so the other clients' errors are put in its words.
"""

import os
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from obstore import exceptions

from roboshard.errors import ConfigError, NotFoundError, StorageError, summary

T = TypeVar("T")

_STALL = 30.0  # seconds
_REQUEST_ERRORS = (exceptions.BaseError, OSError)
_REFUSALS = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError, PermissionError)
_REJECTED = re.compile(
    r"""
    status\ code:\ (3\d\d|(?!408|429)4\d\d(?!.*RequestTimeout)|501|505|507)
    | without\ LOCATION | non-partial\ response | [Hh]eader\ missing | invalid\ \w+\ response
    """,
    re.DOTALL | re.VERBOSE,
)
_UNTRUSTED = re.compile("InvalidCertificate|CERTIFICATE_VERIFY_FAILED")
_UNUSABLE = re.compile("builder error|Invalid endpoint|Parameter validation failed")
_NO_KEYS = re.compile("credential provider|performing token request|CredentialRetrievalError")
_STALE_KEYS = re.compile(
    r"""
    ExpiredToken | InvalidToken | TokenRefreshRequired | InvalidAccessKeyId | SignatureDoesNotMatch  # S3
    | AuthenticationFailed | AuthorizationFailure  # Azure
    | status\ code:\ 401
    """,
    re.VERBOSE,
)


class KeysError(OSError):
    """The keys could not be read or fetched."""


def status_error(status: int, detail: str) -> OSError:
    """The error for a server's answer."""
    kinds: dict[int, type[OSError]] = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
    return kinds.get(status, OSError)(f"status code: {status}: {detail}")


def default_deadline() -> float:
    """Seconds for which one request is retried."""
    text = os.environ.get("ROBOSHARD_DEADLINE", "120")
    if not re.fullmatch(r"\d+\.?\d*", text):
        raise ConfigError(f"ROBOSHARD_DEADLINE is {text!r}; it must be a number of seconds.")
    return float(text)


def stall_seconds(deadline: float) -> float:
    """How long a request may go without sending or receiving anything."""
    return min(_STALL, max(deadline, 1.0))


def is_stall(error: BaseException) -> bool:
    return bool(re.search("TimedOut|timed out|(Read|Connect)Timeout", str(error)))


def is_absence(error: BaseException) -> bool:
    return isinstance(error, FileNotFoundError | exceptions.NotFoundError)


def is_refusal(error: BaseException) -> bool:
    return isinstance(error, _REFUSALS) or "status code: 400" in str(error)


def lacks_keys(error: BaseException) -> bool:
    return isinstance(error, KeysError) or bool(_NO_KEYS.search(str(error)))


def rejects_keys(error: BaseException) -> bool:
    """Whether the server does not know the keys, as opposed to knowing them and not allowing the request."""
    return bool(_STALE_KEYS.search(str(error)))


def raise_if_final(error: BaseException, url: str) -> None:
    text, cause = str(error), summary(error)
    if is_absence(error):
        raise NotFoundError(f"{url} does not exist.") from None
    if isinstance(error, _REFUSALS) or "ExpiredToken" in text:
        raise StorageError(f"Access to {url} was refused. Check the credentials. ({cause})") from None
    if isinstance(error, exceptions.InvalidPathError):
        raise StorageError(f"{url} has an object whose name cannot be read. Rename or move it. ({cause})") from None
    if _UNTRUSTED.search(text):
        remedy = "Name its authority's file in AWS_CA_BUNDLE for S3, or else in SSL_CERT_FILE"
        raise StorageError(f"The certificate of the server of {url} is not trusted. {remedy}.") from None
    if _UNUSABLE.search(text):
        raise StorageError(f"No request can be made for {url}: {cause}") from None
    if isinstance(error, exceptions.NotSupportedError) or _REJECTED.search(text):
        raise StorageError(f"The server rejected a request for {url}: {cause}") from None


def pause(failures: int) -> float:
    """Seconds to wait. The jitter keeps many throttled readers from coming back together."""
    return random.uniform(0.5, 1.0) * min(0.05 * 2.0 ** min(failures, 10), 5.0)


def gave_up(url: str, deadline: float, error: BaseException) -> StorageError:
    cause = "The server did not answer." if is_stall(error) else f"The last failure: {summary(error)}"
    return StorageError(f"Gave up on {url} after {deadline:g} s. {cause}")


def retrying(url: str, deadline: float, request: Callable[[], T], recover: Callable[[BaseException, str], None]) -> T:
    """Make a request until it succeeds. `recover` gets each failure and the URL, and raises if it is final."""
    end: float | None = None  # counted from the first failure, since a slow transfer may rightly take longer
    failures = 0
    while True:
        try:
            return request()
        except _REQUEST_ERRORS as error:
            recover(error, url)
            end = end or time.monotonic() + deadline
            wait = pause(failures)
            if time.monotonic() + wait > end:
                raise gave_up(url, deadline, error) from None
        time.sleep(wait)
        failures += 1
