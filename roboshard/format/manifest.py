"""Defines the manifest, the JSON file that describes one version of a dataset and names all its files by their hashes.

A manifest is written in one canonical form, and the SHA-256 of those bytes is the version's id. The fields of the
dataclasses here are its JSON keys, so renaming or adding one changes the format and every id.
"""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from roboshard.errors import DamagedError, StoreError
from roboshard.format.codecs import JpegSettings
from roboshard.format.fields import Field, list_fields
from roboshard.transforms.geometry import MAX_SIDE
from roboshard.transforms.normalization import Statistics

# The newest format that can be read. A version is written as format 1 unless it has depth, or clips that skip frames.
FORMAT = 2
MAX_BYTES = 256 << 20  # of a manifest's file
MAX_WIDTH = 4096  # dimensions of a state, an action or an extra column
MAX_CHUNK = 1024  # actions in a chunk

# msgspec checks these constraints when it parses a manifest.
Sha256 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]  # strict, because it becomes part of a path
Count = Annotated[int, msgspec.Meta(ge=0)]
Side = Annotated[int, msgspec.Meta(ge=1, le=MAX_SIDE)]
Split = Literal["train", "val"]
Codec = Literal["raw", "zstd", "jpeg"]
Resize = Literal["stretch", "pad", "crop"]

SPLITS: tuple[Split, ...] = ("train", "val")
NO_POSES = "unavailable"  # the `pose_method` of an episode layer that has no camera poses


@dataclass(frozen=True)
class Blob:
    """A file, identified by the hash of its content. `size` is in bytes."""

    sha256: Sha256
    size: Count


@dataclass(frozen=True)
class Table:
    """A .npy array, and the checksums of its blocks, which let a reader verify only the rows that it uses."""

    data: Blob
    checksums: Blob


@dataclass(frozen=True)
class Shard:
    """A WebDataset tar file, with `samples` samples of one split in `size` bytes."""

    sha256: Sha256
    size: Count
    samples: Count
    split: Split

    @property
    def path(self) -> str:
        """Relative to the store's root."""
        return f"shards/{self.sha256}.tar"


@dataclass(frozen=True)
class Camera:
    """An RGB camera or a depth map.

    Attributes:
        name: Its short name in shards and batches, such as "wrist".
        key: Its name in the source dataset, such as "observation.images.wrist".
        height: In pixels, as stored.
        width: In pixels, as stored.
    """

    name: Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9_]+\Z")]
    key: str
    height: Side
    width: Side


@dataclass(frozen=True)
class Exclusion:
    """A bad episode that the build skipped.

    `reason` is a fixed phrase and not a library's error message, whose wording could change the version's id.
    """

    episode: int
    reason: str


@dataclass(frozen=True)
class TextEmbeddings:
    """A text encoder's output for each of a version's distinct instructions.

    Attributes:
        weights: Identifies the encoder's weights, which are not in the store.
        prompt: If set, the one text that was encoded in place of every instruction.
        tokens: The embeddings of all texts, one after another, as float16 (tokens, D).
        starts: (texts + 1,). Text i has the rows of `tokens` from `starts[i]` up to `starts[i + 1]`.
    """

    weights: Blob
    prompt: str | None
    tokens: Table
    starts: Table


@dataclass(frozen=True)
class Layer:
    """A version's pictures as a video VAE encoded them, in shards of their own.

    A sample of these shards is called a record. In a clip layer it holds a short clip, and in an episode layer a whole
    episode.

    Attributes:
        cameras: The cameras that were encoded, each with the size of the frames that the VAE was given.
        channels: The number of channels of a latent.
        shrink: The VAE's spatial compression: pixels for each latent position, along each side.
        stride: The steps from the start of one clip to that of the next, or None for an episode layer.
        max_frames: For an episode layer, the most frames that were encoded of one episode.
        pose_method: For an episode layer, where its camera poses come from, or `NO_POSES`.
        vae: Identifies the VAE's weights, which are not in the store.
        dtype: The precision that the VAE ran in.
        tiling: If frames were encoded in tiles, the tiles' size and stride, in latent positions.
        shards: The shards of records.
        index: A row for each record, with a byte range for each camera, one for the record's other members (such as
            poses), and one for its states, actions and JSON.
        text: The instructions' embeddings, if a text encoder was given.
        frame_step: The steps from one frame of a clip to the next.
    """

    cameras: tuple[Camera, ...]
    channels: Side
    shrink: Side
    stride: Annotated[int, msgspec.Meta(ge=1)] | None
    max_frames: int | None
    pose_method: str | None
    vae: Blob
    dtype: str
    tiling: tuple[tuple[int, int], tuple[int, int]] | None
    shards: tuple[Shard, ...]
    index: Table
    text: TextEmbeddings | None
    frame_step: Annotated[int, msgspec.Meta(ge=1)] = 1

    def latent_shape(self, times: int) -> tuple[int, int, int, int]:
        """Return (channels, times, height, width) of one camera's latents. All cameras have the same shape."""
        camera = self.cameras[0]
        return self.channels, times, camera.height // self.shrink, camera.width // self.shrink


@dataclass(frozen=True)
class Manifest:
    """Everything that defines one version of a dataset.

    Attributes:
        format: The number of the store format that a reader must know.
        source_format: The kind of dataset that it was built from. It ends in " shards" if that was another version.
        fps: The steps per second, or None if the source did not say.
        recipe: The build's options and transforms. The shards and tables can be read without it.
        cameras: The RGB cameras.
        codec: How the RGB pictures are stored.
        resize: How the pictures were brought to their stored size.
        chunk: The number of actions in each sample's stored action chunk.
        state: The names and statistics of the state's dimensions.
        action: The names and statistics of the action's dimensions.
        forced_splits: An episode's split follows from a hash of its uid. This has the exceptions, by uid.
        exclusions: The bad episodes that were skipped.
        shards: The shards of samples. There are none after a build with `--no-frames`.
        index: A row for each step, which says where in the shards its sample lies.
        episodes: A row for each episode.
        tracks: Tables with a row of raw values for each step, by name: "state", "action", "instruction" (a position
            in `instructions`), and any reward and extra columns.
        instructions: A JSON list of the distinct instructions.
        layers: Precomputed latents, under the keys "clip" and "episode".
        depth: The depth maps.
    """

    format: int
    source_format: str
    fps: float | None
    recipe: dict[str, Any]
    cameras: tuple[Camera, ...]
    codec: Codec
    resize: Resize
    chunk: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHUNK)]
    state: Statistics
    action: Statistics
    forced_splits: dict[str, Split]
    exclusions: tuple[Exclusion, ...]
    shards: tuple[Shard, ...]
    index: Table
    episodes: Table
    tracks: dict[str, Table]
    instructions: Blob
    layers: dict[str, Layer]
    depth: tuple[Camera, ...] = ()

    def to_bytes(self) -> bytes:
        """Return the canonical JSON, whose SHA-256 is the version's id."""
        record = msgspec.to_builtins(self)
        # The keys of format 2 are left out where they are unused, so that such a version has the id of format 1.
        if not self.depth:
            record.pop("depth", None)
        for layer in record["layers"].values():
            if layer.get("frame_step") == 1:
                del layer["frame_step"]
        return canonical_json(record)

    @property
    def is_derived(self) -> bool:
        """Whether it was built from another version's shards, and not from a recording."""
        return self.source_format.endswith(" shards")

    @property
    def fields(self) -> tuple[Field, ...]:
        """The pictures and then the depth maps of a sample, in the order of the index's byte ranges."""
        return list_fields(self.cameras, self.depth, self.codec)

    @property
    def jpeg(self) -> JpegSettings:
        return JpegSettings.of(self.recipe)

    def build_options(self) -> dict[str, Any]:
        """Return the options with which another build gives samples of the same form, by the options' names."""
        sizes = {f"{camera.height}x{camera.width}" for camera in self.cameras + self.depth}
        options: dict[str, Any] = {
            "cameras": ",".join(camera.name for camera in self.cameras) or "none",
            "image_size": sizes.pop() if len(sizes) == 1 else "native",
        }
        if self.depth:
            options["depth"] = [camera.name for camera in self.depth]
        options.update(resize=self.resize, codec=self.codec)
        options.update(self.jpeg.changed())
        options.update(chunk=self.chunk, normalize=self.action.method)
        return options

    def recipes(self) -> list[dict[str, Any]]:
        """Return the recipe of the first build, and then that of each build which appended episodes to it."""
        appends = self.recipe.get("appended", ())
        return [self.recipe, *(append["recipe"] for append in appends)]

    def calibration(self) -> list[str]:
        """Return which of "extrinsic" and "intrinsic" the episode layer has real values for.

        The records cannot tell, because those of the first release hold placeholders where nothing was known.
        """
        keys = []
        layer = self.layers.get("episode")
        if layer and layer.pose_method != NO_POSES:
            keys.append("extrinsic")
        if "intrinsics" in self.recipe:
            keys.append("intrinsic")
        return keys

    def all_shards(self) -> list[Shard]:
        """Return the shards of samples, and then those of every layer."""
        shards = list(self.shards)
        for layer in self.layers.values():
            shards += layer.shards
        return shards

    def objects(self) -> dict[str, Blob]:
        """Return every file under objects/ that this version needs, by its path in the store."""
        tables = [self.index, self.episodes, *self.tracks.values()]
        for layer in self.layers.values():
            tables.append(layer.index)
            if layer.text:
                tables += [layer.text.tokens, layer.text.starts]
        blobs = {}
        for table in tables:
            blobs[object_path(table.data, "npy")] = table.data
            blobs[object_path(table.checksums, "npy")] = table.checksums
        blobs[object_path(self.instructions, "json")] = self.instructions
        return blobs


def object_path(blob: Blob, extension: str) -> str:
    """Return the path of a table or a JSON file, relative to the store's root."""
    return f"objects/{blob.sha256}.{extension}"


def canonical_json(value: object) -> bytes:
    """Return ASCII JSON with sorted keys and no spaces, so that equal values have equal hashes."""
    return json.dumps(msgspec.to_builtins(value), sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


@dataclass(frozen=True)
class _FormatOnly:
    """The one key that is parsed first, since a manifest of a newer format may not parse as a `Manifest`."""

    format: Annotated[int, msgspec.Meta(ge=1)]


def parse_manifest(data: bytes, where: str) -> Manifest:
    """Parse and validate a manifest's bytes. `where` names the file in messages.

    Raises:
        StoreError: It has a newer format than this release reads.
        DamagedError: It is not a valid manifest.
    """
    try:
        format_number = msgspec.json.decode(data, type=_FormatOnly).format
        if format_number > FORMAT:
            raise StoreError(
                f"{where} has format {format_number}, and this roboshard reads up to {FORMAT}. Upgrade roboshard."
            )
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError) as error:
        raise DamagedError(f"{where} is not a valid manifest: {error}.") from None
