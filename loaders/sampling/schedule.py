"""Cuts an epoch into training steps, and each step into one batch for each rank.

A position is an index into the epoch's order of samples. A step takes `batch_size * world_size` consecutive positions.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from roboshard.loaders.sampling.interleaved import InterleavedOrder
from roboshard.loaders.sampling.order import GlobalOrder
from roboshard.transforms.chunking import Ints


class TrainingStep(NamedTuple):
    """The positions in the epoch that one training step takes.

    Attributes:
        begin: The first position that any rank takes.
        end: The position after the last one, which is at most the epoch's length.
        positions: int64 (B,), the position of each row of this rank's batch. Those past the epoch's end are repeats,
            which pad the last step when there are several ranks.
    """

    begin: int
    end: int
    positions: Ints


@dataclass(frozen=True)
class Schedule:
    """One rank's batches in an epoch.

    In its methods, `start` is the position at which the first step begins: 0, or where a saved state stopped.

    Attributes:
        order: Gives the sample at each position, and the epoch's length.
        batch_size: The samples in one rank's batch.
        world_size: The number of ranks.
        rank: This process's rank.
        drop_last: Whether a last step that is not full is left out.
    """

    order: GlobalOrder | InterleavedOrder
    batch_size: int
    world_size: int
    rank: int
    drop_last: bool

    @property
    def global_batch_size(self) -> int:
        """The number of positions in a step, over all ranks."""
        return self.batch_size * self.world_size

    @property
    def batch_rows(self) -> int:
        """The most rows that a batch has. A single rank's batches are not padded, so they never exceed the epoch."""
        return min(self.batch_size, len(self.order)) if self.world_size == 1 else self.batch_size

    def step_count(self, start: int = 0) -> int:
        """Count the steps from `start` to the epoch's end. The count is the same on every rank."""
        full_steps, left_over = divmod(len(self.order) - start, self.global_batch_size)
        if left_over and not self.drop_last:
            return full_steps + 1
        return full_steps

    def row_offsets(self, start: int) -> Ints:
        """Return the position of each row of this rank's batch, counted from its step's first position."""
        rows = np.arange(self.batch_rows)
        if isinstance(self.order, InterleavedOrder):
            # A rank takes the positions that equal `rank` modulo the world size. The consecutive samples that one
            # request fetches are `lanes` positions apart, so they all go to one rank if the world size divides `lanes`.
            first_offset = (self.rank - start) % self.world_size
            return first_offset + self.world_size * rows
        return self.rank * self.batch_size + rows

    def step(self, start: int, index: int) -> TrainingStep:
        """Return the step that comes `index` steps after `start`."""
        begin = start + index * self.global_batch_size
        end = min(begin + self.global_batch_size, len(self.order))
        positions = begin + self.row_offsets(start)
        if self.world_size == 1:
            positions = positions[: end - begin]  # a single rank's last batch is short, and not padded
        return TrainingStep(begin, end, positions)
