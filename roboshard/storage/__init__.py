"""One interface over folders and object stores."""

import os
from urllib.parse import unquote, urlsplit

from roboshard.errors import ConfigError
from roboshard.storage.base import Draft, FileInfo, Storage
from roboshard.storage.local import LocalStorage

__all__ = ["Draft", "FileInfo", "LocalStorage", "Storage", "open_storage"]


def open_storage(location: str | os.PathLike[str]) -> Storage:
    """The storage at a path or URL. Nothing is read or created yet."""
    location = os.fspath(location)
    if not location:
        raise ConfigError("The location is empty. Give a folder or a URL.")
    if location.startswith("file://"):
        return LocalStorage(unquote(urlsplit(location).path))
    if "://" not in location:
        return LocalStorage(location)
    from roboshard.storage.remote import RemoteStorage  # obstore starts threads, which local users can do without

    return RemoteStorage(location)
