"""One version of a dataset, opened for reading."""

import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from roboshard.errors import DamagedError, StoreError
from roboshard.index import EPISODE, index_dtype
from roboshard.manifest import Blob, Layer, Manifest, Table, TextEmbeddings, object_path
from roboshard.mirror import local_path
from roboshard.npy import Array
from roboshard.storage import LocalStorage, Storage
from roboshard.tables import MappedTable


class Version:
    """Tables are mapped on first use, and again after pickling."""

    def __init__(self, storage: Storage, id: str, manifest: Manifest) -> None:
        self.storage = storage
        self.id = id
        self.manifest = manifest
        self._tables: dict[Table, MappedTable] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Version, (self.storage, self.id, self.manifest)

    def __str__(self) -> str:
        return f"{self.storage.location}@{self.id}"

    @property
    def name(self) -> str:
        return self.storage.location.rpartition("/")[2]

    @property
    def _remedy(self) -> str:
        if isinstance(self.storage, LocalStorage):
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

    def _records(self, table: Table, dtype: Any) -> MappedTable:
        mapped = self.table(table)
        if mapped.dtype != dtype or len(mapped.shape) != 1:
            raise DamagedError(f"{self.storage.url(object_path(table.data, 'npy'))} has the wrong record type.")
        return mapped

    @cached_property
    def index(self) -> MappedTable:
        return self._records(self.manifest.index, index_dtype(len(self.manifest.cameras)))

    @cached_property
    def episodes(self) -> Array:
        table = self._records(self.manifest.episodes, EPISODE)
        return table.span(0, len(table))

    def track(self, name: str) -> MappedTable:
        return self.table(self.manifest.tracks[name])

    def layer(self, name: str) -> Layer:
        if name not in self.manifest.layers:
            raise StoreError(f"{self} has no {name} layer. `roboshard build --latents {name}` adds one.")
        return self.manifest.layers[name]

    def instructions(self) -> list[str]:
        """The distinct instructions, which the `instruction` track numbers."""
        return list(json.loads(self._read(self.manifest.instructions, "json")))

    def prompt_embedding(self, text: TextEmbeddings, row: int) -> Array:
        """(tokens, D) for a step's instruction."""
        number = 0 if text.prompt else int(self.track("instruction").span(row, row + 1)[0])
        return self.table(text.tokens).span(*self.table(text.starts).span(number, number + 2).tolist())

    def files(self) -> dict[str, Blob]:
        """Every shard and object, by path."""
        shards = {shard.path: Blob(shard.sha256, shard.size) for shard in self.manifest.all_shards()}
        return shards | self.manifest.objects()

    def verify(self) -> Iterator[tuple[str, str | None]]:
        """Hash every file. Yields its path, and what is wrong with it if anything is."""
        files = self.files()
        pool = ThreadPoolExecutor(8)
        try:
            yield from zip(files, pool.map(self._fault, files, files.values()), strict=True)
        finally:
            pool.shutdown(cancel_futures=True)

    def _fault(self, path: str, blob: Blob) -> str | None:
        file = self.storage.stat(path)
        if file is None:
            return "is missing"
        if file.size != blob.size:
            return f"has {file.size:,} bytes instead of {blob.size:,}"
        digest = hashlib.sha256()
        for block in self.storage.blocks(file):
            digest.update(block)
        return None if digest.hexdigest() == blob.sha256 else "does not match its hash"
