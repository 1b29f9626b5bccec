"""One shard of a layer, as an encoding worker makes it. A thread decodes while the model encodes."""

import contextlib
import hashlib
import json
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
from roboshard.format.layers import latent_count, latent_is_pad
from roboshard.format.manifest import canonical_json
from roboshard.format.npy import Array
from roboshard.format.sample import sample_key
from roboshard.pipeline.faults import Faults
from roboshard.pipeline.latents.models import Vae, device
from roboshard.pipeline.sources import BadEpisode
from roboshard.pipeline.write.writer import SampleWriter, ShardTask, Stretch, finish_shard, resized, small_members
from roboshard.store.receipts import Receipt
from roboshard.transforms.geometry import Pixels

_BATCH_PIXELS = {"cuda": 16 * 224 * 224, "cpu": 128 * 128}  # in one frame of all the videos that are encoded at once


@dataclass(frozen=True)
class LayerTask(ShardTask):
    """Its format has the layer's cameras. A stretch of clips starts at a clip, and a whole episode may have `poses`."""

    vae: Vae
    stride: int | None  # None for whole episodes
    pose_method: str
    intrinsics: tuple[float, ...] | None
    frame_step: int

    @property
    def key(self) -> str:
        settings = canonical_json(
            [self.vae.weights.blob, self.vae.dtype, self.vae.tiled, self.stride, self.pose_method, self.intrinsics]
        )
        return hashlib.sha256(super().key.encode() + settings + b"%d" % self.frame_step).hexdigest()

    def starts(self, part: Stretch) -> range:
        return range(0, len(part.state), self.stride or len(part.state))

    def span(self, part: Stretch) -> int:
        """The steps that one record stands for."""
        return self.format.chunk + 1 if self.stride else len(part.state)


@dataclass(frozen=True)
class _Record:
    part: Stretch
    step: int
    videos: Pixels  # (cameras, 1 + 4n, H, W, 3)
    real: int  # frames before the padding
    present: list[bool]


def _records(task: LayerTask, part: Stretch) -> Generator[_Record, None, None]:
    """Each frame is decoded once, however many clips it is in."""
    starts, span, camera = task.starts(part), task.span(part), task.format.cameras[0]
    count = min(starts[-1] + span, len(part.action))
    window: deque[list[Pixels | None]] = deque(maxlen=span)
    with contextlib.closing(resized(task.source, task.format, part.footage, part.first_frame, count, 1)) as frames:
        seen = 0
        for start in starts:
            stop = min(start + span, count)
            window.extend(islice(frames, stop - seen))
            seen, real = stop, list(window)[start - stop :: task.frame_step]
            times = latent_count(len(range(0, span, task.frame_step)))
            shape = (len(task.format.cameras), 4 * times - 3, camera.height, camera.width, 3)
            videos = np.zeros(shape, np.uint8)
            for place in range(shape[1]):
                for video, picture in zip(videos, real[min(place, len(real) - 1)], strict=True):
                    if picture is not None:
                        video[place] = picture
            yield _Record(part, start, videos, len(real), [picture is not None for picture in real[0]])
        next(frames, None)  # to the end, where a decoder reports late errors


def _batches(task: LayerTask, faults: Faults) -> Generator[list[_Record], None, None]:
    def records() -> Iterator[_Record]:
        for part in task.stretches:
            try:
                yield from (record for record in _records(task, part) if not faults)
            except BadEpisode as error:
                faults[part.episode] = error

    size = max(1, _BATCH_PIXELS[device()] // sum(camera.height * camera.width for camera in task.format.cameras))
    for _, alike in groupby(records(), lambda record: record.videos.shape):
        while batch := list(islice(alike, size)):
            yield batch


def _episode_members(task: LayerTask, part: Stretch) -> dict[str, bytes]:
    length = len(part.state)
    arrays = {
        "states": task.format.state.normalize(part.state),
        "raw_states": part.state,
        "actions": task.format.action.normalize(part.action[:length]),
        "raw_actions": part.action[:length],
    }
    about = {"length": length, "pose_method": task.pose_method}
    if part.poses is not None:
        arrays["extrinsic"] = part.poses.reshape(-1, 4, 4)
        about["pose_of"] = "end_effector"
    if task.intrinsics:
        fx, fy, cx, cy = task.intrinsics
        arrays["intrinsic"] = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float32)
    return {f"{name}.npy": npy.dumps(array) for name, array in arrays.items()} | {
        "episode.json": json.dumps(about).encode()
    }


def _add(writer: SampleWriter, task: LayerTask, record: _Record, latents: Array) -> None:
    part = record.part
    ((frame, numbers),) = small_members(task.format, part, range(record.step, record.step + 1))
    key = sample_key(part.uid, frame)
    members = {"latent_is_pad.npy": npy.dumps(latent_is_pad(np.array([record.real]), latents.shape[2])[0])}
    members |= {} if task.stride else _episode_members(task, part)
    bodies = [
        (f"{key}.latent.{camera.name}.npy", npy.header(latent.dtype, latent.shape), latent.tobytes())
        if present
        else None
        for camera, latent, present in zip(task.format.cameras, latents, record.present, strict=True)
    ]
    writer.add(frame, bodies, [b"".join(tar.member(f"{key}.{name}", data) for name, data in members.items()), numbers])


def write_layer_shard(task: LayerTask) -> Receipt:
    task.vae.load()
    began, busy = time.perf_counter(), 0.0
    rows = np.zeros(sum(len(task.starts(part)) for part in task.stretches), index_dtype(len(task.format.cameras) + 1))
    faults: Faults = {}
    with (
        task.storage.draft() as draft,
        contextlib.closing(task.source),
        contextlib.closing(_batches(task, faults)) as batches,
        ThreadPoolExecutor(1) as decoder,
    ):

        def following() -> list[_Record]:
            return next(batches, [])

        writer, coming = SampleWriter(draft, rows), decoder.submit(following)
        while batch := coming.result():
            coming = decoder.submit(following)
            videos, start = np.concatenate([record.videos for record in batch]), time.perf_counter()
            latents = task.vae.encode(videos)
            busy += time.perf_counter() - start
            if not np.isfinite(latents).all():
                raise ConfigError(f"The VAE gave numbers that are not finite for episode {batch[0].part.episode}.")
            for record, own in zip(batch, np.split(latents, len(batch)), strict=True):
                _add(writer, task, record, own)
        receipt = finish_shard(task, draft, rows, faults)
    return replace(receipt, seconds=(busy, time.perf_counter() - began))
