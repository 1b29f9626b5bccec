"""Merges payloads that lie close together in a shard into single reads.

A payload is one picture, depth map or latent, and a read is one request for a byte range. Reading through a small gap
between two payloads is cheaper than making a second request.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roboshard.format.manifest import Shard
from roboshard.format.npy import Array
from roboshard.loaders.io.reads import Payload, Read, ShardSet
from roboshard.transforms.chunking import Ints, Mask

MAX_GAP = 64 << 10  # the unwanted bytes that are worth reading in order to save a request
_MAX_READ_BYTES = 8 << 20  # a longer stretch of payloads is split into reads of about this size
# A read in place gives the kernel two buffers for each payload, one being for the gap, and Linux takes at most 1,024.
_MAX_PAYLOADS_IN_PLACE = 500
_NO_SIZE = -1  # equals no payload's length


class PayloadTable(NamedTuple):
    """Some payloads, as columns of shape (N,).

    Attributes:
        read_group: Only payloads that have the same value may share a read.
        batch: The number of the batch that needs the payload.
        shard: Its shard, as an index into a list of shards.
        offset: Its first byte in that shard.
        length: Its stored size in bytes, or 0 if the camera is absent.
        checksum: The XXH3-64 hash of its stored bytes.
        target: Where it goes in its batch, as in `Payload.target`.
        format_index: How it is decoded, as in `Payload.format_index`.
    """

    read_group: Ints
    batch: Ints
    shard: Ints
    offset: Ints
    length: Ints
    checksum: Array
    target: Ints
    format_index: Ints

    @classmethod
    def concatenate(cls, tables: Sequence["PayloadTable"]) -> "PayloadTable":
        """Join several tables into one."""
        return cls._make(np.concatenate(columns) for columns in zip(*tables, strict=True))

    def take(self, selector: Array) -> "PayloadTable":
        """Return the payloads that a mask or an array of indices selects."""
        return PayloadTable._make(column[selector] for column in self)


def merge_into_reads(shard_set: ShardSet, shards: Sequence[Shard], payloads: PayloadTable, max_gap: int) -> list[Read]:
    """Cover some payloads with reads.

    Args:
        shard_set: The shards' storage and the payloads' formats.
        shards: The list that `payloads.shard` indexes.
        payloads: In any order, with no absent ones. The same bytes may be listed for several targets.
        max_gap: Two payloads of one read group share a read if at most this many bytes lie between them.

    Returns:
        The reads, each with its payloads, sorted by read group, shard and offset.
    """
    if not len(payloads.offset):
        return []
    order = np.lexsort((payloads.offset, payloads.shard, payloads.read_group))  # by the last key first
    payloads = payloads.take(order)
    ends = payloads.offset + payloads.length
    gaps_before = np.append(0, payloads.offset[1:] - ends[:-1])

    starts_read = _starts_read(payloads, gaps_before, max_gap)
    firsts = np.flatnonzero(starts_read)  # each read's first payload
    read_shards = payloads.shard[firsts].tolist()
    read_starts = payloads.offset[firsts].tolist()
    read_stops = np.maximum.reduceat(ends, firsts).tolist()
    read_in_place = _can_read_in_place(shard_set, payloads, gaps_before, starts_read).tolist()
    reads = [
        Read(shard_set, shards[shard].path, start, stop, in_place)
        for shard, start, stop, in_place in zip(read_shards, read_starts, read_stops, read_in_place, strict=True)
    ]
    _attach_payloads(reads, payloads, read_indices=np.cumsum(starts_read) - 1)
    return reads


def _starts_read(payloads: PayloadTable, gaps_before: Ints, max_gap: int) -> Mask:
    """Mark each of the sorted payloads that cannot share a read with the one before it."""
    is_new_group_or_shard = _differs_from_previous(payloads.read_group) | _differs_from_previous(payloads.shard)
    starts_stretch = is_new_group_or_shard | (gaps_before > max_gap)

    # A stretch of neighbouring payloads is split again at every multiple of _MAX_READ_BYTES from its start.
    stretch_indices = np.cumsum(starts_stretch) - 1
    offsets_in_stretch = payloads.offset - payloads.offset[starts_stretch][stretch_indices]
    return np.asarray(starts_stretch | _differs_from_previous(offsets_in_stretch // _MAX_READ_BYTES))


def _can_read_in_place(shard_set: ShardSet, payloads: PayloadTable, gaps_before: Ints, starts_read: Mask) -> Mask:
    """Decide for each read whether the kernel can write it straight into a batch buffer.

    It can if the shard is on a file system, and all payloads need no decoding, go to one batch, and go there once.
    """
    firsts = np.flatnonzero(starts_read)
    if not shard_set.storage.is_local:
        return np.zeros(len(firsts), bool)

    # For each format, the length of a payload that is copied as it is stored.
    copied_sizes = [size if size and not decode else _NO_SIZE for size, decode in shard_set.formats]
    is_copied_unchanged = payloads.length == np.array(copied_sizes)[payloads.format_index]
    # A negative gap means that the same bytes are wanted twice, as when a history repeats an episode's first step.
    is_repeat = gaps_before < 0
    is_for_another_batch = _differs_from_previous(payloads.batch)
    conflicts_with_previous = is_repeat | is_for_another_batch
    is_suitable = is_copied_unchanged & (starts_read | ~conflicts_with_previous)

    all_are_suitable = np.logical_and.reduceat(is_suitable, firsts)
    payload_counts = np.diff(firsts, append=len(starts_read))
    return np.asarray(all_are_suitable & (payload_counts <= _MAX_PAYLOADS_IN_PLACE))


def _attach_payloads(reads: list[Read], payloads: PayloadTable, read_indices: Ints) -> None:
    """Fill each read's `payloads`. `read_indices` gives each payload's read."""
    # The sort is stable, so the payloads of one read and batch stay in the order of their offsets.
    by_read_and_batch = np.lexsort((payloads.batch, read_indices))
    payloads = payloads.take(by_read_and_batch)
    read_indices = read_indices[by_read_and_batch]
    columns = (payloads.offset, payloads.length, payloads.checksum, payloads.target, payloads.format_index)
    records = list(map(Payload, *(column.tolist() for column in columns)))

    # The records of one read and batch are now one slice.
    starts = np.flatnonzero(_differs_from_previous(read_indices) | _differs_from_previous(payloads.batch))
    stops = np.append(starts[1:], len(records))
    slice_reads = read_indices[starts].tolist()
    slice_batches = payloads.batch[starts].tolist()
    for read_index, batch, start, stop in zip(slice_reads, slice_batches, starts.tolist(), stops.tolist(), strict=True):
        reads[read_index].payloads[batch] = records[start:stop]


def _differs_from_previous(values: Ints) -> Mask:
    """Mark the first value, and each that differs from the one before it."""
    return np.append(True, values[1:] != values[:-1])
