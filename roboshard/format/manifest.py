"""The manifest: all that a version is. Its bytes are canonical, and their SHA-256 is the version's id."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from roboshard.errors import DamagedError, StoreError
from roboshard.format.codecs import JpegSettings
from roboshard.format.fields import Field, list_fields
from roboshard.transforms.geometry import MAX_SIDE
from roboshard.transforms.normalization import Statistics

FORMAT = 2  # a version has format 1 unless it has depth, or clips that skip frames
MAX_BYTES = 256 << 20
MAX_WIDTH = 4096  # dimensions of a state, action or extra column
MAX_CHUNK = 1024

Sha256 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]  # it becomes part of a path
Count = Annotated[int, msgspec.Meta(ge=0)]
Side = Annotated[int, msgspec.Meta(ge=1, le=MAX_SIDE)]
Split = Literal["train", "val"]
Codec = Literal["raw", "zstd", "jpeg"]
Resize = Literal["stretch", "pad", "crop"]

SPLITS: tuple[Split, ...] = ("train", "val")
NO_POSES = "unavailable"  # a layer's pose_method


@dataclass(frozen=True)
class Blob:
    sha256: Sha256
    size: Count


@dataclass(frozen=True)
class Table:
    """An .npy array, and the checksums of its blocks, which let a reader check only the rows that it uses."""

    data: Blob
    checksums: Blob


@dataclass(frozen=True)
class Shard:
    sha256: Sha256
    size: Count
    samples: Count
    split: Split

    @property
    def path(self) -> str:
        return f"shards/{self.sha256}.tar"


@dataclass(frozen=True)
class Camera:
    name: Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9_]+\Z")]
    key: str  # what the source calls it
    height: Side
    width: Side


@dataclass(frozen=True)
class Exclusion:
    """A bad episode that was skipped. The reason is a fixed phrase: libraries' own words would move the id."""

    episode: int
    reason: str


@dataclass(frozen=True)
class TextEmbeddings:
    weights: Blob
    prompt: str | None  # if set, the one text that stands for every instruction
    tokens: Table  # float16 (tokens of all texts, D)
    starts: Table  # (texts + 1,)


@dataclass(frozen=True)
class Layer:
    """Latents in shards of their own. Its index has one more range than it has cameras, before the numbers."""

    cameras: tuple[Camera, ...]  # with the size of the frames that were encoded
    channels: Side
    shrink: Side  # pixels to a latent, along each side
    stride: Annotated[int, msgspec.Meta(ge=1)] | None  # steps from one clip to the next; None for whole episodes
    max_frames: int | None
    pose_method: str | None
    vae: Blob  # the weights
    dtype: str  # that they ran in
    tiling: tuple[tuple[int, int], tuple[int, int]] | None  # size and stride, in latents
    shards: tuple[Shard, ...]
    index: Table
    text: TextEmbeddings | None
    frame_step: Annotated[int, msgspec.Meta(ge=1)] = 1  # steps from one frame of a clip to the next

    def latent_shape(self, times: int) -> tuple[int, int, int, int]:
        """(C, T, h, w) of one camera. They all have the same size."""
        return self.channels, times, self.cameras[0].height // self.shrink, self.cameras[0].width // self.shrink


@dataclass(frozen=True)
class Manifest:
    format: int
    source_format: str
    fps: float | None
    recipe: dict[str, Any]  # how it was built; the shards and tables can be read without it
    cameras: tuple[Camera, ...]
    codec: Codec
    resize: Resize
    chunk: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHUNK)]
    state: Statistics
    action: Statistics
    forced_splits: dict[str, Split]  # episode uids that the hash alone would have put in the other split
    exclusions: tuple[Exclusion, ...]
    shards: tuple[Shard, ...]
    index: Table
    episodes: Table
    tracks: dict[str, Table]
    instructions: Blob
    layers: dict[str, Layer]  # "clip" or "episode"
    depth: tuple[Camera, ...] = ()

    def to_bytes(self) -> bytes:
        """What format 2 added is left out where it is not used, so that those ids are format 1's."""
        record = msgspec.to_builtins(self)
        if not self.depth:
            record.pop("depth", None)
        for layer in record["layers"].values():
            if layer.get("frame_step") == 1:
                del layer["frame_step"]
        return canonical_json(record)

    @property
    def is_derived(self) -> bool:
        """Whether it was built from another version's shards."""
        return self.source_format.endswith(" shards")

    @property
    def fields(self) -> tuple[Field, ...]:
        return list_fields(self.cameras, self.depth, self.codec)

    @property
    def jpeg(self) -> JpegSettings:
        return JpegSettings.of(self.recipe)

    def shape(self) -> dict[str, Any]:
        """The build settings that give samples like these."""
        sizes = {f"{camera.height}x{camera.width}" for camera in self.cameras + self.depth}
        names = ",".join(camera.name for camera in self.cameras)
        pictures = {"cameras": names or "none", "image_size": sizes.pop() if len(sizes) == 1 else "native"}
        return pictures | {
            **({"depth": [camera.name for camera in self.depth]} if self.depth else {}),
            "resize": self.resize,
            "codec": self.codec,
            **self.jpeg.changed(),
            "chunk": self.chunk,
            "normalize": self.action.method,
        }

    def recipes(self) -> list[dict[str, Any]]:
        """That of its first build, and that of each append."""
        return [self.recipe, *(append["recipe"] for append in self.recipe.get("appended", ()))]

    def calibration(self) -> list[str]:
        """Which of these an episode layer has. The first release filled in both where nothing was known."""
        layer = self.layers.get("episode")
        known = {"extrinsic": layer and layer.pose_method != NO_POSES, "intrinsic": "intrinsics" in self.recipe}
        return [name for name, is_known in known.items() if is_known]

    def all_shards(self) -> list[Shard]:
        return [*self.shards, *(shard for layer in self.layers.values() for shard in layer.shards)]

    def objects(self) -> dict[str, Blob]:
        """Every file under objects/ that this version needs, by path."""
        tables = [self.index, self.episodes, *self.tracks.values()]
        for layer in self.layers.values():
            tables += [layer.index, layer.text.tokens, layer.text.starts] if layer.text else [layer.index]
        arrays = {object_path(blob, "npy"): blob for table in tables for blob in (table.data, table.checksums)}
        return arrays | {object_path(self.instructions, "json"): self.instructions}


def object_path(blob: Blob, extension: str) -> str:
    return f"objects/{blob.sha256}.{extension}"


def canonical_json(value: object) -> bytes:
    return json.dumps(msgspec.to_builtins(value), sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


@dataclass(frozen=True)
class _Numbered:
    format: Annotated[int, msgspec.Meta(ge=1)]


def parse_manifest(data: bytes, where: str) -> Manifest:
    try:
        number = msgspec.json.decode(data, type=_Numbered).format
        if number > FORMAT:
            raise StoreError(
                f"{where} has format {number}, and this roboshard reads up to {FORMAT}. Upgrade roboshard."
            )
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError) as error:
        raise DamagedError(f"{where} is not a valid manifest: {error}.") from None
