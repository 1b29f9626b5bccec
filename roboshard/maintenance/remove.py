"""`roboshard remove` and `gc`, the only code that deletes published files."""

import argparse
import contextlib
import re
import time
from collections import Counter
from datetime import datetime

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
        for tag in tags:
            store.storage.delete(f"tags/{tag}")
        _delete(store, id)
    return id


def _delete(store: Store, id: str) -> None:
    for path in (f"versions/{id}.json", f"provenance/{id}.json"):
        store.storage.delete(path)


def _age(store: Store, id: str) -> float:
    """In seconds, since the date that `versions` shows. Without one, since its manifest was written."""
    created = store.provenance(id).created
    made = datetime.fromisoformat(created).timestamp() if created else store.storage.modified(f"versions/{id}.json")
    return time.time() - (made or time.time())


def remove_untagged(store: Store, older_than: float) -> list[str]:
    """Delete the manifests that no tag names and that are over so many seconds old, and return their ids."""
    if not store.ids():
        raise StoreError(f"There is no store at {store.storage.location}, or no build of it has finished.")
    with Lease(store.storage, "delete"):
        tagged = set(map(store.read_tag, store.tag_names()))  # which fails for a damaged one
        if not tagged:
            raise ConfigError("No version of this store has a tag, so all would go. Tag the one to keep.")
        ids = [id for id in store.ids() if id not in tagged and (not older_than or _age(store, id) > older_than)]
        for id in ids:
            _delete(store, id)
    return ids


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
    parser.add_argument("ref", metavar="STORE@ID", help="or STORE, with --untagged")
    parser.add_argument("--untagged", action="store_true", help="every version that has no tag")
    parser.add_argument("--older-than", metavar="30d", help="only those of them; in minutes, hours, days or weeks")
    parser.add_argument("--force", action="store_true", help="even if it is tagged; the tags go with it")


def _seconds(age: str) -> float:
    match = re.fullmatch(
        r"(\d{1,6}(?:\.\d+)?) *(min(?:utes?)?|h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?)", age.strip().lower()
    )
    if not match:
        raise ConfigError(f"--older-than must be like 90min, 12h, 30d or 4w, not {age!r}.")
    return float(match[1]) * {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}[match[2][0]]


def _remove(arguments: argparse.Namespace) -> None:
    location, name = split_reference(arguments.ref)
    if arguments.untagged:
        if location != arguments.ref or arguments.force:
            raise ConfigError("--untagged takes a whole STORE, and no --force.")
        ids = remove_untagged(Store(location), _seconds(arguments.older_than) if arguments.older_than else 0)
        for id in ids:
            show(f"removed {id}")
        show(f"removed {len(ids):,} version(s); `roboshard gc {location} --delete` frees what no other version needs")
        return
    if arguments.older_than:
        raise ConfigError("--older-than needs --untagged.")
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


REMOVE = Command("Take versions out of their store.", _declare_remove, _remove)
GC = Command("Find, or delete, the files that no version needs.", _declare_gc, _gc)
