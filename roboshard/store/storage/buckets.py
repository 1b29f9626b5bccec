"""Settings for each bucket, so that a source and a store can be at two providers or in two accounts.

They come from the user's buckets.yaml, and from the variable ROBOSHARD_ANONYMOUS, which lists public buckets.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from roboshard.errors import ConfigError, suggest
from roboshard.yaml_file import expand_path, read_yaml

_SETTINGS_BY_SCHEME = {
    "s3": ("endpoint", "profile", "region"),
    "gs": ("endpoint", "key_file"),
    "az": ("endpoint", "account", "key_file"),
}
_BUCKET_URL = re.compile(r"(s3|gs|az)://([\w.-]+)/?")
_ENDPOINT_URL = re.compile(r"https?://[^@?\s]+")


@dataclass(frozen=True)
class Bucket:
    """How to reach one bucket. It holds no secret, so it can be sent to workers with their tasks.

    A setting that is left empty is taken from the provider's own environment variables.

    Attributes:
        name: The bucket's name, without a scheme.
        is_anonymous: Whether requests are sent unsigned, as for a public bucket.
        endpoint: The server's URL, if it is not the provider's own.
        profile: The AWS profile. S3 only.
        region: The AWS region. S3 only.
        account: The storage account. Azure only.
        key_file: The absolute path of a Google service account's file, or of a file with an Azure key or SAS token.
    """

    name: str
    is_anonymous: bool = False
    endpoint: str = ""
    profile: str = ""
    region: str = ""
    account: str = ""
    key_file: str = ""


def first_env(*names: str) -> str:
    """Return the value of the first of these environment variables that is set and not empty, or else ""."""
    for name in names:
        if os.environ.get(name):
            return os.environ[name]
    return ""


def is_truthy(value: str) -> bool:
    """Whether an environment variable's value means "on"."""
    return value.lower() in ("1", "true", "yes", "on")


def bucket_of(url: str) -> Bucket:
    """Return the settings of the bucket that an s3://, gs:// or az:// URL is in."""
    scheme, _, rest = url.partition("://")
    name = rest.partition("/")[0]
    bucket_url = f"{scheme}://{name}"
    skips_signature = scheme == "s3" and is_truthy(first_env("AWS_SKIP_SIGNATURE"))
    is_anonymous = skips_signature or bucket_url in _anonymous_buckets()
    settings = _read_buckets_file().get(bucket_url, {})
    return Bucket(name, is_anonymous, **settings)


def _parse_bucket_url(text: str, where: str) -> str:
    if not _BUCKET_URL.fullmatch(text):
        raise ConfigError(f"{where} takes buckets without a path, such as gs://gresearch, and {text!r} is not one.")
    return text.rstrip("/")


def _anonymous_buckets() -> list[str]:
    listed = first_env("ROBOSHARD_ANONYMOUS").replace(",", " ").split()
    return [_parse_bucket_url(text, "ROBOSHARD_ANONYMOUS") for text in listed]


def _read_buckets_file() -> dict[str, dict[str, str]]:
    """Return the settings in buckets.yaml by bucket URL. The file may be absent, unless the user has named it."""
    named_path = first_env("ROBOSHARD_BUCKETS")
    if named_path:
        path = Path(named_path).expanduser()
    else:
        path = platformdirs.user_config_path("roboshard") / "buckets.yaml"
        if not os.path.exists(path):
            return {}

    buckets: dict[str, dict[str, str]] = {}
    for text, entry in read_yaml(path).items():
        bucket_url = _parse_bucket_url(text, str(path))
        if bucket_url in buckets:
            raise ConfigError(f"{path}: {bucket_url} is given twice.")
        scheme = bucket_url.partition("://")[0]
        settings = _parse_settings(entry, _SETTINGS_BY_SCHEME[scheme], f"{path}, under {bucket_url}")
        if "key_file" in settings:  # a relative path starts at the folder of buckets.yaml
            settings["key_file"] = str(path.absolute().parent / expand_path("key_file", settings["key_file"]))
        buckets[bucket_url] = settings
    return buckets


def _parse_settings(entry: object, allowed: tuple[str, ...], where: str) -> dict[str, str]:
    """Check one bucket's entry in buckets.yaml, and return its settings that are not empty."""
    if not isinstance(entry, dict) or not all(isinstance(value, str | None) for value in entry.values()):
        raise ConfigError(f"{where} there must be `key: value` lines, of {', '.join(allowed)}.")
    for key in entry:
        if key not in allowed:
            raise ConfigError(f"{where} there can be no key {key!r}. {suggest(key, allowed)}")
    endpoint = entry.get("endpoint")
    if endpoint and not _ENDPOINT_URL.fullmatch(endpoint):
        raise ConfigError(f"{where} the endpoint must be like https://HOST, with no password or query.")
    return {key: value for key, value in entry.items() if value}
