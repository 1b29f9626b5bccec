"""Finding and publishing the versions and tags of a store.

A store is a folder or a bucket prefix that holds immutable versions of a dataset:

    versions/ID.json      a version's manifest. ID is the SHA-256 of this file
    tags/NAME             a movable name for a version. The file holds its ID
    provenance/ID.json    where and when the version was built
    shards/, objects/     the data that manifests name by hash, which versions share
    work/                 temporary files of builds

Users name a version by a reference: STORE@tag, STORE@id-prefix, or STORE alone for the tag "latest".
"""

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
_MAX_TAG_FILE_BYTES = 1024


def is_tag(name: str) -> bool:
    """Whether the name after a reference's @ is a tag, as opposed to an id or an id's prefix."""
    return not _ID_PREFIX.fullmatch(name)


def check_tag(tag: str) -> str:
    """Return `tag`, or raise ConfigError if it is not a valid name for a tag."""
    if not is_tag(tag):
        raise ConfigError(f"The tag {tag!r} looks like a version id. Add a letter past f, as in 'v{tag}'.")
    if not _TAG.fullmatch(tag):
        raise ConfigError(
            f"The tag {tag!r} must be 1 to 100 letters, digits, '_', '.' or '-', not starting with . or -."
        )
    return tag


def split_reference(reference: str) -> tuple[str, str]:
    """Split STORE[@NAME] into (STORE, NAME), where NAME defaults to "latest". An @ in a folder's name is left alone."""
    refuse_secrets(reference)
    location, separator, name = reference.rpartition("@")
    if not separator or "/" in name:
        return reference, LATEST
    if os.path.isdir(os.path.join(reference, "versions")):  # the whole text, with its @, is the path of a store
        return reference, LATEST
    return location, name


def load_version(reference: object) -> Version:
    """Open the version that a reference names at this moment.

    Args:
        reference: STORE, STORE@tag or STORE@id-prefix, as a string, a path, or any object whose `str` is one.

    Raises:
        StoreError: There is no such store, tag or version, or its manifest is damaged.
    """
    text = os.fspath(reference) if isinstance(reference, os.PathLike) else str(reference)
    location, name = split_reference(text)
    store = Store(location)
    return store.open(store.resolve(name))


def manifest_path(id: str) -> str:
    """Return where in a store a version's manifest lies."""
    return f"versions/{id}.json"


def provenance_path(id: str) -> str:
    """Return where in a store a version's provenance lies."""
    return f"provenance/{id}.json"


def tag_path(tag: str) -> str:
    """Return where in a store a tag's file lies."""
    return f"tags/{tag}"


class Store:
    """A store's versions and tags. Making one reads nothing, and the store need not exist yet.

    Args:
        location: A folder, a URL, or a storage that is already open.

    Attributes:
        storage: The store's files.
    """

    def __init__(self, location: str | os.PathLike[str] | Storage) -> None:
        self.storage = location if isinstance(location, Storage) else open_storage(location)

    @classmethod
    def to_write(cls, location: str) -> "Store":
        """Open a store as a destination. Raises ConfigError for STORE@tag, rather than create a folder of that name."""
        store = cls(location)
        trimmed = location.rstrip("/")
        _, name = split_reference(trimmed)
        is_new_folder = "://" not in location and not os.path.isdir(location)
        if is_new_folder and trimmed.endswith(f"@{name}"):
            raise ConfigError(f"{location} is a reference, and a store is needed. --tag names the new version.")
        return store

    # Tags.

    def tag_names(self) -> list[str]:
        """Return the names of all tags, sorted, including any whose file is damaged."""
        return sorted(file.path.removeprefix("tags/") for file in self.storage.list("tags"))

    def tags(self) -> dict[str, str]:
        """Return the id that each tag names. Damaged tags are left out; `roboshard verify` reports them."""
        ids = {name: self.tagged(name) for name in self.tag_names()}
        return {name: id for name, id in ids.items() if id is not None}

    def read_tag(self, tag: str) -> str:
        """Return the id that a tag names.

        Raises:
            NotFoundError: There is no such tag.
            DamagedError: The tag's file does not hold an id.
        """
        path = tag_path(tag)
        id = self.storage.read(path, _MAX_TAG_FILE_BYTES).decode(errors="replace").strip()
        if not _ID.fullmatch(id):
            raise DamagedError(f"{self.storage.url(path)} holds no version id. `roboshard tag` sets it anew.")
        return id

    def tagged(self, tag: str) -> str | None:
        """Like `read_tag`, but return None if the tag is missing or damaged."""
        try:
            return self.read_tag(tag)
        except (NotFoundError, StoreError):
            return None

    def set_tag(self, tag: str, id: str) -> None:
        """Create a tag, or move it from wherever it points."""
        self.storage.write(tag_path(check_tag(tag)), id.encode())

    def advance_tag(self, tag: str, base: str, id: str) -> None:
        """Move a tag after an append, by compare-and-swap, so that of two racing appends neither is silently lost.

        Args:
            tag: The tag to move. It is created if it does not exist.
            base: The id of the version that was appended to.
            id: The id of the new version.

        Raises:
            StoreError: The tag names a third version, whose own episodes would drop out of it.
        """

        def can_move(current: bytes | None) -> bool:
            return current is None or current.strip() in (base.encode(), id.encode())

        if not self.storage.swap(tag_path(tag), can_move, id.encode()):
            raise self.tag_is_elsewhere(tag, base)

    def tag_is_elsewhere(self, tag: str, base: str) -> StoreError:
        """Return the error for an append to the version `base`, when the tag that it would move names another."""
        return StoreError(
            f"The tag {tag!r} names {self.tagged(tag)}, and these episodes would be appended to {base}. "
            "Moving the tag would drop what that version has. "
            f"Append to {self.storage.location}@{tag}, or give another --tag."
        )

    # Finding and opening versions.

    def ids(self) -> list[str]:
        """Return the ids of all versions, sorted."""
        names = (file.path.removeprefix("versions/").removesuffix(".json") for file in self.storage.list("versions"))
        return sorted(name for name in names if _ID.fullmatch(name))

    def resolve(self, name: str) -> str:
        """Return the full id that a tag, an id or an id's prefix stands for.

        Raises:
            ConfigError: The name is not a valid tag.
            StoreError: There is no such tag, or the prefix does not match exactly one version.
        """
        if _ID.fullmatch(name.lower()):
            return name.lower()
        if _ID_PREFIX.fullmatch(name):
            return self._expand_prefix(name.lower())
        try:
            return self.read_tag(check_tag(name))
        except NotFoundError:
            raise self._no_such_tag(name) from None

    def _no_such_tag(self, tag: str) -> StoreError:
        location = self.storage.location
        if not self.storage.can_list:
            return StoreError(f"{location} has no tag {tag!r}, or is not a store.")
        tags = self.tags()
        if tags:
            hint = " An id needs its first 6 characters or more." if re.fullmatch("[0-9a-f]+", tag) else ""
            return StoreError(f"{location} has no tag {tag!r}. {suggest(tag, tags)}{hint}")
        if self.ids():
            return StoreError(f"{location} has no tags. Name a version by its id, from `roboshard versions`.")
        return StoreError(f"There is no store at {location}. Make one with `roboshard build SOURCE {location}`.")

    def _expand_prefix(self, prefix: str) -> str:
        location = self.storage.location
        # A web server cannot be listed, so there only the latest version can be found by a prefix.
        candidates = self.ids() if self.storage.can_list else [self.resolve(LATEST)]
        matches = [id for id in candidates if id.startswith(prefix)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise StoreError(f"{len(matches)} versions of {location} start with {prefix}. Give more of the id.")
        if not self.storage.can_list:
            raise StoreError(f"{location} cannot be searched for {prefix}. Give a tag or all 64 characters of the id.")
        raise StoreError(f"{location} has no version {prefix}. `roboshard versions` lists those that it has.")

    def manifest_bytes(self, id: str) -> bytes:
        """Read a version's manifest file.

        Raises:
            StoreError: There is no such version.
            DamagedError: The file's hash is not the id.
        """
        path = manifest_path(id)
        try:
            data = self.storage.read(path, MAX_BYTES)
        except NotFoundError:
            raise StoreError(f"{self.storage.location} has no version {id}.") from None
        if hashlib.sha256(data).hexdigest() != id:
            raise DamagedError(f"{self.storage.url(path)} does not match its hash. Run its build again.")
        return data

    def open(self, id: str) -> Version:
        """Open a version by its full id. Only its manifest is read."""
        manifest = parse_manifest(self.manifest_bytes(id), self.storage.url(manifest_path(id)))
        return Version(self.storage, id, manifest)

    # Provenance.

    def stored_provenance(self, id: str) -> Provenance | None:
        """Return a version's provenance, or None if it is missing or damaged."""
        path = provenance_path(id)
        try:
            data = self.storage.read(path, MAX_BYTES)
        except NotFoundError:
            return None
        return unseal(data, Provenance, PROVENANCE_FORMAT, self.storage.url(path))

    def provenance(self, id: str) -> Provenance:
        """Return a version's provenance, or an empty record if it is missing or damaged."""
        return self.stored_provenance(id) or Provenance()

    def note_source(self, id: str, fingerprint: str | None, default_cameras: bool) -> None:
        """Add to a version's provenance what lets a training config find the version again from its source.

        Args:
            id: The version.
            fingerprint: The fingerprint of a source that builds to this version, if one was taken.
            default_cameras: Whether that build named no camera. Once this has been true, it stays true.
        """
        provenance = self.provenance(id)
        if fingerprint:
            provenance = replace(provenance, fingerprints=sorted({fingerprint, *provenance.fingerprints}))
        provenance = replace(provenance, default_cameras=default_cameras or bool(provenance.default_cameras))
        self.storage.write(provenance_path(id), seal(provenance))

    # Publishing.

    def publish(self, manifest: bytes, provenance: Provenance, lease: Lease) -> str:
        """Make a version visible, with no tag. Its shards and objects must already be in the store.

        Args:
            manifest: The manifest's bytes.
            provenance: It is stored unless the version already has one, since that describes the first build.
            lease: The write lease that has kept garbage collection away from the shards and objects.

        Returns:
            The version's id.

        Raises:
            StorageError: The lease had lapsed, or it lapsed meanwhile and some of the version's files are gone.
        """
        id = hashlib.sha256(manifest).hexdigest()
        lease.check()
        is_new = self.storage.stat(manifest_path(id)) is None
        if self.stored_provenance(id) is None:
            self.storage.write(provenance_path(id), seal(provenance))
        self.storage.write(manifest_path(id), manifest)
        # From here on a gc spares the version's files. But if this process slept after the check, one may have run.
        if lease.has_lapsed:
            self._withdraw_if_incomplete(id, is_new)
        return id

    def _withdraw_if_incomplete(self, id: str, is_new: bool) -> None:
        """Raise if a version that was just published has lost files, and delete its manifest if that is new."""
        with Lease(self.storage, "write"):  # taking it waits for a gc that is still at work
            lost = self.lost_files(self.open(id))
            if lost and is_new:
                self.storage.delete(manifest_path(id))
        if lost:
            raise StorageError(
                f"A gc took {self.storage.url(lost[0])} while this process slept, so nothing was published. "
                "The same command goes on from here."
            )

    def lost_files(self, version: Version) -> list[str]:
        """Return the paths of a version's shards and objects that are missing or have the wrong size."""
        sizes = self._file_sizes("shards", "objects")
        return [path for path, blob in version.files().items() if sizes.get(path) != blob.size]

    def size(self) -> int:
        """List the whole store, and return its size in bytes, without the temporary files of running writers."""
        sizes = self._file_sizes("shards", "objects", "versions", "provenance", "tags", "work/receipts", "work/scans")
        return sum(sizes.values())

    def _file_sizes(self, *folders: str) -> dict[str, int]:
        return {file.path: file.size for folder in folders for file in self.storage.list(folder)}
