"""Fills one worker's rows of each batch: plans the reads, waits for them, and then processes the samples.

A batch's fixed-size arrays live in one block of memory, its buffer, into which every worker writes its own rows. A
sample's numbers (state, action, masks and indices) come from the dataset's tables; its pictures and latents are read
from shards.
"""

import pickle
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from roboshard.format.npy import Array
from roboshard.loaders.augment import Augment
from roboshard.loaders.batching.augment_params import AugmentParams, draw_augment_params
from roboshard.loaders.batching.collate import FilledRows, collate
from roboshard.loaders.batching.latents import variable_sized_values
from roboshard.loaders.batching.layout import BatchLayout, PictureForm
from roboshard.loaders.batching.numbers import SampleNumbers, look_up_numbers
from roboshard.loaders.batching.ranges import plan_reads
from roboshard.loaders.batching.transform import Transform, apply_transform
from roboshard.loaders.io.fetcher import Fetcher
from roboshard.loaders.io.prefetch import Prefetcher
from roboshard.loaders.io.reads import BatchTarget, Bytes
from roboshard.loaders.sampling.sampler import Sampler, WorkerAssignment
from roboshard.loaders.views.mixture import Mixture
from roboshard.transforms.chunking import Ints

# Planning takes about 200 NumPy calls for each dataset, however many samples it covers. So a worker plans as many
# batches at once as stay within both of these limits.
_MAX_PLANNED_STEPS = 1024  # episode steps whose pictures are looked up
_MAX_PLANNED_BYTES = 4 << 20  # of the samples' numbers


@dataclass(frozen=True)
class Processing:
    """What the workers do to samples after reading them.

    Attributes:
        augment: The augmentation, if any. Mirroring the state, the action and the instruction is always done here.
        augments_pictures: False if the pictures are augmented later, on a GPU.
        form: The form in which a batch has its pictures.
        repeats_camera: Whether a camera that a dataset lacks shows the batch's first camera, and not black.
        pickled_transform: The user's `transform`, pickled.
    """

    augment: Augment | None = None
    augments_pictures: bool = True
    form: PictureForm = "uint8"
    repeats_camera: bool = False
    pickled_transform: bytes | None = None

    @cached_property
    def transform(self) -> Transform | None:
        """The user's `transform`, unpickled on first use."""
        return pickle.loads(self.pickled_transform) if self.pickled_transform else None

    @property
    def changes_pictures(self) -> bool:
        """Whether the workers do anything to a picture once it is in the batch buffer, not counting `transform`."""
        augments_here = self.augment is not None and self.augments_pictures
        return augments_here or self.form != "uint8" or self.repeats_camera


@dataclass(frozen=True)
class WorkerJob:
    """The part of a worker's task that is the same in every epoch.

    Attributes:
        mixture: The datasets to read.
        layout: Where a batch's arrays lie in its buffer.
        processing: What is done to samples after reading them.
        assignment: Which of the rank's workers this is.
        read_budget: The bytes that it may hold for later batches.
    """

    mixture: Mixture
    layout: BatchLayout
    processing: Processing
    assignment: WorkerAssignment
    read_budget: int


class _PlannedBatch(NamedTuple):
    """All that is known about a worker's rows of one batch before anything is read."""

    batch_rows: Ints
    numbers: SampleNumbers
    augment_params: AugmentParams | None


class BatchAssembler:
    """Fills one worker's rows of a sampler's batches, in order.

    Call `begin_batch` and later `finish_batch` for each. Several batches may be begun before the first is finished.

    Args:
        job: What to read, and how to make batches of it.
        fetcher: Makes the requests to disks and object stores.
        sampler: Gives the samples of each batch.
    """

    def __init__(self, job: WorkerJob, fetcher: Fetcher, sampler: Sampler) -> None:
        self._job = job
        self._sampler = sampler
        self._prefetcher = Prefetcher(fetcher, job.read_budget)
        self._batches_per_plan = _batches_per_plan(job)
        self._current_batch = 0  # the oldest one that is not finished
        # Both queues start at the current batch.
        self._planned: deque[_PlannedBatch] = deque()
        self._buffers: deque[Bytes] = deque()
        self._zero_fills: dict[int, list[slice]] = {}  # by batch, the bytes of its buffer that stand for absent cameras

    def begin_batch(self, buffer: Bytes) -> bool:
        """Give the next batch its buffer, and start the reads that go straight into it.

        Returns:
            Whether any of those reads is waiting for the disk, in which case it pays to begin another batch.
        """
        batch = self._current_batch + len(self._buffers)
        if len(self._planned) == len(self._buffers):
            self._plan_more_batches()
        self._buffers.append(buffer)
        return self._prefetcher.begin_batch(batch, buffer.data)

    def finish_batch(self) -> FilledRows:
        """Complete this worker's rows of the oldest batch that was begun.

        Returns:
            The rows' indices, and their values that are not in the buffer.
        """
        processing = self._job.processing
        buffer = self._buffers.popleft()
        planned = self._planned.popleft()
        arrays = self._job.layout.views(buffer)
        target = BatchTarget(buffer.data, variable_sized={})

        self._prefetcher.finish_batch(self._current_batch, target)
        for byte_range in self._zero_fills.pop(self._current_batch, ()):
            buffer[byte_range] = 0
        arrays["numbers"][planned.batch_rows] = planned.numbers.records
        filled = FilledRows(planned.batch_rows.tolist(), self._variable_sized(planned, target))

        has_pictures = arrays["image"].size > 0 or "depth" in arrays
        if has_pictures and processing.changes_pictures:
            self._process_pictures(filled.rows, planned.augment_params, arrays)
        if processing.transform:
            filled.transformed = self._run_transform(processing.transform, filled, arrays, buffer)
        self._current_batch += 1
        return filled

    def prefetch(self) -> None:
        """Plan later batches and start their reads. A worker calls it between two batches."""
        if len(self._planned) < self._batches_per_plan:
            self._plan_more_batches()
        self._prefetcher.start_buffered_reads(self._current_batch)

    def close(self) -> None:
        """Cancel the reads that were started for later batches."""
        self._prefetcher.cancel()

    def _plan_more_batches(self) -> None:
        """Work out the samples, numbers, augmentation and reads of the next batches that have no plan."""
        job = self._job
        mixture = job.mixture
        first_batch = self._current_batch + len(self._planned)
        batches = range(first_batch, min(first_batch + self._batches_per_plan, self._sampler.batch_count))
        if not batches:
            return
        samples, samples_to_read = self._sampler.worker_samples(batches, job.assignment)

        augment = job.processing.augment
        key = self._sampler.augment_key
        mirrored = augment.draw_mirrored(key, samples.position) if augment else None
        numbers = look_up_numbers(mixture, samples, mirrored, job.layout.arrays["numbers"].dtype)
        params = None
        if augment and job.processing.augments_pictures:
            params = draw_augment_params(augment, key, samples.position, len(mixture.slots), bool(mixture.depth_slots))

        read_plan = plan_reads(mixture, job.layout, samples_to_read)
        self._prefetcher.add(read_plan.reads)
        for batch, byte_ranges in read_plan.zero_fills.items():
            self._zero_fills.setdefault(batch, []).extend(byte_ranges)

        # The samples are sorted by batch, so each batch is one slice of them.
        boundaries = samples.batch.searchsorted([*batches, batches.stop]).tolist()
        for start, stop in pairwise(boundaries):
            in_batch = slice(start, stop)
            batch_params = params.take(in_batch) if params else None
            self._planned.append(_PlannedBatch(samples.batch_row[in_batch], numbers.take(in_batch), batch_params))

    def _variable_sized(self, planned: _PlannedBatch, target: BatchTarget) -> dict[str, list[Any]]:
        """Collect the values that have no fixed size: by batch key, a list with one value for each row."""
        mixture = self._job.mixture
        values: dict[str, list[Any]] = {"instruction": planned.numbers.instructions}
        if not mixture.views[0].layer:
            return values
        datasets = planned.numbers.records["dataset_index"].tolist()
        table_rows = planned.numbers.table_rows.tolist()
        for dataset, table_row, batch_row in zip(datasets, table_rows, planned.batch_rows.tolist(), strict=True):
            view = mixture.views[dataset]
            for key, value in variable_sized_values(mixture, view, table_row, batch_row, target.variable_sized).items():
                values.setdefault(key, []).append(value)
        return values

    def _process_pictures(self, rows: list[int], params: AugmentParams | None, arrays: dict[str, Array]) -> None:
        # OpenCV is slow to import, and batches whose pictures stay as they are stored do not need it.
        from roboshard.loaders.batching.pictures import process_rows

        processing = self._job.processing
        process_rows(self._job.mixture, arrays, rows, params, processing.repeats_camera, processing.form)

    def _run_transform(
        self, transform: Transform, filled: FilledRows, arrays: dict[str, Array], buffer: Bytes
    ) -> list[dict[str, Any]]:
        """Call the user's function on each filled row, and return its results."""
        results = []
        for index, row in enumerate(filled.rows):
            # Collating the row as a batch of one gives it exactly the keys and shapes that the user will get.
            arrays_from_row = {name: array[row:] for name, array in arrays.items()}
            variable_sized = {key: [values[index]] for key, values in filled.variable_sized.items()}
            only_row = FilledRows([0], variable_sized)
            batch_of_one = collate(self._job.mixture, self._job.processing.form, arrays_from_row, [only_row])
            sample = {key: values[0] for key, values in batch_of_one.items()}
            results.append(apply_transform(transform, sample, buffer))
        return results


def _batches_per_plan(job: WorkerJob) -> int:
    steps_per_sample = len(job.mixture.picture_offsets)
    bytes_per_sample = job.layout.arrays["numbers"].item_bytes(indexed_axes=1)
    samples_per_plan = min(_MAX_PLANNED_STEPS // steps_per_sample, _MAX_PLANNED_BYTES // bytes_per_sample)
    # A worker has about rows / worker_count samples of each batch.
    return max(1, samples_per_plan * job.assignment.worker_count // job.layout.rows)
