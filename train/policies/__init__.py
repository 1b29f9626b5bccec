"""Policies, found by name."""

import os
import re
import sys
from importlib import import_module

from roboshard.errors import ConfigError, suggest
from train.policies.act import Act
from train.policies.base import Policy
from train.policies.flow import Flow

BUILT_IN: dict[str, type[Policy]] = {"act": Act, "flow": Flow}


def find_policy(name: str) -> type[Policy]:
    """A built-in one, or "module:Class" of a module that is installed or in the current folder."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not (match := re.fullmatch(r"(\w+(?:\.\w+)*):(\w+)", name)):
        raise ConfigError(f"There is no policy {name!r}. {suggest(name, [*BUILT_IN, 'MODULE:CLASS'])}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = getattr(import_module(match[1]), match[2], None)
    except ImportError as error:
        raise ConfigError(f"The policy {name} cannot be imported: {error}.") from None
    if not (isinstance(found, type) and issubclass(found, Policy)):
        raise ConfigError(f"{match[1]} has no subclass of train.Policy named {match[2]}.")
    return found
