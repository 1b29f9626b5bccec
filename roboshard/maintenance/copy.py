"""`roboshard copy`: copying a version to another store.

Each file is hashed on the way, and the manifest is written last. So the target never shows half of a version, and an
interrupted copy is finished by running it again.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

from roboshard.cli import Command, Example, add_ref_argument, add_store_argument, show
from roboshard.cli.progress import Progress, format_bytes
from roboshard.errors import DamagedError
from roboshard.format.manifest import Blob
from roboshard.store import LATEST, Store, check_tag, damage, is_tag, load_version, split_reference
from roboshard.store.leases import Lease
from roboshard.store.marks import KINDS, Marks
from roboshard.store.storage import Storage
from roboshard.store.store import tag_path
from roboshard.store.version import Version

_THREADS = 8


def copy_version(version: Version, store: Store, tag: str | None, trust: bool = False) -> dict[str, Blob]:
    """Copy a version's files, its review marks and its manifest to another store.

    Args:
        version: The version to copy.
        store: The store to copy it to.
        tag: The tag to point at the copy, if any.
        trust: Whether a file that the target already has is accepted by its size, without being read.

    Returns:
        The files that were written, by path.

    Raises:
        DamagedError: A file of the version is missing or damaged.
    """
    target = store.storage
    with Lease(target, "write") as lease:
        known_damaged = damage.marked(target) & version.files().keys()  # as `roboshard verify` has recorded
        written = _copy_files(version, target, trust, known_damaged)
        damage.unmark(target, known_damaged)

        source_store = Store(version.storage.location)
        manifest = source_store.manifest_bytes(version.id)
        provenance = source_store.provenance(version.id)
        _copy_marks(version, target)
        store.publish(manifest, provenance, lease)
        if tag:
            store.set_tag(tag, version.id)
        lease.sweep()
    return written


def _copy_files(version: Version, target: Storage, trust: bool, known_damaged: set[str]) -> dict[str, Blob]:
    """Copy the files of which the target has no intact copy, and return those."""
    files = version.files()

    def is_intact_in_target(path: str) -> bool:
        if trust and path not in known_damaged:
            file = target.stat(path)
            return file is not None and file.size == files[path].size
        return damage.fault(target, path, files[path]) is None

    def copy_if_needed(path: str) -> bool:
        if is_intact_in_target(path):
            return False
        _copy_file(version.storage, target, path, files[path])
        return True

    written = {}
    pool = ThreadPoolExecutor(_THREADS)
    try:
        with Progress("copying", len(files), "files") as progress:
            for path, was_copied in zip(files, pool.map(copy_if_needed, files), strict=True):
                if was_copied:
                    written[path] = files[path]
                progress.advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return written


def _copy_file(source: Storage, target: Storage, path: str, expected: Blob) -> None:
    file = source.stat(path)
    with target.draft() as draft:
        if file and file.size == expected.size:  # otherwise the draft stays empty, and fails the check of its hash
            for block in source.blocks(file):
                draft.write(block)
        if draft.sha256 != expected.sha256:
            raise DamagedError(f"{source.url(path)} is missing or damaged, and was not copied. Verify that store.")
        draft.publish(path)


def _copy_marks(version: Version, target: Storage) -> None:
    """Add the marks and corrections that reviewers gave the version's episodes. The target's own take precedence.

    Without this, an episode that is marked as held out in the source could be trained on in the target.
    """
    source_marks = Marks.beside(version)
    target_marks = Marks.load(target, migrate=True)
    already_marked = target_marks.on(version).episodes.keys()

    merged = target_marks
    for kind in KINDS:
        new_episodes = set(source_marks.on(version).numbers(kind).tolist()) - already_marked
        if new_episodes:
            merged = merged.marking(version, new_episodes, kind)
    corrections = source_marks.corrections_on(version)
    if corrections:
        merged = merged.correcting(version, corrections | target_marks.corrections_on(version))
    if merged != target_marks:
        merged.save(target)


def _default_tag(ref: str, store: Store) -> str | None:
    """The reference's own tag. A version that was named by its id becomes `latest` only in a store without one."""
    _, tag_or_id = split_reference(ref)
    if is_tag(tag_or_id):
        return tag_or_id
    return None if store.storage.stat(tag_path(LATEST)) else LATEST


def _declare(parser: argparse.ArgumentParser) -> None:
    add_ref_argument(parser, "The version to copy")
    add_store_argument(parser, "The store to copy it to")
    parser.add_argument(
        "--tag",
        metavar="NAME",
        help="The tag that the copy gets. Default: the tag in REF, or for an id `latest` if STORE has no such tag.",
    )
    parser.add_argument(
        "--trust", action="store_true", help="Accept the files that STORE already has by size, without reading them."
    )


def _run(arguments: argparse.Namespace) -> None:
    version = load_version(arguments.ref)
    store = Store.to_write(arguments.store)
    tag = arguments.tag or _default_tag(arguments.ref, store)
    written = copy_version(version, store, check_tag(tag) if tag else None, arguments.trust)
    size = format_bytes(sum(blob.size for blob in written.values()))
    show(f"copied {len(written):,} of {len(version.files()):,} files, {size}")
    show(f"{store.storage.location}@{version.id}")


COPY = Command(
    usage="REF STORE [FLAG...]",
    description="""
        Copy a version to another store. Only the files that are missing or damaged there are copied, and each is
        checked against its hash. If a copy is interrupted, run it again.
    """,
    examples=[Example("Upload the version that is tagged `paper`.", "stores/arm@paper s3://lab/arm")],
    declare=_declare,
    run=_run,
)
