"""`roboshard remove`: taking versions out of a store.

It deletes only a version's manifest, provenance and tags. Other versions may share its shards, so those stay until
`roboshard gc` finds that nothing needs them. Nothing but these two commands deletes a published file.
"""

import argparse
import re
import time
from datetime import datetime

from roboshard.cli import Command, Example, show
from roboshard.errors import ConfigError, StoreError
from roboshard.store import Store, split_reference
from roboshard.store.leases import Lease
from roboshard.store.store import manifest_path, provenance_path, tag_path

_AGE = re.compile(r"(?P<count>\d{1,6}(\.\d+)?) *(?P<unit>min(utes?)?|h(ours?)?|d(ays?)?|w(eeks?)?)")
_SECONDS_IN_UNIT = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}  # by the unit's first letter


def remove_version(store: Store, tag_or_id: str, force: bool) -> str:
    """Remove one version.

    Args:
        store: The store that has it.
        tag_or_id: A tag, an id, or the start of an id.
        force: Whether a version that has tags is removed too, together with its tags.

    Returns:
        The version's whole id.

    Raises:
        StoreError: The store has no such version.
        ConfigError: The version has a tag, and `force` is false.
    """
    version_id = store.resolve(tag_or_id)
    if not store.storage.stat(manifest_path(version_id)):
        raise StoreError(f"{store.storage.location} has no version {version_id}.")
    with Lease(store.storage, "delete"):
        tags = [tag for tag, tagged_id in store.tags().items() if tagged_id == version_id]
        if tags and not force:
            raise ConfigError(f"{version_id} is tagged {', '.join(tags)}. --force removes the version with its tags.")
        for tag in tags:
            store.storage.delete(tag_path(tag))
        _delete_manifest(store, version_id)
    return version_id


def remove_untagged(store: Store, older_than: float) -> list[str]:
    """Remove the versions that have no tag.

    Args:
        store: The store to remove them from.
        older_than: Only versions that are over so many seconds old are removed. With 0 their age does not matter.

    Returns:
        The ids of the versions that were removed.

    Raises:
        StoreError: The store has no version, or a tag is damaged.
        ConfigError: No version has a tag, so none would be left.
    """
    if not store.ids():
        raise StoreError(f"There is no store at {store.storage.location}, or no build of it has finished.")
    with Lease(store.storage, "delete"):
        # `read_tag` raises for a damaged tag, whose version would otherwise pass for untagged.
        tagged_ids = {store.read_tag(tag) for tag in store.tag_names()}
        if not tagged_ids:
            raise ConfigError("No version of this store has a tag, so all would go. Tag the one to keep.")
        version_ids = [version_id for version_id in store.ids() if version_id not in tagged_ids]
        if older_than:
            version_ids = [version_id for version_id in version_ids if _age(store, version_id) > older_than]
        for version_id in version_ids:
            _delete_manifest(store, version_id)
    return version_ids


def _delete_manifest(store: Store, version_id: str) -> None:
    store.storage.delete(manifest_path(version_id))
    store.storage.delete(provenance_path(version_id))


def _age(store: Store, version_id: str) -> float:
    """Seconds since the date that `roboshard versions` shows, or without one since the manifest was written."""
    created = store.provenance(version_id).created
    timestamp: float | None
    if created:
        timestamp = datetime.fromisoformat(created).timestamp()
    else:
        timestamp = store.storage.modified(manifest_path(version_id))
    return time.time() - timestamp if timestamp else 0.0


def _parse_age(age: str) -> float:
    """Seconds, from text such as "30d"."""
    match = _AGE.fullmatch(age.strip().lower())
    if not match:
        raise ConfigError(f"--older-than must be like 90min, 12h, 30d or 4w, not {age!r}.")
    return float(match["count"]) * _SECONDS_IN_UNIT[match["unit"][0]]


def _declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help="The version, as STORE@id or STORE@tag. With --untagged, a STORE.")
    parser.add_argument("--force", action="store_true", help="Remove the version even if it has tags, and them too.")
    parser.add_argument("--untagged", action="store_true", help="Remove every version that has no tag.")
    parser.add_argument(
        "--older-than", metavar="AGE", help="With --untagged, only versions older than this: 90min, 12h, 30d or 4w."
    )


def _run(arguments: argparse.Namespace) -> None:
    location, tag_or_id = split_reference(arguments.ref)
    names_a_version = location != arguments.ref
    next_step = f"`roboshard gc {location} --delete` frees what no other version needs"

    if arguments.untagged:
        if names_a_version or arguments.force:
            raise ConfigError("--untagged takes a whole STORE, and no --force.")
        store = Store(location)
        older_than = _parse_age(arguments.older_than) if arguments.older_than else 0
        version_ids = remove_untagged(store, older_than)
        for version_id in version_ids:
            show(f"removed {version_id}")
        show(f"removed {len(version_ids):,} version(s); {next_step}")
        return

    if arguments.older_than:
        raise ConfigError("--older-than needs --untagged.")
    if not names_a_version:
        raise ConfigError(f"Name the version to remove, as in {location}@3fa9c1. `roboshard versions` lists them.")
    version_id = remove_version(Store(location), tag_or_id, arguments.force)
    show(f"removed {version_id}; {next_step}")


REMOVE = Command(
    usage="REF [FLAG...]",
    description="Take versions out of their store. Their shards stay on the disk until `roboshard gc STORE --delete`.",
    examples=[
        Example("Remove one version.", "stores/arm@3fa9c1"),
        Example("Remove the versions that have no tag and are a month old.", "stores/arm --untagged --older-than 30d"),
    ],
    declare=_declare,
    run=_run,
)
