"""File access through one interface, `Storage`, for local folders, S3, Google Cloud Storage, Azure and web servers.

Both stores and source datasets are read through it. `open_storage` picks the class that fits a path or a URL.
"""

import os
import re
from urllib.parse import unquote, urlsplit

from roboshard.errors import ConfigError, suggest
from roboshard.store.storage.base import Draft, FileInfo, Storage
from roboshard.store.storage.local import LocalStorage

__all__ = ["Draft", "FileInfo", "LocalStorage", "Storage", "open_storage", "refuse_secrets"]


_URL_WITH_SECRET = re.compile(
    r"""
    https?://[^/@:\[]*:(?!\d+(/|@[^/@]*$|$))[^@]*@  # USER:PASSWORD@, and not HOST:PORT@tag
    | https?://[^/]*@[^/]*/  # TOKEN@HOST/
    | \b(?!https?:|file:)\w+://[^/]*:.*@  # KEY:SECRET@BUCKET
    | \b(?!file:)\w+://[^?]*\?.*=  # a signed query
    """,
    re.VERBOSE | re.IGNORECASE,
)


def refuse_secrets(location: str) -> None:
    """Raise ConfigError if a URL holds a password or a token.

    Locations are written into training runs, provenance records and messages, where a secret would leak.
    """
    if _URL_WITH_SECRET.search(location):
        scheme = location.partition("://")[0]
        raise ConfigError(
            f"The URL {scheme}://[hidden] holds a password or a token, which would be saved with each run. "
            "Give keys in the provider's variables instead."
        )


def open_storage(location: str | os.PathLike[str]) -> Storage:
    """Return the storage at a path or URL. Nothing at that location is read or created yet.

    Args:
        location: A folder, or a file://, s3://, gs://, az://, https:// or http:// URL.

    Raises:
        ConfigError: The location is empty, holds a secret or has an unknown scheme.
    """
    location = os.fspath(location)
    refuse_secrets(location)
    if not location:
        raise ConfigError("The location is empty. Give a folder or a URL.")
    if location.startswith("file://"):
        return LocalStorage(unquote(urlsplit(location).path))
    if "://" not in location:
        return LocalStorage(location)

    # These are imported late because obstore starts threads, which a user of local folders does not need.
    from roboshard.store.storage import remote, s3

    class_by_scheme: dict[str, type[remote.RemoteStorage]] = {
        "s3": s3.S3Storage,
        "gs": remote.GoogleStorage,
        "az": remote.AzureStorage,
        "https": remote.RemoteStorage,
        "http": remote.RemoteStorage,
    }
    scheme = location.partition("://")[0]
    if scheme not in class_by_scheme:
        raise ConfigError(f"{location} has the unknown scheme {scheme!r}. {suggest(scheme, class_by_scheme)}")
    return class_by_scheme[scheme](location)
