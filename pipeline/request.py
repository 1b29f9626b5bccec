"""Working out a build's settings from its arguments, its recipe file and any version that it takes settings from.

Settings are passed around here as "flags": a dictionary with only those that were given, in the form that a recipe file
has. That keeps a setting which was left out apart from one which was set to its default. The order of precedence is:

1. the arguments, or the flags on the command line;
2. the --config file;
3. the version in --like;
4. the version in --append-to;
5. the defaults of `Recipe`.

This module also makes the flags that are recorded beside a new version, for `info --recipe` and for a later --like.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.pipeline.recipe import Recipe
from roboshard.store import Store, load_version, recipes
from roboshard.store.episode_ranges import Ranges
from roboshard.store.recipes import Flags
from roboshard.store.version import Version
from roboshard.yaml_file import read_flags

# These are about one run and not about the data, except for the edits, which the manifest holds already.
_NEVER_RECORDED = ("like", "edits", "tag", "dry_run", "workers", "gpus", "ray")
# These are recorded even if they were not given, so that a recorded recipe outlives a change of their defaults.
_ALWAYS_RECORDED = ("image_size", "resize", "codec", "chunk", "shard_mb")
# In a build from a version, these refer to that version's tracks, and would not fit the recording's columns.
_SPECIFIC_TO_SOURCE = ("state", "action", "instruction", "extra", "preset", "where", "stats_from")
_MODEL_WEIGHTS = ("vae", "text_encoder")
_DATASET_MARKERS = ("meta/info.json", "features.json", "meta/episode_ends")  # of LeRobot, RLDS and Zarr


@dataclass(frozen=True)
class BuildRequest:
    """What a build is asked to do, checked as far as is possible without opening a source.

    Attributes:
        sources: The folder, URL or version reference of each source.
        store: The folder or URL to write to.
        flags: The settings that were given, with those that come from --like and --append-to.
        recipe: The same settings, parsed, with defaults for the rest.
    """

    sources: tuple[str, ...]
    store: str
    flags: Flags
    recipe: Recipe


def parse_request(config: str | os.PathLike[str] | None, arguments: Mapping[str, Any]) -> BuildRequest:
    """Combine and check the settings of a build.

    Args:
        config: The path of a recipe file, if there is one.
        arguments: `source`, `store` and any fields of `Recipe`. A value of None counts as not given.

    Raises:
        ConfigError: A setting is invalid, the source or the store is missing, or the store is a dataset.
    """
    flags = {}
    if config:
        flags = _without_none(read_flags(config, ["source", "store", *settings.keys(Recipe)]))
    flags |= _without_none(arguments)
    source = flags.pop("source", None)
    store = flags.pop("store", None)
    flags = _add_inherited_flags(flags)
    recipe = Recipe.parse(flags)

    missing = [name for name, value in (("SOURCE", source), ("STORE", store)) if value is None or value == []]
    if missing:
        raise ConfigError(f"Give a {' and a '.join(missing)}, as arguments or as keys of the --config file.")
    locations = source if isinstance(source, list | tuple) else [source]
    sources = tuple(settings.text("SOURCE", location) for location in locations)
    store = settings.text("STORE", store)
    _check_store_is_no_dataset(store, sources)
    return BuildRequest(sources, store, flags, recipe)


def merge_flags(inherited: Mapping[str, Any], given: Mapping[str, Any]) -> Flags:
    """Return the given flags, and the inherited ones that they do not override.

    If a codec other than JPEG is given, the inherited JPEG settings are dropped, since they would be an error.
    """
    if given.get("codec") and Recipe.parse({"codec": given["codec"]}).codec != "jpeg":
        inherited = {key: value for key, value in inherited.items() if not key.startswith("jpeg_")}
    return {**inherited, **given}


def flags_to_record(recipe: Recipe, given: Mapping[str, Any]) -> Flags:
    """Return the flags that would repeat this build, in the form that a recipe file has.

    Args:
        recipe: The build's parsed settings, which supply the values.
        given: The flags that it was given, which decide the keys.
    """
    flags = {}
    for key in settings.keys(Recipe):
        if key not in _NEVER_RECORDED and (key in given or key in _ALWAYS_RECORDED):
            flags[key] = _as_in_recipe_file(key, getattr(recipe, key))
    return _without_none(flags)


def flags_for_like(flags: Flags, base: Version | None, source_version: Version | None) -> Flags:
    """Return the flags that would make a version like this build's straight from a recording. --like uses them.

    Args:
        flags: The recorded flags of this build.
        base: The version that it appends to, if any.
        source_version: Its first source, if that is a version and not a recording.
    """
    earlier = base or source_version
    inherited = recipes.to_imitate(earlier) if earlier else {}
    left_out: tuple[str, ...] = recipes.PARTICULAR  # the flags that name episodes, or say where they go
    if source_version:
        latent_flags = (*recipes.LAYER_FLAGS, *_MODEL_WEIGHTS)  # a version's latents are not carried over
        inherited = {key: value for key, value in inherited.items() if key not in latent_flags}
        left_out += _SPECIFIC_TO_SOURCE
    return merge_flags(inherited, {key: value for key, value in flags.items() if key not in left_out})


def _without_none(flags: Mapping[str, Any]) -> Flags:
    return {key: value for key, value in flags.items() if value is not None}


def _check_store_is_no_dataset(store: str, sources: tuple[str, ...]) -> None:
    """Catch a forgotten STORE in `roboshard build data/*`, where the last dataset would be taken for the store."""
    folder = Store.to_write(store).storage.location
    is_dataset = any(os.path.exists(os.path.join(folder, marker)) for marker in _DATASET_MARKERS)
    is_also_a_source = any(os.path.abspath(source) == folder for source in sources)
    is_already_a_store = os.path.isdir(os.path.join(folder, "versions"))
    if is_dataset and not is_also_a_source and not is_already_a_store:
        raise ConfigError(f"{store} is a dataset, and the last argument must be the STORE to write to.")


def _add_inherited_flags(flags: Flags) -> Flags:
    """Fill in what is not given from the versions in --like and --append-to."""
    if "like" in flags:
        model = load_version(flags.pop("like"))
        flags = merge_flags(recipes.to_imitate(model), flags)
        if "append_to" in flags:  # an append has the statistics of the version that it extends
            flags.pop("stats_from", None)
    if "append_to" in flags:
        base = load_version(flags["append_to"])
        # The reference is replaced by the version that it names at this moment, since a tag can move.
        flags = merge_flags(_flags_for_append(base), flags | {"append_to": base})
        if base.manifest.layers and "vae" not in flags:
            raise ConfigError(f"{base} has latents. Give the --vae, and any --text-encoder, that they were made with.")
    return flags


def _flags_for_append(base: Version) -> Flags:
    """Return the flags that make new episodes fit a version: its cameras, sizes, codec, latents and so on."""
    manifest = base.manifest
    flags = manifest.build_options() | recipes.layer_flags(manifest)
    flags["val_ratio"] = manifest.recipe.get("val_ratio")
    if not manifest.shards:  # the version has latents alone
        flags["cameras"] = flags["latent_cameras"]
        flags["image_size"] = manifest.recipe["image_size"]
    recorded = recipes.to_imitate(base)
    wanted = ("trim_idle", *_MODEL_WEIGHTS) if manifest.layers else ("trim_idle",)
    return flags | {key: recorded[key] for key in wanted if key in recorded}


def _as_in_recipe_file(key: str, value: Any) -> Any:
    """Turn a parsed setting back into text, a number or a list."""
    if isinstance(value, Ranges):
        return str(value) or []
    if isinstance(value, tuple):
        return f"{value[0]}x{value[1]}" if key.endswith("_size") else list(value)
    if key in _MODEL_WEIGHTS and value:
        path = os.path.expanduser(value)
        if os.path.exists(path):  # otherwise it is the id of a hub repository
            return os.path.abspath(path)
    return value
