"""`roboshard remove` and `gc`, the only code that deletes published files."""

import argparse
import contextlib
import re
from collections import Counter

from roboshard.cli import Command, show
from roboshard.cli.progress import format_bytes
from roboshard.errors import ConfigError, StoreError
from roboshard.store import Store, damage, receipts, scans, split_reference
from roboshard.store.leases import Lease
from roboshard.store.receipts import Receipt
from roboshard.store.storage import FileInfo

_OURS = re.compile(r"shards/[0-9a-f]{64}\.tar|objects/[0-9a-f]{64}\.(npy|json)|provenance/[0-9a-f]{64}\.json")


def remove_version(store: Store, name: str, force: bool) -> str:
    """Delete a manifest, and return its id. Its shards stay until a gc."""
    id = store.resolve(name)
    if not store.storage.stat(f"versions/{id}.json"):
        raise StoreError(f"{store.storage.location} has no version {id}.")
    with Lease(store.storage, "delete"):
        tags = [tag for tag, named in store.tags().items() if named == id]
        if tags and not force:
            raise ConfigError(f"{id} is tagged {', '.join(tags)}. --force removes the version with its tags.")
        for path in (*(f"tags/{tag}" for tag in tags), f"versions/{id}.json", f"provenance/{id}.json"):
            store.storage.delete(path)
    return id


def _needed(store: Store) -> set[str]:
    """Raises unless every version can be read, since the files of one that cannot are not known."""
    try:
        ids = {*store.ids(), *map(store.read_tag, store.tag_names())}
        return {path for id in ids for path in (*store.open(id).files(), f"provenance/{id}.json")}
    except StoreError as error:
        raise StoreError(f"{error} Nothing is collected until that is mended or removed.") from None


def _is_of_use(receipt: Receipt | None, needed: set[str], has_skipped: bool) -> bool:
    """Whether it spares a rerun of some version's build a shard. One of text embeddings only repeats a table."""
    if receipt is None:
        return False
    return receipt.shard.path in needed if receipt.shard else bool(receipt.faults) and has_skipped


def _garbage(store: Store) -> list[FileInfo]:
    """Receipts first, so that none outlives its shard."""
    storage = store.storage
    stored = [file for folder in ("shards", "objects", "provenance") for file in storage.list(folder)]
    needed = _needed(store)
    has_skipped = any(store.open(id).manifest.exclusions for id in store.ids())
    useless = {path for path, receipt in receipts.load_all(storage) if not _is_of_use(receipt, needed, has_skipped)}
    useless |= {f"{damage.MARKS}/{path}" for path in damage.marked(storage) - needed}
    work = [file for folder in (receipts.FOLDER, damage.MARKS) for file in storage.list(folder) if file.path in useless]
    work += storage.list(scans.FOLDER)
    return work + [file for file in stored if file.path not in needed and _OURS.fullmatch(file.path)]


def collect(store: Store, delete: bool) -> list[FileInfo]:
    """The files that no manifest names. Without `delete`, nothing in the store changes."""
    storage = store.storage
    if not any(any(storage.list(folder)) for folder in ("versions", "shards", "work")):
        raise StoreError(f"There is no store at {storage.location}, or it is empty.")
    with Lease(storage, "delete") if delete else contextlib.nullcontext() as lease:
        garbage = _garbage(store)
        if lease:
            lease.sweep()
            for file in garbage:
                lease.check()
                storage.delete(file.path)
    return garbage


def _declare_remove(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="STORE@ID")
    parser.add_argument("--force", action="store_true", help="even if it is tagged; the tags go with it")


def _remove(arguments: argparse.Namespace) -> None:
    location, name = split_reference(arguments.ref)
    if location == arguments.ref:
        raise ConfigError(f"Name the version to remove, as in {location}@3fa9c1. `roboshard versions` lists them.")
    id = remove_version(Store(location), name, arguments.force)
    show(f"removed {id}; `roboshard gc {location} --delete` frees what no other version needs")


def _declare_gc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE")
    parser.add_argument("--delete", action="store_true", help="without it, this is a dry run")


def _gc(arguments: argparse.Namespace) -> None:
    garbage = collect(Store(arguments.store), arguments.delete)
    counts = Counter(file.path.rpartition("/")[0] for file in garbage)
    places = "".join(f", {count:,} in {folder}/" for folder, count in sorted(counts.items()))
    verb = "deleted" if arguments.delete else "would delete"
    show(f"{verb} {len(garbage):,} files, {format_bytes(sum(file.size for file in garbage))}{places}")
    if garbage and not arguments.delete:
        show("That includes the work of any build that has not finished. --delete does it.")


REMOVE = Command("Take a version out of its store.", _declare_remove, _remove)
GC = Command("Find, or delete, the files that no version needs.", _declare_gc, _gc)
