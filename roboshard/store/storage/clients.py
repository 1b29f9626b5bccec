"""Making obstore clients for web servers, Google Cloud Storage and Azure, and the timeouts of every provider's client.

The clients for S3 take more work to configure, and are made in aws.py.
"""

import math
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

from roboshard.errors import ConfigError
from roboshard.store.storage.buckets import Bucket, first_env

Client = S3Store | GCSStore | AzureStore | HTTPStore

_LONGEST_REQUEST = timedelta(hours=1)
_LONGEST_CONNECT_SECONDS = 30
_BACKOFF = {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=5), "base": 2}


@dataclass(frozen=True)
class Timeouts:
    """How long a client waits for a server.

    Attributes:
        stall: Seconds after which a request that makes no progress fails.
        retry_for: Seconds for which obstore itself retries a request. It is 0, and the caller retries, except for a
            listing or a multipart upload. Those make many requests, and a retry by the caller would repeat them all.
    """

    stall: float
    retry_for: float = 0.0

    def options(self, endpoint: str) -> dict[str, Any]:
        """Return the keyword arguments that every kind of obstore client takes."""
        client_options = {
            "timeout": _LONGEST_REQUEST,
            "read_timeout": timedelta(seconds=self.stall),
            "connect_timeout": timedelta(seconds=min(self.stall, _LONGEST_CONNECT_SECONDS)),
            "allow_http": endpoint.startswith("http://"),
        }
        # A few quick retries, and then one for every four seconds, since the backoff stops growing at five.
        max_retries = 4 + math.ceil(self.retry_for / 4) if self.retry_for else 0
        retry_config = {
            "max_retries": max_retries,
            # obstore's time limit starts with the first attempt, which may take as long as a stall.
            "retry_timeout": timedelta(seconds=self.retry_for + self.stall),
            "backoff": _BACKOFF,
        }
        return {"client_options": client_options, "retry_config": retry_config}


def web_client(url: str, timeouts: Timeouts) -> HTTPStore:
    """Make a client for the files below an http:// or https:// URL."""
    return HTTPStore(url, **timeouts.options(url))


def google_client(bucket: Bucket, prefix: str, timeouts: Timeouts) -> GCSStore:
    """Make a client for the objects below `prefix` in a gs:// bucket."""
    endpoint = bucket.endpoint or first_env("GOOGLE_BASE_URL")
    settings = {"base_url": endpoint, "application_credentials": bucket.key_file, "skip_signature": bucket.is_anonymous}
    if bucket.key_file and first_env("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT"):
        # Otherwise obstore would prefer the account in the environment to the bucket's own.
        settings["service_account"] = bucket.key_file
    return GCSStore(bucket.name, prefix=prefix or None, **_without_empty(settings), **timeouts.options(endpoint))


def azure_client(bucket: Bucket, prefix: str, timeouts: Timeouts) -> AzureStore:
    """Make a client for the objects below `prefix` in an az:// container."""
    endpoint = bucket.endpoint or first_env("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
    settings = {"endpoint": endpoint, "account_name": bucket.account, "skip_signature": bucket.is_anonymous}
    if bucket.key_file:
        try:
            key = Path(bucket.key_file).read_text().strip()
        except OSError as error:
            raise ConfigError(f"Cannot read the key_file {bucket.key_file}: {error.strerror}.") from None
        if "sig=" in key:
            settings |= {"sas_key": key, "credential_type": "sas_token"}
        else:
            settings |= {"account_key": key, "credential_type": "access_key"}
    return AzureStore(bucket.name, prefix=prefix or None, **_without_empty(settings), **timeouts.options(endpoint))


def _without_empty(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the empty settings, so that obstore looks them up in its own environment variables."""
    return {name: value for name, value in settings.items() if value}
