"""obstore clients for web servers, Google Cloud Storage and Azure. aws.py has those for S3."""

import math
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

from roboshard.errors import ConfigError
from roboshard.store.storage.buckets import Bucket, variable

Client = S3Store | GCSStore | AzureStore | HTTPStore

_LONGEST_REQUEST = timedelta(hours=1)


@dataclass(frozen=True)
class Patience:
    """How long a client waits.

    Args:
        stall: Seconds after which a request with no progress fails.
        retry_for: Seconds for which obstore itself retries a request. That is only for calls that make many
            requests, a listing or an upload, where a retry from outside would repeat them all.
    """

    stall: float
    retry_for: float = 0.0

    def options(self, endpoint: str) -> dict[str, Any]:
        """The arguments that every kind of client takes."""
        client = {
            "timeout": _LONGEST_REQUEST,
            "read_timeout": timedelta(seconds=self.stall),
            "connect_timeout": timedelta(seconds=min(self.stall, 30)),
            "allow_http": endpoint.startswith("http://"),
        }
        # obstore's time limit starts with the first attempt, which may take as long as a stall.
        retries = {
            "max_retries": 4 + math.ceil(self.retry_for / 4) if self.retry_for else 0,
            "retry_timeout": timedelta(seconds=self.retry_for + self.stall),
            "backoff": {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=5), "base": 2},
        }
        return {"client_options": client, "retry_config": retries}


def web_client(url: str, patience: Patience) -> HTTPStore:
    return HTTPStore(url, **patience.options(url))


def google_client(bucket: Bucket, prefix: str, patience: Patience) -> GCSStore:
    endpoint = bucket.endpoint or variable("GOOGLE_BASE_URL")
    given = {"base_url": endpoint, "application_credentials": bucket.key_file, "skip_signature": bucket.is_anonymous}
    if bucket.key_file and variable("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT"):
        given["service_account"] = bucket.key_file  # obstore would prefer the variable's
    return GCSStore(bucket.name, prefix=prefix or None, **_only_set(given), **patience.options(endpoint))


def azure_client(bucket: Bucket, prefix: str, patience: Patience) -> AzureStore:
    endpoint = bucket.endpoint or variable("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
    given = {"endpoint": endpoint, "account_name": bucket.account, "skip_signature": bucket.is_anonymous}
    if bucket.key_file:
        try:
            key = Path(bucket.key_file).read_text().strip()
        except OSError as error:
            raise ConfigError(f"Cannot read the key_file {bucket.key_file}: {error.strerror}.") from None
        if "sig=" in key:
            given |= {"sas_key": key, "credential_type": "sas_token"}
        else:
            given |= {"account_key": key, "credential_type": "access_key"}
    return AzureStore(bucket.name, prefix=prefix or None, **_only_set(given), **patience.options(endpoint))


def _only_set(settings: dict[str, Any]) -> dict[str, Any]:
    """obstore finds the others in its own variables."""
    return {name: value for name, value in settings.items() if value}
