"""Reading single episodes from a version's shards, for previews, exports, evaluation and builds from a version.

This is the simple, sequential reader. Training uses the loader, which is much faster.

A shard is a tar file of samples. The version's index has one entry for each step, which gives the shard, and the
offset, length and checksum of each of the step's images. A latent layer has shards and an index of its own, with one
entry for each record: a clip, or a whole episode.
"""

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
from roboshard.format.layers import LATENT_DTYPE
from roboshard.format.manifest import SPLITS, Layer, Shard
from roboshard.format.npy import Array
from roboshard.store.episode_ranges import format_numbers
from roboshard.store.version import Version
from roboshard.transforms.geometry import Pixels


class ShardReader:
    """Reads the byte ranges that index entries point at, and verifies their checksums.

    It is a context manager, because it keeps the last shard open.

    Args:
        version: The version that the shards belong to.
        shards: The shards that the entries refer to: the manifest's, or a latent layer's.
    """

    def __init__(self, version: Version, shards: Sequence[Shard]) -> None:
        self._storage = version.storage
        self._shards = shards
        self._open_path = ""
        self._stream = io.BufferedReader(io.BytesIO())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def read(self, entry: Any, field: int) -> bytes:
        """Read one of an index entry's byte ranges.

        Args:
            entry: A row of an index.
            field: Which of the row's ranges to read. The first ones are the cameras', in order.

        Raises:
            DamagedError: The shard is missing, or the bytes do not match their checksum.
        """
        path = self._shards[entry["shard"]].path
        data = b""  # for a missing shard, which then fails the checksum
        if self._open_shard(path):
            self._stream.seek(int(entry["offset"][field]))
            data = self._stream.read(int(entry["length"][field]))
        if xxhash.xxh3_64_intdigest(data) != entry["xxh3"][field]:
            raise DamagedError(
                f"The shard {self._storage.url(path)} is missing or damaged. `roboshard verify` says more."
            )
        return data

    def latent(self, layer: Layer, entry: Any, camera: int) -> Array:
        """Read float16 (C, T, h, w) latents, for an entry of the layer's index and the index of one of its cameras."""
        return np.frombuffer(self.read(entry, camera), LATENT_DTYPE).reshape(layer.latent_shape(-1))

    def _open_shard(self, path: str) -> bool:
        """Make this shard the open one. Return False if it does not exist."""
        if path == self._open_path:
            return True
        file = self._storage.stat(path)
        if file is None:
            return False
        self._stream.close()
        self._stream = io.BufferedReader(self._storage.open(file))  # type: ignore[arg-type]
        self._open_path = path
        return True


@dataclass(frozen=True)
class Playback:
    """One stored episode, and the methods to read it. Steps are counted from 0, its first stored step.

    Attributes:
        version: The version that has the episode.
        number: The episode's number.
        start: The row of its first step, in the version's index and in its tables of states and actions.
        length: Its number of steps.
        first_frame: The recording's frame number at step 0. It is above 0 if the build dropped the first frames.
        split: "train" or "val".
    """

    version: Version
    number: int
    start: int
    length: int
    first_frame: int
    split: str

    @classmethod
    def of(cls, version: Version, number: int) -> "Playback":
        """Look up an episode by its number. Raises ConfigError if the version does not have it."""
        numbers = version.episodes["number"]
        index = bisect_left(numbers, number)  # np.searchsorted would first copy the whole column
        if index == len(numbers) or numbers[index] != number:
            raise ConfigError(f"There is no episode {number}, only {format_numbers(numbers)}.")
        _number, start, length, first_frame, split, _uid = version.episodes[index].tolist()
        return cls(version, number, start, length, first_frame, SPLITS[split])

    def track(self, name: str) -> Array:
        """Return the episode's raw values of "state", "action" or another per-step table, one row for each step."""
        return self.version.track(name).span(self.start, self.start + self.length)

    def instructions(self) -> list[str]:
        """Return the instruction at each step."""
        texts = self.version.instructions()
        return [texts[index] for index in self.track("instruction").tolist()]

    def record(self, layer: Layer, step: int) -> Any:
        """Return the layer's index entry for the clip that begins at `step`, or for the whole episode."""
        episode_index = bisect_left(self.version.episodes["number"], self.number)
        row = int(self.version.first_records(layer.stride)[episode_index])
        if layer.stride:
            row += step // layer.stride
        return self.version.table(layer.index).span(row, row + 1)[0]

    def pictures(self, steps: Sequence[int]) -> Iterator[list[Pixels | None]]:
        """For each of these steps, yield every RGB camera's uint8 (H, W, 3) image, or None if its video is missing."""
        return self.fields(steps, range(len(self.version.manifest.cameras)))

    def fields(self, steps: Sequence[int], field_indices: Sequence[int]) -> Iterator[list[Array | None]]:
        """For each of these steps, yield the images of some RGB or depth cameras, or None where a video is missing.

        Args:
            steps: The steps to read.
            field_indices: Indices into `manifest.fields`, which lists the RGB cameras and then the depth cameras.
        """
        manifest = self.version.manifest
        fields = manifest.fields
        codecs = {field.codec: open_codec(field.codec) for field in fields}
        with ShardReader(self.version, manifest.shards) as reader:
            for entry in self.version.entries(self.start + np.array(steps, np.int64)):
                images: list[Array | None] = []
                for index in field_indices:
                    if entry["length"][index]:
                        field = fields[index]
                        images.append(self._decode(codecs[field.codec], reader.read(entry, index), field))
                    else:
                        images.append(None)
                yield images

    def _decode(self, codec: FrameCodec, encoded: bytes, field: Field) -> Array:
        image = np.empty(field.shape, field.dtype)
        try:
            codec.decode(np.frombuffer(encoded, np.uint8), image.data.cast("B"))
        except ValueError as error:
            raise DamagedError(f"A picture of {self.version} cannot be decoded: {error}.") from None
        if field.codec != "jpeg":
            return image
        # The array carries its JPEG along, so that a build from this version can copy it and not compress it twice.
        with_jpeg = image.view(DecodedJpeg)
        with_jpeg.jpeg = encoded
        with_jpeg.settings = self.version.manifest.jpeg
        return with_jpeg
