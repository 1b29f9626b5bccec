"""`roboshard export`: writing a version in another tool's format.

Each format has a module beside this one. It is imported only when it is chosen, since each needs its own libraries.
"""

import argparse
from pathlib import Path

from roboshard.cli import Command, Example, add_choice_flag, add_ref_argument, show
from roboshard.errors import ConfigError

_DEFAULT_SPLIT = "train"


def _declare(parser: argparse.ArgumentParser) -> None:
    add_ref_argument(parser, "The version to export")
    parser.add_argument("folder", metavar="DIR", help="The folder to write, on this machine.")
    add_choice_flag(
        parser,
        "--format",
        ("zarr", "diffsynth", "wan-pth"),
        "`zarr` is Diffusion Policy's ReplayBuffer. The others take a version's latents: `diffsynth` is the cache of "
        "diffsynth's Wan trainer, and `wan-pth` is an encoded_video.pth for each episode.",
        required=True,
    )
    parser.add_argument("--camera", metavar="NAME", help="The camera whose latents are written. Default: the first.")
    # It has no default here, so that giving it for another format can be refused.
    add_choice_flag(
        parser, "--split", ("train", "val", "all"), f"The episodes that diffsynth gets. Default: {_DEFAULT_SPLIT}."
    )


def _run(arguments: argparse.Namespace) -> None:
    if "://" in arguments.folder:
        raise ConfigError(f"An export is written to a folder, not to {arguments.folder}.")
    if arguments.split and arguments.format != "diffsynth":
        raise ConfigError("--split is for diffsynth; the other formats take every episode.")
    if arguments.camera and arguments.format == "zarr":
        raise ConfigError("--camera is for latents; zarr takes every camera.")

    if arguments.format == "diffsynth":
        from roboshard.pipeline.exports.diffsynth_cache import export_diffsynth

        split = arguments.split or _DEFAULT_SPLIT
        episode_count = export_diffsynth(arguments.ref, Path(arguments.folder), arguments.camera, split)
    elif arguments.format == "wan-pth":
        from roboshard.pipeline.exports.wan import export_wan

        episode_count = export_wan(arguments.ref, arguments.folder, arguments.camera)
    else:
        from roboshard.pipeline.exports.replay_buffer import export_zarr

        episode_count = export_zarr(arguments.ref, arguments.folder)
    show(f"{episode_count:,} episodes in {arguments.folder}")


EXPORT = Command(
    usage="REF DIR --format FORMAT [FLAG...]",
    description="Write a version in another tool's format.",
    examples=[
        Example("Write a replay buffer for Diffusion Policy.", "stores/arm arm.zarr --format zarr"),
        Example("Write one camera's latents for diffsynth.", "stores/arm cache --format diffsynth --camera front"),
    ],
    declare=_declare,
    run=_run,
)
