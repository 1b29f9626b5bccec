"""Retrying requests to object stores: which failures are worth another try, and for how long.

obstore raises few distinct exception types, so most failures are classified by their message. Errors from other HTTP
clients are first reworded as obstore's, by `status_error`, so that the same patterns match them.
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

_MAX_STALL_SECONDS = 30.0
_FIRST_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 5.0
_MAX_DOUBLINGS = 10  # of the backoff, so that the power cannot overflow

_REQUEST_ERRORS = (exceptions.BaseError, OSError)
_PERMISSION_ERRORS = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError, PermissionError)
_PERMANENT_REJECTION = re.compile(
    r"""
    status\ code:\ (
        3\d\d  # a redirect that the client did not follow
        | (?!408|429)4\d\d(?!.*RequestTimeout)  # a client error, other than a timeout or throttling
        | 501|505|507  # not implemented, unsupported HTTP version, or out of space
    )
    | without\ LOCATION | non-partial\ response | [Hh]eader\ missing | invalid\ \w+\ response  # a malformed response
    """,
    re.DOTALL | re.VERBOSE,
)
_TIMEOUT = re.compile("TimedOut|timed out|(Read|Connect)Timeout")
_UNTRUSTED_CERTIFICATE = re.compile("InvalidCertificate|CERTIFICATE_VERIFY_FAILED")
_MALFORMED_REQUEST = re.compile("builder error|Invalid endpoint|Parameter validation failed")
_MISSING_CREDENTIALS = re.compile("credential provider|performing token request|CredentialRetrievalError")
_INVALID_CREDENTIALS = re.compile(
    r"""
    ExpiredToken | InvalidToken | TokenRefreshRequired | InvalidAccessKeyId | SignatureDoesNotMatch  # S3
    | AuthenticationFailed | AuthorizationFailure  # Azure
    | status\ code:\ 401
    """,
    re.VERBOSE,
)


class KeysError(OSError):
    """The credentials could not be read or fetched. That may pass, so the request is retried."""


def status_error(status: int, detail: str) -> OSError:
    """Return an error for an HTTP status, worded as obstore would word it."""
    classes: dict[int, type[OSError]] = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
    error_class = classes.get(status, OSError)
    return error_class(f"status code: {status}: {detail}")


def default_deadline() -> float:
    """Return the number of seconds for which one request is retried, from ROBOSHARD_DEADLINE."""
    text = os.environ.get("ROBOSHARD_DEADLINE", "120")
    if not re.fullmatch(r"\d+\.?\d*", text):
        raise ConfigError(f"ROBOSHARD_DEADLINE is {text!r}; it must be a number of seconds.")
    return float(text)


def stall_seconds(deadline: float) -> float:
    """Return how long a request may go without sending or receiving anything: the deadline, kept within 1 to 30 s."""
    return min(_MAX_STALL_SECONDS, max(deadline, 1.0))


def is_stall(error: BaseException) -> bool:
    """Whether the request timed out."""
    return bool(_TIMEOUT.search(str(error)))


def is_not_found(error: BaseException) -> bool:
    return isinstance(error, FileNotFoundError | exceptions.NotFoundError)


def is_refusal(error: BaseException) -> bool:
    """Whether the server denied the request. That includes status 400, which S3 gives for an expired token."""
    return isinstance(error, _PERMISSION_ERRORS) or "status code: 400" in str(error)


def is_missing_credentials(error: BaseException) -> bool:
    """Whether the client could not get credentials to sign the request with."""
    return isinstance(error, KeysError) or bool(_MISSING_CREDENTIALS.search(str(error)))


def is_invalid_credentials(error: BaseException) -> bool:
    """Whether the server does not accept the credentials at all, as opposed to denying them this one request."""
    return bool(_INVALID_CREDENTIALS.search(str(error)))


def raise_if_permanent(error: BaseException, url: str) -> None:
    """Raise NotFoundError or StorageError if a retry cannot help. Otherwise do nothing."""
    text = str(error)
    cause = summary(error)
    if is_not_found(error):
        raise NotFoundError(f"{url} does not exist.") from None
    if isinstance(error, _PERMISSION_ERRORS) or "ExpiredToken" in text:
        raise StorageError(f"Access to {url} was refused. Check the credentials. ({cause})") from None
    if isinstance(error, exceptions.InvalidPathError):
        raise StorageError(f"{url} has an object whose name cannot be read. Rename or move it. ({cause})") from None
    if _UNTRUSTED_CERTIFICATE.search(text):
        raise StorageError(
            f"The certificate of the server of {url} is not trusted. "
            "Name its authority's file in AWS_CA_BUNDLE for S3, or else in SSL_CERT_FILE."
        ) from None
    if _MALFORMED_REQUEST.search(text):
        raise StorageError(f"No request can be made for {url}: {cause}") from None
    if isinstance(error, exceptions.NotSupportedError) or _PERMANENT_REJECTION.search(text):
        raise StorageError(f"The server rejected a request for {url}: {cause}") from None


def pause(failures: int) -> float:
    """Return the seconds to wait before a retry. `failures` counts those before the one that has just happened.

    The wait grows exponentially. Its jitter keeps many throttled readers from all coming back together.
    """
    backoff = _FIRST_BACKOFF_SECONDS * 2.0 ** min(failures, _MAX_DOUBLINGS)
    return random.uniform(0.5, 1.0) * min(backoff, _MAX_BACKOFF_SECONDS)


def gave_up(url: str, deadline: float, error: BaseException) -> StorageError:
    """Return the error for a request that was still failing, last with `error`, after `deadline` seconds."""
    cause = "The server did not answer." if is_stall(error) else f"The last failure: {summary(error)}"
    return StorageError(f"Gave up on {url} after {deadline:g} s. {cause}")


def with_retries(
    url: str, deadline: float, request: Callable[[], T], recover: Callable[[BaseException, str], None]
) -> T:
    """Make a request until it succeeds, and return its result.

    Args:
        url: What is requested, for messages.
        deadline: Seconds for which to retry. They count from the first failure, since a slow transfer that makes
            progress may rightly take longer.
        request: Makes one attempt.
        recover: Is called with each failure and the URL. It prepares the next attempt, or raises to end the retries.

    Raises:
        StorageError: The deadline has passed.
    """
    give_up_at: float | None = None
    failures = 0
    while True:
        try:
            return request()
        except _REQUEST_ERRORS as error:
            recover(error, url)
            if give_up_at is None:
                give_up_at = time.monotonic() + deadline
            wait = pause(failures)
            if time.monotonic() + wait > give_up_at:
                raise gave_up(url, deadline, error) from None
        time.sleep(wait)
        failures += 1
