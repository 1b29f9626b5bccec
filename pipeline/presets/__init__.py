"""Choosing the preset of a build, by the name in --preset or by recognizing the dataset.

A preset holds the usual choices for a known dataset: its cameras, the columns of its state and its action, and the
transforms that bring those columns into a common form.
"""

import logging
import re

from roboshard.config import settings
from roboshard.errors import ConfigError, SourceError
from roboshard.pipeline.presets import openx
from roboshard.pipeline.presets.preset import PoseColumns, Preset
from roboshard.pipeline.presets.transforms import FirstText, KeepIf
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.sources import Description

__all__ = ["Preset", "choose_preset", "preset_name", "presets_named"]

_DROID_IN_LEROBOT = Preset(
    cameras=("exterior_1_left", "exterior_2_left", "wrist_left"),
    action=("action",),  # seven joint positions, then the gripper
    state=("observation.state",),
    instruction="instruction",
    transforms=(
        KeepIf("is_episode_successful"),
        FirstText(("language_instruction", "language_instruction_2", "language_instruction_3"), "instruction"),
    ),
    pose=PoseColumns(("observation.state.cartesian_position",), "euler"),
)
# These are (name, preset) pairs, since a dataset that was released with several schemas has a preset for each.
_PRESETS = [*openx.PRESETS.items(), ("droid", _DROID_IN_LEROBOT)]
_ALIASES = {
    "bridge_orig": "bridge_dataset",
    "fractal": "fractal20220817_data",
    "droid_100": "droid",
    "fmb_dataset": "fmb",
}

_log = logging.getLogger("roboshard")


def choose_preset(recipe: Recipe, description: Description) -> Preset:
    """Return the preset that applies to a source. An empty `Preset` stands for none.

    Args:
        recipe: The build's settings. A preset that it names is always used.
        description: What the source has. If its columns follow no convention, as in RLDS, and the recipe names no
            preset, the preset is recognized by the dataset's name and columns.

    Raises:
        ConfigError: The named preset does not exist, or needs columns that the source lacks.
        SourceError: The source needs a preset, and none is recognized.
    """
    if recipe.preset:
        return _find_by_name(recipe.preset, description)
    if description.needs_preset:
        return _recognize(recipe, description)
    return Preset()


def preset_name(preset: Preset) -> str | None:
    """Return the name under which a preset is listed, or None for the empty preset."""
    return next((name for name, known in _PRESETS if known is preset), None)


def presets_named(name: str | None) -> list[Preset]:
    """Return the presets with this name or alias, one for each schema in which the dataset was released."""
    if name is None:
        return []
    name = _ALIASES.get(name, name)
    return [preset for known_name, preset in _PRESETS if known_name == name]


def _find_by_name(name: str, description: Description) -> Preset:
    parse_name = settings.choice("none", *dict(_PRESETS))
    name = parse_name("--preset", _ALIASES.get(name, name))
    if name == "none":
        return Preset()
    missing = []
    for preset in presets_named(name):
        columns = preset.missing_columns(description)
        if not columns:
            return preset
        missing.append(", ".join(columns))
    raise ConfigError(f"--preset {name} needs {', or else '.join(missing)}, which this dataset does not have.")


def _recognize(recipe: Recipe, description: Description) -> Preset:
    fitting = {name: preset for name, preset in _PRESETS if preset.fits(description)}
    # Many robots record the same columns with other meanings, so the dataset's name must match too.
    matches = [name for name, preset in fitting.items() if re.match(preset.name_pattern or name, description.name)]
    if len(matches) == 1:
        _log.info("Using --preset %s, by name and schema. --preset none takes the columns as recorded.", matches[0])
        return fitting[matches[0]]
    if recipe.action and not matches:  # the user has chosen the columns
        return Preset()
    raise _unrecognized_error(description, list(fitting))


def _unrecognized_error(description: Description, fitting_presets: list[str]) -> SourceError:
    """Make the error that lists the source's fields, so that the user can choose among them."""
    problem = "No preset knows this schema"
    if fitting_presets:
        names = " and ".join(fitting_presets)
        problem = f"No preset is for a dataset named {description.name!r}, though its schema is that of {names}"
    lines = [f"{problem}. Its fields are:"]
    for name, column in description.columns.items():
        content = "text" if column.is_text else f"{column.width or 1} number(s)"
        lines.append(f"  {name}: {content}")
    for camera in description.cameras:
        content = "pictures" if camera.is_colour else (camera.doubt or "depth")
        lines.append(f"  {camera.key}: {content}")
    lines.append("Pass --preset none with --action, --state and --cameras, each a list of these, or name a --preset.")
    return SourceError("\n".join(lines))
