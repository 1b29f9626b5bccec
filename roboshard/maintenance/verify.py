"""`roboshard verify`: checking every file of a version against its hash.

A fault is a phrase that follows a file's path in the report, such as "is missing". Damaged shards are also recorded in
the store, so that the next build or copy writes them again.
"""

import argparse
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from roboshard.cli import Command, Example, add_ref_argument, show
from roboshard.cli.progress import Progress, format_bytes
from roboshard.errors import DamagedError, RoboshardError
from roboshard.format.manifest import Blob
from roboshard.store import Store, damage, marks, receipts, split_reference
from roboshard.store.storage import Storage
from roboshard.store.store import manifest_path, provenance_path, tag_path

_THREADS = 8


def check_files(storage: Storage, files: Mapping[str, Blob]) -> Iterator[tuple[str, str | None]]:
    """Read and hash files, several at a time.

    Args:
        storage: The store's storage.
        files: The expected hash and size of each file, by path.

    Yields:
        (path, fault) for each file, in order. The fault is None if the file is intact.
    """
    pool = ThreadPoolExecutor(_THREADS)
    try:
        faults = pool.map(lambda path: damage.fault(storage, path, files[path]), files)
        yield from zip(files, faults, strict=True)
    finally:
        pool.shutdown(cancel_futures=True)


def _check_records(store: Store, version_ids: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield (path, fault) for the damaged ones among the small files that no manifest lists.

    Those are these versions' provenance, the review marks, the tags, and the receipts of shards that builds finished.
    """
    storage = store.storage
    for version_id in version_ids:
        path = provenance_path(version_id)
        if storage.stat(path) and not store.stored_provenance(version_id):
            yield path, "does not match its checksum"
    try:
        marks.Marks.load(storage)
    except DamagedError:
        yield marks.PATH, "does not match its checksum, and no build can mend it: restore it, or delete it"

    if not storage.can_list:
        return
    # A tag or a receipt may be deleted after it was listed, so each must still exist to count as damaged.
    for tag in store.tag_names():
        has_version = storage.stat(f"versions/{store.tagged(tag)}.json")
        if not has_version and storage.stat(tag_path(tag)):
            yield tag_path(tag), "names no version that the store has; `roboshard tag` sets it anew, or deletes it"
    for path, receipt in receipts.load_all(storage):
        if receipt is None and storage.stat(path):
            yield path, "does not match its checksum"


def _record_damage(storage: Storage, faults: Mapping[str, str]) -> str:
    """Record the damage for the next build or copy, if the store can be written. Returns what the user should do."""
    try:
        damage.mark(storage, faults)
    except (RoboshardError, OSError):
        return "This store cannot be written from here. Where it can, verify it and run its build again."
    remedy = "Running the version's build or copy again writes its files anew."
    if any(path.startswith("shards/") for path in faults):
        remedy += " A shard that came with --append-to is written by the build of the version that it came from."
    return remedy


def _declare(parser: argparse.ArgumentParser) -> None:
    add_ref_argument(parser, "The version to check")
    parser.add_argument("--all", action="store_true", help="Check every version of the store.")


def _run(arguments: argparse.Namespace) -> None:
    location, tag_or_id = split_reference(arguments.ref)
    store = Store(location)
    version_ids = store.ids() if arguments.all else []
    if not version_ids:  # with --all too, so that an empty store raises the usual error
        version_ids = [store.resolve(tag_or_id)]

    files: dict[str, Blob] = {}
    faults: dict[str, str] = {}
    for version_id in version_ids:
        try:
            files |= store.open(version_id).files()
        except DamagedError:
            faults[manifest_path(version_id)] = "does not match its hash, or is no manifest"
    with Progress("verifying", len(files), "files") as progress:
        for path, fault in check_files(store.storage, files):
            if fault:
                faults[path] = fault
            progress.advance(1)
    faults.update(_check_records(store, version_ids))

    if faults:
        remedy = _record_damage(store.storage, faults)
        lines = [f"  {store.storage.url(path)} {fault}" for path, fault in faults.items()]
        raise DamagedError("\n".join([f"{len(faults)} damaged file(s):", *lines, remedy]))
    size = format_bytes(sum(blob.size for blob in files.values()))
    checked = f"{len(version_ids)} version(s)" if arguments.all else f"{store.storage.location}@{version_ids[0]}"
    show(f"ok: {len(files):,} files, {size}, {checked}")


VERIFY = Command(
    usage="REF [--all]",
    description="""
        Read every file of a version and check it against its hash. Damaged files are listed, and running the version's
        build or copy again then writes them anew.
    """,
    examples=[
        Example("Check the latest version.", "stores/arm"),
        Example("Check all versions in a bucket.", "s3://lab/arm --all"),
    ],
    declare=_declare,
    run=_run,
)
