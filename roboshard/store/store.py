"""A store's versions and tags: finding them and publishing them."""

import contextlib
import hashlib
import os
import re
from dataclasses import replace

from roboshard.errors import ConfigError, DamagedError, NotFoundError, StorageError, StoreError, suggest
from roboshard.format.manifest import MAX_BYTES, parse_manifest
from roboshard.store.leases import Lease
from roboshard.store.provenance import FORMAT as PROVENANCE_FORMAT
from roboshard.store.provenance import Provenance
from roboshard.store.sealed import seal, unseal
from roboshard.store.storage import Storage, open_storage, refuse_secrets
from roboshard.store.version import Version

LATEST = "latest"
_ID = re.compile(r"[0-9a-f]{64}")
_ID_PREFIX = re.compile(r"[0-9a-fA-F]{6,64}")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


def is_tag(name: str) -> bool:
    return not _ID_PREFIX.fullmatch(name)


def check_tag(tag: str) -> str:
    if not is_tag(tag):
        raise ConfigError(f"The tag {tag!r} looks like a version id. Add a letter past f, as in 'v{tag}'.")
    if not _TAG.fullmatch(tag):
        raise ConfigError(
            f"The tag {tag!r} must be 1 to 100 letters, digits, '_', '.' or '-', not starting with . or -."
        )
    return tag


def split_reference(reference: str) -> tuple[str, str]:
    """STORE[@NAME] as (STORE, NAME). An @ that is part of a folder's name is left alone."""
    refuse_secrets(reference)
    location, at, name = reference.rpartition("@")
    if not at or "/" in name or os.path.isdir(os.path.join(reference, "versions")):
        return reference, LATEST
    return location, name


def load_version(reference: object) -> Version:
    """The version that STORE, STORE@tag or STORE@id-prefix names now."""
    location, name = split_reference(os.fspath(reference) if isinstance(reference, os.PathLike) else str(reference))
    store = Store(location)
    return store.open(store.resolve(name))


class Store:
    def __init__(self, location: str | os.PathLike[str] | Storage) -> None:
        self.storage = location if isinstance(location, Storage) else open_storage(location)

    @classmethod
    def to_write(cls, location: str) -> "Store":
        store, (_, name) = cls(location), split_reference(location.rstrip("/"))
        if location.rstrip("/").endswith(f"@{name}") and not os.path.isdir(location) and "://" not in location:
            raise ConfigError(f"{location} is a reference, and a store is needed. --tag names the new version.")
        return store

    def ids(self) -> list[str]:
        names = (file.path.removeprefix("versions/").removesuffix(".json") for file in self.storage.list("versions"))
        return sorted(filter(_ID.fullmatch, names))

    def tag_names(self) -> list[str]:
        return sorted(file.path.removeprefix("tags/") for file in self.storage.list("tags"))

    def tags(self) -> dict[str, str]:
        """Those that can be read. `verify` reports the others."""
        return {name: id for name in self.tag_names() if (id := self.tagged(name))}

    def tagged(self, tag: str) -> str | None:
        with contextlib.suppress(NotFoundError, StoreError):
            return self.read_tag(tag)
        return None

    def set_tag(self, tag: str, id: str) -> None:
        self.storage.write(f"tags/{check_tag(tag)}", id.encode())

    def advance_tag(self, tag: str, base: str, id: str) -> None:
        """Move a tag from the version `base` to `id`, which extends it. No other version's episodes drop out of it."""
        allowed = (base.encode(), id.encode())
        if not self.storage.swap(f"tags/{tag}", lambda held: held is None or held.strip() in allowed, id.encode()):
            raise self.tag_is_elsewhere(tag, base)

    def tag_is_elsewhere(self, tag: str, base: str) -> StoreError:
        found = f"The tag {tag!r} names {self.tagged(tag)}, and these episodes would be appended to {base}"
        remedy = f"Append to {self.storage.location}@{tag}, or give another --tag"
        return StoreError(f"{found}. Moving the tag would drop what that version has. {remedy}.")

    def read_tag(self, tag: str) -> str:
        id = self.storage.read(f"tags/{tag}", 1024).decode(errors="replace").strip()
        if not _ID.fullmatch(id):
            raise DamagedError(f"{self.storage.url(f'tags/{tag}')} holds no version id. `roboshard tag` sets it anew.")
        return id

    def resolve(self, name: str) -> str:
        """The id that a tag or an id's prefix stands for."""
        if _ID_PREFIX.fullmatch(name):
            return name.lower() if len(name) == 64 else self._expand(name.lower())
        try:
            return self.read_tag(check_tag(name))
        except NotFoundError:
            pass
        where = self.storage.location
        if not self.storage.can_list:
            raise StoreError(f"{where} has no tag {name!r}, or is not a store.")
        if not (tags := self.tags()) and self.ids():
            raise StoreError(f"{where} has no tags. Name a version by its id, from `roboshard versions`.")
        if not tags:
            raise StoreError(f"There is no store at {where}. Make one with `roboshard build SOURCE {where}`.")
        hint = " An id needs its first 6 characters or more." if re.fullmatch("[0-9a-f]+", name) else ""
        raise StoreError(f"{where} has no tag {name!r}. {suggest(name, tags)}{hint}")

    def _expand(self, prefix: str) -> str:
        where = self.storage.location
        known = self.ids() if self.storage.can_list else [self.resolve(LATEST)]
        matches = [id for id in known if id.startswith(prefix)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise StoreError(f"{len(matches)} versions of {where} start with {prefix}. Give more of the id.")
        if not self.storage.can_list:
            raise StoreError(f"{where} cannot be searched for {prefix}. Give a tag or all 64 characters of the id.")
        raise StoreError(f"{where} has no version {prefix}. `roboshard versions` lists those that it has.")

    def manifest_bytes(self, id: str) -> bytes:
        path = f"versions/{id}.json"
        try:
            data = self.storage.read(path, MAX_BYTES)
        except NotFoundError:
            raise StoreError(f"{self.storage.location} has no version {id}.") from None
        if hashlib.sha256(data).hexdigest() != id:
            raise DamagedError(f"{self.storage.url(path)} does not match its hash. Run its build again.")
        return data

    def open(self, id: str) -> Version:
        manifest = parse_manifest(self.manifest_bytes(id), self.storage.url(f"versions/{id}.json"))
        return Version(self.storage, id, manifest)

    def provenance(self, id: str) -> Provenance:
        """With nothing in it, if it is lost or damaged."""
        return self.stored_provenance(id) or Provenance()

    def stored_provenance(self, id: str) -> Provenance | None:
        path = f"provenance/{id}.json"
        try:
            return unseal(self.storage.read(path, MAX_BYTES), Provenance, PROVENANCE_FORMAT, self.storage.url(path))
        except NotFoundError:
            return None

    def note_source(self, id: str, fingerprint: str | None, default_cameras: bool) -> None:
        """Record that a source with this fingerprint builds to this version, and whether with no camera named."""
        known = self.provenance(id)
        fingerprints = sorted({fingerprint, *known.fingerprints}) if fingerprint else known.fingerprints
        noted = replace(
            known, default_cameras=default_cameras or bool(known.default_cameras), fingerprints=fingerprints
        )
        self.storage.write(f"provenance/{id}.json", seal(noted))

    def publish(self, manifest: bytes, provenance: Provenance, lease: Lease) -> str:
        """Make a version visible, with no tag. Its shards and objects must be in place, written under `lease`."""
        id = hashlib.sha256(manifest).hexdigest()
        lease.check()
        is_new = not self.storage.stat(f"versions/{id}.json")
        if not self.stored_provenance(id):
            self.storage.write(f"provenance/{id}.json", seal(provenance))
        self.storage.write(f"versions/{id}.json", manifest)
        # From here on a gc spares the version's files. But one may have run while this process slept.
        if lease.has_lapsed:
            with Lease(self.storage, "write"):  # which waits for a gc that is still at work
                lost = self.lost_files(self.open(id))
                if lost and is_new:
                    self.storage.delete(f"versions/{id}.json")
            if lost:
                found = f"A gc took {self.storage.url(lost[0])} while this process slept, so nothing was published"
                raise StorageError(f"{found}. The same command goes on from here.")
        return id

    def size(self) -> int:
        """In bytes, without the drafts and leases of writers that are at work."""
        folders = ("shards", "objects", "versions", "provenance", "tags", "work/receipts", "work/scans")
        return sum(file.size for folder in folders for file in self.storage.list(folder))

    def lost_files(self, version: Version) -> list[str]:
        """The paths of its shards and objects that are absent or have another size."""
        sizes = {file.path: file.size for folder in ("shards", "objects") for file in self.storage.list(folder)}
        return [path for path, blob in version.files().items() if sizes.get(path) != blob.size]
