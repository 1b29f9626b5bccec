"""`roboshard gc`: finding and deleting the files of a store that no version needs.

Those are the shards and tables of removed versions and unfinished builds, and what builds keep under work/: a receipt
for each finished task, so that a rerun can skip it, the records of damaged shards, and saved reads of remote sources.
"""

import argparse
import re
from collections import Counter

from roboshard.cli import Command, Example, add_store_argument, show
from roboshard.cli.progress import format_bytes
from roboshard.errors import StoreError
from roboshard.store import Store, damage, receipts, scans
from roboshard.store.leases import Lease
from roboshard.store.receipts import Receipt
from roboshard.store.storage import FileInfo
from roboshard.store.store import provenance_path

# The paths that roboshard writes, each named by a hash. Any other file in these folders is the user's, and is kept.
_HASHED_PATH = re.compile(r"shards/[0-9a-f]{64}\.tar|objects/[0-9a-f]{64}\.(npy|json)|provenance/[0-9a-f]{64}\.json")


def collect_garbage(store: Store, delete: bool) -> list[FileInfo]:
    """Find the files that no version needs.

    Args:
        store: The store to search.
        delete: Whether to delete them. If false, nothing in the store changes.

    Returns:
        The files that were found.

    Raises:
        StoreError: The store is empty, or one of its manifests or tags cannot be read.
    """
    storage = store.storage
    has_files = any(any(storage.list(folder)) for folder in ("versions", "shards", "work"))
    if not has_files:
        raise StoreError(f"There is no store at {storage.location}, or it is empty.")
    if not delete:
        return _find_garbage(store)

    with Lease(storage, "delete") as lease:  # keeps out builds, whose new shards no manifest lists yet
        garbage = _find_garbage(store)
        lease.sweep()
        for file in garbage:
            lease.check()
            storage.delete(file.path)
    return garbage


def _find_garbage(store: Store) -> list[FileInfo]:
    """In the order in which to delete it: receipts come first, so that none outlives the shard that it vouches for."""
    storage = store.storage
    # These are listed before the manifests are read, so that a version which appears meanwhile loses nothing.
    data_files = [file for folder in ("shards", "objects", "provenance") for file in storage.list(folder)]
    needed = _needed_paths(store)

    has_skipped_episodes = any(store.open(version_id).manifest.exclusions for version_id in store.ids())
    stale = set()
    for path, receipt in receipts.load_all(storage):
        if not _is_useful(receipt, needed, has_skipped_episodes):
            stale.add(path)
    for path in damage.marked(storage) - needed:
        stale.add(f"{damage.MARKS}/{path}")

    garbage = []
    for folder in (receipts.FOLDER, damage.MARKS):
        garbage += [file for file in storage.list(folder) if file.path in stale]
    garbage += storage.list(scans.FOLDER)
    garbage += [file for file in data_files if file.path not in needed and _HASHED_PATH.fullmatch(file.path)]
    return garbage


def _needed_paths(store: Store) -> set[str]:
    """The files of every version. It raises if one cannot be read, since that one's files are then unknown."""
    needed = set()
    try:
        version_ids = set(store.ids()) | {store.read_tag(tag) for tag in store.tag_names()}
        for version_id in version_ids:
            needed |= set(store.open(version_id).files())
            needed.add(provenance_path(version_id))
    except StoreError as error:
        raise StoreError(f"{error} Nothing is collected until that is mended or removed.") from None
    return needed


def _is_useful(receipt: Receipt | None, needed: set[str], has_skipped_episodes: bool) -> bool:
    """Whether a receipt would save work if the build of some version were run again. None is a damaged receipt."""
    if receipt is None:
        return False
    if receipt.shard:
        return receipt.shard.path in needed
    # Without a shard, it either names bad episodes that a task met, or only repeats a table of text embeddings.
    return bool(receipt.faults) and has_skipped_episodes


def _declare(parser: argparse.ArgumentParser) -> None:
    add_store_argument(parser, "The store to clean")
    parser.add_argument("--delete", action="store_true", help="Delete the files. Without it, they are only counted.")


def _run(arguments: argparse.Namespace) -> None:
    garbage = collect_garbage(Store(arguments.store), arguments.delete)
    verb = "deleted" if arguments.delete else "would delete"
    size = format_bytes(sum(file.size for file in garbage))
    counts = Counter(file.path.rpartition("/")[0] for file in garbage)
    by_folder = "".join(f", {count:,} in {folder}/" for folder, count in sorted(counts.items()))
    show(f"{verb} {len(garbage):,} files, {size}{by_folder}")
    if garbage and not arguments.delete:
        show("That includes the work of any build that has not finished. --delete does it.")


GC = Command(
    usage="STORE [--delete]",
    description="""
        Find the files that no version needs, and with --delete free their space. They are left over from removed
        versions, and from builds that did not finish.
    """,
    examples=[
        Example("See how much would be freed.", "stores/arm"),
        Example("Free it.", "stores/arm --delete"),
    ],
    declare=_declare,
    run=_run,
)
