"""Reading an episode from the shards in order, for looking at it or exporting it. Training uses the loader instead."""

import io
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from typing_extensions import Self

from roboshard.errors import ConfigError, DamagedError
from roboshard.format.codecs import DecodedJpeg, FrameCodec, open_codec
from roboshard.format.fields import Field
from roboshard.format.manifest import SPLITS, Layer, Shard
from roboshard.format.npy import Array
from roboshard.store.episode_ranges import Ranges
from roboshard.store.version import Version
from roboshard.transforms.geometry import Pixels


class RangeReader:
    """Checked ranges of shards. It keeps the last one open."""

    def __init__(self, version: Version, shards: Sequence[Shard]) -> None:
        self._storage, self._shards = version.storage, shards
        self._path, self._stream = "", io.BufferedReader(io.BytesIO())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def read(self, entry: Any, field: int) -> bytes:
        """One of the ranges of a row of the index."""
        path, data = self._shards[entry["shard"]].path, b""
        if path != self._path and (file := self._storage.stat(path)):
            self._stream.close()
            self._path, self._stream = path, io.BufferedReader(self._storage.open(file))  # type: ignore[arg-type]
        if path == self._path:
            self._stream.seek(int(entry["offset"][field]))
            data = self._stream.read(int(entry["length"][field]))
        if xxhash.xxh3_64_intdigest(data) != entry["xxh3"][field]:
            found = f"The shard {self._storage.url(path)} is missing or damaged"
            raise DamagedError(f"{found}. `roboshard verify` says more.")
        return data

    def latent(self, layer: Layer, entry: Any, camera: int) -> Array:
        """float16 (C, T, h, w), from a row of the layer's index."""
        return np.frombuffer(self.read(entry, camera), "<f2").reshape(layer.latent_shape(-1))


@dataclass(frozen=True)
class Playback:
    version: Version
    number: int
    start: int
    length: int
    first_frame: int
    split: str

    @classmethod
    def of(cls, version: Version, number: int) -> "Playback":
        numbers = version.episodes["number"]
        place = bisect_left(numbers, number)  # searchsorted would first copy the whole column
        if place == len(numbers) or numbers[place] != number:
            raise ConfigError(f"There is no episode {number}, only {str(Ranges.of(numbers))[:200]}.")
        _, start, length, first_frame, split, _ = version.episodes[place].tolist()
        return cls(version, number, start, length, first_frame, SPLITS[split])

    def track(self, name: str) -> Array:
        return self.version.track(name).span(self.start, self.start + self.length)

    def instructions(self) -> list[str]:
        """One for each step."""
        texts = self.version.instructions()
        return [texts[number] for number in self.track("instruction").tolist()]

    def record(self, layer: Layer, step: int) -> Any:
        """The row of a layer's index for the record that begins at this step."""
        first = self.version.first_records(layer.stride)[bisect_left(self.version.episodes["number"], self.number)]
        row = int(first) + (step // layer.stride if layer.stride else 0)
        return self.version.table(layer.index).span(row, row + 1)[0]

    def pictures(self, steps: Sequence[int]) -> Iterator[list[Pixels | None]]:
        """Each camera's (H, W, 3) at these steps, or None where its video was missing."""
        return self.fields(steps, range(len(self.version.manifest.cameras)))

    def fields(self, steps: Sequence[int], places: Sequence[int]) -> Iterator[list[Array | None]]:
        """The same for any of the manifest's fields, by their places in its list."""
        manifest = self.version.manifest
        fields = manifest.fields
        codecs = {field.codec: open_codec(field.codec) for field in fields}
        with RangeReader(self.version, manifest.shards) as reader:
            for entry in self.version.entries(self.start + np.array(steps, np.int64)):
                arrays: list[Array | None] = []
                for place in places:
                    body = reader.read(entry, place) if entry["length"][place] else None
                    arrays.append(self._decode(codecs[fields[place].codec], body, fields[place]) if body else None)
                yield arrays

    def _decode(self, codec: FrameCodec, body: bytes, field: Field) -> Array:
        picture = np.empty(field.shape, field.dtype)
        try:
            codec.decode(np.frombuffer(body, np.uint8), picture.data.cast("B"))
        except ValueError as error:
            raise DamagedError(f"A picture of {self.version} cannot be decoded: {error}.") from None
        if field.codec != "jpeg":
            return picture
        remembering = picture.view(DecodedJpeg)
        remembering.jpeg = body
        remembering.settings = self.version.manifest.jpeg
        return remembering
