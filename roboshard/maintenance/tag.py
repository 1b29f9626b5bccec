"""`roboshard tag`: giving a version a name, or deleting such a name."""

import argparse

from roboshard.cli import Command, Example, add_ref_argument, show
from roboshard.errors import StoreError, suggest
from roboshard.store import Store, split_reference
from roboshard.store.leases import Lease
from roboshard.store.store import tag_path


def _declare(parser: argparse.ArgumentParser) -> None:
    add_ref_argument(parser, "The version to tag")
    parser.add_argument("name", metavar="NAME", help="The tag. If it exists, it is moved to this version.")
    parser.add_argument("--delete", action="store_true", help="Delete the tag instead. Its version stays.")


def _delete_tag(store: Store, tag: str) -> None:
    tags = store.tag_names()
    if tag not in tags:
        raise StoreError(f"{store.storage.location} has no tag {tag!r}. {suggest(tag, tags)}")
    store.storage.delete(tag_path(tag))


def _run(arguments: argparse.Namespace) -> None:
    location, tag_or_id = split_reference(arguments.ref)
    store = Store(location)
    if arguments.delete:
        _delete_tag(store, arguments.name)
        return
    version_id = store.resolve(tag_or_id)
    with Lease(store.storage, "write"):  # so that the version is not removed between being opened and being tagged
        version = store.open(version_id)
        store.set_tag(arguments.name, version_id)
    show(version)


TAG = Command(
    usage="REF NAME [--delete]",
    description="Give a version a name, so that STORE@NAME refers to it. A tagged version is not removed by accident.",
    examples=[
        Example("Name the version whose id begins with 3fa9c1.", "stores/arm@3fa9c1 paper"),
        Example("Delete that tag again.", "stores/arm paper --delete"),
    ],
    declare=_declare,
    run=_run,
)
