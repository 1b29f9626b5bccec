"""A version's recipe as the flags of a build: to make it again, or to make one like it from another source."""

from typing import Any

from roboshard.format.manifest import NO_POSES, Manifest
from roboshard.store.store import Store
from roboshard.store.version import Version

Flags = dict[str, Any]  # as a --config file has them

# These speak of one source's episodes, or of where they go.
PARTICULAR = ("source", "episodes", "exclude", "val_episodes", "edits", "append_to", "renumber", "duplicates")
LAYER_FLAGS: tuple[str, ...] = (
    "latents",
    "latent_size",
    "latent_cameras",
    "latent_stride",
    "latent_tiling",
    "max_frames",
    "poses",
)
LAYER_FLAGS += ("latent_frame_step", "intrinsics", "prompt", "no_frames")


def to_rebuild(version: Version) -> Flags:
    """The flags that give this version's id from the same sources."""
    provenance = Store(version.storage).provenance(version.id)
    appends = version.manifest.recipe.get("appended", ())
    recorded = appends[-1]["recipe"] if appends else version.manifest.recipe
    flags = dict(provenance.flags)
    if not flags:
        flags = {"source": provenance.source, **_from_manifest(version.manifest, recorded, provenance.preset)}
        flags |= {} if appends else {"stats_from": provenance.stats_from}
    if appends:
        flags["append_to"] = f"{version.storage.location}@{appends[-1]['to']}"
    flags["edits"] = recorded.get("edits")
    return {key: value for key, value in flags.items() if value not in (None, "")}


def to_imitate(version: Version) -> Flags:
    """The flags that give samples like this version's from another recording."""
    flags = Store(version.storage).provenance(version.id).like or to_rebuild(version)
    general = {key: value for key, value in flags.items() if key not in PARTICULAR}
    return general | ({"cameras": version.manifest.shape()["cameras"]} if version.manifest.shards else {})


def layer_flags(manifest: Manifest) -> Flags:
    """Those of its latents, but for the weights, of which a manifest has only the hashes."""
    flags: Flags = {}
    for kind, layer in manifest.layers.items():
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
            "prompt": layer.text and layer.text.prompt,
            "no_frames": not manifest.shards,
        }
    return {key: value for key, value in flags.items() if value}


def _from_manifest(manifest: Manifest, recorded: dict[str, Any], preset: str | None) -> Flags:
    """For a version whose provenance has no flags. A manifest tells all but a few, which a build then asks for."""
    size = recorded["image_size"]
    same = ("episodes", "exclude", "val_episodes", "shard_mb")
    flags = manifest.shape() | {key: recorded.get(key) for key in same}
    flags |= {"image_size": size if size == "native" else f"{size[0]}x{size[1]}", "preset": preset}
    flags |= {"state": recorded["state"], "action": recorded["action"], "extra": recorded["extra"] or None}
    flags["instruction"] = recorded["instruction"] or "none"
    flags["where"] = next((each["condition"] for each in recorded["transforms"] if each["name"] == "where"), None)
    flags["allow_missing_video"] = recorded["allow_missing_video"] or None
    flags["on_bad_episode"] = "skip" if manifest.exclusions else None
    if not manifest.is_derived:  # there, a ratio would undo the splits that it kept
        flags["val_ratio"] = recorded["val_ratio"]
    if not manifest.shards:
        del flags["cameras"]
    return flags | layer_flags(manifest)
