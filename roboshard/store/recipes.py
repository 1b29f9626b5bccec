"""Recovering a build's flags from a version: to build it again, or to build one like it from another source.

The flags come from the version's provenance. If that is lost, they are reconstructed from the recipe in its manifest,
which records the settings that the build resolved them to.
"""

from typing import Any

from roboshard.format.manifest import NO_POSES, Manifest
from roboshard.store.store import Store
from roboshard.store.version import Version

Flags = dict[str, Any]  # the flags of `roboshard build`, spelled as in a --config file

# The flags that choose or arrange one source's episodes, and so make no sense for another source.
PARTICULAR = ("source", "episodes", "exclude", "val_episodes", "edits", "append_to", "renumber", "duplicates")

# The flags of a latent layer that `layer_flags` can recover.
LAYER_FLAGS: tuple[str, ...] = (
    "latents",
    "latent_size",
    "latent_cameras",
    "latent_stride",
    "latent_tiling",
    "max_frames",
    "poses",
    "latent_frame_step",
    "intrinsics",
    "prompt",
    "no_frames",
)


def to_rebuild(version: Version) -> Flags:
    """Return the flags that give this version's id from the same sources.

    For a version that was made by appending, they are the flags of the last append.
    """
    manifest = version.manifest
    provenance = Store(version.storage).provenance(version.id)
    appends = manifest.recipe.get("appended", ())
    last_recipe = appends[-1]["recipe"] if appends else manifest.recipe

    if provenance.flags:
        flags = dict(provenance.flags)
    else:
        flags = {"source": provenance.source, **_flags_from_manifest(manifest, last_recipe, provenance.preset)}
        if not appends:  # an append always takes the statistics of the version that it extends
            flags["stats_from"] = provenance.stats_from
    if appends:
        flags["append_to"] = f"{version.storage.location}@{appends[-1]['to']}"
    flags["edits"] = last_recipe.get("edits")
    return {key: value for key, value in flags.items() if value not in (None, "")}


def to_imitate(version: Version) -> Flags:
    """Return the flags that give samples like this version's from another recording."""
    all_flags = Store(version.storage).provenance(version.id).like or to_rebuild(version)
    flags = {key: value for key, value in all_flags.items() if key not in PARTICULAR}
    if version.manifest.shards:  # a version of latents alone has no cameras to name
        flags["cameras"] = version.manifest.build_options()["cameras"]
    return flags


def layer_flags(manifest: Manifest) -> Flags:
    """Return the flags of a version's latent layer, if any. The weights are left out: only their hash is known."""
    flags: Flags = {}
    for kind, layer in manifest.layers.items():  # there is at most one
        flags = {
            "latents": kind,
            "latent_size": f"{layer.cameras[0].height}x{layer.cameras[0].width}",
            "latent_cameras": [camera.name for camera in layer.cameras],
            "latent_stride": layer.stride,
            "latent_frame_step": layer.frame_step if layer.frame_step > 1 else None,
            "latent_tiling": bool(layer.tiling),
            "max_frames": layer.max_frames,
            "poses": None if layer.pose_method in ("measured", NO_POSES) else layer.pose_method,
            "intrinsics": manifest.recipe.get("intrinsics"),
            "prompt": layer.text.prompt if layer.text else None,
            "no_frames": not manifest.shards,
        }
    return {key: value for key, value in flags.items() if value}


def _flags_from_manifest(manifest: Manifest, recipe: dict[str, Any], preset: str | None) -> Flags:
    """Reconstruct the flags when the provenance has none. A build asks for the few that a manifest cannot tell."""
    size = recipe["image_size"]
    conditions = [transform["condition"] for transform in recipe["transforms"] if transform["name"] == "where"]
    flags = manifest.build_options() | {
        "episodes": recipe.get("episodes"),
        "exclude": recipe.get("exclude"),
        "val_episodes": recipe.get("val_episodes"),
        "shard_mb": recipe.get("shard_mb"),
        "image_size": size if size == "native" else f"{size[0]}x{size[1]}",
        "preset": preset,
        "state": recipe["state"],
        "action": recipe["action"],
        "extra": recipe["extra"] or None,
        "instruction": recipe["instruction"] or "none",
        "where": conditions[0] if conditions else None,
        "allow_missing_video": recipe["allow_missing_video"] or None,
        "on_bad_episode": "skip" if manifest.exclusions else None,
    }
    # A version that was built from another kept that one's splits, and a ratio would draw new ones.
    if not manifest.is_derived:
        flags["val_ratio"] = recipe["val_ratio"]
    if not manifest.shards:
        del flags["cameras"]
    return flags | layer_flags(manifest)
