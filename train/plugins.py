"""A user's own classes, named as MODULE:CLASS."""

import os
import re
import sys
from importlib import import_module
from typing import Any

from roboshard.errors import ConfigError

NAME = re.compile(r"(\w+(?:\.\w+)*):(\w+)")


def import_from_here(name: str) -> Any:
    """A module that is installed or in the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return import_module(name)
    except ImportError as error:
        raise ConfigError(f"{name} cannot be imported: {error}.") from None


def find_class(name: str, base: type) -> Any:
    if not (match := NAME.fullmatch(name)):
        raise ConfigError(f"{name!r} is not of the form MODULE:CLASS.")
    found = getattr(import_from_here(match[1]), match[2], None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{match[1]} has no subclass of {base.__name__} named {match[2]}.")
    return found
