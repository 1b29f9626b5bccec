"""The keys, region and endpoint of an S3 bucket, and the two kinds of client that are made from them."""

import os
import threading
from datetime import datetime, timedelta, timezone
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from obstore.store import S3Store

from roboshard.errors import ConfigError
from roboshard.store.storage.buckets import Bucket, variable
from roboshard.store.storage.clients import Patience
from roboshard.store.storage.retry import KeysError


def account_for(bucket: Bucket) -> "Account":
    """One for each process, since finding keys can take a request or a program."""
    variables = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _account(bucket, variables, os.getpid())


def forget_accounts() -> None:
    """Have keys and profiles read anew."""
    _account.cache_clear()


@cache
def _account(bucket: Bucket, variables: object, process: int) -> "Account":
    return Account(bucket)


def _has_profiles() -> bool:
    files = (
        variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials",
        variable("AWS_CONFIG_FILE") or "~/.aws/config",
    )
    return bool(variable("AWS_PROFILE")) or any(os.path.isfile(os.path.expanduser(file)) for file in files)


class Account:
    """The bucket's own settings come first, then the AWS variables, then the profile.

    A bucket with a profile of its own takes no keys, region or endpoint from the variables, which are for the others.
    """

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._clients: dict[tuple[str, float], Any] = {}
        self._lock = threading.Lock()  # a botocore session is not safe for threads
        profile = self._profile() if bucket.profile or _has_profiles() else {}
        self.region = bucket.region or self._variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region", "")
        endpoint = self._variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        endpoint = bucket.endpoint or endpoint or profile.get("endpoint_url", "")
        self._is_virtual_hosted = (
            self._variable("AWS_VIRTUAL_HOSTED_STYLE_REQUEST").lower() in ("1", "true", "yes", "on")
            or profile.get("s3", {}).get("addressing_style") == "virtual"
        )
        self._endpoint = endpoint.replace(f"://{bucket.name}.", "://") if self._is_virtual_hosted else endpoint
        self._ca_bundle = os.path.expanduser(variable("AWS_CA_BUNDLE") or profile.get("ca_bundle", ""))

    def _variable(self, *names: str) -> str:
        return "" if self._bucket.profile else variable(*names)

    @cached_property
    def _session(self) -> Any:
        import botocore.session  # a quarter of a second, which a reader with keys in variables can do without

        session = botocore.session.Session(profile=self._bucket.profile or None)
        session.set_config_variable("metadata_service_num_attempts", 3)
        # Parsing each object's date would be most of a listing's time.
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        return session

    def _profile(self) -> dict[str, Any]:
        from botocore.exceptions import BotoCoreError

        try:
            return dict(self._session.get_scoped_config())
        except BotoCoreError as error:
            raise ConfigError(f"The AWS profile cannot be used: {error}") from None

    def _credentials(self) -> Any:
        from botocore.exceptions import BotoCoreError, CredentialRetrievalError

        try:
            with self._lock:
                credentials = self._session.get_credentials()
        except CredentialRetrievalError as error:
            raise KeysError(str(error)) from None
        except BotoCoreError as error:
            raise ConfigError(f"The AWS profile cannot be used: {error}") from None
        if credentials is None:
            remedy = f"If the bucket is public, set ROBOSHARD_ANONYMOUS=s3://{self._bucket.name}"
            raise ConfigError(f"There are no AWS keys in the variables, in a profile or from a role. {remedy}.")
        return credentials

    def _obstore_keys(self) -> dict[str, Any]:
        if self._bucket.is_anonymous:
            return {"skip_signature": True}
        if self._variable("AWS_ACCESS_KEY_ID"):
            return {}  # obstore reads those itself
        credentials = self._credentials()

        def provide() -> dict[str, Any]:
            # botocore renews temporary keys at least ten minutes before they expire.
            keys = credentials.get_frozen_credentials()
            return {
                "access_key_id": keys.access_key,
                "secret_access_key": keys.secret_key,
                "token": keys.token,
                "expires_at": datetime.now(timezone.utc) + timedelta(minutes=9),
            }

        return {"credential_provider": provide}

    def _certificates(self) -> bytes:
        try:
            return Path(self._ca_bundle).read_bytes()
        except OSError as error:
            raise ConfigError(f"Cannot read the AWS_CA_BUNDLE {self._ca_bundle}: {error.strerror}.") from None

    def obstore_client(self, prefix: str, region: str, patience: Patience) -> S3Store:
        # The endpoint is always given, and by the name that obstore prefers, or it would take the variables'.
        domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
        endpoint = self._endpoint or f"https://s3.{region}.{domain}"
        if self._is_virtual_hosted:
            endpoint = endpoint.replace("://", f"://{self._bucket.name}.")
        settings = patience.options(endpoint) | self._obstore_keys()
        settings |= {"aws_endpoint_url_s3": endpoint, "virtual_hosted_style_request": self._is_virtual_hosted}
        if self._ca_bundle:
            settings["client_options"]["root_certificate"] = self._certificates()
        # Some providers have no `POST ?delete`, and all have DELETE.
        return S3Store(self._bucket.name, prefix=prefix or None, region=region, disable_bulk_delete=True, **settings)

    def botocore_client(self, region: str, stall: float) -> Any:
        """It tries each request once."""
        from botocore import UNSIGNED
        from botocore.config import Config

        if (region, stall) in self._clients:
            return self._clients[region, stall]
        if not self._bucket.is_anonymous:
            self._credentials()
        if self._ca_bundle:
            self._certificates()
        config = Config(
            connect_timeout=stall,  # also for each block of a body that is being sent
            read_timeout=stall,
            retries={"total_max_attempts": 1},
            max_pool_connections=32,
            signature_version=UNSIGNED if self._bucket.is_anonymous else None,
            s3={"addressing_style": "virtual" if self._is_virtual_hosted else "auto"},
            ignore_configured_endpoint_urls=True,
            request_checksum_calculation="when_required",  # other providers refuse the newer checksums
        )
        with self._lock:
            try:
                client = self._session.create_client(
                    "s3", region, endpoint_url=self._endpoint or None, verify=self._ca_bundle or None, config=config
                )
            except ValueError as error:
                raise ConfigError(f"Cannot use s3://{self._bucket.name}: {error}") from None
        return self._clients.setdefault((region, stall), client)
