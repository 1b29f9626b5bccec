"""Samplers tell a worker which rows of each batch it fills, with which samples, and which of those it reads together.

Every worker fills some rows of every batch. In the global order those are one block of rows. The interleaved order
takes samples in turn from many lanes, and one request fetches a lane's samples for several batches, so there a worker
owns whole lanes.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from roboshard.loaders.sampling.interleaved import InterleavedOrder
from roboshard.loaders.sampling.schedule import Schedule
from roboshard.transforms.chunking import Ints, Mask


class SampleTable(NamedTuple):
    """Some samples and the batch rows that they go to, as columns of shape (N,).

    Attributes:
        batch: The batch's number, counted from the sampler's first.
        batch_row: The row in that batch.
        position: The position in the epoch, which seeds the sample's augmentation.
        dataset: The dataset's index in the mixture.
        sample: The sample's index in that dataset.
        is_real: False for the repeats that pad an epoch's last step.
        read_group: Samples with the same value may share a request, if their bytes are close together in a shard.
    """

    batch: Ints
    batch_row: Ints
    position: Ints
    dataset: Ints
    sample: Ints
    is_real: Mask
    read_group: Ints

    def where(self, mask: Mask) -> "SampleTable":
        """Return the samples for which `mask` is true."""
        return SampleTable._make(column[mask] for column in self)


class WorkerAssignment(NamedTuple):
    """What a sampler needs to know in order to pick one worker's samples.

    Attributes:
        worker: The worker's index.
        worker_count: The number of workers of this rank.
        samples_per_read: In the interleaved order, how many consecutive samples one request fetches.
    """

    worker: int
    worker_count: int
    samples_per_read: int


class WorkerSamples(NamedTuple):
    """One worker's samples for a range of batches.

    Attributes:
        to_fill: Its samples in these batches, sorted by batch and row.
        to_read: Its samples of every request that these batches are the first to need. In the interleaved order this
            includes samples of later batches, and leaves out those that an earlier request covered.
    """

    to_fill: SampleTable
    to_read: SampleTable


class Sampler(Protocol):
    """A sequence of batches. It is pickled and sent to every worker."""

    @property
    def batch_count(self) -> int:
        """The number of batches."""

    @property
    def augment_key(self) -> int:
        """The key that, with a sample's position, seeds the sample's augmentation."""

    def worker_samples(self, batches: range, assignment: WorkerAssignment) -> WorkerSamples:
        """Return one worker's samples for some consecutive batches."""


@dataclass(frozen=True)
class EpochSampler:
    """One rank's batches, from some position to the end of an epoch.

    Attributes:
        schedule: Cuts the epoch into this rank's batches.
        epoch: The epoch's number.
        start: The position at which the first batch's step begins.
        augment_key: Seeds the augmentation.
    """

    schedule: Schedule
    epoch: int
    start: int
    augment_key: int

    @property
    def batch_count(self) -> int:
        """The number of batches."""
        return self.schedule.step_count(self.start)

    @property
    def _stop(self) -> int:
        """The position after the last one that is in a batch. Several ranks pad their last step past the epoch."""
        stop = self.start + self.batch_count * self.schedule.global_batch_size
        return min(stop, len(self.schedule.order)) if self.schedule.world_size == 1 else stop

    def worker_samples(self, batches: range, assignment: WorkerAssignment) -> WorkerSamples:
        """Return one worker's samples for some consecutive batches."""
        positions = self._worker_positions(batches, assignment)
        to_fill = self._samples_at(positions)
        order = self.schedule.order
        if isinstance(order, InterleavedOrder):
            return WorkerSamples(to_fill, self._reads_starting_at(positions, order, assignment.samples_per_read))
        return WorkerSamples(to_fill, to_read=to_fill)

    def _worker_positions(self, batches: range, assignment: WorkerAssignment) -> Ints:
        """Return the positions of a worker's rows in these batches, in ascending order."""
        schedule = self.schedule
        step_begins = self.start + np.array(batches) * schedule.global_batch_size
        positions = step_begins[:, None] + schedule.row_offsets(self.start)  # (batches, rows)
        if isinstance(schedule.order, InterleavedOrder):
            lanes = positions % schedule.order.lanes
            lanes_within_rank = lanes // schedule.world_size
            workers = lanes_within_rank % assignment.worker_count
        else:
            workers = np.arange(schedule.batch_rows) * assignment.worker_count // schedule.batch_rows
        return np.asarray(positions[(workers == assignment.worker) & (positions < self._stop)])

    def _samples_at(self, positions: Ints) -> SampleTable:
        """Look up the samples at these positions. Each batch is one read group."""
        schedule = self.schedule
        epoch_length = len(schedule.order)
        batches, offsets_in_step = np.divmod(positions - self.start, schedule.global_batch_size)
        datasets, samples = schedule.order.samples(self.epoch, positions % epoch_length)
        return SampleTable(
            batch=batches,
            batch_row=schedule.row_offsets(self.start).searchsorted(offsets_in_step),
            position=positions,
            dataset=datasets,
            sample=samples,
            is_real=positions < epoch_length,
            read_group=batches,
        )

    def _reads_starting_at(self, positions: Ints, order: InterleavedOrder, samples_per_read: int) -> SampleTable:
        """Return all samples of the requests whose first sample is at one of these positions.

        Each request is one read group, which is named by that first position.
        """
        is_first = self._first_of_read(positions, order, samples_per_read) == positions
        firsts = positions[is_first]
        # A lane's next sample is `lanes` positions later. A request may be shorter than `samples_per_read`, so only
        # those candidates are kept that lead back to the same first position.
        candidates = (firsts[:, None] + np.arange(samples_per_read) * order.lanes).ravel()
        groups = firsts.repeat(samples_per_read)
        is_in_read = (candidates < self._stop) & (self._first_of_read(candidates, order, samples_per_read) == groups)
        return self._samples_at(candidates[is_in_read])._replace(read_group=groups[is_in_read])

    def _first_of_read(self, positions: Ints, order: InterleavedOrder, samples_per_read: int) -> Ints:
        """For each position, return the position of the first sample of the request that fetches it."""
        samples_before = order.offsets_in_read(positions % len(order), samples_per_read)
        # A resumed epoch starts in the middle of some runs, whose earlier samples are not read again.
        samples_since_start = (positions - self.start) // order.lanes
        samples_before = np.minimum(samples_before, samples_since_start)
        # A repeat that pads the last step has a request of its own.
        is_real = positions < len(order)
        return np.where(is_real, positions - samples_before * order.lanes, positions)


@dataclass(frozen=True)
class ListSampler:
    """A single batch of given samples, which a single worker fills. `ShardDataset` reads through it.

    Attributes:
        datasets: (N,), the index of each sample's dataset in the mixture.
        samples: (N,), each sample's index in its dataset.
        batch_count: Always 1.
        augment_key: Not used, since these samples are not augmented.
    """

    datasets: Ints
    samples: Ints
    batch_count: int = 1
    augment_key: int = 0

    def worker_samples(self, batches: range, assignment: WorkerAssignment) -> WorkerSamples:
        """Return all the samples, as one read group."""
        rows = np.arange(len(self.samples))
        zeros = np.zeros_like(rows)
        table = SampleTable(
            batch=zeros,
            batch_row=rows,
            position=rows,
            dataset=self.datasets,
            sample=self.samples,
            is_real=np.ones(len(rows), bool),
            read_group=zeros,
        )
        return WorkerSamples(to_fill=table, to_read=table)
