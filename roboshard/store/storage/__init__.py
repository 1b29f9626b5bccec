"""One interface over folders and object stores."""

import os
import re
from urllib.parse import unquote, urlsplit

from roboshard.errors import ConfigError, suggest
from roboshard.store.storage.base import Draft, FileInfo, Storage
from roboshard.store.storage.local import LocalStorage

__all__ = ["Draft", "FileInfo", "LocalStorage", "Storage", "open_storage", "refuse_secrets"]


_SECRET = re.compile(
    r"""
    https?://[^/@:\[]*:(?!\d+(/|@[^/@]*$|$))[^@]*@  # USER:PASSWORD@, and not HOST:PORT@tag
    | https?://[^/]*@[^/]*/  # TOKEN@HOST/
    | \b(?!https?:|file:)\w+://[^/]*:.*@  # KEY:SECRET@BUCKET
    | \b(?!file:)\w+://[^?]*\?.*=  # a signed query
    """,
    re.VERBOSE | re.IGNORECASE,
)


def refuse_secrets(location: str) -> None:
    """A location is written into runs, provenance and messages, so it must hold no password."""
    if _SECRET.search(location):
        found = f"The URL {location.partition('://')[0]}://[hidden] holds a password or a token"
        raise ConfigError(
            f"{found}, which would be saved with each run. Give keys in the provider's variables instead."
        )


def open_storage(location: str | os.PathLike[str]) -> Storage:
    """The storage at a path or URL. Nothing is read or created yet."""
    location = os.fspath(location)
    refuse_secrets(location)
    if not location:
        raise ConfigError("The location is empty. Give a folder or a URL.")
    if location.startswith("file://"):
        return LocalStorage(unquote(urlsplit(location).path))
    if "://" not in location:
        return LocalStorage(location)
    from roboshard.store.storage import remote, s3  # obstore starts threads, which local users can do without

    buckets = {"s3": s3.S3Storage, "gs": remote.GoogleStorage, "az": remote.AzureStorage}
    kinds = buckets | {"https": remote.RemoteStorage, "http": remote.RemoteStorage}
    scheme = location.partition("://")[0]
    if scheme not in kinds:
        raise ConfigError(f"{location} has the unknown scheme {scheme!r}. {suggest(scheme, kinds)}")
    return kinds[scheme](location)
