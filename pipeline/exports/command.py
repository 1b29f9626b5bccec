"""`roboshard export`."""

import argparse
from pathlib import Path

from roboshard.cli import Command, show
from roboshard.errors import ConfigError


def _declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF")
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--format", required=True, choices=["zarr", "diffsynth", "wan-pth"])
    parser.add_argument("--camera", metavar="NAME", help="for latents; default: the layer's first")
    parser.add_argument("--split", choices=("train", "val", "all"), help="for diffsynth; default: train")


def _run(arguments: argparse.Namespace) -> None:
    if "://" in arguments.folder:
        raise ConfigError(f"An export is written to a folder, not to {arguments.folder}.")
    if arguments.split and arguments.format != "diffsynth":
        raise ConfigError("--split is for diffsynth; the other formats take every episode.")
    if arguments.format == "diffsynth":
        from roboshard.pipeline.exports.diffsynth_cache import export_diffsynth

        count = export_diffsynth(arguments.ref, Path(arguments.folder), arguments.camera, arguments.split or "train")
    elif arguments.format == "wan-pth":
        from roboshard.pipeline.exports.wan import export_wan

        count = export_wan(arguments.ref, arguments.folder, arguments.camera)
    elif arguments.camera:
        raise ConfigError("--camera is for latents; zarr takes every camera.")
    else:
        from roboshard.pipeline.exports.replay_buffer import export_zarr

        count = export_zarr(arguments.ref, arguments.folder)
    show(f"{count:,} episodes in {arguments.folder}")


EXPORT = Command("Write a version in another tool's format.", _declare, _run)
