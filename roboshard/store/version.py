"""One version of a dataset, opened for reading."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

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


class Version:
    """Tables are mapped on first use, and again after pickling."""

    def __init__(self, storage: Storage, id: str, manifest: Manifest) -> None:
        self.storage = storage
        self.id = id
        self.manifest = manifest
        self._tables: dict[Table, MappedTable] = {}
        self._first_records: dict[int | None, Ints] = {}  # by a layer's stride

    def __reduce__(self) -> tuple[Any, ...]:
        return Version, (self.storage, self.id, self.manifest)

    def __str__(self) -> str:
        return f"{self.storage.location}@{self.id}"

    @property
    def name(self) -> str:
        return self.storage.location.rpartition("/")[2]

    @property
    def _remedy(self) -> str:
        if self.storage.is_local:
            return "Run the version's build again to repair it."
        return "Delete this local copy, and it will be fetched again."

    def _read(self, blob: Blob, extension: str) -> bytes:
        path = Path(local_path(self.storage, object_path(blob, extension), blob))
        data = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(data).hexdigest() != blob.sha256:
            raise DamagedError(f"{path} is missing or damaged. {self._remedy}")
        return data

    def table(self, table: Table) -> MappedTable:
        if table not in self._tables:
            path = local_path(self.storage, object_path(table.data, "npy"), table.data)
            self._tables[table] = MappedTable(path, table.data.size, self._read(table.checksums, "npy"), self._remedy)
        return self._tables[table]

    def _require(self, holds: Any, what: str) -> None:
        """Hashes catch damage. These checks are for a store that another program wrote wrongly."""
        if not holds:
            raise DamagedError(f"{self} does not follow the format: {what}.")

    @cached_property
    def index(self) -> MappedTable:
        table = self.table(self.manifest.index)
        self._require(table.dtype == index_dtype(len(self.manifest.fields)), "its index has the wrong record type")
        self._require(table.shape == (self.samples,), "its index has not one row for each step")
        return table

    @cached_property
    def episodes(self) -> Array:
        table = self.table(self.manifest.episodes)
        self._require(table.dtype == EPISODE and len(table.shape) == 1, "its episodes have the wrong record type")
        rows = table.span(0, len(table))
        lengths = rows["length"]
        self._require(len(rows) and ((lengths > 0) & (lengths < 2**32)).all(), "an episode has no steps, or too many")
        self._require((rows["start"] == np.cumsum(lengths) - lengths).all(), "its episodes do not follow each other")
        self._require((rows["number"][1:] > rows["number"][:-1]).all(), "its episodes are not in order")
        self._require((rows["split"] < len(SPLITS)).all(), "an episode is in no split")
        return rows

    def in_split(self, split: str) -> Mask:
        """For each episode. `split` is "train", "val" or "all"."""
        if split == "all":
            return np.full(len(self.episodes), True)
        return np.asarray(self.episodes["split"] == SPLITS.index(split))

    def numbers(self, split: str) -> Ints:
        return np.asarray(self.episodes["number"][self.in_split(split)])

    def first_records(self, stride: int | None) -> Ints:
        """For each episode, its first row in the index of a layer with this stride."""
        if stride not in self._first_records:
            counts = record_counts(self.episodes["length"], stride)
            self._first_records[stride] = np.cumsum(counts) - counts
        return self._first_records[stride]

    @cached_property
    def samples(self) -> int:
        return int(self.episodes["length"].sum())

    @cached_property
    def _bounds(self) -> tuple[Ints, Ints, Ints]:
        """The size of each shard, and the least and most that each range's length can be if it is not 0."""
        manifest = self.manifest
        sizes = np.array([min(shard.size, 2**32) for shard in manifest.shards] or [0])
        numbers = NumbersLayout(manifest.state.width, manifest.action.width, manifest.chunk).json_offset
        least = [field.nbytes if field.codec == "raw" else 1 for field in manifest.fields]
        most = [field.nbytes if field.codec == "raw" else 2 * field.nbytes + 4096 for field in manifest.fields]
        return sizes, np.array([*least, numbers]), np.array([*most, numbers + MAX_DESCRIPTION])

    def entries(self, rows: Ints) -> Array:
        """Rows of the index, each known to name its own step and to lie inside a shard."""
        entries, (sizes, least, most) = self.index.take(rows), self._bounds
        shard, episode, length = entries["shard"], entries["episode"], entries["length"].astype(np.int64)
        self._require((shard < len(sizes)).all() and (episode < len(self.episodes)).all(), "its index points nowhere")
        start, steps, first = (self.episodes[name][episode] for name in ("start", "length", "first_frame"))
        own = (rows >= start) & (rows < start + steps) & (entries["frame"] == first + rows - start)
        self._require(own.all(), "a row of its index names another step")
        present = length > 0
        present[:, -1] = bool(self.manifest.shards)
        fits = (length >= least * present) & (length <= most) & (entries["offset"] + length <= sizes[shard, None])
        self._require(fits.all(), "its index has an impossible range")
        return entries

    def track(self, name: str) -> MappedTable:
        self._require(name in self.manifest.tracks, f"it has no track {name!r}")
        table = self.table(self.manifest.tracks[name])
        width = (getattr(self.manifest, name).width,) if name in ("state", "action") else table.shape[1:]
        self._require(table.shape == (self.samples, *width), f"its track {name!r} has the wrong shape")
        return table

    def layer(self, name: str) -> Layer:
        if name not in self.manifest.layers:
            raise StoreError(f"{self} has no {name} layer. `roboshard build --latents {name}` adds one.")
        return self.manifest.layers[name]

    def instructions(self) -> list[str]:
        """The distinct instructions, which the `instruction` track numbers."""
        return self._instructions

    def instructions_at(self, rows: Ints) -> list[str]:
        """The instruction of each of these steps."""
        numbers = self.track("instruction").take(rows)
        self._require((numbers < len(self._instructions)).all(), "a step has an instruction that is not listed")
        return [self._instructions[number] for number in numbers.tolist()]

    @cached_property
    def _instructions(self) -> list[str]:
        try:
            return list(json.loads(self._read(self.manifest.instructions, "json")))
        except (ValueError, TypeError, RecursionError):
            raise DamagedError(f"{self} does not follow the format: its instructions are not a JSON list.") from None

    def prompt_embedding(self, text: TextEmbeddings, row: int) -> Array:
        """(tokens, D) for a step's instruction."""
        number = 0 if text.prompt else int(self.track("instruction").span(row, row + 1)[0])
        return self.table(text.tokens).span(*self.table(text.starts).span(number, number + 2).tolist())

    def files(self) -> dict[str, Blob]:
        """Every shard and object, by path."""
        shards = {shard.path: Blob(shard.sha256, shard.size) for shard in self.manifest.all_shards()}
        return shards | self.manifest.objects()
