"""What people have decided about a store's episodes. Marks belong to the store, and follow an episode's content."""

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
FORMAT = 2  # format 1 had numbers alone
KINDS = ("approved", "rejected", "held_out")
_MAX_BYTES = 256 << 20

T = TypeVar("T")


@dataclass(frozen=True)
class Correction:
    """A reviewer's, which a build from the marks applies as an edit. None changes nothing."""

    instruction: str | None = None
    start: int | None = None  # the recording's number of the first frame to keep
    stop: int | None = None  # and of the first to cut


@dataclass(frozen=True)
class _File:
    """What marks.json holds. An episode is its Identity's six numbers as text, or in format 1 its number."""

    format: int
    target: int | None
    built: bool
    approved: list[str | int]
    rejected: list[str | int]
    held_out: list[str | int]
    corrections: dict[str, Correction] = field(default_factory=dict)

    def entries(self) -> list[tuple[str, str]]:
        """Each episode, and its mark."""
        return [(str(episode), kind) for kind in KINDS for episode in getattr(self, kind)]


@dataclass(frozen=True)
class Marked:
    """The marks of some episodes, by their own numbers."""

    episodes: dict[int, str]  # one of KINDS

    def numbers(self, kind: str) -> Ints:
        return np.array([number for number, own in self.episodes.items() if own == kind], np.int64)

    def leaked(self, training: Ints) -> Ranges:
        """Those of these episodes that are held out."""
        return Ranges.of(np.intersect1d(training, self.numbers("held_out")))


@dataclass(frozen=True)
class Marks:
    episodes: dict[Identity, str] = field(default_factory=dict)  # one of KINDS
    target: int | None = None  # approved episodes to collect
    built: bool = False  # whether a version was made from just these marks
    corrections: dict[Identity, Correction] = field(default_factory=dict)

    @cached_property
    def _known(self) -> Known:
        return Known(self.episodes)

    @cached_property
    def _on(self) -> dict[str, Marked]:
        return {}

    @cached_property
    def _corrections_on(self) -> dict[str, dict[int, Correction]]:
        return {}

    def count(self, kind: str) -> int:
        return list(self.episodes.values()).count(kind)

    def among(self, episodes: Iterable[Identity]) -> Marked:
        """With no marks, `episodes` is not gone through."""
        found = ((episode.number, self._known.find(episode)) for episode in (episodes if self.episodes else ()))
        return Marked({number: self.episodes[marked] for number, marked in found if marked})

    def on(self, version: Version) -> Marked:
        if version.id not in self._on:
            self._on[version.id] = self.among(identities(version) if self.episodes else ())
        return self._on[version.id]

    def marking(self, version: Version, numbers: Iterable[int], kind: str | None) -> "Marks":
        """With these episodes of a version marked, or for None unmarked."""
        episodes = _assigned(self.episodes, version, dict.fromkeys(numbers, kind))
        return replace(self, episodes=episodes, built=self.built and episodes == self.episodes)

    def corrections_on(self, version: Version) -> dict[int, Correction]:
        """By its episodes' numbers."""
        if version.id not in self._corrections_on:
            known, episodes = Known(self.corrections), identities(version) if self.corrections else ()
            found = ((episode.number, known.find(episode)) for episode in episodes)
            self._corrections_on[version.id] = {number: self.corrections[own] for number, own in found if own}
        return self._corrections_on[version.id]

    def correcting(self, version: Version, changes: Mapping[int, Correction]) -> "Marks":
        """With these for some episodes of a version. An empty one takes an episode's away."""
        wanted = {number: None if change == Correction() else change for number, change in changes.items()}
        corrections = _assigned(self.corrections, version, wanted)
        return replace(self, corrections=corrections, built=self.built and corrections == self.corrections)

    def digest(self) -> str:
        """It changes when a mark or a correction does, within one process."""
        return str(hash((frozenset(self.episodes.items()), frozenset(self.corrections.items()))))

    def _to_bytes(self) -> bytes:
        ordered = sorted(self.episodes.items())
        listed = {kind: [_as_text(episode) for episode, own in ordered if own == kind] for kind in KINDS}
        corrections = {_as_text(episode): self.corrections[episode] for episode in sorted(self.corrections)}
        return seal(
            {"format": FORMAT, "target": self.target, "built": self.built, **listed, "corrections": corrections}
        )

    def save(self, storage: Storage) -> None:
        storage.write(PATH, self._to_bytes())

    @classmethod
    def of_version(cls, version: Version) -> Marked:
        """Those that its own store has."""
        return cls.beside(version).on(version)

    @classmethod
    def beside(cls, version: Version) -> "Marks":
        """All of its store's."""
        try:
            return cls.load(version.storage)
        except StorageError:
            if version.storage.can_list:
                raise
            return cls()  # a web server may refuse to say that there are none

    @classmethod
    def load(cls, storage: Storage, migrate: bool = False) -> "Marks":
        """With `migrate`, a file of format 1 is also written anew, while the versions that it was about are known."""
        try:
            data = storage.read(PATH, _MAX_BYTES)
        except NotFoundError:
            return cls()
        record, marks = _parse(data, storage.url(PATH))
        if record is None:
            raise DamagedError(f"{storage.url(PATH)} does not match its checksum. Restore it, or delete it.")
        if marks:
            return marks
        marks = cls(_from_numbers(record, storage), record.target, record.built)
        if migrate:
            storage.swap(PATH, lambda held: held == data, marks._to_bytes())
        return marks


def _assigned(before: Mapping[Identity, T], version: Version, values: Mapping[int, T | None]) -> dict[Identity, T]:
    """With new values for these episodes of a version, in place of those under any of their earlier identities."""
    after = dict(before)
    chosen = [episode for episode in identities(version) if episode.number in values]
    while earlier := set(filter(None, map(Known(after).find, chosen))):
        after = {episode: own for episode, own in after.items() if episode not in earlier}
    return after | {episode: value for episode in chosen if (value := values[episode.number]) is not None}


def _as_text(episode: Identity) -> str:
    return " ".join(map(str, episode))


def _from_text(text: str) -> Identity:
    return Identity._make(map(int, text.split()))


@lru_cache(maxsize=8)
def _parse(data: bytes, url: str) -> tuple[_File | None, Marks | None]:
    """The record, and the marks if it has today's format. The console asks for the same ones at every click."""
    record = unseal(data, _File, FORMAT, url)
    if record is None or record.format != FORMAT:
        return record, None
    episodes = {_from_text(entry): kind for entry, kind in record.entries()}
    corrections = {_from_text(entry): correction for entry, correction in record.corrections.items()}
    return record, Marks(episodes, record.target, record.built, corrections)


def _from_numbers(record: _File, storage: Storage) -> dict[Identity, str]:
    """A number stands for that episode in the versions that were there when the marks were last saved.

    If none of those has it, it stands for the episode in the later ones, or failing that for any with its number.
    """
    store, saved = Store(storage), storage.modified(PATH) or 0.0
    kinds = {int(number): kind for number, kind in record.entries()}
    earlier: list[Identity] = []
    later: list[Identity] = []
    for id in store.ids() if storage.can_list and kinds else ():
        created = store.provenance(id).created
        is_later = created and datetime.fromisoformat(created).timestamp() > saved
        with contextlib.suppress(StoreError):  # one that cannot be read hides no other's marks
            (later if is_later else earlier).extend(identities(store.open(id)))
    episodes: dict[Identity, str] = {}
    for candidates in (earlier, later, [Identity(number, NO_SIGN, NO_SIGN) for number in kinds]):
        unplaced = kinds.keys() - {episode.number for episode in episodes}
        episodes |= {episode: kinds[episode.number] for episode in candidates if episode.number in unplaced}
    return episodes
