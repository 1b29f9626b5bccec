"""Requests to the Hugging Face Hub, which counts them over five minutes and says how long to wait when they run out."""

import logging
import os
import threading
import time
from typing import Any
from urllib.parse import urljoin, urlsplit

import huggingface_hub
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers  # type: ignore[attr-defined]

from roboshard.errors import StorageError
from roboshard.store.storage import retry

MAX_WAIT = 3600  # seconds, for which one request may be told to wait in all
_MAX_REDIRECTS = 10
_REMEMBERED = 1024  # files

_download_urls: dict[str, str] = {}  # by the hub's URL; a worker keeps them from task to task
_one_at_a_time = threading.Lock()

_log = logging.getLogger("roboshard")


class HubClient:
    """Each call is one attempt, whose failure is put as `retry` knows it. Waiting as told is part of an attempt.

    Args:
        stall: Seconds after which a request with no progress fails.
    """

    def __init__(self, stall: float) -> None:
        self.endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
        self._stall = stall

    def ask(self, url: str, form: dict[str, str] | None = None) -> tuple[Any, str | None]:
        """An answer of the API, and the URL of its next page if it has one."""
        response = _checked(self._follow(url, {}, form)[0])
        try:
            return response.json(), response.links.get("next", {}).get("url")
        except ValueError:
            raise OSError("invalid JSON response") from None

    def download(self, url: str, start: int, stop: int) -> bytes:
        """A range of a file. The hub is asked where the file is only once, and again when that address has expired."""
        headers = {"range": f"bytes={start}-{stop - 1}"}
        with _one_at_a_time:
            address = _download_urls.get(url)
            if address is None:
                response, address = self._follow(url, headers, stay_on_hub=True)
                if self._is_hub(address):  # a small file, which it serves itself
                    return _range_of(_checked(response), start, stop)
                _remember(url, address)
        response = self._follow(address, headers)[0]
        if response.status_code in (400, 401, 403, 410):
            _download_urls.pop(url, None)
            raise OSError(f"the hub's file server answered {response.status_code}")
        return _range_of(_checked(response), start, stop)

    def _is_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]

    def _follow(
        self, url: str, headers: dict[str, str], form: dict[str, str] | None = None, stay_on_hub: bool = False
    ) -> tuple[Any, str]:
        """The last response, and the URL that the redirects lead to."""
        for _ in range(_MAX_REDIRECTS):
            response = self._send_in_turn(url, headers, form)
            if not response.has_redirect_location:
                break
            url = urljoin(url, response.headers["location"])
            if stay_on_hub and not self._is_hub(url):
                break
        return response, url

    def _send_in_turn(self, url: str, headers: dict[str, str], form: dict[str, str] | None) -> Any:
        waited = 0
        while True:
            response = self._send(url, headers, form)
            limit = parse_ratelimit_headers(response.headers) if response.status_code == 429 else None
            if limit is None:
                return response
            seconds = limit.reset_in_seconds + 1
            waited += seconds
            if waited > MAX_WAIT:
                found = f"The hub's limit on requests would keep this one waiting for over {MAX_WAIT // 60} minutes"
                raise StorageError(f"{found}. Set HF_TOKEN, lower --workers, or download the dataset first.")
            remedy = "" if huggingface_hub.get_token() else " With HF_TOKEN set, the limit is higher."
            _log.warning("The hub's limit on requests is reached. Waiting %d s, as it asks.%s", seconds, remedy)
            time.sleep(seconds)

    def _send(self, url: str, headers: dict[str, str], form: dict[str, str] | None) -> Any:
        own = build_hf_headers(token=None if self._is_hub(url) else False, library_name="roboshard")
        headers = own | headers | {"accept-encoding": "identity" if "range" in headers else "gzip"}
        try:
            return huggingface_hub.get_session().request(
                "POST" if form else "GET", url, data=form, headers=headers, timeout=self._stall, follow_redirects=False
            )
        except OfflineModeIsEnabled:
            raise StorageError(f"Cannot reach {self.endpoint}, since HF_HUB_OFFLINE is set.") from None
        except Exception as error:  # the library passes on its HTTP client's errors, and changes clients
            raise OSError(f"{type(error).__name__}: {error}") from None


def _remember(url: str, address: str) -> None:
    if len(_download_urls) >= _REMEMBERED:
        _download_urls.clear()
    _download_urls[url] = address


def _checked(response: Any) -> Any:
    """The message has neither the URL nor the body, which may hold a signature."""
    if not response.is_success:
        raise retry.status_error(response.status_code, response.headers.get("x-error-message", response.reason_phrase))
    return response


def _range_of(response: Any, start: int, stop: int) -> bytes:
    data: bytes = response.content if response.status_code == 206 else response.content[start:stop]
    if len(data) != stop - start:
        raise OSError(f"got {len(data)} of {stop - start} bytes")
    return data
