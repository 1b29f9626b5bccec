"""What people have decided about a store's episodes, by number. Marks belong to the store, and to no one version."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from roboshard import settings
from roboshard.chunking import Ints
from roboshard.errors import DamagedError, NotFoundError, StoreError
from roboshard.sealed import seal, unseal
from roboshard.storage import Storage

PATH = "marks.json"
FORMAT = 1
KINDS = ("approved", "rejected", "held_out")
_MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Marks:
    episodes: dict[int, str] = field(default_factory=dict)  # one of KINDS
    target: int | None = None  # approved episodes to collect
    built: bool = False  # whether a version was made from just these marks

    @cached_property
    def _by_kind(self) -> dict[str, Ints]:
        return {k: np.array(sorted(n for n, own in self.episodes.items() if own == k), np.int64) for k in KINDS}

    def numbers(self, kind: str) -> Ints:
        return self._by_kind[kind]

    def marking(self, numbers: Iterable[int], kind: str | None) -> "Marks":
        episodes = {n: own for n, own in (self.episodes | dict.fromkeys(numbers, kind)).items() if own}
        return replace(self, episodes=episodes, built=self.built and episodes == self.episodes)

    def leaked(self, training: Ints) -> settings.Ranges:
        """Those of these episodes that are held out."""
        return settings.ranges("", np.intersect1d(training, self.numbers("held_out")))

    def save(self, storage: Storage) -> None:
        listed = {kind: self.numbers(kind).tolist() for kind in KINDS}
        storage.write(PATH, seal({"format": FORMAT, "target": self.target, "built": self.built, **listed}))

    @classmethod
    def load(cls, storage: Storage) -> "Marks":
        try:
            record = unseal(storage.read(PATH, _MAX_BYTES))
        except NotFoundError:
            return cls()
        if record is None:
            raise DamagedError(f"{storage.url(PATH)} does not match its checksum. Restore it, or delete it.")
        if (number := record.get("format")) != FORMAT:
            raise StoreError(f"{storage.url(PATH)} has format {number}, and this roboshard reads up to {FORMAT}.")
        return cls({number: kind for kind in KINDS for number in record[kind]}, record["target"], record["built"])
