"""Finding an S3 bucket's credentials, region and endpoint, and making obstore and botocore clients from them.

`S3Storage` uses both libraries, so both must be configured alike. botocore is imported only where it is needed: it
takes a quarter of a second, and a reader whose credentials are in environment variables can do without it.
"""

import os
import threading
from datetime import datetime, timedelta, timezone
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from obstore.store import S3Store

from roboshard.errors import ConfigError
from roboshard.store.storage.buckets import Bucket, first_env, is_truthy
from roboshard.store.storage.clients import Timeouts
from roboshard.store.storage.retry import KeysError

# How long obstore may reuse credentials. botocore renews temporary ones at least ten minutes before they expire.
_CREDENTIALS_LIFETIME = timedelta(minutes=9)


def account_for(bucket: Bucket) -> "AwsAccount":
    """Return a bucket's account, which is cached because finding credentials can take a request or run a program."""
    aws_variables = tuple((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
    return _cached_account(bucket, aws_variables, os.getpid())


def forget_accounts() -> None:
    """Empty the cache of accounts, so that credentials and profiles are read again."""
    _cached_account.cache_clear()


@cache
def _cached_account(bucket: Bucket, aws_variables: object, pid: int) -> "AwsAccount":
    """The last two arguments are only cache keys: a changed environment or a forked process gets a new account."""
    return AwsAccount(bucket)


def _has_profiles() -> bool:
    files = (
        first_env("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials",
        first_env("AWS_CONFIG_FILE") or "~/.aws/config",
    )
    return bool(first_env("AWS_PROFILE")) or any(os.path.isfile(os.path.expanduser(file)) for file in files)


class AwsAccount:
    """The credentials, region and endpoint for one bucket.

    Each is taken from the bucket's own settings, or else from the AWS environment variables, or else from the AWS
    profile. A bucket that names its own profile ignores those variables, which are meant for the other buckets.

    Attributes:
        region: The configured region, or "" if there is none.
    """

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._botocore_clients: dict[tuple[str, float], Any] = {}  # by region and stall timeout
        self._session_lock = threading.Lock()  # a botocore session is not thread-safe
        profile = self._read_profile() if bucket.profile or _has_profiles() else {}

        self.region = bucket.region or self._env("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region", "")
        self._ca_bundle = os.path.expanduser(first_env("AWS_CA_BUNDLE") or profile.get("ca_bundle", ""))
        self._is_virtual_hosted = (
            is_truthy(self._env("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"))
            or profile.get("s3", {}).get("addressing_style") == "virtual"
        )
        self._endpoint = (
            bucket.endpoint
            or self._env("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
            or profile.get("endpoint_url", "")
        )
        if self._is_virtual_hosted:
            # obstore wants the bucket's name in the host and botocore adds it itself, so it is kept without the name.
            self._endpoint = self._endpoint.replace(f"://{bucket.name}.", "://")

    def obstore_client(self, prefix: str, region: str, timeouts: Timeouts) -> S3Store:
        """Make an obstore client for the objects below `prefix`."""
        domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
        endpoint = self._endpoint or f"https://s3.{region}.{domain}"
        if self._is_virtual_hosted:
            endpoint = endpoint.replace("://", f"://{self._bucket.name}.")
        settings = timeouts.options(endpoint) | self._obstore_credentials()
        # The endpoint is always passed, and under the name that obstore ranks highest, or the environment's would win.
        settings["aws_endpoint_url_s3"] = endpoint
        settings["virtual_hosted_style_request"] = self._is_virtual_hosted
        if self._ca_bundle:
            settings["client_options"]["root_certificate"] = self._read_ca_bundle()
        # Some providers lack the bulk request `POST ?delete`, and all have DELETE.
        return S3Store(self._bucket.name, prefix=prefix or None, region=region, disable_bulk_delete=True, **settings)

    def botocore_client(self, region: str, stall: float) -> Any:
        """Return a botocore client that never retries, and fails a request after `stall` seconds without progress."""
        from botocore import UNSIGNED
        from botocore.config import Config

        if (region, stall) in self._botocore_clients:
            return self._botocore_clients[region, stall]

        # These two are called only for their errors, which are clearer than botocore's would be later.
        if not self._bucket.is_anonymous:
            self._find_credentials()
        if self._ca_bundle:
            self._read_ca_bundle()

        config = Config(
            connect_timeout=stall,  # which also applies to each block of a body that is being sent
            read_timeout=stall,
            retries={"total_max_attempts": 1},
            max_pool_connections=32,
            signature_version=UNSIGNED if self._bucket.is_anonymous else None,
            s3={"addressing_style": "virtual" if self._is_virtual_hosted else "auto"},
            ignore_configured_endpoint_urls=True,
            request_checksum_calculation="when_required",  # providers other than AWS refuse the newer checksums
        )
        with self._session_lock:
            try:
                client = self._session.create_client(
                    "s3", region, endpoint_url=self._endpoint or None, verify=self._ca_bundle or None, config=config
                )
            except ValueError as error:
                raise ConfigError(f"Cannot use s3://{self._bucket.name}: {error}") from None
        return self._botocore_clients.setdefault((region, stall), client)

    def _env(self, *names: str) -> str:
        """Return the first of these environment variables that is set, unless the bucket has its own profile."""
        return "" if self._bucket.profile else first_env(*names)

    @cached_property
    def _session(self) -> Any:
        import botocore.session

        session = botocore.session.Session(profile=self._bucket.profile or None)
        session.set_config_variable("metadata_service_num_attempts", 3)
        # Dates are left as strings, since parsing one for each object would be most of a listing's time.
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        return session

    def _read_profile(self) -> dict[str, Any]:
        from botocore.exceptions import BotoCoreError

        try:
            return dict(self._session.get_scoped_config())
        except BotoCoreError as error:
            raise ConfigError(f"The AWS profile cannot be used: {error}") from None

    def _find_credentials(self) -> Any:
        from botocore.exceptions import BotoCoreError, CredentialRetrievalError

        try:
            with self._session_lock:
                credentials = self._session.get_credentials()
        except CredentialRetrievalError as error:
            raise KeysError(str(error)) from None
        except BotoCoreError as error:
            raise ConfigError(f"The AWS profile cannot be used: {error}") from None
        if credentials is None:
            raise ConfigError(
                "There are no AWS keys in the variables, in a profile or from a role. "
                f"If the bucket is public, set ROBOSHARD_ANONYMOUS=s3://{self._bucket.name}."
            )
        return credentials

    def _obstore_credentials(self) -> dict[str, Any]:
        """Return the keyword arguments that tell obstore how to sign its requests."""
        if self._bucket.is_anonymous:
            return {"skip_signature": True}
        if self._env("AWS_ACCESS_KEY_ID"):
            return {}  # obstore reads credentials in the environment by itself
        credentials = self._find_credentials()

        def current_credentials() -> dict[str, Any]:
            frozen = credentials.get_frozen_credentials()
            return {
                "access_key_id": frozen.access_key,
                "secret_access_key": frozen.secret_key,
                "token": frozen.token,
                "expires_at": datetime.now(timezone.utc) + _CREDENTIALS_LIFETIME,
            }

        return {"credential_provider": current_credentials}

    def _read_ca_bundle(self) -> bytes:
        try:
            return Path(self._ca_bundle).read_bytes()
        except OSError as error:
            raise ConfigError(f"Cannot read the AWS_CA_BUNDLE {self._ca_bundle}: {error.strerror}.") from None
