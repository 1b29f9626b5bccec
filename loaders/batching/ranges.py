"""Plans the reads for some samples: finds the bytes that they need in the shards, and where those go in their batches.

A payload is one picture, depth map or latent in a shard. A dataset's index has an entry for each step, which gives the
shard and a list of byte ranges, one for each camera. The payloads are looked up there, all at once with NumPy, and then
merged into as few requests as pays off.

A dataset's video latents, if it has any, are a *layer*: separate shards with an index of their own.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from roboshard.format.manifest import Shard
from roboshard.format.npy import Array
from roboshard.format.sample import NumbersLayout
from roboshard.loaders.batching.decoding import choose_decoder
from roboshard.loaders.batching.layout import BatchLayout
from roboshard.loaders.batching.merge import MAX_GAP, PayloadTable, merge_into_reads
from roboshard.loaders.io.reads import PayloadFormat, Read, ShardSet
from roboshard.loaders.sampling.sampler import SampleTable
from roboshard.loaders.views.mixture import Mixture
from roboshard.transforms.chunking import Ints

# An entry of a layer's index lists each camera's latent, then the metadata (an episode's length and poses), and then
# the state and action arrays. So the metadata is the second range from the end.
_METADATA_RANGE = -2


@dataclass
class ReadPlan:
    """How to get the pictures and latents of some samples.

    Attributes:
        reads: The requests to make.
        zero_fills: By batch, the byte ranges of its buffer that stand for an absent camera. A buffer is reused, so
            these must be set to zero.
    """

    reads: list[Read] = field(default_factory=list)
    zero_fills: defaultdict[int, list[slice]] = field(default_factory=lambda: defaultdict(list))


class _LocatedPayloads(NamedTuple):
    """The payloads that are needed from one dataset's picture shards, or from its latent shards."""

    shard_set: ShardSet
    shards: Sequence[Shard]
    payloads: PayloadTable


def episode_payload_key(mixture: Mixture, batch_row: Ints | int, column: Ints | int) -> Ints | int:
    """Number the payloads of whole episodes, which vary in size and so have no address in the batch buffer.

    Args:
        mixture: Gives the number of cameras that have latents.
        batch_row: The episode's row in its batch.
        column: A camera's index for its latent, or the number of cameras for the episode's metadata.

    Returns:
        A key that is unique within the batch. Arrays broadcast.
    """
    columns = len(mixture.latent_slots) + 1
    return batch_row * columns + column


def plan_reads(mixture: Mixture, layout: BatchLayout, samples: SampleTable) -> ReadPlan:
    """Plan the reads for some samples.

    Args:
        mixture: The datasets.
        layout: Where a batch's arrays lie in its buffer.
        samples: The samples, which may be from several datasets and for several batches.
    """
    plan = ReadPlan()
    for dataset in np.unique(samples.dataset).tolist():
        view = mixture.views[dataset]
        dataset_samples = samples.where(samples.dataset == dataset)
        table_rows = view.selection.rows(dataset_samples.sample)
        located = []
        if mixture.slots or mixture.depth_slots:
            located.append(_locate_pictures(mixture, dataset, layout, dataset_samples, table_rows))
        if view.layer:
            located.append(_locate_latents(mixture, dataset, layout, dataset_samples, table_rows))

        # A step's state and action arrays lie between its pictures and the next step's, and must not split a read.
        # Their size is the offset of the short JSON that follows them, for which MAX_GAP leaves room.
        manifest = view.version.manifest
        numbers_bytes = NumbersLayout(manifest.state.width, manifest.action.width, manifest.chunk).json_offset
        max_gap = MAX_GAP + numbers_bytes
        for shard_set, shards, payloads in located:
            _add_zero_fills(plan, shard_set, payloads.take(payloads.length == 0))
            plan.reads += merge_into_reads(shard_set, shards, payloads.take(payloads.length > 0), max_gap)
    return plan


def _add_zero_fills(plan: ReadPlan, shard_set: ShardSet, absent: PayloadTable) -> None:
    columns = (absent.batch.tolist(), absent.target.tolist(), absent.format_index.tolist())
    for batch, target, format_index in zip(*columns, strict=True):
        size = shard_set.formats[format_index].decoded_size
        if size is not None:
            plan.zero_fills[batch].append(slice(target, target + size))


def _locate_pictures(
    mixture: Mixture, dataset: int, layout: BatchLayout, samples: SampleTable, table_rows: Ints
) -> _LocatedPayloads:
    """Locate pictures and depth maps together, so that those of one step can share a request."""
    view = mixture.views[dataset]
    manifest = view.version.manifest
    batch_rows = samples.batch_row[:, None, None]
    formats: list[PayloadFormat] = []
    tables = []
    for stack in mixture.stacks:  # the pictures, and then any depth maps
        # `stack.keys` gives the time offsets of each batch key, such as "image_history" and "image".
        all_offsets = tuple(chain.from_iterable(stack.keys.values()))
        step_rows, _ = view.window(table_rows, all_offsets)
        index_entries = view.version.entries(step_rows.ravel()).reshape(step_rows.shape)

        cameras = np.arange(len(stack.slots))
        targets_by_key = []
        for key, offsets in stack.keys.items():
            steps = np.arange(len(offsets))[:, None]
            targets_by_key.append(layout.arrays[key].offset_of(batch_rows, steps, cameras))
        targets = np.concatenate(targets_by_key, axis=1)

        # Each camera has a format of its own, since cameras may be stored at different sizes.
        stored_cameras = [stack.fields[dataset].get(camera) for camera in cameras.tolist()]
        format_indices = len(formats) + cameras
        picture_bytes = layout.arrays[stack.kind].item_bytes(indexed_axes=3)  # after the row, the step and the camera
        for stored_camera in stored_cameras:
            decode = None
            if stored_camera is not None:
                decode = choose_decoder(manifest.fields[stored_camera], mixture.size, manifest.resize)
            formats.append(PayloadFormat(picture_bytes, decode))
        tables.append(_payload_table(samples, index_entries, stored_cameras, targets, format_indices))

    shard_set = ShardSet(view.version.storage, tuple(formats))
    return _LocatedPayloads(shard_set, manifest.shards, PayloadTable.concatenate(tables))


def _locate_latents(
    mixture: Mixture, dataset: int, layout: BatchLayout, samples: SampleTable, table_rows: Ints
) -> _LocatedPayloads:
    view = mixture.views[dataset]
    assert view.layer
    index_entries = view.version.table(view.layer.index).take(view.records(table_rows))
    latent_cameras = mixture.datasets[dataset].latent_cameras
    range_indices = [latent_cameras.get(camera) for camera in range(len(mixture.latent_slots))]
    batch_rows = samples.batch_row[:, None, None]
    if view.layer.stride:
        # A layer of clips, whose latents have a fixed size and go into the batch buffer.
        latent = layout.arrays["latent"]
        payload_format = PayloadFormat(decoded_size=latent.item_bytes(indexed_axes=2))
        targets = latent.offset_of(batch_rows, np.arange(len(range_indices)))
    else:
        # A layer of whole episodes, whose latents vary in size and need the episode's metadata.
        range_indices.append(_METADATA_RANGE)
        payload_format = PayloadFormat(decoded_size=None)
        targets = episode_payload_key(mixture, batch_rows, np.arange(len(range_indices)))
    payloads = _payload_table(samples, index_entries[:, None], range_indices, targets, format_indices=0)
    return _LocatedPayloads(ShardSet(view.version.storage, (payload_format,)), view.layer.shards, payloads)


def _payload_table(
    samples: SampleTable,
    index_entries: Array,
    range_indices: list[int | None],
    targets: Ints,
    format_indices: Ints | int,
) -> PayloadTable:
    """List one payload for each sample, step and range.

    Args:
        samples: N samples of one dataset.
        index_entries: (N, steps), the index's entries for each sample's steps.
        range_indices: R indices into an entry's list of byte ranges. None is a camera that the dataset lacks.
        targets: (N, steps, R), where each payload goes: its byte offset in the batch buffer, or for a whole episode its
            `episode_payload_key`.
        format_indices: Each range's format, (R,), or one for all.
    """
    # A camera that the dataset lacks looks up range 0, and then gets length 0, which marks a payload as absent.
    is_stored = np.array([index is not None for index in range_indices], bool)
    lookup = np.array([0 if index is None else index for index in range_indices], np.int64)
    stored_lengths = index_entries["length"][..., lookup].astype(np.int64)
    unbroadcast = PayloadTable(
        read_group=samples.read_group[:, None, None],
        batch=samples.batch[:, None, None],
        shard=index_entries["shard"][..., None].astype(np.int64),
        offset=index_entries["offset"][..., lookup].astype(np.int64),
        length=np.where(is_stored, stored_lengths, 0),
        checksum=index_entries["xxh3"][..., lookup],
        target=targets,
        format_index=np.array(format_indices, np.int64),
    )
    return PayloadTable._make(column.ravel() for column in np.broadcast_arrays(*unbroadcast))
