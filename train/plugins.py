"""Imports a user's code by name: a policy or a PPO model given as MODULE:CLASS, or an environment's module."""

import os
import re
import sys
from importlib import import_module
from typing import Any

from roboshard.errors import ConfigError

CLASS_REFERENCE = re.compile(r"(?P<module>\w+(?:\.\w+)*):(?P<class_name>\w+)")


def import_from_here(name: str) -> Any:
    """Import a module that is installed or lies in the current folder. Raises ConfigError if that fails."""
    if os.getcwd() not in sys.path:  # An installed command, unlike `python -m`, does not search the current folder.
        sys.path.append(os.getcwd())
    try:
        return import_module(name)
    except ImportError as error:
        raise ConfigError(f"{name} cannot be imported: {error}.") from None


def find_class(name: str, base: type) -> Any:
    """Import the class that `name` gives as MODULE:CLASS. Raises ConfigError unless it is a subclass of `base`."""
    match = CLASS_REFERENCE.fullmatch(name)
    if not match:
        raise ConfigError(f"{name!r} is not of the form MODULE:CLASS.")
    module = import_from_here(match["module"])
    user_class = getattr(module, match["class_name"], None)
    if not (isinstance(user_class, type) and issubclass(user_class, base)):
        raise ConfigError(f"{match['module']} has no subclass of {base.__name__} named {match['class_name']}.")
    return user_class
