"""What a build is asked for: its flags, a recipe file, and what it takes over from a version."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.pipeline.recipe import Recipe
from roboshard.store import Store, load_version, recipes
from roboshard.store.episode_ranges import Ranges
from roboshard.store.recipes import Flags
from roboshard.store.version import Version
from roboshard.yaml_file import read_flags

_OF_THE_RUN = ("like", "edits", "tag", "dry_run", "workers", "gpus", "ray")  # and the manifest has the edits
_SPELLED_OUT = ("image_size", "resize", "codec", "chunk", "shard_mb")  # so that a recipe outlives a change of defaults
_OF_A_RECORDING = ("state", "action", "instruction", "extra", "preset", "where", "stats_from")
_SIGNS_OF_A_DATASET = ("meta/info.json", "features.json", "meta/episode_ends")


@dataclass(frozen=True)
class Request:
    sources: tuple[str, ...]
    store: str
    given: Flags  # with those of --like, and of the version that is appended to
    recipe: Recipe

    @classmethod
    def of(cls, config: str | os.PathLike[str] | None, arguments: Mapping[str, Any]) -> "Request":
        """An argument that is not None overrides the file, and both override a version's recipe."""
        given = read_flags(config, ["source", "store", *settings.keys(Recipe)]) if config else {}
        given |= {key: value for key, value in arguments.items() if value is not None or key not in given}
        places = {key: given.pop(key) for key in ("source", "store")}
        settings.refuse_unknown("build setting", given, settings.keys(Recipe))
        given = _with_inherited({key: value for key, value in given.items() if value is not None})
        recipe = Recipe.parse(given)
        if missing := [key.upper() for key, value in places.items() if value is None or value == []]:
            raise ConfigError(f"Give a {' and a '.join(missing)}, as arguments or as keys of the --config file.")
        listed = places["source"] if isinstance(places["source"], list | tuple) else [places["source"]]
        sources = tuple(settings.text("SOURCE", source) for source in listed)
        store = settings.text("STORE", places["store"])
        _check_store(store, sources)
        return cls(sources, store, given, recipe)


def _check_store(store: str, sources: tuple[str, ...]) -> None:
    """Before a large source is listed. The last of several folders is easily taken for the store by mistake."""
    folder = Store.to_write(store).storage.location
    is_dataset = any(os.path.exists(os.path.join(folder, sign)) for sign in _SIGNS_OF_A_DATASET)
    is_a_source = any(os.path.abspath(source) == folder for source in sources)
    if is_dataset and not is_a_source and not os.path.isdir(os.path.join(folder, "versions")):
        raise ConfigError(f"{store} is a dataset, and the last argument must be the STORE to write to.")


def _with_inherited(given: Flags) -> Flags:
    if "like" in given:
        given = over(recipes.to_imitate(load_version(given.pop("like"))), given)
        if "append_to" in given:
            given.pop("stats_from", None)
    if "append_to" not in given:
        return given
    base = load_version(given["append_to"])
    given = over(_to_append(base), given | {"append_to": base})
    if base.manifest.layers and "vae" not in given:
        raise ConfigError(f"{base} has latents. Give the --vae, and any --text-encoder, that they were made with.")
    return given


def _to_append(base: Version) -> Flags:
    manifest, earlier = base.manifest, recipes.to_imitate(base)
    flags = manifest.shape() | recipes.layer_flags(manifest) | {"val_ratio": manifest.recipe.get("val_ratio")}
    if not manifest.shards:
        flags |= {"cameras": flags["latent_cameras"], "image_size": manifest.recipe["image_size"]}
    weights = ("vae", "text_encoder") if manifest.layers else ()
    return flags | {key: earlier[key] for key in ("trim_idle", *weights) if key in earlier}


def over(inherited: Mapping[str, Any], given: Mapping[str, Any]) -> Flags:
    """The given flags, and the inherited ones that they leave open."""
    if given.get("codec") and Recipe.parse({"codec": given["codec"]}).codec != "jpeg":
        inherited = {key: value for key, value in inherited.items() if not key.startswith("jpeg_")}
    return {**inherited, **given}


def as_flags(recipe: Recipe, given: Mapping[str, Any]) -> Flags:
    """Those settings of a recipe that were given, as a --config file would have them."""
    names = (entry.name for entry in fields(recipe) if entry.name not in _OF_THE_RUN)
    flags = {name: _written(name, getattr(recipe, name)) for name in names if name in given or name in _SPELLED_OUT}
    return {name: value for name, value in flags.items() if value is not None}


def _written(name: str, value: Any) -> Any:
    if isinstance(value, Ranges):
        return str(value) or []
    if name.endswith("_size") and isinstance(value, tuple):
        return f"{value[0]}x{value[1]}"
    if name in ("vae", "text_encoder") and value and os.path.exists(os.path.expanduser(value)):
        return os.path.abspath(os.path.expanduser(value))
    return list(value) if isinstance(value, tuple) else value


def for_a_recording(flags: Flags, earlier: Version | None, is_source: bool) -> Flags:
    """The flags that would make such a version straight from a recording.

    Args:
        flags: Those of this build.
        earlier: The version that it appends to or is built from.
        is_source: Whether it is the latter, so that its columns are the tracks.
    """
    inherited = recipes.to_imitate(earlier) if earlier else {}
    if earlier and is_source:  # its latents are not carried over
        of_layer = (*recipes.LAYER_FLAGS, "vae", "text_encoder")
        inherited = {key: value for key, value in inherited.items() if key not in of_layer}
    left_out = recipes.PARTICULAR + (_OF_A_RECORDING if is_source else ())
    return over(inherited, {key: value for key, value in flags.items() if key not in left_out})
