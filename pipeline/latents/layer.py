"""The driver's part in building a latent layer: checking its settings, planning its shards and handing out its tasks.

A layer is a second set of shards, beside the frames, that holds Wan VAE latents. Its unit is a record. In a "clip"
layer a record is a short video that begins at one step and spans that step's action chunk. In an "episode" layer a
record is a whole episode. The workers' part is in `writer.py`.
"""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from roboshard.cli.progress import format_bytes
from roboshard.errors import ConfigError, StorageError
from roboshard.format.index import MAX_SHARD_BYTES, index_dtype
from roboshard.format.layers import latent_count
from roboshard.format.manifest import Camera, Layer
from roboshard.pipeline.context import Context
from roboshard.pipeline.executors import local_gpus, open_encoders
from roboshard.pipeline.latents import models
from roboshard.pipeline.latents.embeddings import embed_texts, write_embeddings
from roboshard.pipeline.latents.weights import TEXT_ENCODER_FILES, VAE_FILES, Weights
from roboshard.pipeline.latents.writer import LayerTask, padded_frame_count, write_layer_shard
from roboshard.pipeline.plan.packing import Piece
from roboshard.pipeline.plan.planner import BuildPlan, PlannedShard, numbers_bytes, pack_shards
from roboshard.pipeline.plan.shard_format import ShardFormat
from roboshard.pipeline.presets.poses import POSES
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.scan import Kept
from roboshard.pipeline.schema import Schema
from roboshard.pipeline.sources.stored import StoredSource
from roboshard.pipeline.spool import Parked, Spool
from roboshard.pipeline.write.sharding import Made, Sharder, Written, index_rows
from roboshard.store.objects import write_table
from roboshard.store.storage import Storage
from roboshard.store.version import Version
from roboshard.transforms.geometry import Size

_WAN_FRAME_SIZE = (480, 832)  # the (height, width) that Wan was trained at
_TRANSFORMER_PATCH = 2  # Wan's transformer takes the latents in patches of 2 x 2
_TRIAL_FRAMES = 5

# For estimating a record's size.
_FLOAT16_BYTES = 2
_FLOAT32_BYTES = 4
_POSE_VALUES = 16
_MEMBER_OVERHEAD_BYTES = 1024  # for the headers and the padding of one file in a tar
_EPISODE_OVERHEAD_BYTES = 8192  # the same for all the extra files in an episode's record

_log = logging.getLogger("roboshard")


class _EpisodeRecords(NamedTuple):
    """How many records an episode has in the layer, and a slight overestimate of the bytes in each."""

    number_of_records: int
    bytes_per_record: int


@dataclass(frozen=True)
class LayerBuilder:
    """Plans, estimates and writes one build's latent layer. Make it with `open`.

    Attributes:
        recipe: The build's settings.
        schema: The cameras and columns that the build takes from its source.
        vae: The VAE's checkpoint.
        text_encoder: The text encoder's checkpoint, if instructions are embedded.
        channels: The number of latent channels.
        downscale: How many pixels one latent spans along each side.
        size: The (height, width) that frames are resized to before they are encoded.
        base_layer: If the build appends to a version with latents, that version's layer, which this one must match.
    """

    recipe: Recipe
    schema: Schema
    vae: Weights
    text_encoder: Weights | None
    channels: int
    downscale: int
    size: Size | Literal["native"]
    base_layer: Layer | None

    @classmethod
    def open(cls, contexts: Sequence[Context], base: Version | None) -> "LayerBuilder":
        """Find the checkpoints and the GPUs. A build calls this first, so that a mistake there fails early.

        Args:
            contexts: The build's state for each of its sources.
            base: The version that is appended to, if any.

        Raises:
            ConfigError: A checkpoint, the tokenizer or a GPU is missing, or the settings differ from those of `base`.
        """
        recipe = contexts[0].recipe
        assert recipe.vae
        if recipe.gpus and not (recipe.ray or recipe.dry_run):
            local_gpus(recipe.gpus)  # raises if this machine has fewer
        vae = Weights.find("--vae", recipe.vae, VAE_FILES)
        text_encoder = None
        if recipe.text_encoder:
            text_encoder = Weights.find("--text-encoder", recipe.text_encoder, TEXT_ENCODER_FILES)
            text_encoder.tokenizer()  # raises if there is none

        base_layer = base.manifest.layers.get(str(recipe.latents)) if base else None
        if base_layer:
            if not _has_same_checkpoints(base_layer, vae, text_encoder):
                raise ConfigError(
                    f"The latents of {base} were made with another --vae or --text-encoder. Give the same."
                )
            if recipe.latent_dtype not in (None, base_layer.dtype):
                raise ConfigError(f"The latents of {base} were made in {base_layer.dtype}. Leave out --latent-dtype.")

        size = recipe.latent_size or _default_size(contexts)
        channels, downscale = models.latent_geometry(vae)
        return cls(recipe, contexts[0].schema, vae, text_encoder, channels, downscale, size, base_layer)

    @property
    def _stride(self) -> int | None:
        """The steps from one clip to the next, or None for a layer of whole episodes."""
        if self.recipe.latents != "clip":
            return None
        return self.recipe.latent_stride or 1

    @property
    def _frame_step(self) -> int:
        """The steps from one frame of a clip to the next."""
        return self.recipe.latent_frame_step or 1

    # Planning and estimating.

    def plan(self, frames: BuildPlan) -> BuildPlan:
        """Turn the plan of the frame shards into the plan of the layer's shards.

        In the result, the start and the stop of a shard's pieces count records, and not steps.

        Raises:
            ConfigError: The frame size or the frame step does not fit the model, or a record would be too large.
        """
        size = self.size
        if size == "native":
            raise ConfigError("With --image-size native, clips need a --latent-size.")
        self._check_size(size)
        if frames.format.chunk % self._frame_step:
            raise ConfigError(
                f"--latent-frame-step {self._frame_step} does not divide the chunk of {frames.format.chunk}, "
                "so a clip would not end where its actions do."
            )
        cameras = tuple(Camera(name, key, *size) for name, key in self.schema.latent_cameras.items())
        format = replace(frames.format, cameras=cameras, native=False, codec="raw", depth=(), depth_units=())
        shards = pack_shards(frames.episodes, frames.splits, partial(self._records, format), self.recipe.shard_mb)
        camera_indices = self.schema.camera_indices(self.schema.latent_cameras)
        return replace(frames, format=format, shards=shards, camera_indices=camera_indices)

    def _check_size(self, size: Size) -> None:
        # An append must keep the existing layer's size, so there it is enough that the VAE can take it.
        multiple = self.downscale if self.base_layer else _TRANSFORMER_PATCH * self.downscale
        height, width = size
        if height % multiple or width % multiple:
            nearest = [max(multiple, round(side / multiple) * multiple) for side in size]
            raise ConfigError(
                f"With this VAE, Wan's transformer needs sides that are multiples of {multiple}, not {height}x{width}. "
                f"Pass --latent-size, such as {nearest[0]}x{nearest[1]}."
            )

    def _capped_length(self, episode: Kept) -> int:
        """Return how many of an episode's steps go into an episode layer, given `--max-frames`."""
        return min(episode.length, self.recipe.max_frames or episode.length)

    def _frames_per_record(self, chunk: int, episode: Kept) -> int:
        if self._stride:
            return chunk // self._frame_step + 1
        return self._capped_length(episode)

    def _records(self, format: ShardFormat, episode: Kept) -> _EpisodeRecords:
        camera = format.cameras[0]  # all have the same size
        frames = self._frames_per_record(format.chunk, episode)
        positions = (camera.height // self.downscale) * (camera.width // self.downscale)
        latent_bytes = _FLOAT16_BYTES * self.channels * latent_count(frames) * positions

        size = len(format.cameras) * (latent_bytes + _MEMBER_OVERHEAD_BYTES)
        size += _MEMBER_OVERHEAD_BYTES  # for latent_is_pad.npy
        size += numbers_bytes(format, episode)
        if not self._stride:
            # An episode's record has every step's pose, and its state and action both raw and normalized.
            values_per_step = 2 * (format.state.width + format.action.width) + _POSE_VALUES
            size += frames * values_per_step * _FLOAT32_BYTES + _EPISODE_OVERHEAD_BYTES
        if size > MAX_SHARD_BYTES:
            raise ConfigError(f"The latents of episode {episode.source.number} would pass 4 GiB. Pass --max-frames.")

        count = math.ceil(episode.length / self._stride) if self._stride else 1
        return _EpisodeRecords(count, size)

    def bytes(self, plan: BuildPlan, shards: list[PlannedShard]) -> int:
        """Estimate the total size of these shards of the layer's plan."""
        total = 0
        for shard in shards:
            for piece in shard.pieces:
                total += len(piece) * self._records(plan.format, plan.episodes[piece.episode]).bytes_per_record
        return total

    def seconds(self, plan: BuildPlan) -> float:
        """Estimate how long one encoder on this machine would take for the layer's plan, by timing one short video."""
        seconds_per_frame = self._time_one_frame(plan.format.cameras[0])
        frames = 0
        for shard in plan.shards:
            for piece in shard.pieces:
                real_frames = self._frames_per_record(plan.format.chunk, plan.episodes[piece.episode])
                frames += len(piece) * padded_frame_count(real_frames)
        return seconds_per_frame * frames * len(plan.format.cameras)

    def _time_one_frame(self, camera: Camera) -> float:
        vae = models.Vae(self.vae, self._dtype(on_cluster_gpus=False), self.recipe.latent_tiling)
        video = np.zeros((1, _TRIAL_FRAMES, camera.height, camera.width, 3), np.uint8)
        try:
            vae.encode(video[:, :1])  # to load the model before the clock starts
            start = time.perf_counter()
            vae.encode(video)
            return (time.perf_counter() - start) / _TRIAL_FRAMES
        finally:
            models.unload()

    # Writing.

    def write(self, sharder: Sharder, frames: Written) -> Written:
        """Encode the episodes whose frame shards have been written, and embed their instructions.

        Args:
            sharder: It wrote the frame shards, and runs the layer's tasks too, on the encoders.
            frames: Its result for the frame shards.

        Returns:
            `frames`, with the layer's shards, and with a function that writes the layer's tables when it is time to
            publish. It lacks any episode that turned out to be undecodable.
        """
        with open_encoders(sharder.executor, self.recipe.gpus) as encoders:
            try:
                dtype = self._dtype(encoders.has_cluster_gpus)
                plan, shards = self._write_shards(replace(sharder, executor=encoders), self.plan(frames.plan), dtype)
                embeddings: list[Parked] = []
                if self.text_encoder:
                    texts = [self.recipe.prompt] if self.recipe.prompt else plan.instructions()
                    embeddings = embed_texts(texts, self.text_encoder, dtype, encoders, sharder.storage, sharder.spool)
            finally:
                models.unload()

        # An episode that failed in a camera which only the layer uses must be taken out of the frame shards too.
        if plan.faults != frames.plan.faults:
            frames = sharder.write_frames(sharder.without(frames.plan, plan.faults))
        write_tables = partial(self._write_tables, sharder.spool, plan, shards, dtype, embeddings)
        return replace(frames, latents=shards, layers={str(self.recipe.latents): write_tables})

    def _dtype(self, on_cluster_gpus: bool) -> str:
        """Choose the one dtype that all encoders run in."""
        if self.base_layer:
            return self.base_layer.dtype
        if self.recipe.latent_dtype:
            return self.recipe.latent_dtype
        if self.recipe.ray:  # a cluster's machines may differ, and more may join, so their hardware is not probed
            return "bfloat16" if on_cluster_gpus else "float32"
        return models.fastest_dtype()

    def _write_shards(self, sharder: Sharder, plan: BuildPlan, dtype: str) -> tuple[BuildPlan, list[Made]]:
        """Write the layer's shards. Return the plan without any undecodable episodes, and the finished shards."""
        vae = models.Vae(self.vae, dtype, self.recipe.latent_tiling)
        storage = sharder.storage

        def check_disk_space(todo: list[PlannedShard]) -> None:
            needed = self.bytes(plan, todo)
            if needed > storage.free_bytes():
                raise StorageError(
                    f"The layer needs {format_bytes(needed)}, which the disk of {storage.location} lacks."
                )

        make_task = partial(self._make_task, sharder, vae)
        final_plan, shards = sharder.run(plan, check_disk_space, make_task, write_layer_shard)
        encoder_seconds, total_seconds = np.sum([shard.seconds for shard in shards], axis=0)
        if total_seconds:  # it is 0 if every shard was reused
            _log.info("The encoder ran for %.1f s of its workers' %.1f s.", encoder_seconds, total_seconds)
        return final_plan, shards

    def _make_task(
        self, sharder: Sharder, vae: models.Vae, plan: BuildPlan, shard: PlannedShard, _suggested_threads: int
    ) -> LayerTask:
        stretches = []
        for piece in shard.pieces:
            episode = plan.episodes[piece.episode]
            start, stop = self._step_range(piece, episode)
            stretch = sharder.stretch(plan, Piece(piece.episode, start, stop), ahead=plan.format.chunk)
            if POSES in episode.tracks:
                stretch = replace(stretch, poses=sharder.spool.fetch(episode.tracks[POSES], start, stop))
            stretches.append(stretch)
        source, format = plan.reading(shard.pieces[0].episode)
        decoder_threads = 1
        return LayerTask(
            source,
            sharder.storage,
            format,
            shard.split,
            stretches,
            decoder_threads,
            vae=vae,
            stride=self._stride,
            pose_method=self.schema.pose_method,
            intrinsics=self.recipe.intrinsics,
            frame_step=self._frame_step,
        )

    def _step_range(self, piece: Piece, episode: Kept) -> tuple[int, int]:
        """Convert a run of records to (start, stop) in steps. For clips, that covers the step where each one begins."""
        if not self._stride:
            return 0, self._capped_length(episode)
        last_clip = piece.stop - 1
        return piece.start * self._stride, last_clip * self._stride + 1

    def _write_tables(
        self, spool: Spool, plan: BuildPlan, shards: list[Made], dtype: str, embeddings: list[Parked], storage: Storage
    ) -> Layer:
        """Write the layer's index and text embeddings to `storage`, and return the layer's entry for the manifest."""
        records = sum(written.shard.samples for written in shards)
        fields = len(plan.format.cameras) + 1  # a record has a byte range for each camera, and one for its extra files
        index = write_table(storage, index_dtype(fields), (records,), index_rows(plan, shards, spool, fields))
        text = None
        if self.text_encoder and embeddings:
            text = write_embeddings(embeddings, self.text_encoder, self.recipe.prompt, storage, spool)
        return Layer(
            cameras=plan.format.cameras,
            channels=self.channels,
            shrink=self.downscale,
            stride=self._stride,
            max_frames=self.recipe.max_frames,
            pose_method=self.schema.pose_method or None,
            vae=self.vae.blob,
            dtype=dtype,
            tiling=(models.TILE_SIZE, models.TILE_STRIDE) if self.recipe.latent_tiling else None,
            shards=tuple(written.shard for written in shards),
            index=index,
            text=text,
            frame_step=self._frame_step,
        )


def _has_same_checkpoints(layer: Layer, vae: Weights, text_encoder: Weights | None) -> bool:
    layer_text_encoder = layer.text.weights if layer.text else None
    given_text_encoder = text_encoder.blob if text_encoder else None
    return layer.vae == vae.blob and layer_text_encoder == given_text_encoder


def _default_size(contexts: Sequence[Context]) -> Size | Literal["native"]:
    """Return the size to encode frames at, without `--latent-size`.

    Clips take the frames' own size. Episodes take Wan's, unless a source is a version whose stored frames would have
    to be scaled up to it. Then they take the smallest such size.
    """
    recipe = contexts[0].recipe
    if recipe.latents != "episode":
        return recipe.image_size

    wan_height, wan_width = _WAN_FRAME_SIZE
    smaller_sizes = []
    for context in contexts:
        if not isinstance(context.source, StoredSource):
            continue
        for camera in context.source.version.manifest.cameras:
            is_encoded = camera.key in context.schema.latent_cameras.values()
            if is_encoded and (camera.height < wan_height or camera.width < wan_width):
                smaller_sizes.append((camera.height, camera.width))
    return min(smaller_sizes, key=math.prod, default=_WAN_FRAME_SIZE)
