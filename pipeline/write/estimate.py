"""Size and time of a build, from a few decoded frames."""

import contextlib
import hashlib
import math
import os
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np

from roboshard.cli.progress import format_bytes
from roboshard.errors import DiskError, StorageError
from roboshard.format import tar
from roboshard.format.codecs import CODECS, open_codec
from roboshard.format.fields import list_fields
from roboshard.format.index import index_dtype
from roboshard.format.manifest import Codec
from roboshard.pipeline.outcome import Estimate
from roboshard.pipeline.plan.planner import Plan, PlannedShard
from roboshard.pipeline.plan.shard_format import raw_picture_bytes
from roboshard.pipeline.sources import BadEpisode
from roboshard.pipeline.write.writer import resized
from roboshard.store.storage import Storage

_EPISODES = 6
_STEPS = 32  # of each
_TRIAL_BYTES = 128 << 20  # of raw pictures, past which fewer steps are tried, down to one
_WRITTEN_MB = 32
_QUICK_STEP = 16 << 20  # bytes that every codec encodes in a moment


def _trial(plan: Plan, names: Sequence[Codec]) -> tuple[dict[str, float], float]:
    """The bytes of one step's pictures for each of these codecs, and the seconds that one core spends on a step."""
    format = plan.format
    raw = raw_picture_bytes(format)
    affordable = max(1, _TRIAL_BYTES // max(raw, 1))
    episodes = list(plan.episodes.values())
    episodes = episodes[:: -(-len(episodes) // min(_EPISODES, affordable))]
    codecs = {
        name: [open_codec(field.codec, format.jpeg) for field in list_fields(format.cameras, format.depth, name)]
        for name in names
    }
    sizes: Counter[str] = Counter()
    steps, others, start = 0, 0.0, time.perf_counter()
    for episode in episodes:
        source, format = plan.reading(episode.source.number)
        count = min(episode.length, _STEPS, affordable // len(episodes))
        with contextlib.suppress(BadEpisode), contextlib.closing(source):
            for pictures in resized(source, format, plan.footage(episode), episode.first_frame, count, 1):
                steps += 1
                for name, own in codecs.items():
                    before = time.perf_counter()
                    pairs = zip(own, pictures, strict=True)
                    for head, body in (codec.encode(picture) for codec, picture in pairs if picture is not None):
                        hashlib.sha256(body)
                        sizes[name] += tar.member_size(len(head) + len(body))
                    others += (time.perf_counter() - before) * (name != format.codec)
    per_step: dict[str, float] = {name: sizes[name] / steps if steps and name != "raw" else raw for name in codecs}
    return per_step, (time.perf_counter() - start - others) / max(steps, 1)


def _table_bytes(plan: Plan) -> int:
    tracks = next(iter(plan.episodes.values())).tracks.values()
    row = sum(track.dtype.itemsize * (track.shape[1] if len(track.shape) > 1 else 1) for track in tracks)
    # The index is held three times: in receipts, in the driver's spool and in its own file.
    return (row + 3 * index_dtype(len(plan.format.fields)).itemsize) * sum(shard.samples for shard in plan.shards)


def _write_rate(storage: Storage) -> float:
    """The bytes a second that the disk takes on which shards are made. The file has no name, and vanishes."""
    block = np.random.default_rng(0).bytes(1 << 20)  # which no file system compresses
    with contextlib.suppress(DiskError), storage.scratch() as file:
        start = time.perf_counter()
        file.writelines([block] * _WRITTEN_MB)
        file.flush()
        os.fsync(file.fileno())
        return (_WRITTEN_MB << 20) / (time.perf_counter() - start)
    return math.inf  # a dry run needs no right to write


def estimate(plan: Plan, storage: Storage, workers: int) -> Estimate:
    per_step, seconds = _trial(plan, CODECS)
    samples = [shard.samples for shard in plan.shards] or [0]
    sizes = {codec: sum(plan.bytes(shard, size) for shard in plan.shards) for codec, size in per_step.items()}
    longest = max(sum(samples) / workers, max(samples))  # one shard is one task
    writing = (sizes[plan.format.codec] + _table_bytes(plan)) / _write_rate(storage)
    return Estimate(
        len(plan.episodes),
        plan.samples,
        len(plan.shards),
        sizes,
        seconds * longest + writing,
        workers,
        write_seconds=writing,
    )


def check_room(storage: Storage, plan: Plan, todo: list[PlannedShard]) -> None:
    """Refuse shards that the store's disk cannot hold."""
    if not todo:
        return
    free = storage.free_bytes()

    def needed(picture_bytes: float) -> int:
        return sum(plan.bytes(shard, picture_bytes) for shard in todo) + _table_bytes(plan)

    raw = raw_picture_bytes(plan.format)
    codec = plan.format.codec
    if needed(raw) <= free:
        return
    if raw <= _QUICK_STEP:
        per_step = _trial(plan, CODECS)[0]
    else:
        per_step = {"raw": raw} if codec == "raw" else _trial(plan, [codec])[0]
    sizes = {name: needed(size) for name, size in per_step.items()}
    if sizes[codec] > free:
        others = ", ".join(f"--codec {name} needs {format_bytes(sizes[name])}" for name in sizes if name != codec)
        raise StorageError(
            f"This build needs {format_bytes(sizes[codec])}, and the disk of {storage.location} has "
            f"{format_bytes(free)} free. Make room, or lower --image-size; "
            f"{others or '--dry-run gives the size for each codec'}."
        )
