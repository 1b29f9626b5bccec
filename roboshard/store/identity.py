"""Knowing an episode again in another version, where its number, size or columns may differ.

An episode has three signs: its number, and hashes of its raw action and of its raw state. Two that agree make it the
same. So it is still known after it is renumbered, or after its action or state is repaired or chosen anew, and
another recording's episode of the same number is not taken for it. Where a build took other columns altogether, the
hashes cannot tell, and the number, the instruction and the length do.

An episode that was edited or trimmed keeps the signs that it was recorded with. Its version's recipe has them.
"""

import base64
from collections.abc import Iterable
from itertools import repeat
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from roboshard.format.manifest import Manifest, Table, canonical_json
from roboshard.format.npy import Array
from roboshard.store.version import Version
from roboshard.transforms.normalization import Statistics

NO_SIGN = 0  # for a track that is empty or never changes, and so tells no episode from another
DROPPED = -1  # the number of an episode that an edit left out
_ORIGINAL = np.dtype([("number", "<i8"), *((name, "<u8") for name in ("action", "state", "instruction", "length"))])
_TAKEN_OFF = 2  # steps that a preset may take off an episode
_ROWS_AT_ONCE = 1 << 14
_MOST_KEPT = 64  # tracks

_signs_of: dict[tuple[Table, Table], list[int]] = {}  # by track and episodes, which versions often share


class Identity(NamedTuple):
    number: int
    action: int
    state: int
    columns: int = NO_SIGN  # of the dimensions' names
    instruction: int = NO_SIGN  # of the first step's
    length: int = 0

    @property
    def has_signs(self) -> bool:
        return self.action != NO_SIGN or self.state != NO_SIGN

    @property
    def content(self) -> tuple[int, ...]:
        """Equal for two episodes with the same numbers and the same instruction."""
        return self.action, self.state, self.instruction, self.length

    @property
    def check(self) -> str:
        """For a table's row. It has letters, so that no spreadsheet takes it for a number."""
        return f"a{self.action >> 48:04x}s{self.state >> 48:04x}"

    def has_check(self, check: str) -> bool:
        """One sign is enough, since a build may take other columns for the other."""
        pairs = zip((self.check[1:5], self.check[6:]), (check.lower()[1:5], check.lower()[6:]), strict=True)
        return check.lower() == self.check or any(ours == theirs != "0000" for ours, theirs in pairs)

    def agrees_with(self, known: "Identity") -> bool:
        """Whether a known episode of the same number is this one. One with no sign is known by its number alone."""
        if not known.has_signs or NO_SIGN != self.action == known.action or NO_SIGN != self.state == known.state:
            return True
        is_alike = self.instruction == known.instruction and abs(self.length - known.length) <= _TAKEN_OFF
        return is_alike and NO_SIGN != self.columns != known.columns


def sign(values: Array) -> int:
    """Of an episode's float32 track (steps, width). Marks store it, so it must never change."""
    return _sign(values.tobytes(), values[:1].nbytes)


def _sign(data: bytes, row_bytes: int) -> int:
    never_changes = len(data) > row_bytes and data[row_bytes:] == data[:-row_bytes]
    return NO_SIGN if never_changes or not data else xxh3_64_intdigest(data)


def text_sign(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def columns_sign(action: Statistics, state: Statistics) -> int:
    return xxh3_64_intdigest(canonical_json([action.names, state.names]))


def _signs(version: Version, name: str) -> list[int]:
    key = (version.manifest.tracks[name], version.manifest.episodes)
    signs = _signs_of.get(key)
    if signs is None:
        track, signs = version.track(name), []
        row_bytes = track.span(0, 1).nbytes
        data, first, stop = b"", 0, 0  # some rows as bytes, which are far quicker to cut than an array
        for start, length in zip(version.episodes["start"].tolist(), version.episodes["length"].tolist(), strict=True):
            if start + length > stop:
                first, stop = start, start + max(length, _ROWS_AT_ONCE)
                data = track.span(first, stop).tobytes()
            offset = (start - first) * row_bytes
            signs.append(_sign(data[offset : offset + length * row_bytes], row_bytes))
        if len(_signs_of) >= _MOST_KEPT:
            _signs_of.clear()
        _signs_of[key] = signs
    return signs


def identities(version: Version) -> list[Identity]:
    """Of its episodes, in order. The first call reads the state and the action through."""
    episodes, texts = version.episodes, list(map(text_sign, version.instructions()))
    said = (texts[number] for number in version.track("instruction").take(episodes["start"]).tolist())
    columns = repeat(columns_sign(version.manifest.action, version.manifest.state))
    numbers, lengths = episodes["number"].tolist(), episodes["length"].tolist()
    stored = map(Identity, numbers, _signs(version, "action"), _signs(version, "state"), columns, said, lengths)
    edited = originals(version.manifest)
    return [edited.get(identity.number, identity) for identity in stored]


def encode_originals(episodes: Iterable[Identity]) -> str:
    rows = np.array(sorted((episode.number, *episode.content) for episode in episodes), _ORIGINAL)
    return base64.b64encode(rows.tobytes()).decode()


def _recorded(manifest: Manifest) -> list[Identity]:
    columns = columns_sign(manifest.action, manifest.state)
    data = b"".join(base64.b64decode(recipe.get("originals", "")) for recipe in manifest.recipes())
    rows = np.frombuffer(data, _ORIGINAL).tolist()
    return [Identity(number, action, state, columns, text, length) for number, action, state, text, length in rows]


def originals(manifest: Manifest) -> dict[int, Identity]:
    """By number, the episodes that were changed, as they were recorded."""
    return {identity.number: identity for identity in _recorded(manifest) if identity.number != DROPPED}


def dropped(manifest: Manifest) -> list[Identity]:
    return [identity for identity in _recorded(manifest) if identity.number == DROPPED]


class Known:
    """Some episodes, among which others are looked for."""

    def __init__(self, episodes: Iterable[Identity]) -> None:
        self._by_number: dict[int, list[Identity]] = {}
        self._by_content: dict[tuple[int, int], Identity] = {}
        for episode in episodes:
            self._by_number.setdefault(episode.number, []).append(episode)
            if episode.has_signs:
                self._by_content[episode.action, episode.state] = episode

    def find(self, episode: Identity) -> Identity | None:
        numbered = self._by_number.get(episode.number, ())
        if episode in numbered:
            return episode
        same = self._by_content.get((episode.action, episode.state))
        return same or next(filter(episode.agrees_with, numbered), None)
