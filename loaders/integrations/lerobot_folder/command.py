"""`roboshard lerobot`: writing the small folder through which an unmodified lerobot-train reads a version.

The folder has LeRobot's metadata and a pointer to the version, and no pictures. writer.py writes it.
"""

import argparse
import shlex
from pathlib import Path

from roboshard.cli import Command, Example, add_flags, add_ref_argument, show
from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.loaders.integrations.lerobot_folder.pointer import FolderOptions
from roboshard.loaders.integrations.lerobot_folder.writer import write_folder
from roboshard.loaders.integrations.recorded import describe_split
from roboshard.store import load_version


def _declare(parser: argparse.ArgumentParser) -> None:
    add_ref_argument(parser, "The version to train on")
    parser.add_argument("folder", metavar="DIR", help="The new folder, which becomes lerobot-train's --dataset.root.")
    add_flags(parser, FolderOptions)


def _run(arguments: argparse.Namespace) -> None:
    if "://" in arguments.folder:
        raise ConfigError(f"DIR is a folder on this machine, and not {arguments.folder}.")
    options = settings.parse(FolderOptions, vars(arguments), settings.flag)
    if arguments.relative_exclude and not options.relative_chunk:
        raise ConfigError("--relative-exclude needs --relative-chunk.")
    version = load_version(arguments.ref)
    folder = Path(arguments.folder).absolute()
    write_folder(version, folder, options)

    lerobot_flags = [
        "--dataset.discover_packages_path=roboshard.loaders.integrations.lerobot",
        f"--dataset.repo_id=local/{version.name}",
        f"--dataset.root={folder}",
    ]
    show(f"{folder} stands for {describe_split(version, options.split)}.")
    show("Train with these flags and your policy's, and give the first one again when you resume:")
    show(shlex.join(["lerobot-train", *lerobot_flags]))


LEROBOT = Command(
    usage="REF DIR [FLAG...]",
    description="""
        Write a small folder through which lerobot-train reads a version, and print the flags to train with. Run it in
        LeRobot's environment, on a version that was built with --image-size native.
    """,
    examples=[Example("Make data/arm stand for the latest version.", "stores/arm data/arm")],
    declare=_declare,
    run=_run,
)
