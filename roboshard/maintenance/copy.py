"""`roboshard copy`: copying a version to another store."""

import argparse
from concurrent.futures import ThreadPoolExecutor

from roboshard.cli import Command, show
from roboshard.cli.progress import Progress, format_bytes
from roboshard.errors import DamagedError
from roboshard.format.manifest import Blob
from roboshard.store import LATEST, Store, check_tag, damage, is_tag, load_version, split_reference
from roboshard.store.leases import Lease
from roboshard.store.marks import KINDS, Marks
from roboshard.store.storage import Storage
from roboshard.store.version import Version

_AT_ONCE = 8


def _transfer(source: Storage, target: Storage, path: str, blob: Blob) -> None:
    file = source.stat(path)
    with target.draft() as draft:
        for block in source.blocks(file) if file and file.size == blob.size else ():
            draft.write(block)
        if draft.sha256 != blob.sha256:
            raise DamagedError(f"{source.url(path)} is missing or damaged, and was not copied. Verify that store.")
        draft.publish(path)


def _copy_marks(version: Version, target: Storage) -> None:
    """Or an episode that was held out here could be trained on there."""
    theirs, before = Marks.beside(version), Marks.load(target, migrate=True)
    marks, own = before, before.on(version).episodes
    for kind in KINDS:
        if new := set(theirs.on(version).numbers(kind).tolist()) - own.keys():
            marks = marks.marking(version, new, kind)
    if corrections := theirs.corrections_on(version):
        marks = marks.correcting(version, corrections | before.corrections_on(version))
    if marks != before:
        marks.save(target)


def copy_version(version: Version, store: Store, tag: str | None, trust: bool = False) -> dict[str, Blob]:
    """Returns the files that were written. With `trust`, one that is there is judged by its size, and not read."""
    source, target, files = version.storage, store.storage, version.files()
    with Lease(target, "write") as lease:
        marked = damage.marked(target) & files.keys()

        def bring(path: str) -> bool:
            if trust and path not in marked:
                whole = (file := target.stat(path)) is not None and file.size == files[path].size
            else:
                whole = damage.fault(target, path, files[path]) is None
            if not whole:
                _transfer(source, target, path, files[path])
            return not whole

        written: dict[str, Blob] = {}
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            with Progress("copying", len(files), "files") as progress:
                for path, copied in zip(files, pool.map(bring, files), strict=True):
                    written |= {path: files[path]} if copied else {}
                    progress.advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
        damage.unmark(target, marked)
        origin = Store(source.location)
        manifest, provenance = origin.manifest_bytes(version.id), origin.provenance(version.id)
        _copy_marks(version, target)
        store.publish(manifest, provenance, lease)
        if tag:
            store.set_tag(tag, version.id)
        lease.sweep()
    return written


def _declare_copy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF")
    parser.add_argument("store", metavar="STORE")
    parser.add_argument("--tag", metavar="NAME", help="default: REF's tag; for an id, latest if STORE has none")
    parser.add_argument("--trust", action="store_true", help="judge files that STORE has by size, without reading them")


def _copy(arguments: argparse.Namespace) -> None:
    version, store, name = (
        load_version(arguments.ref),
        Store.to_write(arguments.store),
        split_reference(arguments.ref)[1],
    )
    tag = arguments.tag or (name if is_tag(name) else None if store.storage.stat(f"tags/{LATEST}") else LATEST)
    written = copy_version(version, store, tag and check_tag(tag), arguments.trust)
    size = format_bytes(sum(blob.size for blob in written.values()))
    show(f"copied {len(written):,} of {len(version.files()):,} files, {size}")
    show(f"{store.storage.location}@{version.id}")


COPY = Command("Copy a version to another store: checked, and only what is missing.", _declare_copy, _copy)
