"""The loader's options as a run's settings. They are checked by the loader's own parsers, and kept as plain JSON."""

import argparse
import json
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.loaders.augment import Augment
from roboshard.loaders.options import OrderOptions, ReadOptions, ViewOptions
from roboshard.yaml_file import parse_yaml

_GROUPS = (ViewOptions, OrderOptions, ReadOptions)
# The trainer decides these, or they are code.
_NOT_SETTINGS = ("split", "layer", "preprocessors", "state_adapter", "action_adapter", "shuffle", "samples_per_epoch")
_WITH_OWN_FLAGS = (
    *("cameras", "chunk", "normalize", "relative", "action_kind", "gamma", "seed", "order"),
    *("num_workers", "read_ahead", "cache_dir", "cache_limit"),
)
_AUGMENT = "augment_"

KEYS = [key for key in settings.keys(*_GROUPS) if key not in _NOT_SETTINGS + _WITH_OWN_FLAGS]
KEYS += [_AUGMENT + entry.name for entry in fields(Augment)]
READING = settings.keys(ReadOptions)  # which change no batch
FOR_OWN_POLICIES = ("history", "windows", "depth", "extra")  # ACT and flow would not look at what they add
TRAINING_ONLY = ("episodes", "episode_weights", "run_length", "lanes")


def add_flags(parser: argparse.ArgumentParser) -> None:
    about = (
        "ShardLoader's and Augment's, by their names. A list or a mapping is written as in YAML: '{image: [-1, 0]}'."
    )
    group = parser.add_argument_group("the loader's options", about)
    for key in KEYS:
        group.add_argument(settings.flag(key), metavar="X")


def _typed(key: str, value: Any) -> Any:
    """From a flag's or a file's text, where the loader tells a number or a truth value from a name."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = parse_yaml(f"value: {value}".encode(), settings.flag(key))["value"]
    if key == "drop_idle" and str(value).lower() in ("true", "yes", "on", "false", "no", "off"):
        return settings.boolean(key, value)
    if key.startswith(f"{_AUGMENT}mirror_"):
        return (
            {name: _dimensions(each) for name, each in value.items()}
            if isinstance(value, Mapping)
            else _dimensions(value)
        )
    if key == "episode_weights":
        return _weights(value)
    return value


def _dimensions(value: Any) -> list[Any]:
    listed = settings.names("A list of dimensions", value) if isinstance(value, str) else value
    return [int(each) if str(each).isdecimal() else each for each in listed]


def _weights(value: Any) -> Any:
    """With absolute paths, and with numbers in a mapping from episodes."""
    if isinstance(value, str | os.PathLike):
        return os.path.abspath(os.path.expanduser(value))
    if isinstance(value, list | tuple):
        return [*map(_weights, value[:1]), *value[1:]]
    if isinstance(value, Mapping) and all(str(key).isdecimal() for key in value):
        return {key: settings.real(0)(f"The weight of episode {key}", weight) for key, weight in value.items()}
    return {key: _weights(each) for key, each in value.items()} if isinstance(value, Mapping) else value


def _plain(value: Any) -> Any:
    """For what JSON does not know: a range, an array, a path or a version."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, range | set) else str(value)


def parse(name: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ConfigError(f"{name} must give the loader's options by their names.")
    settings.refuse_unknown("loader option", given, KEYS)
    options = {key: _typed(key, value) for key, value in given.items() if value is not None}
    options = json.loads(json.dumps(options, default=_plain))
    for group in (ViewOptions, ReadOptions):
        settings.parse(group, options, settings.flag)
    augmentation(options, True)
    return dict(options)


def from_augment(value: Any) -> dict[str, Any]:
    """The keys that stand for `augment: {crop: 0.5}`, or for an `Augment`."""
    given = vars(value) if isinstance(value, Augment) else value if isinstance(value, Mapping) else {}
    return {_AUGMENT + key: each for key, each in given.items()}


def augmentation(options: Mapping[str, Any], is_on: bool) -> Augment | bool:
    """Any of its fields turns it on."""
    given = {key.removeprefix(_AUGMENT): value for key, value in options.items() if key.startswith(_AUGMENT)}
    return Augment(**given) if given else is_on


def for_loader(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if not key.startswith(_AUGMENT)}
