"""Recognizing an episode in another version of a dataset, where its number, length or columns may differ.

Reviewers' marks, the train/validation split and the search for duplicates all rely on this. An episode is identified
by three things: its number, a hash of its raw actions and a hash of its raw states. Two episodes are the same if any
two of the three agree. So an episode is still recognized after it is renumbered, or after its action or its state is
repaired, and another recording's episode of the same number is not mistaken for it.

If two builds took entirely different columns, the hashes cannot agree. Then the number, the first instruction and the
length decide.

An episode that a build edited or trimmed keeps the identity that it was recorded with. The version's recipe stores
these under "originals".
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

NO_SIGN = 0  # stands for the hash of values that are empty or constant, and so cannot tell episodes apart
DROPPED = -1  # stands for the number of an episode that an edit left out of the version

_ORIGINAL_DTYPE = np.dtype(
    [("number", "<i8"), ("action", "<u8"), ("state", "<u8"), ("instruction", "<u8"), ("length", "<u8")]
)
_LENGTH_TOLERANCE = 2  # a dataset preset may drop this many steps of an episode
_ROWS_PER_READ = 1 << 14
_MAX_CACHED_TRACKS = 64

# Each episode's hash, by (track table, episode table). Versions of one store often share both.
_hash_cache: dict[tuple[Table, Table], list[int]] = {}


class Identity(NamedTuple):
    """What one episode is recognized by. marks.json stores these six numbers, in this order.

    Attributes:
        number: The episode's number.
        action: The hash of its raw actions.
        state: The hash of its raw states.
        columns: The hash of the names of the action's and the state's dimensions.
        instruction: The hash of the instruction at its first step.
        length: Its number of steps.
    """

    number: int
    action: int
    state: int
    columns: int = NO_SIGN
    instruction: int = NO_SIGN
    length: int = 0

    @property
    def has_hashes(self) -> bool:
        """Whether the action or the state has a hash that can tell this episode from others."""
        return self.action != NO_SIGN or self.state != NO_SIGN

    @property
    def content(self) -> tuple[int, ...]:
        """A key that is equal for duplicates: episodes with the same actions, states and first instruction."""
        return self.action, self.state, self.instruction, self.length

    @property
    def check(self) -> str:
        """A short code such as "a1f3cs09be", which ties a row of an editable episode table to its episode.

        It has the top four hexadecimal digits of the action's hash after "a", and of the state's after "s". The
        letters keep a spreadsheet from taking it for a number.
        """
        return f"a{self.action >> 48:04x}s{self.state >> 48:04x}"

    def has_check(self, check: str) -> bool:
        """Whether a `check` code is this episode's. One half is enough: a build may change the other's columns."""
        ours = self.check
        theirs = check.lower()
        if ours == theirs:
            return True
        action_digits = slice(1, 5)
        state_digits = slice(6, None)
        return any(ours[half] == theirs[half] and ours[half] != "0000" for half in (action_digits, state_digits))

    def matches(self, known: "Identity") -> bool:
        """Whether `known`, which has the same number, is the same episode."""
        if not known.has_hashes:
            return True  # its number is all there is to go by
        if self.action != NO_SIGN and self.action == known.action:
            return True
        if self.state != NO_SIGN and self.state == known.state:
            return True
        has_other_columns = self.columns not in (NO_SIGN, known.columns)
        has_similar_length = abs(self.length - known.length) <= _LENGTH_TOLERANCE
        return has_other_columns and has_similar_length and self.instruction == known.instruction


def sign(values: Array) -> int:
    """Hash one episode's actions or states, float32 (steps, width). Stores keep the result, so it must never change."""
    return _hash_rows(values.tobytes(), row_bytes=values[:1].nbytes)


def _hash_rows(data: bytes, row_bytes: int) -> int:
    # All rows are equal exactly if the data is unchanged when it is shifted by one row.
    is_constant = len(data) > row_bytes and data[row_bytes:] == data[:-row_bytes]
    return NO_SIGN if is_constant or not data else xxh3_64_intdigest(data)


def text_sign(text: str) -> int:
    """Hash an instruction."""
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def columns_sign(action: Statistics, state: Statistics) -> int:
    """Hash the names of the action's and the state's dimensions."""
    return xxh3_64_intdigest(canonical_json([action.names, state.names]))


def identities(version: Version) -> list[Identity]:
    """Return the identity of each episode of a version, in order. The first call reads all its states and actions."""
    episodes = version.episodes
    hash_by_instruction = [text_sign(text) for text in version.instructions()]
    first_instructions = version.track("instruction").take(episodes["start"]).tolist()
    as_stored = map(
        Identity,
        episodes["number"].tolist(),
        _episode_hashes(version, "action"),
        _episode_hashes(version, "state"),
        repeat(columns_sign(version.manifest.action, version.manifest.state)),
        [hash_by_instruction[index] for index in first_instructions],
        episodes["length"].tolist(),
    )
    before_edits = originals(version.manifest)
    return [before_edits.get(identity.number, identity) for identity in as_stored]


def _episode_hashes(version: Version, track_name: str) -> list[int]:
    """Return the hash of each episode's "action" or "state", through the cache."""
    key = (version.manifest.tracks[track_name], version.manifest.episodes)
    hashes = _hash_cache.get(key)
    if hashes is None:
        hashes = _compute_episode_hashes(version, track_name)
        if len(_hash_cache) >= _MAX_CACHED_TRACKS:
            _hash_cache.clear()
        _hash_cache[key] = hashes
    return hashes


def _compute_episode_hashes(version: Version, track_name: str) -> list[int]:
    track = version.track(track_name)
    row_bytes = track.span(0, 1).nbytes
    # Many rows are buffered as bytes, since slicing bytes for each episode is far quicker than slicing an array.
    buffer = b""
    buffer_start = buffer_stop = 0  # in rows

    hashes = []
    for start, length in zip(version.episodes["start"].tolist(), version.episodes["length"].tolist(), strict=True):
        if start + length > buffer_stop:
            buffer_start = start
            buffer_stop = start + max(length, _ROWS_PER_READ)
            buffer = track.span(buffer_start, buffer_stop).tobytes()
        offset = (start - buffer_start) * row_bytes
        hashes.append(_hash_rows(buffer[offset : offset + length * row_bytes], row_bytes))
    return hashes


def encode_originals(episodes: Iterable[Identity]) -> str:
    """Encode the identities that edited episodes were recorded with, as the recipe's "originals" text."""
    rows = np.array(sorted((episode.number, *episode.content) for episode in episodes), _ORIGINAL_DTYPE)
    return base64.b64encode(rows.tobytes()).decode()


def _decode_originals(manifest: Manifest) -> list[Identity]:
    """Decode the "originals" of the version's first build and of each append."""
    columns = columns_sign(manifest.action, manifest.state)
    data = b"".join(base64.b64decode(recipe.get("originals", "")) for recipe in manifest.recipes())
    rows = np.frombuffer(data, _ORIGINAL_DTYPE).tolist()
    return [Identity(number, action, state, columns, text, length) for number, action, state, text, length in rows]


def originals(manifest: Manifest) -> dict[int, Identity]:
    """Return the identities that a version's edited episodes were recorded with, by episode number."""
    return {identity.number: identity for identity in _decode_originals(manifest) if identity.number != DROPPED}


def dropped(manifest: Manifest) -> list[Identity]:
    """Return the identities of the episodes that edits left out of a version."""
    return [identity for identity in _decode_originals(manifest) if identity.number == DROPPED]


class Known:
    """A set of identities, indexed so that an episode of another version can be looked up in it."""

    def __init__(self, episodes: Iterable[Identity]) -> None:
        self._by_number: dict[int, list[Identity]] = {}
        self._by_hashes: dict[tuple[int, int], Identity] = {}
        for episode in episodes:
            self._by_number.setdefault(episode.number, []).append(episode)
            if episode.has_hashes:
                self._by_hashes[episode.action, episode.state] = episode

    def find(self, episode: Identity) -> Identity | None:
        """Return the identity under which the set has this episode, or None.

        An exact match is preferred, then one with both hashes equal, then one that has the same number and `matches`.
        """
        same_number = self._by_number.get(episode.number, ())
        if episode in same_number:
            return episode
        same_hashes = self._by_hashes.get((episode.action, episode.state))
        if same_hashes is not None:
            return same_hashes
        for known in same_number:
            if episode.matches(known):
                return known
        return None
