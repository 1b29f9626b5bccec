"""`roboshard urls`: listing a version's shards, which are plain WebDataset tar files, for other readers."""

import argparse

from roboshard.cli import Command, Example, add_choice_flag, add_ref_argument, show
from roboshard.format.manifest import SPLITS
from roboshard.store import load_version


def _declare(parser: argparse.ArgumentParser) -> None:
    add_ref_argument(parser, "The version")
    add_choice_flag(parser, "--split", (*SPLITS, "all"), "The split whose shards are listed.", default="train")
    add_choice_flag(parser, "--layer", ("clip", "episode"), "List the shards of this layer of latents instead.")


def _run(arguments: argparse.Namespace) -> None:
    version = load_version(arguments.ref)
    shards = version.layer(arguments.layer).shards if arguments.layer else version.manifest.shards
    for shard in shards:
        if arguments.split in (shard.split, "all"):
            show(version.storage.url(shard.path))


URLS = Command(
    usage="REF [FLAG...]",
    description="Print the path or URL of each of a version's shards, one to a line, for other WebDataset readers.",
    examples=[Example("List the validation shards.", "stores/arm --split val")],
    declare=_declare,
    run=_run,
)
