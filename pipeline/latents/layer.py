"""A layer, as the driver makes it: its settings, its shards, and its entry in the manifest."""

import contextlib
import hashlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import msgspec
import numpy as np

from roboshard.cli.progress import format_bytes
from roboshard.errors import ConfigError, StorageError
from roboshard.format import npy
from roboshard.format.index import MAX_SHARD_BYTES, index_dtype
from roboshard.format.layers import latent_count
from roboshard.format.manifest import Camera, Layer, TextEmbeddings, canonical_json
from roboshard.format.npy import Array
from roboshard.pipeline.context import Context
from roboshard.pipeline.executors import local_gpus, open_encoders
from roboshard.pipeline.latents import models
from roboshard.pipeline.latents.weights import TEXT_FILES, VAE_FILES, Weights
from roboshard.pipeline.latents.writer import LayerTask, write_layer_shard
from roboshard.pipeline.plan.packing import Piece
from roboshard.pipeline.plan.planner import Plan, PlannedShard, numbers_bytes, pack_shards
from roboshard.pipeline.plan.shard_format import ShardFormat
from roboshard.pipeline.presets.poses import POSES
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.scan import Kept
from roboshard.pipeline.schema import Schema
from roboshard.pipeline.sources.stored import StoredSource
from roboshard.pipeline.spool import Parked, Spool
from roboshard.pipeline.write.sharding import Made, Sharder, Written, index_rows
from roboshard.pipeline.write.writer import ShardTask
from roboshard.store.objects import write_table
from roboshard.store.receipts import Receipt
from roboshard.store.storage import Storage
from roboshard.store.version import Version
from roboshard.transforms.geometry import Size

EPISODE_SIZE = (480, 832)
_TEXTS_IN_A_TASK = 256

_log = logging.getLogger("roboshard")


def _episode_size(contexts: Sequence[Context]) -> Size:
    """Wan's own, unless a version's pictures would have to be scaled up to it."""
    sizes = [EPISODE_SIZE]
    for context in contexts:
        if isinstance(context.source, StoredSource):
            encoded = context.schema.latent_cameras.values()
            stored = [(c.height, c.width) for c in context.source.version.manifest.cameras if c.key in encoded]
            sizes += [size for size in stored if size[0] < EPISODE_SIZE[0] or size[1] < EPISODE_SIZE[1]]
    return min(sizes[1:] or sizes, key=math.prod)


@dataclass(frozen=True)
class LayerBuilder:
    recipe: Recipe
    schema: Schema
    vae: Weights
    text_encoder: Weights | None
    channels: int
    shrink: int
    size: Size | Literal["native"]  # of the frames that are encoded
    joins: Layer | None  # that of the version which is appended to

    @classmethod
    def open(cls, contexts: Sequence[Context], base: Version | None) -> "LayerBuilder":
        """Find the weights and the GPUs before any other work is done. `base` is the version that is appended to."""
        recipe, schema = contexts[0].recipe, contexts[0].schema
        assert recipe.vae
        if recipe.gpus and not (recipe.ray or recipe.dry_run):
            local_gpus(recipe.gpus)
        vae = Weights.find("--vae", recipe.vae, VAE_FILES)
        text_encoder = Weights.find("--text-encoder", recipe.text_encoder, TEXT_FILES) if recipe.text_encoder else None
        if text_encoder:
            text_encoder.tokenizer()
        joined = base.manifest.layers.get(str(recipe.latents)) if base else None
        if joined and (joined.vae, joined.text and joined.text.weights) != (
            vae.blob,
            text_encoder and text_encoder.blob,
        ):
            raise ConfigError(f"The latents of {base} were made with another --vae or --text-encoder. Give the same.")
        if joined and recipe.latent_dtype not in (None, joined.dtype):
            raise ConfigError(f"The latents of {base} were made in {joined.dtype}. Leave out --latent-dtype.")
        size = recipe.latent_size or (_episode_size(contexts) if recipe.latents == "episode" else recipe.image_size)
        return cls(recipe, schema, vae, text_encoder, *models.latent_geometry(vae), size, joined)

    @property
    def _stride(self) -> int | None:
        return self.recipe.latent_stride or 1 if self.recipe.latents == "clip" else None

    def _steps(self, episode: Kept) -> int:
        return min(episode.length, self.recipe.max_frames or episode.length)

    def plan(self, frames: Plan) -> Plan:
        """The layer's shards. Their pieces count records: clips, or one for a whole episode."""
        size = self.size
        if size == "native":
            raise ConfigError("With --image-size native, clips need a --latent-size.")
        self._check_size(size)
        if frames.format.chunk % self._frame_step:
            found = f"--latent-frame-step {self._frame_step} does not divide the chunk of {frames.format.chunk}"
            raise ConfigError(f"{found}, so a clip would not end where its actions do.")
        cameras = tuple(Camera(name, key, *size) for name, key in self.schema.latent_cameras.items())
        format = replace(frames.format, cameras=cameras, native=False, codec="raw", depth=(), depth_units=())
        shards = pack_shards(frames.episodes, frames.splits, partial(self._records, format), self.recipe.shard_mb)
        return replace(frames, format=format, shards=shards, views=self.schema.places(self.schema.latent_cameras))

    def _check_size(self, size: Size) -> None:
        """Wan's transformer takes latents two by two. A layer that is joined has the size that it has."""
        unit = self.shrink if self.joins else 2 * self.shrink
        if size[0] % unit or size[1] % unit:
            near = "x".join(str(max(unit, round(side / unit) * unit)) for side in size)
            found = (
                f"With this VAE, Wan's transformer needs sides that are multiples of {unit}, not {size[0]}x{size[1]}"
            )
            raise ConfigError(f"{found}. Pass --latent-size, such as {near}.")

    @property
    def _frame_step(self) -> int:
        return self.recipe.latent_frame_step or 1

    def _frames(self, chunk: int, episode: Kept) -> int:
        """In each of an episode's records."""
        return chunk // self._frame_step + 1 if self._stride else self._steps(episode)

    def _records(self, format: ShardFormat, episode: Kept) -> tuple[int, int]:
        """An episode's number of records, and a little more than the bytes of each."""
        camera, steps = format.cameras[0], self._frames(format.chunk, episode)
        latents = (
            2 * self.channels * latent_count(steps) * (camera.height // self.shrink) * (camera.width // self.shrink)
        )
        others = 0 if self._stride else steps * 8 * (format.state.width + format.action.width + 8) + 8192
        size = len(format.cameras) * (latents + 1024) + 1024 + others + numbers_bytes(format, episode)
        if size > MAX_SHARD_BYTES:
            raise ConfigError(f"The latents of episode {episode.source.number} would pass 4 GiB. Pass --max-frames.")
        return -(-episode.length // (self._stride or episode.length)), size

    def bytes(self, plan: Plan, shards: list[PlannedShard]) -> int:
        return sum(len(p) * self._records(plan.format, plan.episodes[p.episode])[1] for s in shards for p in s.pieces)

    def seconds(self, plan: Plan) -> float:
        """That one encoder on this machine would take, from a trial on one short video."""
        camera = plan.format.cameras[0]
        vae = models.Vae(self.vae, self._dtype(on_cluster_gpus=False), self.recipe.latent_tiling)
        video = np.zeros((1, 5, camera.height, camera.width, 3), np.uint8)
        try:
            vae.encode(video[:, :1])  # which loads it
            start = time.perf_counter()
            vae.encode(video)
            for_a_frame = (time.perf_counter() - start) / video.shape[1]
        finally:
            models.unload()
        frames = sum(
            len(piece) * (4 * latent_count(self._frames(plan.format.chunk, plan.episodes[piece.episode])) - 3)
            for shard in plan.shards
            for piece in shard.pieces
        )
        return for_a_frame * frames * len(plan.format.cameras)

    def write(self, sharder: Sharder, frames: Written) -> Written:
        """Encode the episodes whose frames were written, and add the layer to them."""
        plan, made, layer = self._encode(sharder, frames.plan)
        if plan.faults != frames.plan.faults:  # in a camera that only the layer uses
            frames = sharder.write_frames(sharder.without(frames.plan, plan.faults))
        return replace(frames, latents=made, layers={str(self.recipe.latents): layer})

    def _dtype(self, on_cluster_gpus: bool) -> str:
        """A cluster's machines may differ, and more may join, so none of them is asked."""
        if self.joins:
            return self.joins.dtype
        if self.recipe.latent_dtype:
            return self.recipe.latent_dtype
        if self.recipe.ray:
            return "bfloat16" if on_cluster_gpus else "float32"
        return models.fastest_dtype()

    def _encode(self, sharder: Sharder, frames: Plan) -> tuple[Plan, list[Made], Callable[[Storage], Layer]]:
        """The plan that comes back lacks any episode that could not be decoded."""
        with open_encoders(sharder.executor, self.recipe.gpus) as encoders, contextlib.ExitStack() as stack:
            stack.callback(models.unload)
            dtype = self._dtype(encoders.has_gpus)
            sharder = replace(sharder, executor=encoders)
            plan, made = self._write_shards(sharder, self.plan(frames), dtype)
            embeddings = self._embed(sharder, self.text_encoder, plan, dtype) if self.text_encoder else []
            return plan, made, partial(self._describe, sharder.spool, plan, made, dtype, embeddings)

    def _write_shards(self, sharder: Sharder, plan: Plan, dtype: str) -> tuple[Plan, list[Made]]:
        vae, stride = models.Vae(self.vae, dtype, self.recipe.latent_tiling), self._stride

        def task(plan: Plan, shard: PlannedShard, _: int) -> ShardTask:
            stretches = []
            for piece in shard.pieces:
                episode = plan.episodes[piece.episode]
                steps = (piece.start * stride, (piece.stop - 1) * stride + 1) if stride else (0, self._steps(episode))
                part = sharder.stretch(plan, Piece(piece.episode, *steps), ahead=plan.format.chunk)
                if POSES in episode.tracks:
                    part = replace(part, poses=sharder.spool.fetch(episode.tracks[POSES], *steps))
                stretches.append(part)
            source, format = plan.reading(shard.pieces[0].episode)
            common = (source, sharder.storage, format, shard.split, stretches, 1)
            return LayerTask(*common, vae, stride, self.schema.pose_method, self.recipe.intrinsics, self._frame_step)

        def check_room(todo: list[PlannedShard]) -> None:
            needed, storage = self.bytes(plan, todo), sharder.storage
            if needed > storage.free_bytes():
                raise StorageError(
                    f"The layer needs {format_bytes(needed)}, which the disk of {storage.location} lacks."
                )

        plan, made = sharder.run(plan, check_room, task, write_layer_shard)
        busy, total = np.sum([entry.seconds for entry in made], axis=0)
        if total:
            _log.info("The encoder ran for %.1f s of its workers' %.1f s.", busy, total)
        return plan, made

    def _describe(
        self, spool: Spool, plan: Plan, made: list[Made], dtype: str, embeddings: list[Parked], storage: Storage
    ) -> Layer:
        """Write the layer's tables."""
        samples = sum(entry.shard.samples for entry in made)
        fields = len(plan.format.cameras) + 1
        return Layer(
            cameras=plan.format.cameras,
            channels=self.channels,
            shrink=self.shrink,
            stride=self._stride,
            max_frames=self.recipe.max_frames,
            pose_method=self.schema.pose_method or None,
            vae=self.vae.blob,
            dtype=dtype,
            tiling=(models.TILE, models.TILE_STRIDE) if self.recipe.latent_tiling else None,
            shards=tuple(entry.shard for entry in made),
            index=write_table(storage, index_dtype(fields), (samples,), index_rows(plan, made, spool, fields)),
            text=self._write_embeddings(spool, embeddings, storage) if embeddings else None,
            frame_step=self._frame_step,
        )

    def _embed(self, sharder: Sharder, weights: Weights, plan: Plan, dtype: str) -> list[Parked]:
        texts = [self.recipe.prompt] if self.recipe.prompt else plan.instructions()
        groups = [texts[start : start + _TEXTS_IN_A_TASK] for start in range(0, len(texts), _TEXTS_IN_A_TASK)]
        keys = [hashlib.sha256(canonical_json(["text", 1, weights.blob, dtype, group])).hexdigest() for group in groups]
        storage, spool = sharder.storage, sharder.spool

        def park(receipt: Receipt) -> list[Parked]:
            return [spool.park(npy.view(data)) for data in msgspec.msgpack.decode(receipt.rows)]

        done = {place: park(receipt) for place, key in enumerate(keys) if (receipt := Receipt.load(storage, key))}
        todo = [place for place in range(len(groups)) if place not in done]
        tasks = (models.TextTask(weights, dtype, groups[place]) for place in todo)
        for number, embeddings in sharder.executor.run(models.embed, tasks):
            receipt = Receipt(None, msgspec.msgpack.encode(list(map(npy.dumps, embeddings))), {})
            receipt.save(storage, keys[todo[number]])
            done[todo[number]] = park(receipt)
        return [entry for place in sorted(done) for entry in done[place]]

    def _write_embeddings(self, spool: Spool, parked: list[Parked], storage: Storage) -> TextEmbeddings:
        assert self.text_encoder
        starts: Array = np.cumsum([0, *(entry.shape[0] for entry in parked)])
        tokens = write_table(storage, np.dtype("<f2"), (int(starts[-1]), parked[0].shape[1]), map(spool.fetch, parked))
        offsets = write_table(storage, np.dtype("<i8"), starts.shape, [starts])
        return TextEmbeddings(self.text_encoder.blob, self.recipe.prompt, tokens, offsets)
