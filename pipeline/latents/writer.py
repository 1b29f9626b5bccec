"""A worker's part in building a latent layer: decoding videos, encoding them with the VAE and writing one shard.

The shard is a tar file of records. A record has the latents of every camera for one clip or one whole episode, a mask
of the latents that are only padding, and the same small files of numbers as its first step has in the frame shards. A
background thread decodes the next batch while the VAE encodes the current one.
"""

import contextlib
import hashlib
import json
import math
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby, islice

import numpy as np

from roboshard.errors import ConfigError
from roboshard.format import npy, tar
from roboshard.format.index import index_dtype
from roboshard.format.layers import frame_count, latent_count, latent_is_pad
from roboshard.format.manifest import canonical_json
from roboshard.format.npy import Array
from roboshard.format.sample import sample_key
from roboshard.pipeline.faults import Faults
from roboshard.pipeline.latents.models import Vae, device
from roboshard.pipeline.sources import BadEpisode
from roboshard.pipeline.write.writer import SampleWriter, ShardTask, Stretch, finish_shard, resized, small_members
from roboshard.store.receipts import Receipt
from roboshard.transforms.geometry import Pixels

# This sets the batch size, by device. It limits the pixels in one frame, summed over all the videos of a batch.
_BATCH_PIXELS = {"cuda": 16 * 224 * 224, "cpu": 128 * 128}

_StepImages = list[Pixels | None]  # each camera's (H, W, 3) image at one step, or None where its video is missing


@dataclass(frozen=True)
class LayerTask(ShardTask):
    """All that a worker needs to write one shard of a layer.

    The inherited `format` has the layer's cameras, at the size to encode. Each of the inherited `stretches` is a run
    of one episode's steps: from the step where its first clip begins to that where its last does, or the whole episode.

    Attributes:
        vae: The encoder.
        stride: The steps from one clip to the next, or None for whole episodes.
        pose_method: How the end effector's poses were obtained, which an episode's record states.
        intrinsics: The camera's (fx, fy, cx, cy) for an episode's record, if the user gave them.
        frame_step: The steps from one frame of a clip to the next.
    """

    vae: Vae
    stride: int | None
    pose_method: str
    intrinsics: tuple[float, ...] | None
    frame_step: int

    @property
    def key(self) -> str:
        """A hash of everything that the shard's bytes depend on, by which a rerun finds the shard already written."""
        settings = canonical_json(
            [self.vae.weights.blob, self.vae.dtype, self.vae.tiled, self.stride, self.pose_method, self.intrinsics]
        )
        return hashlib.sha256(super().key.encode() + settings + str(self.frame_step).encode()).hexdigest()

    def record_starts(self, stretch: Stretch) -> range:
        """Return the step at which each of a stretch's records begins, counted from the stretch's first."""
        return range(0, len(stretch.state), self.stride) if self.stride else range(1)

    def steps_per_record(self, stretch: Stretch) -> int:
        """Return how many steps one record spans. A clip ends with the frame that follows its chunk's last action."""
        return self.format.chunk + 1 if self.stride else len(stretch.state)


@dataclass(frozen=True)
class _DecodedRecord:
    """One record's videos, ready for the VAE."""

    stretch: Stretch
    step: int  # where it begins, counted from the stretch's first step
    videos: Pixels  # uint8 (cameras, 1 + 4n, H, W, 3)
    real_frames: int  # the frames after these are padding
    has_video: list[bool]  # for each camera


def padded_frame_count(frames: int) -> int:
    """Round a number of frames up to 1 + 4n. The VAE would drop the frames of an incomplete group of four."""
    return frame_count(latent_count(frames))


def write_layer_shard(task: LayerTask) -> Receipt:
    """Encode a task's records, and publish them as one shard.

    Returns:
        The shard and its index rows. If any episode cannot be decoded, no shard is published, and the receipt names
        every such episode instead.

    Raises:
        ConfigError: The VAE gave NaN or infinity.
    """
    task.vae.load()
    task_started = time.perf_counter()
    encoder_seconds = 0.0
    record_count = sum(len(task.record_starts(stretch)) for stretch in task.stretches)
    fields = len(task.format.cameras) + 1  # a record has a byte range for each camera, and one for its extra files
    index_rows = np.zeros(record_count, index_dtype(fields))
    faults: Faults = {}
    with (
        task.storage.draft() as draft,
        contextlib.closing(task.source),
        contextlib.closing(_decode_batches(task, faults)) as batches,
        ThreadPoolExecutor(1) as decoder,
    ):

        def next_batch() -> list[_DecodedRecord]:
            return next(batches, [])

        writer = SampleWriter(draft, index_rows)
        prefetched = decoder.submit(next_batch)
        while batch := prefetched.result():
            prefetched = decoder.submit(next_batch)
            videos = np.concatenate([record.videos for record in batch])
            encoder_started = time.perf_counter()
            latents = task.vae.encode(videos)  # (records * cameras, C, T, h, w)
            encoder_seconds += time.perf_counter() - encoder_started
            if not np.isfinite(latents).all():
                raise ConfigError(f"The VAE gave numbers that are not finite for episode {batch[0].stretch.episode}.")
            for record, record_latents in zip(batch, np.split(latents, len(batch)), strict=True):
                _write_record(writer, task, record, record_latents)
        receipt = finish_shard(task, draft, index_rows, faults)
    return replace(receipt, seconds=(encoder_seconds, time.perf_counter() - task_started))


def _decode_batches(task: LayerTask, faults: Faults) -> Generator[list[_DecodedRecord], None, None]:
    """Yield the task's records in batches whose videos have one shape. Undecodable episodes are added to `faults`."""

    def records() -> Iterator[_DecodedRecord]:
        for stretch in task.stretches:
            try:
                for record in _decode_records(task, stretch):
                    # After a fault there will be no shard, and decoding goes on only to find the other bad episodes.
                    if not faults:
                        yield record
            except BadEpisode as error:
                faults[stretch.episode] = error

    pixels_per_step = sum(camera.height * camera.width for camera in task.format.cameras)
    batch_size = max(1, _BATCH_PIXELS[device()] // pixels_per_step)
    for _, same_shape in groupby(records(), key=lambda record: record.videos.shape):
        while batch := list(islice(same_shape, batch_size)):
            yield batch


def _decode_records(task: LayerTask, stretch: Stretch) -> Generator[_DecodedRecord, None, None]:
    """Yield a stretch's records. A sliding window lets each frame be decoded once, however many clips it is in."""
    starts = task.record_starts(stretch)
    steps_per_record = task.steps_per_record(stretch)
    frames_per_record = padded_frame_count(math.ceil(steps_per_record / task.frame_step))
    # The stretch's actions run on past its states, to the end of the last clip or of the episode, whichever is first.
    steps_to_decode = min(starts[-1] + steps_per_record, len(stretch.action))

    window: deque[_StepImages] = deque(maxlen=steps_per_record)
    steps_decoded = 0
    frames = resized(task.source, task.format, stretch.picture_refs, stretch.first_frame, steps_to_decode, 1)
    with contextlib.closing(frames):
        for start in starts:
            stop = min(start + steps_per_record, steps_to_decode)
            window.extend(islice(frames, stop - steps_decoded))
            steps_decoded = stop
            record_steps = list(window)[-(stop - start) :]  # near the episode's end, fewer than the window holds
            real_frames = record_steps[:: task.frame_step]
            videos = _stack_videos(task, real_frames, frames_per_record)
            has_video = [image is not None for image in real_frames[0]]
            yield _DecodedRecord(stretch, start, videos, len(real_frames), has_video)
        next(frames, None)  # run the decoder to its end, since it reports some errors only there


def _stack_videos(task: LayerTask, real_frames: list[_StepImages], length: int) -> Pixels:
    """Return uint8 (cameras, length, H, W, 3). The last real frame is repeated to fill it; a missing video is black."""
    cameras = task.format.cameras
    videos = np.zeros((len(cameras), length, cameras[0].height, cameras[0].width, 3), np.uint8)
    for frame in range(length):
        images = real_frames[min(frame, len(real_frames) - 1)]
        for video, image in zip(videos, images, strict=True):
            if image is not None:
                video[frame] = image
    return videos


def _write_record(writer: SampleWriter, task: LayerTask, record: _DecodedRecord, latents: Array) -> None:
    """Append one record to the shard. `latents` is float16 (cameras, C, T, h, w)."""
    stretch = record.stretch
    [(frame_number, packed_numbers)] = small_members(task.format, stretch, range(record.step, record.step + 1))
    key = sample_key(stretch.uid, frame_number)

    latent_files: list[tuple[str, bytes, bytes] | None] = []  # each is its name, its .npy header and its data
    for camera, latent, has_video in zip(task.format.cameras, latents, record.has_video, strict=True):
        if has_video:
            header = npy.header(latent.dtype, latent.shape)
            latent_files.append((f"{key}.latent.{camera.name}.npy", header, latent.tobytes()))
        else:
            latent_files.append(None)

    is_pad = latent_is_pad(np.array([record.real_frames]), latents.shape[2])[0]
    extra_files = {"latent_is_pad.npy": npy.dumps(is_pad)}
    if not task.stride:
        extra_files |= _episode_files(task, stretch)
    packed_extras = b"".join(tar.member(f"{key}.{name}", data) for name, data in extra_files.items())
    writer.add(frame_number, latent_files, [packed_extras, packed_numbers])


def _episode_files(task: LayerTask, stretch: Stretch) -> dict[str, bytes]:
    """Return the files that only a whole episode's record has, by name: its states, actions, poses and description."""
    length = len(stretch.state)
    actions = stretch.action[:length]
    arrays = {
        "states": task.format.state.normalize(stretch.state),
        "raw_states": stretch.state,
        "actions": task.format.action.normalize(actions),
        "raw_actions": actions,
    }
    description = {"length": length, "pose_method": task.pose_method}
    if stretch.poses is not None:
        arrays["extrinsic"] = stretch.poses.reshape(-1, 4, 4)
        description["pose_of"] = "end_effector"
    if task.intrinsics:
        fx, fy, cx, cy = task.intrinsics
        arrays["intrinsic"] = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float32)

    files = {f"{name}.npy": npy.dumps(array) for name, array in arrays.items()}
    files["episode.json"] = json.dumps(description).encode()
    return files
