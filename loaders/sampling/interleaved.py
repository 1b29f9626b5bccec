"""The interleaved order, which mixes batches as well as a full shuffle does but needs far fewer requests.

A run is a few consecutive samples, which one request can fetch. The runs are shuffled as wholes, and the shuffled
sequence is cut into equal strips, called lanes. Positions then take one sample from each lane in turn. With runs
A, B, C, ... of four samples:

    lane 0   A0 A1 A2 A3 | E0 E1 E2 E3 | ...
    lane 1   B1 B2 B3 | D0 D1 D2 D3 | ...        Positions go down the columns: A0 B1 C2 A1 B2 C3 A2 B3 F0 ...
    lane 2   C2 C3 | F0 F1 F2 F3 | ...

Lanes start at different offsets in a run, so that they do not all need a new request at the same moment. The samples
that a lane skips for this come at its end.
"""

from dataclasses import dataclass

import numpy as np

from roboshard.loaders.sampling.order import GlobalOrder
from roboshard.transforms.chunking import Ints


@dataclass(frozen=True)
class InterleavedOrder:
    """Takes samples in turn from the lanes of a shuffle of runs. Its length is the number of positions in an epoch.

    Attributes:
        shuffled_runs: The shuffle of whole runs, which is cut into lanes.
        lanes: The number of lanes.
    """

    shuffled_runs: GlobalOrder
    lanes: int

    def __len__(self) -> int:
        return len(self.shuffled_runs)

    @property
    def run_length(self) -> int:
        """The number of samples in a run."""
        return self.shuffled_runs.run_length

    def samples(self, epoch: int, positions: Ints) -> tuple[Ints, Ints]:
        """Look up the samples at some positions.

        Args:
            epoch: The epoch's number.
            positions: (N,), each below `len(self)`.

        Returns:
            Two arrays (N,): the index of each position's dataset, and the index of its sample in that dataset.
        """
        lane_starts, offsets_in_lane = self._locate(positions)
        return self.shuffled_runs.samples(epoch, lane_starts + offsets_in_lane)

    def offsets_in_read(self, positions: Ints, samples_per_read: int) -> Ints:
        """Count, for each position, the samples that come before it in the request that fetches it.

        Args:
            positions: (N,), each below `len(self)`.
            samples_per_read: A run is fetched in requests of this many samples. No request spans two lanes.

        Returns:
            (N,), which is 0 where a position's sample is the first of its request.
        """
        lane_starts, offsets_in_lane = self._locate(positions)
        offsets_in_run = (lane_starts + offsets_in_lane) % self.run_length
        return np.asarray(np.minimum(offsets_in_run % samples_per_read, offsets_in_lane))

    def _locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return where each position's lane starts in `shuffled_runs`, and the position's offset in that lane."""
        column, lane = np.divmod(positions, self.lanes)
        # If the samples do not divide evenly, the first `long_lanes` lanes have one more.
        short_length, long_lanes = divmod(len(self), self.lanes)
        lane_starts = lane * short_length + np.minimum(lane, long_lanes)
        lane_lengths = np.where(lane < long_lanes, short_length + 1, short_length)

        first_offset_in_run = lane * self.run_length // self.lanes
        skipped = (first_offset_in_run - lane_starts) % self.run_length
        return lane_starts, (column + skipped) % lane_lengths
