"""`roboshard versions`: listing a store's versions, with their dates, sizes and tags."""

import argparse

from roboshard.cli import Command, Example, add_store_argument, show
from roboshard.cli.progress import format_bytes
from roboshard.errors import StorageError, StoreError
from roboshard.store import Store


def _describe_size(store: Store, version_id: str) -> str:
    try:
        version = store.open(version_id)
        size = sum(shard.size for shard in version.manifest.all_shards())
        return f"{version.samples:>11,} samples  {format_bytes(size):>8}"
    except (StoreError, StorageError):
        return "unreadable; `roboshard verify` says why"


def _declare(parser: argparse.ArgumentParser) -> None:
    add_store_argument(parser, "The store")


def _run(arguments: argparse.Namespace) -> None:
    store = Store(arguments.store)
    version_ids = store.ids()
    tags = store.tags()
    if not version_ids:
        raise StoreError(f"There is no store at {store.storage.location}, or no build of it has finished.")

    dates = {version_id: store.provenance(version_id).created or "-" for version_id in version_ids}
    newest_first = sorted(version_ids, key=lambda version_id: dates[version_id], reverse=True)
    for version_id in newest_first:
        own_tags = " ".join(tag for tag, tagged_id in tags.items() if tagged_id == version_id)
        show(f"{version_id}  {dates[version_id]}  {_describe_size(store, version_id)}  {own_tags}".rstrip())


VERSIONS = Command(
    usage="STORE",
    description="List a store's versions, newest first, each with its id, date, size and tags.",
    examples=[Example("List the versions in a folder.", "stores/arm")],
    declare=_declare,
    run=_run,
)
