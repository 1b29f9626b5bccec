"""Estimating the size and the time of a build, for a dry run and for checking that the disk has room.

Raw sizes follow from the plan. Compressed sizes and times are extrapolated from a trial, which decodes and encodes the
first steps of a few episodes.
"""

import contextlib
import hashlib
import math
import os
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roboshard.cli.progress import format_bytes
from roboshard.errors import DiskError, StorageError
from roboshard.format import tar
from roboshard.format.codecs import CODECS, FrameCodec, open_codec
from roboshard.format.fields import list_fields
from roboshard.format.index import index_dtype
from roboshard.format.manifest import Codec
from roboshard.format.npy import Array
from roboshard.pipeline.outcome import Estimate
from roboshard.pipeline.plan.planner import BuildPlan, PlannedShard
from roboshard.pipeline.sources import BadEpisode
from roboshard.pipeline.write.writer import resized
from roboshard.store.storage import Storage

_TRIAL_EPISODES = 6
_TRIAL_STEPS = 32  # of each of those episodes
_MAX_TRIAL_BYTES = 128 << 20  # of raw pictures; with large pictures fewer steps are tried, but at least one
_DISK_TRIAL_MIB = 32  # that are written to measure the disk's speed
_SMALL_STEP_BYTES = 16 << 20  # every codec encodes a step of up to this many raw bytes in a moment
_INDEX_COPIES = 3  # the index is on disk in the receipts, in the driver's spool and in its own file


class _Trial(NamedTuple):
    picture_bytes: dict[str, float]  # that the pictures of one step take up, by codec
    seconds_per_step: float  # that one core spends on a step, with the plan's own codec


def estimate_build(plan: BuildPlan, storage: Storage, workers: int) -> Estimate:
    """Estimate the size and the time of a plan's shards of pictures. Latents are not counted.

    Args:
        plan: What the build would write.
        storage: The store, whose disk is timed with a temporary file.
        workers: The number of tasks that would run at a time.
    """
    trial = _run_trial(plan, CODECS)
    sizes = {codec: _shard_bytes(plan, plan.shards, size) for codec, size in trial.picture_bytes.items()}
    sample_counts = [shard.samples for shard in plan.shards]
    # One worker writes a whole shard, so the build cannot be faster than its largest shard.
    samples_of_busiest_worker = max(sum(sample_counts) / workers, max(sample_counts, default=0))
    write_seconds = (sizes[plan.format.codec] + _table_bytes(plan)) / _write_rate(storage)
    return Estimate(
        episodes=len(plan.episodes),
        samples=plan.samples,
        shards=len(plan.shards),
        bytes=sizes,
        seconds=trial.seconds_per_step * samples_of_busiest_worker + write_seconds,
        workers=workers,
        write_seconds=write_seconds,
    )


def check_disk_space(storage: Storage, plan: BuildPlan, to_write: list[PlannedShard]) -> None:
    """Raise StorageError if the store's disk cannot hold these shards and the plan's tables."""
    if not to_write:
        return
    free = storage.free_bytes()
    table_bytes = _table_bytes(plan)
    raw_bytes = plan.format.raw_picture_bytes
    if _shard_bytes(plan, to_write, raw_bytes) + table_bytes <= free:
        return  # it fits even without compression, so no trial is needed

    # The error suggests the other codecs, if they are quick to try.
    codec = plan.format.codec
    if raw_bytes <= _SMALL_STEP_BYTES:
        picture_bytes = _run_trial(plan, CODECS).picture_bytes
    elif codec == "raw":
        picture_bytes = {"raw": raw_bytes}
    else:
        picture_bytes = _run_trial(plan, [codec]).picture_bytes
    needed = {name: _shard_bytes(plan, to_write, size) + table_bytes for name, size in picture_bytes.items()}
    if needed[codec] > free:
        others = ", ".join(f"--codec {name} needs {format_bytes(needed[name])}" for name in needed if name != codec)
        raise StorageError(
            f"This build needs {format_bytes(needed[codec])}, and the disk of {storage.location} has "
            f"{format_bytes(free)} free. Make room, or lower --image-size; "
            f"{others or '--dry-run gives the size for each codec'}."
        )


def _run_trial(plan: BuildPlan, codec_names: Sequence[Codec]) -> _Trial:
    """Decode the first steps of a few evenly spaced episodes, and encode them with each of these codecs."""
    raw_bytes = plan.format.raw_picture_bytes
    max_steps = max(1, _MAX_TRIAL_BYTES // max(raw_bytes, 1))
    stride = math.ceil(len(plan.episodes) / min(_TRIAL_EPISODES, max_steps))
    episodes = list(plan.episodes.values())[::stride]
    encoders = {}  # by codec, one for each picture of a step
    for name in codec_names:
        fields = list_fields(plan.format.cameras, plan.format.depth, name)
        encoders[name] = [open_codec(field.codec, plan.format.jpeg) for field in fields]

    encoded_bytes: Counter[str] = Counter()
    steps = 0
    seconds_in_other_codecs = 0.0
    trial_start = time.perf_counter()
    for episode in episodes:
        source, format = plan.reading(episode.number)
        count = min(episode.length, _TRIAL_STEPS, max_steps // len(episodes))
        with contextlib.suppress(BadEpisode), contextlib.closing(source):
            for pictures in resized(source, format, plan.picture_refs(episode), episode.first_frame, count, 1):
                steps += 1
                for name in codec_names:
                    encode_start = time.perf_counter()
                    encoded_bytes[name] += _encode_step(encoders[name], pictures)
                    if name != format.codec:
                        seconds_in_other_codecs += time.perf_counter() - encode_start
    seconds = time.perf_counter() - trial_start - seconds_in_other_codecs

    picture_bytes: dict[str, float] = {}
    for name in codec_names:
        picture_bytes[name] = raw_bytes if name == "raw" or steps == 0 else encoded_bytes[name] / steps
    return _Trial(picture_bytes, seconds / max(steps, 1))


def _encode_step(encoders: list[FrameCodec], pictures: list[Array | None]) -> int:
    """Encode one step's pictures, and return the bytes that they would take up in a shard."""
    size = 0
    for encoder, picture in zip(encoders, pictures, strict=True):
        if picture is not None:
            header, body = encoder.encode(picture)
            hashlib.sha256(body)  # a build hashes all that it writes, so the trial's time must include that
            size += tar.member_size(len(header) + len(body))
    return size


def _shard_bytes(plan: BuildPlan, shards: list[PlannedShard], picture_bytes: float) -> int:
    return sum(plan.shard_bytes(shard, picture_bytes) for shard in shards)


def _table_bytes(plan: BuildPlan) -> int:
    """Return the disk space for the index and for the tables of the state, the action and the other tracks."""
    first_episode = next(iter(plan.episodes.values()))
    track_row_bytes = sum(track.dtype.itemsize * math.prod(track.shape[1:]) for track in first_episode.tracks.values())
    index_row_bytes = index_dtype(len(plan.format.fields)).itemsize
    samples = sum(shard.samples for shard in plan.shards)
    return (track_row_bytes + _INDEX_COPIES * index_row_bytes) * samples


def _write_rate(storage: Storage) -> float:
    """Measure the bytes a second of the disk on which shards are written, with a temporary file that has no name."""
    mebibyte = np.random.default_rng(0).bytes(1 << 20)  # random, so that no file system can compress it
    with contextlib.suppress(DiskError), storage.scratch() as file:
        start = time.perf_counter()
        file.writelines([mebibyte] * _DISK_TRIAL_MIB)
        file.flush()
        os.fsync(file.fileno())
        return _DISK_TRIAL_MIB * len(mebibyte) / (time.perf_counter() - start)
    return math.inf  # a dry run must work without the right to write
