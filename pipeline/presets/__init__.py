"""The usual choices for known datasets."""

import logging
import re

from roboshard.config import settings
from roboshard.errors import ConfigError, SourceError
from roboshard.pipeline.presets import openx
from roboshard.pipeline.presets.preset import Preset
from roboshard.pipeline.presets.transforms import FirstText, KeepIf
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.sources import Description

__all__ = ["Preset", "choose_preset", "name_of", "presets_named"]

_DROID_IN_LEROBOT = Preset(
    cameras=("exterior_1_left", "exterior_2_left", "wrist_left"),
    action=("action",),  # seven joint positions, then the gripper
    state=("observation.state",),
    instruction="instruction",
    transforms=(
        KeepIf("is_episode_successful"),
        FirstText(("language_instruction", "language_instruction_2", "language_instruction_3"), "instruction"),
    ),
    pose=(("observation.state.cartesian_position",), "euler"),
)
# A dataset that was released with several schemas has a preset for each, under one name.
_PRESETS = [*openx.PRESETS.items(), ("droid", _DROID_IN_LEROBOT)]
_ALIASES = {
    "bridge_orig": "bridge_dataset",
    "fractal": "fractal20220817_data",
    "droid_100": "droid",
    "fmb_dataset": "fmb",
}

_log = logging.getLogger("roboshard")


def choose_preset(recipe: Recipe, source: Description) -> Preset:
    """The one that is named, or else, if the source needs one, the one that knows its name and schema."""
    if recipe.preset:
        return _find(recipe.preset, source)
    return _recognize(recipe, source) if source.needs_preset else Preset()


def name_of(preset: Preset) -> str | None:
    return next((name for name, known in _PRESETS if known is preset), None)


def presets_named(name: str | None) -> list[Preset]:
    return [preset for own, preset in _PRESETS if own == _ALIASES.get(name or "", name)]


def _find(name: str, source: Description) -> Preset:
    name = settings.choice("none", *dict(_PRESETS))("--preset", _ALIASES.get(name, name))
    if name == "none":
        return Preset()
    candidates = presets_named(name)
    for preset in candidates:
        if not preset.lacks(source):
            return preset
    lacking = ", or else ".join(", ".join(preset.lacks(source)) for preset in candidates)
    raise ConfigError(f"--preset {name} needs {lacking}, which this dataset does not have.")


def _recognize(recipe: Recipe, source: Description) -> Preset:
    fitting = {name: preset for name, preset in _PRESETS if preset.fits(source)}
    # Many robots record the same columns with other meanings, so the schema alone is not enough.
    known = [name for name, preset in fitting.items() if re.match(preset.named or name, source.name)]
    if len(known) == 1:
        _log.info("Using --preset %s, by name and schema. --preset none takes the columns as recorded.", known[0])
        return fitting[known[0]]
    if recipe.action and not known:
        return Preset()
    fields = [f"  {name}: {'text' if c.is_text else f'{c.width or 1} number(s)'}" for name, c in source.columns.items()]
    fields += [
        f"  {camera.key}: {'pictures' if camera.is_colour else camera.doubt or 'depth'}" for camera in source.cameras
    ]
    found = "No preset knows this schema"
    if fitting:
        found = (
            f"No preset is for a dataset named {source.name!r}, though its schema is that of {' and '.join(fitting)}"
        )
    remedy = "Pass --preset none with --action, --state and --cameras, each a list of these, or name a --preset."
    raise SourceError("\n".join((f"{found}. Its fields are:", *fields, remedy)))
