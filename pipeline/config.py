"""Recipes in YAML files."""

import os
from typing import Any

from pipeline.recipe import Recipe
from roboshard import settings
from roboshard.errors import ConfigError
from roboshard.yaml_file import read_yaml


def read_recipe(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a file, with `source` and `store` if it has them. Keys may be spelled like flags."""
    given: dict[str, Any] = {}
    for spelling, value in read_yaml(path).items():
        key = spelling.lstrip("-").replace("-", "_")
        if key in given:
            raise ConfigError(f"{path}: {key!r} is given twice.")
        given[key] = value
    try:
        settings.refuse_unknown("key", given, ["source", "store", *settings.keys(Recipe)])
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return given
