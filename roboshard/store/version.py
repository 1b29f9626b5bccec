"""`Version`: one immutable version of a dataset, opened for reading. It gives access to all but the shards' contents.

A version's manifest names these tables, which are memory-mapped .npy files:

- The episode table has one row for each episode, sorted by episode number.
- The index has one row for each step, of all episodes in order. It says where the step's bytes are in the shards.
- A track has one row for each step too. It holds raw values: the state, the action, a reward or an extra column. The
  "instruction" track holds indices into the list of distinct instructions.

A version may also have a layer: VAE latents of clips or of whole episodes, with shards and an index of their own.
"""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from roboshard.errors import DamagedError, StoreError
from roboshard.format.index import EPISODE, index_dtype
from roboshard.format.layers import record_counts
from roboshard.format.manifest import SPLITS, Blob, Layer, Manifest, Table, TextEmbeddings, object_path
from roboshard.format.npy import Array
from roboshard.format.sample import MAX_DESCRIPTION, NumbersLayout
from roboshard.format.tables import MappedTable
from roboshard.store.objects import local_path
from roboshard.store.storage import Storage
from roboshard.transforms.chunking import Ints, Mask

_UINT32_LIMIT = 2**32  # the index stores frame numbers and offsets in 32 bits
_CODEC_HEADER_BYTES = 4096  # a generous allowance for the headers of a compressed image


class _IndexLimits(NamedTuple):
    """What the index's byte ranges must stay within. An entry has a range for each image, then one for its numbers."""

    shard_sizes: Ints  # (shards,)
    min_lengths: Ints  # (ranges,), for a range that is present
    max_lengths: Ints  # (ranges,)


class Version:
    """One version of a dataset. Tables are mapped on first use, and again after pickling. Its `str` is STORE@ID.

    Reading a table raises DamagedError if it fails its checksums or does not follow the format.

    Attributes:
        storage: The files of the store that the version is in.
        id: The SHA-256 of its manifest.
        manifest: Its settings and statistics, and the hashes of all its files.
    """

    def __init__(self, storage: Storage, id: str, manifest: Manifest) -> None:
        self.storage = storage
        self.id = id
        self.manifest = manifest
        self._tables: dict[Table, MappedTable] = {}
        self._first_records_by_stride: dict[int | None, Ints] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Version, (self.storage, self.id, self.manifest)

    def __str__(self) -> str:
        return f"{self.storage.location}@{self.id}"

    @property
    def name(self) -> str:
        """The last part of the store's path, which serves as the dataset's name."""
        return self.storage.location.rpartition("/")[2]

    def files(self) -> dict[str, Blob]:
        """Return the hash and size of every shard and object that the version needs, by its path in the store."""
        shards = {shard.path: Blob(shard.sha256, shard.size) for shard in self.manifest.all_shards()}
        return shards | self.manifest.objects()

    # Episodes.

    @cached_property
    def episodes(self) -> Array:
        """The episode table, with the columns number, start (the first step's row), length, first_frame, split, uid."""
        table = self.table(self.manifest.episodes)
        self._require(table.dtype == EPISODE and len(table.shape) == 1, "its episodes have the wrong record type")
        rows = table.span(0, len(table))
        lengths = rows["length"]
        is_valid_length = (lengths > 0) & (lengths < _UINT32_LIMIT)
        self._require(len(rows) > 0 and is_valid_length.all(), "an episode has no steps, or too many")
        self._require((rows["start"] == np.cumsum(lengths) - lengths).all(), "its episodes do not follow each other")
        self._require((rows["number"][1:] > rows["number"][:-1]).all(), "its episodes are not in order")
        self._require((rows["split"] < len(SPLITS)).all(), "an episode is in no split")
        return rows

    @cached_property
    def samples(self) -> int:
        """The number of steps in all episodes."""
        return int(self.episodes["length"].sum())

    @cached_property
    def _episode_starts(self) -> Ints:
        # A column of the episode table is strided, and searchsorted would copy it on every call.
        return np.ascontiguousarray(self.episodes["start"])

    def episode_indices(self, rows: Ints) -> Ints:
        """Return the position in the episode table of each row's episode."""
        return self._episode_starts.searchsorted(rows, side="right") - 1

    def episode_bounds(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the first row and the last row of each row's episode."""
        episodes = self.episodes[self.episode_indices(rows)]
        return episodes["start"], episodes["start"] + episodes["length"] - 1

    def in_split(self, split: str) -> Mask:
        """Return whether each episode is in `split`, which is "train", "val" or "all"."""
        if split == "all":
            return np.full(len(self.episodes), True)
        return np.asarray(self.episodes["split"] == SPLITS.index(split))

    def numbers(self, split: str) -> Ints:
        """Return the numbers of the episodes in `split`, which is "train", "val" or "all"."""
        return np.asarray(self.episodes["number"][self.in_split(split)])

    # The index.

    @cached_property
    def index(self) -> MappedTable:
        """The whole index. `entries` reads rows of it and also validates them."""
        table = self.table(self.manifest.index)
        self._require(table.dtype == index_dtype(len(self.manifest.fields)), "its index has the wrong record type")
        self._require(table.shape == (self.samples,), "its index has not one row for each step")
        return table

    def entries(self, rows: Ints) -> Array:
        """Return these rows of the index, after checking that each names its own step and lies inside a shard."""
        entries = self.index.take(rows)
        limits = self._index_limits
        shard = entries["shard"]
        episode = entries["episode"]
        points_somewhere = (shard < len(limits.shard_sizes)).all() and (episode < len(self.episodes)).all()
        self._require(points_somewhere, "its index points nowhere")

        step = rows - self.episodes["start"][episode]
        is_in_episode = (step >= 0) & (step < self.episodes["length"][episode])
        has_right_frame = entries["frame"] == self.episodes["first_frame"][episode] + step
        self._require((is_in_episode & has_right_frame).all(), "a row of its index names another step")

        # An image may be absent, with length 0. The numbers must be present, unless the version has only latents.
        lengths = entries["length"].astype(np.int64)  # (rows, ranges)
        is_present = lengths > 0
        is_present[:, -1] = bool(self.manifest.shards)
        is_long_enough = (lengths >= limits.min_lengths) | ~is_present
        is_short_enough = lengths <= limits.max_lengths
        ends_inside_shard = entries["offset"] + lengths <= limits.shard_sizes[shard, None]
        self._require((is_long_enough & is_short_enough & ends_inside_shard).all(), "its index has an impossible range")
        return entries

    @cached_property
    def _index_limits(self) -> _IndexLimits:
        manifest = self.manifest
        # A version of latents alone has no frame shards, and its index has empty ranges in shard 0.
        shard_sizes = [min(shard.size, _UINT32_LIMIT) for shard in manifest.shards] or [0]
        min_lengths = []
        max_lengths = []
        for field in manifest.fields:
            is_raw = field.codec == "raw"
            min_lengths.append(field.nbytes if is_raw else 1)
            max_lengths.append(field.nbytes if is_raw else 2 * field.nbytes + _CODEC_HEADER_BYTES)
        # The numbers' range has arrays of a fixed size, and then a JSON description of the step.
        array_bytes = NumbersLayout(manifest.state.width, manifest.action.width, manifest.chunk).json_offset
        min_lengths.append(array_bytes)
        max_lengths.append(array_bytes + MAX_DESCRIPTION)
        return _IndexLimits(np.array(shard_sizes), np.array(min_lengths), np.array(max_lengths))

    # Tracks and instructions.

    def track(self, name: str) -> MappedTable:
        """Return a track: (steps, width) raw values, or for "instruction" (steps,) indices into `instructions()`."""
        self._require(name in self.manifest.tracks, f"it has no track {name!r}")
        table = self.table(self.manifest.tracks[name])
        row_shape = table.shape[1:]
        if name in ("state", "action"):  # the manifest gives the width of only these two
            row_shape = (getattr(self.manifest, name).width,)
        self._require(table.shape == (self.samples, *row_shape), f"its track {name!r} has the wrong shape")
        return table

    def instructions(self) -> list[str]:
        """Return the distinct instructions, which the "instruction" track indexes."""
        return self._instructions

    def instructions_at(self, rows: Ints) -> list[str]:
        """Return the instruction of the step at each of these rows."""
        indices = self.track("instruction").take(rows)
        self._require((indices < len(self._instructions)).all(), "a step has an instruction that is not listed")
        return [self._instructions[index] for index in indices.tolist()]

    @cached_property
    def _instructions(self) -> list[str]:
        try:
            return list(json.loads(self._read_object(self.manifest.instructions, "json")))
        except (ValueError, TypeError, RecursionError):
            raise DamagedError(f"{self} does not follow the format: its instructions are not a JSON list.") from None

    # The latent layer.

    def layer(self, name: str) -> Layer:
        """Return the "clip" or the "episode" layer. Raises StoreError if the version does not have it."""
        if name not in self.manifest.layers:
            raise StoreError(f"{self} has no {name} layer. `roboshard build --latents {name}` adds one.")
        return self.manifest.layers[name]

    def first_records(self, stride: int | None) -> Ints:
        """Return each episode's first row in a layer's index.

        Args:
            stride: The steps from one of the layer's clips to the next, or None for a layer of whole episodes.
        """
        if stride not in self._first_records_by_stride:
            counts = record_counts(self.episodes["length"], stride)
            self._first_records_by_stride[stride] = np.cumsum(counts) - counts
        return self._first_records_by_stride[stride]

    def prompt_embedding(self, text: TextEmbeddings, row: int) -> Array:
        """Return the float16 (tokens, D) embedding of the instruction at step `row`, from a layer's `text`."""
        # A layer that was built with one fixed prompt has only that embedding.
        index = 0 if text.prompt else int(self.track("instruction").span(row, row + 1)[0])
        start, stop = self.table(text.starts).span(index, index + 2).tolist()
        return self.table(text.tokens).span(start, stop)

    # Reading the files.

    def table(self, table: Table) -> MappedTable:
        """Memory-map a table that the manifest names. From a remote store it is downloaded first."""
        if table not in self._tables:
            path = local_path(self.storage, object_path(table.data, "npy"), table.data)
            checksums = self._read_object(table.checksums, "npy")
            self._tables[table] = MappedTable(path, table.data.size, checksums, self._repair_advice)
        return self._tables[table]

    def _read_object(self, blob: Blob, extension: str) -> bytes:
        path = Path(local_path(self.storage, object_path(blob, extension), blob))
        data = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(data).hexdigest() != blob.sha256:
            raise DamagedError(f"{path} is missing or damaged. {self._repair_advice}")
        return data

    @property
    def _repair_advice(self) -> str:
        if self.storage.is_local:
            return "Run the version's build again to repair it."
        return "Delete this local copy, and it will be fetched again."

    def _require(self, condition: Any, problem: str) -> None:
        """Check a rule of the format. Hashes catch damage; this catches a store that another program wrote wrongly."""
        if not condition:
            raise DamagedError(f"{self} does not follow the format: {problem}.")
