"""A worker's task in the writing stage: decode, resize and write the samples of one shard, and publish it.

A shard is a tar file with one sample for each step. A sample is a tar member for each picture, followed by its
"numbers": the small members with the state, the actions and a JSON description. The worker also makes the shard's rows
of the index, which say where each picture and the numbers lie. It saves those rows in a receipt in the store, so that a
rerun of the build need not write the shard again.
"""

import contextlib
import hashlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from roboshard.errors import ConfigError
from roboshard.format import tar
from roboshard.format.codecs import FrameCodec, open_codec
from roboshard.format.index import MAX_SHARD_BYTES, index_dtype
from roboshard.format.manifest import Shard, Split, canonical_json
from roboshard.format.npy import Array
from roboshard.format.sample import describe, sample_key
from roboshard.pipeline.faults import Faults
from roboshard.pipeline.plan.shard_format import ShardFormat
from roboshard.pipeline.sources import BadEpisode, Source
from roboshard.pipeline.sources.base import size_of
from roboshard.pipeline.write.resize import DepthResizer, Resizer
from roboshard.store.receipts import Receipt
from roboshard.store.storage import Draft, FileInfo, Storage
from roboshard.transforms import chunking
from roboshard.transforms.normalization import Floats

_STEPS_NORMALIZED_AT_ONCE = 64

# These two are plain tuples, since several are made for every sample.
# (offset in the shard, length, XXH3 checksum) of some bytes that the index points at.
ByteRange = tuple[int, int, int]
# (file name, header, body) of a picture's tar member. The index points at the body, past any .npy header.
TarMember = tuple[str, bytes, bytes | memoryview]


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps of one episode, with all that a worker needs to write their samples.

    Attributes:
        episode: The episode's number.
        uid: The episode's name in the keys of its samples.
        first_frame: The frame number of the first step.
        picture_refs: Where each camera's pictures are, in the form that `Source.frames` takes.
        files: The source's files that the numbers were read from.
        state: The raw state, float32 (steps, state width).
        action: The raw action, float32 (steps or more, action width). It runs on past the last step for as far as that
            step's action chunk reaches, or to the end of the episode.
        texts: The episode's distinct instructions.
        instruction: For each step, the position of its instruction in `texts`.
        poses: The end effector's 4x4 poses, (steps, 16), for a layer of whole-episode latents.
    """

    episode: int
    uid: str
    first_frame: int
    picture_refs: Any
    files: tuple[FileInfo, ...]
    state: Floats
    action: Floats
    texts: tuple[str, ...]
    instruction: Array
    poses: Floats | None = None


@dataclass(frozen=True)
class ShardTask:
    """One shard, for a worker to write.

    Attributes:
        source: The dataset that the pictures are decoded from.
        storage: The store that the shard and its receipt are written to.
        format: How samples are stored.
        split: The split of all the shard's episodes.
        stretches: The steps to write, in order.
        threads: The number of threads for each video decoder.
    """

    source: Source
    storage: Storage
    format: ShardFormat
    split: Split
    stretches: list[Stretch]
    threads: int

    @property
    def key(self) -> str:
        """A hash of everything that the shard's bytes depend on. The shard's receipt is saved under it."""
        digest = hashlib.sha256(self.format.digest + self.split.encode())
        for steps in self.stretches:
            arrays = [steps.state, steps.action, steps.instruction]
            if steps.poses is not None:
                arrays.append(steps.poses)
            shapes = [array.shape for array in arrays]
            metadata = [
                steps.episode,
                steps.uid,
                steps.first_frame,
                steps.picture_refs,
                steps.files,
                steps.texts,
                shapes,
            ]
            digest.update(canonical_json(metadata))
            for array in arrays:
                digest.update(array.tobytes())
        return digest.hexdigest()


class SampleWriter:
    """Appends samples to a shard, and fills in their rows of the index.

    Args:
        draft: The shard's file, which is not yet published.
        rows: The index rows to fill in, one for each sample. Their fields `shard` and `episode` stay 0, since only the
            driver knows those.
    """

    def __init__(self, draft: Draft, rows: Array) -> None:
        self._draft = draft
        self._rows = rows
        self._count = 0

    def add(self, frame: int, fields: Sequence[TarMember | None], packed: list[bytes]) -> None:
        """Append one sample. Each entry of `fields` and of `packed` becomes one byte range in its index row.

        Args:
            frame: The sample's frame number.
            fields: The member of each picture, or None for a camera that the episode lacks.
            packed: Runs of small members that are already in the tar format, but for the padding at their end.

        Raises:
            ConfigError: The shard has grown past what the index can address.
        """
        ranges: list[ByteRange] = []
        for member in fields:
            if member is None:
                ranges.append((self._draft.size, 0, 0))
                continue
            name, header, body = member
            member_size = len(header) + len(body)
            self._draft.write(tar.header(name, member_size) + header)
            ranges.append(self._append(body, member_size))
        for members in packed:
            ranges.append(self._append(members, len(members)))
        if self._draft.size > MAX_SHARD_BYTES:
            raise ConfigError("A shard would pass the limit of 4 GiB. Lower --shard-mb or --image-size.")
        offsets, lengths, checksums = zip(*ranges, strict=True)
        self._rows[self._count] = (0, 0, frame, offsets, lengths, checksums)
        self._count += 1

    def _append(self, body: bytes | memoryview, member_size: int) -> ByteRange:
        """Write a member's body and the padding after it, and return where the body lies."""
        byte_range = (self._draft.size, len(body), xxhash.xxh3_64_intdigest(body))
        self._draft.write(body)
        self._draft.write(tar.padding(member_size))
        return byte_range


def write_shard(task: ShardTask) -> Receipt:
    """Write and publish one shard.

    If an episode cannot be decoded, no shard is published. The later episodes are still decoded, so that the receipt
    names every bad one.

    Returns:
        The receipt, which has either the shard and its index rows, or the bad episodes.
    """
    format = task.format
    sample_count = sum(len(steps.state) for steps in task.stretches)
    rows = np.zeros(sample_count, index_dtype(len(format.fields)))
    faults: Faults = {}
    with task.storage.draft() as draft, contextlib.closing(task.source):
        writer = SampleWriter(draft, rows)
        codecs = [open_codec(field.codec, format.jpeg) for field in format.fields]
        for steps in task.stretches:
            try:
                _write_slice(task, steps, codecs, writer, decode_only=bool(faults))
            except BadEpisode as error:
                faults[steps.episode] = error
        return finish_shard(task, draft, rows, faults)


def _write_slice(
    task: ShardTask, steps: Stretch, codecs: list[FrameCodec], writer: SampleWriter, decode_only: bool
) -> None:
    """Write the samples of some steps. `codecs` has the encoder of each of the format's fields."""
    format = task.format
    count = len(steps.state)
    decoded = resized(task.source, format, steps.picture_refs, steps.first_frame, count, task.threads)
    with contextlib.closing(decoded):
        samples = zip(decoded, small_members(format, steps, range(count)), strict=True)
        # Decoding empties the processor's caches, so it is faster to decode several steps and then write them all.
        while group := list(islice(samples, format.steps_per_group)):
            if decode_only:
                continue
            for pictures, (frame, numbers) in group:
                key = sample_key(steps.uid, frame)
                members: list[TarMember | None] = []
                for field, codec, picture in zip(format.fields, codecs, pictures, strict=True):
                    if picture is None:
                        members.append(None)
                    else:
                        header, body = codec.encode(picture)
                        members.append((f"{key}.{field.name}.{codec.extension}", header, body))
                writer.add(frame, members, [numbers])


def finish_shard(task: ShardTask, draft: Draft, rows: Array, faults: Faults) -> Receipt:
    """Publish the shard unless an episode in it is bad. In either case, save the task's receipt and return it.

    Args:
        task: The task that was run.
        draft: The shard's file, with all its samples.
        rows: Their rows of the index.
        faults: What is wrong with each episode that could not be decoded.
    """
    if faults:
        details = {number: fault.detail for number, fault in faults.items()}
        extents = {number: float(fault.extent) for number, fault in faults.items()}
        receipt = Receipt(shard=None, rows=b"", faults=details, extents=extents)
    else:
        draft.write(tar.END)
        shard = Shard(draft.sha256, draft.size, len(rows), task.split)
        draft.publish(shard.path)
        receipt = Receipt(shard=shard, rows=rows.tobytes(), faults={})
    receipt.save(task.storage, task.key)
    return receipt


def resized(
    source: Source, format: ShardFormat, picture_refs: Any, first_frame: int, count: int, threads: int
) -> Generator[list[Array | None], None, None]:
    """Decode consecutive steps of an episode, and bring their pictures into the stored form.

    Args:
        source: The dataset to decode from.
        format: The cameras, their stored sizes and their corrections.
        picture_refs: Where each camera's pictures are, in the form that `Source.frames` takes.
        first_frame: The frame number of the first step.
        count: The number of steps.
        threads: The number of threads for each video decoder.

    Yields:
        For each step, a list with one entry for each of the format's fields: uint8 RGB (H, W, 3), uint16 millimetres
        (H, W), or None for a camera that the episode lacks.

    Raises:
        BadEpisode: A frame cannot be decoded, or has another size than --image-size native expects.
    """
    resizers = _make_resizers(format)
    with contextlib.closing(source.frames(picture_refs, first_frame, first_frame + count, threads)) as frames:
        for pictures in frames:
            stored: list[Array | None] = []
            for field, resize, picture in zip(format.fields, resizers, pictures, strict=True):
                if picture is None:
                    stored.append(None)
                    continue
                if format.native and size_of(picture) != field.size:
                    problem = f"{field.camera.key} is {size_of(picture)} here and {field.size} elsewhere"
                    raise BadEpisode("other picture size", f"{problem}; give an --image-size")
                stored.append(resize(picture))
            yield stored


def _make_resizers(format: ShardFormat) -> list[Resizer | DepthResizer]:
    depth_units = dict(zip(format.depth, format.depth_units, strict=True))
    resizers: list[Resizer | DepthResizer] = []
    for field in format.fields:
        upside_down = field.camera.key in format.upside_down
        if field.kind == "depth":
            resizers.append(DepthResizer(field.size, format.resize, depth_units[field.camera], upside_down))
        else:
            bgr = field.camera.key in format.bgr
            resizers.append(Resizer(field.size, format.resize, bgr, upside_down))
    return resizers


def small_members(format: ShardFormat, steps: Stretch, positions: range) -> Iterator[tuple[int, bytes]]:
    """Make the small members of some samples: the state, the action, the action chunk and the JSON.

    Args:
        format: The statistics, and the length of a chunk.
        steps: The steps' raw numbers.
        positions: Which of those steps to make the members of.

    Yields:
        For each of them, its frame number and its members in the tar format.
    """
    last_action = len(steps.action) - 1
    for start in range(0, len(positions), _STEPS_NORMALIZED_AT_ONCE):
        group = np.array(positions[start : start + _STEPS_NORMALIZED_AT_ONCE])
        # Both are (steps, chunk). Past the episode's end a chunk repeats the last action, which counts as padding.
        chunk_rows, chunk_is_pad = chunking.window(group, 0, last_action, range(format.chunk))
        states = format.state.normalize(steps.state[group])
        chunks = format.action.normalize(steps.action[chunk_rows])
        packed = []
        for step, state, chunk, is_pad in zip(group.tolist(), states, chunks, chunk_is_pad, strict=True):
            frame = steps.first_frame + step
            arrays = {
                "state": state,
                "raw_state": steps.state[step],
                "raw_action": steps.action[step],
                "action_chunk": chunk,
                "action_is_pad": is_pad,
            }
            description = describe(steps.texts[steps.instruction[step]], steps.episode, frame)
            packed.append((frame, format.numbers_layout.pack(sample_key(steps.uid, frame), arrays, description)))
        yield from packed
