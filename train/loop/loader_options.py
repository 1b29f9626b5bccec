"""The loader's options as settings of a training run.

`roboshard train` accepts nearly every option of `ShardLoader`, and every field of `Augment` as `augment_<field>`. A few
of them are fields of `TrainConfig`. All the others go into the one dictionary `TrainConfig.loader`, which this module
fills. They are checked by the loader's own parsers, but kept as plain JSON values, so that a run can save them.
"""

import argparse
import json
import os
from collections.abc import Mapping
from typing import Any

from roboshard.cli.flags import add_setting_flag, field_defaults
from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.loaders.augment import Augment
from roboshard.loaders.flags import add_loader_flags
from roboshard.loaders.options import OrderOptions, ReadOptions, ViewOptions
from roboshard.yaml_file import parse_yaml

_AUGMENT_PREFIX = "augment_"

# The loader's options that a run does not accept, since the trainer decides them or their values are code.
_NOT_SETTINGS = ("split", "layer", "preprocessors", "state_adapter", "action_adapter", "shuffle", "samples_per_epoch")
_FIELDS_OF_TRAIN_CONFIG = (
    "cameras",
    "chunk",
    "normalize",
    "relative",
    "action_kind",
    "gamma",
    "seed",
    "order",
    "num_workers",
    "read_ahead",
    "cache_dir",
    "cache_limit",
)
_ALL_LOADER_KEYS = settings.keys(ViewOptions, OrderOptions, ReadOptions)

# The keys that `TrainConfig.loader` may have.
KEYS = [key for key in _ALL_LOADER_KEYS if key not in _NOT_SETTINGS + _FIELDS_OF_TRAIN_CONFIG]
KEYS += [_AUGMENT_PREFIX + name for name in settings.keys(Augment)]
# The options that only say how bytes are fetched. They change no batch, so a resumed run may change them.
READING = settings.keys(ReadOptions)
# The options that add keys to a batch which ACT and flow do not look at, and so are for a user's own policy.
FOR_OWN_POLICIES = ("history", "windows", "depth", "extra")
# The options that are not passed to the loader for validation.
TRAINING_ONLY = ("episodes", "episode_weights", "run_length", "lanes")

# The help of the fields of `Augment`.
_COLOUR_HELP = {
    "jitter": "The chance that the next four are applied.",
    "brightness": "The most by which the brightness changes.",
    "contrast": "The most by which the contrast changes.",
    "saturation": "The most by which the saturation changes.",
    "hue": "The most by which the hue changes, as a fraction of a full turn.",
    "grayscale": "The chance that a picture turns grey.",
}
_GEOMETRY_HELP = {
    "perspective": "The chance that the perspective is warped.",
    "distortion": "How far that moves a corner, as a fraction of half the side.",
    "crop": "The chance that a picture is cropped and scaled back up.",
    "crop_side": "The fraction of each side that a crop keeps.",
    "mirror": "The chance that a sample is flipped from left to right.",
    "mirror_state": "The dimensions of the state whose sign then flips.",
    "mirror_action": "The dimensions of the action whose sign then flips.",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each of `KEYS`, under titles."""
    samples = parser.add_argument_group(
        "choosing samples", "From here on, a list or a mapping is written as in YAML: --episodes '{arm: \"0:200\"}'."
    )
    add_loader_flags(samples, ("episodes", "episode_weights", "drop_idle", "max_steps_per_episode", "whole_windows"))

    contents = parser.add_argument_group("changing samples")
    add_loader_flags(contents, ("image_size", "stride", "normalize_state", "statistics", "latent_cameras"))

    mixtures = parser.add_argument_group("mixing unlike robots")
    add_loader_flags(mixtures, ("names", "state_slots", "action_slots", "state_dim", "action_dim", "truncate"))

    own_policy = parser.add_argument_group("for a policy of your own")
    add_loader_flags(own_policy, ("history", "windows", "extra"))
    add_setting_flag(own_policy, "depth", "A,B", "Also give these depth maps.", None)  # a run reads none by default

    reading = parser.add_argument_group("tuning the reads")
    add_loader_flags(reading, ("run_length", "lanes", "direct_io", "in_flight", "deadline"))

    _add_augment_flags(parser, "augmenting colours", _COLOUR_HELP)
    _add_augment_flags(parser, "augmenting geometry", _GEOMETRY_HELP)


def _add_augment_flags(parser: argparse.ArgumentParser, title: str, help_by_field: Mapping[str, str]) -> None:
    group = parser.add_argument_group(title, "Any of these turns --augment on. The numbers are from 0 to 1.")
    defaults = field_defaults(Augment)
    for name, help in help_by_field.items():
        metavar = "A,B" if name.startswith("mirror_") else "X"
        add_setting_flag(group, _AUGMENT_PREFIX + name, metavar, help, defaults[name])


def parse(name: str, given: Any) -> dict[str, Any]:
    """The parser of the field `TrainConfig.loader`.

    Args:
        name: The field's name, for messages.
        given: Options by the names in `KEYS`, as text or as Python values.

    Returns:
        The options that are not None, as JSON values that the loader accepts.

    Raises:
        ConfigError: A name is unknown, or a value is wrong.
    """
    if not isinstance(given, Mapping):
        raise ConfigError(f"{name} must give the loader's options by their names.")
    settings.refuse_unknown("loader option", given, KEYS)
    options = {key: _from_text(key, value) for key, value in given.items() if value is not None}
    options = json.loads(json.dumps(options, default=_to_json))  # so a new run has what a resumed one reads back

    # These are made only for their checks.
    settings.parse(ViewOptions, options, settings.flag)
    settings.parse(ReadOptions, options, settings.flag)
    augmentation(options, is_on=True)
    return dict(options)


def position_or_name(dimension: Any) -> Any:
    """A dimension that is written in digits is a position, and becomes an int. Any other is a name."""
    return int(dimension) if str(dimension).isdecimal() else dimension


def _from_text(key: str, value: Any) -> Any:
    """Flags and YAML files give only text. Convert it for the options in which the loader tells values by type."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = parse_yaml(f"value: {value}".encode(), settings.flag(key))["value"]

    if key == "drop_idle" and str(value).lower() in ("true", "yes", "on", "false", "no", "off"):
        return settings.boolean(key, value)  # but "1" and "0" are thresholds
    if key.startswith(f"{_AUGMENT_PREFIX}mirror_"):
        if isinstance(value, Mapping):
            return {dataset: _dimension_list(dimensions) for dataset, dimensions in value.items()}
        return _dimension_list(value)
    if key == "episode_weights":
        return _episode_weights(value)
    return value


def _dimension_list(value: Any) -> list[Any]:
    dimensions = settings.names("A list of dimensions", value) if isinstance(value, str) else value
    return [position_or_name(dimension) for dimension in dimensions]


def _episode_weights(value: Any) -> Any:
    """The option with its weights as numbers, and its paths absolute so that a run can resume from another folder."""
    if isinstance(value, str | os.PathLike):  # a table's path
        return os.path.abspath(os.path.expanduser(value))
    if isinstance(value, list | tuple):  # (a table's path, its column)
        return [_episode_weights(value[0]), *value[1:]] if value else []
    if not isinstance(value, Mapping):
        return value
    if all(str(key).isdecimal() for key in value):  # {episode: weight}
        return {key: settings.real(0)(f"The weight of episode {key}", weight) for key, weight in value.items()}
    return {dataset: _episode_weights(weights) for dataset, weights in value.items()}


def _to_json(value: Any) -> Any:
    """Convert what JSON does not know: an array, a range, a set, a path or a version."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, range | set) else str(value)


def from_augment(value: Any) -> dict[str, Any]:
    """The `augment_<field>` options that an `Augment`, or a mapping like {"crop": 0.5}, stands for. A bool has none."""
    if isinstance(value, Augment):
        value = vars(value)
    if not isinstance(value, Mapping):
        return {}
    return {_AUGMENT_PREFIX + name: entry for name, entry in value.items()}


def augmentation(options: Mapping[str, Any], is_on: bool) -> Augment | bool:
    """The loader's argument `augment`.

    Args:
        options: A run's `TrainConfig.loader`. Any `augment_<field>` in it turns augmentation on.
        is_on: Whether the default augmentation is used if it has none.
    """
    given = {}
    for key, value in options.items():
        if key.startswith(_AUGMENT_PREFIX):
            given[key.removeprefix(_AUGMENT_PREFIX)] = value
    return Augment(**given) if given else is_on


def for_loader(options: Mapping[str, Any]) -> dict[str, Any]:
    """The part of `TrainConfig.loader` that `ShardLoader` takes as it is, which is all but `augment_<field>`."""
    return {key: value for key, value in options.items() if not key.startswith(_AUGMENT_PREFIX)}
