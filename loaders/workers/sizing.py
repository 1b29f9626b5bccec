"""Chooses the number of worker processes, and divides the `read_ahead` memory between its two uses.

`read_ahead` first pays for one to three batch buffers, which the workers fill ahead of the training loop. The rest is
the read budget: memory for bytes that are fetched from shards before their batch has a buffer.
"""

import math
from dataclasses import dataclass

from roboshard.cli.progress import format_bytes
from roboshard.errors import ConfigError
from roboshard.loaders.batching.assemble import Processing
from roboshard.loaders.batching.layout import BatchLayout
from roboshard.loaders.batching.merge import MAX_GAP
from roboshard.loaders.options import ReadOptions
from roboshard.loaders.sampling.interleaved import InterleavedOrder
from roboshard.loaders.sampling.schedule import Schedule
from roboshard.loaders.views.mixture import Mixture
from roboshard.machine import cores, total_memory

_DEFAULT_INTERLEAVED_READ_AHEAD = 10**9  # bytes
_DEFAULT_GLOBAL_READ_AHEAD = 256 << 20  # bytes, to which two batches are added
_BATCHES_HELD_BY_CALLER = 2  # a training loop gets its next batch while it still holds the previous one

# Copying raw pictures is limited by memory bandwidth, which few workers use up. Any more work is limited by the CPU.
_MAX_COPYING_WORKERS = 4
_MAX_COMPUTING_WORKERS = 8


@dataclass(frozen=True)
class PoolSizing:
    """The size of one rank's pool of workers.

    Attributes:
        workers: The number of worker processes.
        batches_ahead: The number of batches that are being filled, or are waiting for the training loop.
        read_budget: The bytes that all workers together may hold for later batches.
        samples_per_read: In the interleaved order, how many consecutive samples one request fetches.
    """

    workers: int
    batches_ahead: int
    read_budget: int
    samples_per_read: int = 1


def size_pool(
    mixture: Mixture, layout: BatchLayout, processing: Processing, options: ReadOptions, schedule: Schedule
) -> PoolSizing:
    """Size a pool of workers. The result affects speed and memory, and never what a batch holds.

    Args:
        mixture: The datasets to read.
        layout: Gives a batch's size.
        processing: What the workers do to samples after reading them.
        options: The user's `num_workers` and `read_ahead`, either of which may be None.
        schedule: Gives the order and the number of ranks.

    Raises:
        ConfigError: The batches would not fit in this machine's memory.
    """
    read_ahead = options.read_ahead
    if read_ahead is None:
        read_ahead = _default_read_ahead(schedule, layout.nbytes)
    batches_ahead = _batches_ahead(read_ahead, layout.nbytes)
    _check_batches_fit(layout, batches_ahead)
    read_budget = max(0, read_ahead - batches_ahead * layout.nbytes)
    return PoolSizing(
        workers=options.num_workers or _default_workers(mixture, processing, layout.rows),
        batches_ahead=batches_ahead,
        read_budget=read_budget,
        samples_per_read=_samples_per_read(mixture, schedule, read_budget),
    )


def _default_read_ahead(schedule: Schedule, batch_bytes: int) -> int:
    if isinstance(schedule.order, InterleavedOrder):
        return _DEFAULT_INTERLEAVED_READ_AHEAD
    return _DEFAULT_GLOBAL_READ_AHEAD + 2 * batch_bytes


def _batches_ahead(read_ahead: int, batch_bytes: int) -> int:
    """Take three batches if that leaves half of `read_ahead` for reads, else two if they fit, and always one."""
    if 3 * batch_bytes <= read_ahead // 2:
        return 3
    if 2 * batch_bytes <= read_ahead:
        return 2
    return 1


def _check_batches_fit(layout: BatchLayout, batches_ahead: int) -> None:
    needed_bytes = (batches_ahead + _BATCHES_HELD_BY_CALLER) * layout.nbytes
    if needed_bytes > total_memory():
        raise ConfigError(
            f"A batch of {layout.rows:,} takes {format_bytes(layout.nbytes)}, and the loader "
            f"{format_bytes(needed_bytes)}, but this machine has {format_bytes(total_memory())}. Lower batch_size."
        )


def _default_workers(mixture: Mixture, processing: Processing, batch_rows: int) -> int:
    decodes = any(version.manifest.codec != "raw" for version in mixture.versions)
    converts = mixture.scales_pictures or mixture.depth_slots
    computes = decodes or converts or processing.changes_pictures or processing.pickled_transform
    limit = _MAX_COMPUTING_WORKERS if computes else _MAX_COPYING_WORKERS
    return min(limit, cores(), batch_rows)


def _samples_per_read(mixture: Mixture, schedule: Schedule, read_budget: int) -> int:
    """Choose how many consecutive samples one request fetches.

    The interleaved order takes samples in turn from many lanes, and each lane goes through a run of consecutive
    samples. So every lane of this rank holds one read in memory at all times. That read is the whole run if the budget
    allows it, and otherwise the run is split into as few equal reads as fit.
    """
    order = schedule.order
    if not isinstance(order, InterleavedOrder):
        return 1
    if order.lanes % schedule.world_size != 0:
        return 1  # a lane's consecutive samples then go to different ranks
    lanes_per_rank = order.lanes // schedule.world_size
    samples_that_fit = _samples_that_fit(mixture, bytes_per_lane=read_budget // lanes_per_rank)
    reads_per_run = math.ceil(order.run_length / samples_that_fit)
    return math.ceil(order.run_length / reads_per_run)


def _samples_that_fit(mixture: Mixture, bytes_per_lane: int) -> int:
    """Estimate how many consecutive samples can be read into `bytes_per_lane`. The result is at least 1."""
    bytes_per_step = max(1, mixture.stored_bytes)
    # A sample has the pictures at these offsets from its own step: [0], or [-2, -1, 0] with a history of two.
    offsets = mixture.picture_offsets

    # At worst, samples have no picture in common, and a gap before each is read along with it.
    bytes_per_sample = len(offsets) * bytes_per_step + MAX_GAP
    samples = max(1, bytes_per_lane // bytes_per_sample)

    if all(view.selection.is_contiguous for view in mixture.views):
        # If every step is a sample, their windows overlap: n samples cover only n + window_span steps.
        largest_stride = max(view.stride for view in mixture.views)
        window_span = (offsets[-1] - offsets[0]) * largest_stride
        steps_that_fit = bytes_per_lane // bytes_per_step
        samples = max(samples, steps_that_fit - window_span)
    return samples
