"""Settings for one bucket, so that a source and a store can be at two providers or in two accounts."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from roboshard.errors import ConfigError, suggest
from roboshard.yaml_file import expand_path, read_yaml

_KEYS = {
    "s3": ("endpoint", "profile", "region"),
    "gs": ("endpoint", "key_file"),
    "az": ("endpoint", "account", "key_file"),
}
_BUCKET = re.compile(r"(s3|gs|az)://([\w.-]+)/?")


@dataclass(frozen=True)
class Bucket:
    """It holds no secret, and goes to the workers with their tasks. The provider's variables fill what is empty."""

    name: str
    is_anonymous: bool = False
    endpoint: str = ""
    profile: str = ""
    region: str = ""
    account: str = ""
    key_file: str = ""


def variable(*names: str) -> str:
    """The first of these environment variables that is set and not empty."""
    return next(filter(None, map(os.environ.get, names)), "")


def bucket_of(url: str) -> Bucket:
    """The bucket that an s3://, gs:// or az:// URL is in."""
    scheme, _, rest = url.partition("://")
    name = rest.partition("/")[0]
    address = f"{scheme}://{name}"
    skips_signature = scheme == "s3" and variable("AWS_SKIP_SIGNATURE").lower() in ("1", "true", "yes", "on")
    return Bucket(name, skips_signature or address in _anonymous_buckets(), **_read_file().get(address, {}))


def _address(text: str, where: str) -> str:
    if not _BUCKET.fullmatch(text):
        raise ConfigError(f"{where} takes buckets without a path, such as gs://gresearch, and {text!r} is not one.")
    return text.rstrip("/")


def _anonymous_buckets() -> list[str]:
    listed = variable("ROBOSHARD_ANONYMOUS").replace(",", " ").split()
    return [_address(text, "ROBOSHARD_ANONYMOUS") for text in listed]


def _read_file() -> dict[str, dict[str, str]]:
    named = variable("ROBOSHARD_BUCKETS")
    path = Path(named).expanduser() if named else platformdirs.user_config_path("roboshard") / "buckets.yaml"
    if not named and not os.path.exists(path):
        return {}
    buckets: dict[str, dict[str, str]] = {}
    for text, given in read_yaml(path).items():
        address = _address(text, str(path))
        if address in buckets:
            raise ConfigError(f"{path}: {address} is given twice.")
        buckets[address] = _settings(given, _KEYS[address[:2]], f"{path}, under {address}")
        if key_file := buckets[address].get("key_file"):
            buckets[address]["key_file"] = str(path.absolute().parent / expand_path("key_file", key_file))
    return buckets


def _settings(given: object, known: tuple[str, ...], where: str) -> dict[str, str]:
    if not isinstance(given, dict) or not all(isinstance(value, str | None) for value in given.values()):
        raise ConfigError(f"{where} there must be `key: value` lines, of {', '.join(known)}.")
    for key in given:
        if key not in known:
            raise ConfigError(f"{where} there can be no key {key!r}. {suggest(key, known)}")
    if not re.fullmatch(r"(https?://[^@?\s]+)?", given.get("endpoint") or ""):
        raise ConfigError(f"{where} the endpoint must be like https://HOST, with no password or query.")
    return {key: value for key, value in given.items() if value}
