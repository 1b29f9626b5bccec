"""The HTTP requests behind `HubStorage`: calls to the Hugging Face Hub's API, and downloads of byte ranges.

The hub limits how many requests a client makes in five minutes. So this client waits as long as the hub asks when it
reaches that limit, and it remembers the file server's URL that the hub redirects each download to.
"""

import logging
import os
import threading
import time
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

import huggingface_hub
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers  # type: ignore[attr-defined]

from roboshard.errors import StorageError
from roboshard.store.storage import retry

MAX_WAIT_SECONDS = 3600  # that one request may wait for the rate limit, in total
_MAX_REDIRECTS = 10
_MAX_CACHED_URLS = 1024
_EXPIRED_STATUSES = (400, 401, 403, 410)  # by which a file server refuses a signed URL that has expired

# From a file's URL on the hub to its signed URL on a file server. It is global so that it outlives a worker's task.
_download_urls: dict[str, str] = {}
_download_urls_lock = threading.Lock()  # so that threads which read the same file ask the hub only once

_log = logging.getLogger("roboshard")


class ApiPage(NamedTuple):
    """An answer of the hub's API: its parsed JSON, and the URL of the next page if there is one."""

    body: Any
    next_url: str | None


class HubClient:
    """Makes one attempt at each request, and leaves retrying to the caller.

    Failures are raised as the OSErrors that `roboshard.store.storage.retry` understands. Waiting for the rate limit is
    part of an attempt, and is not a failure.

    Args:
        stall_seconds: How long a request may make no progress before it fails.
    """

    def __init__(self, stall_seconds: float) -> None:
        self.endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
        self._stall_seconds = stall_seconds

    def call_api(self, url: str, form: dict[str, str] | None = None) -> ApiPage:
        """GET a URL of the API, or POST to it if there is a `form`."""
        response, _ = self._follow_redirects(url, {}, form)
        _check_status(response)
        try:
            return ApiPage(response.json(), response.links.get("next", {}).get("url"))
        except ValueError:
            raise OSError("invalid JSON response") from None

    def download(self, url: str, start: int, stop: int) -> bytes:
        """Return bytes start .. stop - 1 of a file. The hub is asked where the file is once, and again on expiry."""
        headers = {"range": f"bytes={start}-{stop - 1}"}
        with _download_urls_lock:
            download_url = _download_urls.get(url)
            if download_url is None:
                response, download_url = self._follow_redirects(url, headers, stay_on_hub=True)
                if self._is_hub(download_url):  # the hub serves small files itself
                    return _requested_bytes(response, start, stop)
                _cache_download_url(url, download_url)
        response, _ = self._follow_redirects(download_url, headers)
        if response.status_code in _EXPIRED_STATUSES:
            _download_urls.pop(url, None)
            raise OSError(f"the hub's file server answered {response.status_code}")
        return _requested_bytes(response, start, stop)

    def _is_hub(self, url: str) -> bool:
        target = urlsplit(url)
        hub = urlsplit(self.endpoint)
        return target.scheme == hub.scheme and target.netloc == hub.netloc

    def _follow_redirects(
        self, url: str, headers: dict[str, str], form: dict[str, str] | None = None, stay_on_hub: bool = False
    ) -> tuple[Any, str]:
        """Send a request and follow its redirects. Return the last response, and the URL that they lead to.

        With `stay_on_hub`, a redirect to another server is not followed, but its URL is still the one returned.
        """
        for _ in range(_MAX_REDIRECTS):
            response = self._send_within_rate_limit(url, headers, form)
            if not response.has_redirect_location:
                break
            url = urljoin(url, response.headers["location"])
            if stay_on_hub and not self._is_hub(url):
                break
        return response, url

    def _send_within_rate_limit(self, url: str, headers: dict[str, str], form: dict[str, str] | None) -> Any:
        waited = 0
        while True:
            response = self._send(url, headers, form)
            is_limited = response.status_code == HTTPStatus.TOO_MANY_REQUESTS
            limit = parse_ratelimit_headers(response.headers) if is_limited else None
            if limit is None:
                return response
            seconds = limit.reset_in_seconds + 1
            waited += seconds
            if waited > MAX_WAIT_SECONDS:
                problem = (
                    f"The hub's limit on requests would keep this one waiting for over {MAX_WAIT_SECONDS // 60} minutes"
                )
                raise StorageError(f"{problem}. Set HF_TOKEN, lower --workers, or download the dataset first.")
            remedy = "" if huggingface_hub.get_token() else " With HF_TOKEN set, the limit is higher."
            _log.warning("The hub's limit on requests is reached. Waiting %d s, as it asks.%s", seconds, remedy)
            time.sleep(seconds)

    def _send(self, url: str, headers: dict[str, str], form: dict[str, str] | None) -> Any:
        # None sends the user's token, if there is one. False keeps it from any server but the hub.
        token = None if self._is_hub(url) else False
        encoding = "identity" if "range" in headers else "gzip"
        headers = build_hf_headers(token=token, library_name="roboshard") | headers | {"accept-encoding": encoding}
        method = "POST" if form else "GET"
        try:
            return huggingface_hub.get_session().request(
                method, url, data=form, headers=headers, timeout=self._stall_seconds, follow_redirects=False
            )
        except OfflineModeIsEnabled:
            raise StorageError(f"Cannot reach {self.endpoint}, since HF_HUB_OFFLINE is set.") from None
        except Exception as error:  # huggingface_hub's HTTP client, and so its errors, differ between releases
            raise OSError(f"{type(error).__name__}: {error}") from None


def _cache_download_url(url: str, download_url: str) -> None:
    if len(_download_urls) >= _MAX_CACHED_URLS:
        _download_urls.clear()
    _download_urls[url] = download_url


def _check_status(response: Any) -> None:
    """Raise for an error status. The message leaves out the URL and the body, since they may hold a signature."""
    if not response.is_success:
        raise retry.status_error(response.status_code, response.headers.get("x-error-message", response.reason_phrase))


def _requested_bytes(response: Any, start: int, stop: int) -> bytes:
    _check_status(response)
    data: bytes = response.content
    if response.status_code != HTTPStatus.PARTIAL_CONTENT:  # the server ignored the range and sent the whole file
        data = data[start:stop]
    if len(data) != stop - start:
        raise OSError(f"got {len(data)} of {stop - start} bytes")
    return data
