"""The flags of a build's settings, in the groups that `roboshard build --help` and `roboshard doctor --help` show."""

import argparse
from collections.abc import Collection

from roboshard import cli
from roboshard.pipeline.presets import openx
from roboshard.pipeline.recipe import Recipe

_GROUPS = {
    "pictures": ("cameras", "image_size", "resize", "codec", "jpeg_quality", "jpeg_chroma", "depth", "depth_unit"),
    "known datasets": ("preset",),
    "states, actions and instructions": ("state", "action", "instruction", "extra", "chunk", "normalize", "stats_from"),
    "choosing episodes": ("episodes", "exclude", "where", "val_ratio", "val_episodes", "edits", "trim_idle"),
    "merging and appending": ("append_to", "renumber", "duplicates", "rename_camera", "rename_dimension", "like"),
    "damaged or unusual sources": (
        "on_bad_episode",
        "allow_missing_video",
        "spare_frames",
        "keep_outliers",
        "absent_chunks",
        "fps",
        "channel_order",
        "row_order",
    ),
    "video latents": (
        "latents",
        "vae",
        "latent_size",
        "latent_cameras",
        "latent_dtype",
        "latent_tiling",
        "text_encoder",
        "prompt",
        "no_frames",
        "gpus",
    ),
    "latents of clips": ("latent_stride", "latent_frame_step"),
    "latents of episodes": ("max_frames", "poses", "intrinsics"),
    "running": ("dry_run", "tag", "shard_mb", "workers", "ray"),
}


def add_recipe_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    """Add a flag for each field of `Recipe`, under titles.

    Args:
        parser: The command's parser.
        only: The fields to add. By default, all.
    """
    presets = ", ".join(sorted(openx.PRESETS))
    for title, all_names in _GROUPS.items():
        names = [name for name in all_names if only is None or name in only]
        if not names:
            continue
        description = f"The presets are: {presets}, none." if "preset" in names else None
        cli.add_flags(parser.add_argument_group(title, description), Recipe, names)
