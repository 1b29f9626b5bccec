"""Reviewers' decisions about a store's episodes, which are kept in the store's marks.json.

In the web console a reviewer marks an episode as approved, rejected or held out, and may correct its instruction or
trim it. These decisions belong to the store and not to one version. They are keyed by the episode's `Identity`, which
is mostly hashes of its content, so they follow the episode into versions where it has another number.
"""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np

from roboshard.errors import DamagedError, NotFoundError, StorageError, StoreError
from roboshard.store.episode_ranges import Ranges
from roboshard.store.identity import NO_SIGN, Identity, Known, identities
from roboshard.store.sealed import seal, unseal
from roboshard.store.storage import Storage
from roboshard.store.store import Store
from roboshard.store.version import Version
from roboshard.transforms.chunking import Ints

PATH = "marks.json"
FORMAT = 2  # format 1 keyed the marks by episode number alone
KINDS = ("approved", "rejected", "held_out")
_MAX_BYTES = 256 << 20

T = TypeVar("T")


@dataclass(frozen=True)
class Correction:
    """A reviewer's correction of one episode, which a build from the marks applies. None leaves that part as it is.

    Attributes:
        instruction: The new instruction.
        start: The first frame to keep, by its number in the recording.
        stop: The first frame to cut from the end, by its number in the recording.
    """

    instruction: str | None = None
    start: int | None = None
    stop: int | None = None


@dataclass(frozen=True)
class MarksByNumber:
    """The marks that apply to one version or build, by its own episode numbers.

    Attributes:
        episodes: Each marked episode's kind of mark, which is one of KINDS.
    """

    episodes: dict[int, str]

    def numbers(self, kind: str) -> Ints:
        """Return the numbers of the episodes that have this kind of mark."""
        return np.array([number for number, mark in self.episodes.items() if mark == kind], np.int64)

    def leaked(self, training: Ints) -> Ranges:
        """Return those of the `training` episode numbers that are marked as held out."""
        return Ranges.of(np.intersect1d(training, self.numbers("held_out")))


@dataclass(frozen=True)
class Marks:
    """All of a store's marks and corrections. It is immutable: `marking` and `correcting` return a changed copy.

    Attributes:
        episodes: Each marked episode's kind of mark, which is one of KINDS.
        target: How many approved episodes the reviewers aim to collect, if they have set a goal.
        built: Whether a version has been built from the marks since they last changed.
        corrections: Each corrected episode's correction.
    """

    episodes: dict[Identity, str] = field(default_factory=dict)
    target: int | None = None
    built: bool = False
    corrections: dict[Identity, Correction] = field(default_factory=dict)

    # Loading and saving.

    @classmethod
    def load(cls, storage: Storage, migrate: bool = False) -> "Marks":
        """Read a store's marks. A store without marks.json has none.

        Args:
            storage: The store's storage.
            migrate: Whether to rewrite a file of format 1 in the current format. Its episode numbers can be resolved
                only while the versions that they were about are still in the store.

        Raises:
            DamagedError: The file does not match its checksum.
        """
        try:
            data = storage.read(PATH, _MAX_BYTES)
        except NotFoundError:
            return cls()
        parsed = _parse(data, storage.url(PATH))
        if parsed is None:
            raise DamagedError(f"{storage.url(PATH)} does not match its checksum. Restore it, or delete it.")
        if isinstance(parsed, Marks):
            return parsed
        marks = cls(_resolve_format_1(parsed, storage), parsed.target, parsed.built)
        if migrate:
            storage.swap(PATH, lambda current: current == data, marks._to_bytes())
        return marks

    @classmethod
    def beside(cls, version: Version) -> "Marks":
        """Read all the marks of the store that a version is in."""
        try:
            return cls.load(version.storage)
        except StorageError:
            if version.storage.can_list:
                raise
            return cls()  # a web server may answer "forbidden" for a file that does not exist

    @classmethod
    def of_version(cls, version: Version) -> MarksByNumber:
        """Read the marks of a version's store, and return those that apply to its episodes."""
        return cls.beside(version).on(version)

    def save(self, storage: Storage) -> None:
        storage.write(PATH, self._to_bytes())

    def _to_bytes(self) -> bytes:
        ordered = sorted(self.episodes.items())
        entries = {}
        for kind in KINDS:
            entries[kind] = [_identity_to_text(episode) for episode, mark in ordered if mark == kind]
        corrections = {_identity_to_text(episode): self.corrections[episode] for episode in sorted(self.corrections)}
        record = {"format": FORMAT, "target": self.target, "built": self.built, **entries, "corrections": corrections}
        return seal(record)

    # Looking up.

    def count(self, kind: str) -> int:
        """Return how many episodes have this kind of mark."""
        return list(self.episodes.values()).count(kind)

    def among(self, episodes: Iterable[Identity]) -> MarksByNumber:
        """Return the marks that apply to these episodes. If there are no marks, `episodes` is not iterated."""
        if not self.episodes:
            return MarksByNumber({})
        return MarksByNumber(_by_number(self.episodes, self._marked_identities, episodes))

    def on(self, version: Version) -> MarksByNumber:
        """Return the marks that apply to a version's episodes."""
        if not self.episodes:  # which saves hashing the version's episodes
            return MarksByNumber({})
        if version.id not in self._marks_cache:
            self._marks_cache[version.id] = self.among(identities(version))
        return self._marks_cache[version.id]

    def corrections_on(self, version: Version) -> dict[int, Correction]:
        """Return the corrections that apply to a version's episodes, by episode number."""
        if not self.corrections:
            return {}
        if version.id not in self._corrections_cache:
            corrected = Known(self.corrections)
            self._corrections_cache[version.id] = _by_number(self.corrections, corrected, identities(version))
        return self._corrections_cache[version.id]

    def digest(self) -> str:
        """Return a token that changes when a mark or a correction does. It can be compared only within one process."""
        return str(hash((frozenset(self.episodes.items()), frozenset(self.corrections.items()))))

    # These are cached properties and not fields, so that they are not compared, and a changed copy starts without them.

    @cached_property
    def _marked_identities(self) -> Known:
        return Known(self.episodes)

    @cached_property
    def _marks_cache(self) -> dict[str, MarksByNumber]:
        return {}

    @cached_property
    def _corrections_cache(self) -> dict[str, dict[int, Correction]]:
        return {}

    # Changing.

    def marking(self, version: Version, numbers: Iterable[int], kind: str | None) -> "Marks":
        """Return a copy in which these episodes of a version have this kind of mark, or no mark if `kind` is None."""
        episodes = _updated(self.episodes, version, dict.fromkeys(numbers, kind))
        is_unchanged = episodes == self.episodes
        return replace(self, episodes=episodes, built=self.built and is_unchanged)

    def correcting(self, version: Version, changes: Mapping[int, Correction]) -> "Marks":
        """Return a copy with these corrections, by a version's episode numbers. An empty `Correction()` removes one."""
        new_values = {number: None if change == Correction() else change for number, change in changes.items()}
        corrections = _updated(self.corrections, version, new_values)
        is_unchanged = corrections == self.corrections
        return replace(self, corrections=corrections, built=self.built and is_unchanged)


def _by_number(values: Mapping[Identity, T], keys: Known, episodes: Iterable[Identity]) -> dict[int, T]:
    """Return the value of each of these episodes that has one, by its number. `keys` indexes the keys of `values`."""
    found = {}
    for episode in episodes:
        key = keys.find(episode)
        if key is not None:
            found[episode.number] = values[key]
    return found


def _updated(values: Mapping[Identity, T], version: Version, changes: Mapping[int, T | None]) -> dict[Identity, T]:
    """Return a copy of `values` with these changes, by a version's episode numbers. None removes an episode's value."""
    result = dict(values)
    changed_episodes = [episode for episode in identities(version) if episode.number in changes]

    # An episode may be there under several identities, from several versions. Each lookup finds only the best match.
    while True:
        keys = Known(result)
        matches = [keys.find(episode) for episode in changed_episodes]
        old_keys = {key for key in matches if key is not None}
        if not old_keys:
            break
        for key in old_keys:
            del result[key]

    for episode in changed_episodes:
        value = changes[episode.number]
        if value is not None:
            result[episode] = value
    return result


@dataclass(frozen=True)
class _MarksFile:
    """The JSON in marks.json. An episode is written as its identity's six numbers, or in format 1 as its own number."""

    format: int
    target: int | None
    built: bool
    approved: list[str | int]
    rejected: list[str | int]
    held_out: list[str | int]
    corrections: dict[str, Correction] = field(default_factory=dict)

    def entries(self) -> list[tuple[str, str]]:
        """Return (episode, kind of mark) for every marked episode."""
        return [(str(episode), kind) for kind in KINDS for episode in getattr(self, kind)]


def _identity_to_text(episode: Identity) -> str:
    return " ".join(map(str, episode))


def _identity_from_text(text: str) -> Identity:
    return Identity._make(map(int, text.split()))


@lru_cache(maxsize=8)  # the console loads the same marks at every click
def _parse(data: bytes, url: str) -> Marks | _MarksFile | None:
    """Parse marks.json. Return the marks, or the raw record if it has format 1, or None if it is damaged."""
    record = unseal(data, _MarksFile, FORMAT, url)
    if record is None or record.format != FORMAT:
        return record
    episodes = {_identity_from_text(entry): kind for entry, kind in record.entries()}
    corrections = {_identity_from_text(entry): correction for entry, correction in record.corrections.items()}
    return Marks(episodes, record.target, record.built, corrections)


def _resolve_format_1(record: _MarksFile, storage: Storage) -> dict[Identity, str]:
    """Turn marks that are keyed by episode number into marks that are keyed by identity.

    A number stands for that episode in the versions that existed when the marks were last saved. If none of those has
    it, it stands for the episode in the newer versions, or failing that for any episode with that number.
    """
    store = Store(storage)
    saved_at = storage.modified(PATH) or 0.0
    kind_by_number = {int(number): kind for number, kind in record.entries()}

    in_older_versions: list[Identity] = []
    in_newer_versions: list[Identity] = []
    version_ids = store.ids() if storage.can_list and kind_by_number else []
    for version_id in version_ids:
        created = store.provenance(version_id).created
        is_newer = bool(created) and datetime.fromisoformat(created).timestamp() > saved_at
        group = in_newer_versions if is_newer else in_older_versions
        with contextlib.suppress(StoreError):  # an unreadable version must not hide the marks on the others
            group.extend(identities(store.open(version_id)))
    by_number_alone = [Identity(number, NO_SIGN, NO_SIGN) for number in kind_by_number]

    marks: dict[Identity, str] = {}
    for candidates in (in_older_versions, in_newer_versions, by_number_alone):
        unresolved = kind_by_number.keys() - {episode.number for episode in marks}
        for episode in candidates:
            if episode.number in unresolved:
                marks[episode] = kind_by_number[episode.number]
    return marks
