"""Chooses which steps of a dataset version are samples, and maps sample numbers to rows.

A row is a step's position in the version's tables, where all episodes lie one after another. Samples are numbered
from 0 over the steps that the loader's options keep. The sampler shuffles sample numbers, and `Selection.rows` turns
them into the rows to read.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from roboshard.errors import ConfigError
from roboshard.format.layers import record_counts
from roboshard.format.manifest import Layer
from roboshard.loaders.shared_memory import SharedArray
from roboshard.store.version import Version
from roboshard.transforms.chunking import Ints, Mask

_ROWS_AT_ONCE = 1 << 16


class Margins(NamedTuple):
    """How many steps at the start and at the end of every episode are not samples."""

    start: int
    end: int


NO_MARGINS = Margins(start=0, end=0)


@dataclass(frozen=True)
class Selection:
    """The samples of a version, stored as one span for each chosen episode so that nothing is kept per sample.

    Episode `e` has `lengths[e]` candidate steps, at `starts[e]`, `starts[e] + spacing` and so on. `counts[e]` of the
    candidates are samples, evenly spaced from the first candidate to the last.
    """

    starts: Ints  # (episodes,): rows, or indices into `moving` if that is set
    lengths: Ints  # (episodes,)
    counts: Ints  # (episodes,)
    moving: SharedArray | None  # with drop_idle=, the version's rows that are not idle, in ascending order
    spacing: int = 1  # above 1 if a latent layer has a record only at every so many steps

    @cached_property
    def _sample_ends(self) -> Ints:
        """For each episode, the number of its last sample plus 1."""
        return np.cumsum(self.counts)

    @property
    def is_contiguous(self) -> bool:
        """Whether consecutive samples of an episode are always consecutive steps."""
        return self.moving is None and self.spacing == 1 and np.array_equal(self.counts, self.lengths)

    def __len__(self) -> int:
        return int(self._sample_ends[-1]) if len(self.counts) else 0

    def rows(self, samples: Ints) -> Ints:
        """Return the row in the version's tables for each sample number."""
        episode = self._sample_ends.searchsorted(samples, side="right")
        count = self.counts[episode]
        sample_in_episode = samples - self._sample_ends[episode] + count
        candidate = sample_in_episode * (self.lengths[episode] - 1) // np.maximum(count - 1, 1)
        positions: Ints = self.starts[episode] + candidate * self.spacing
        if self.moving is None:
            return positions
        return self.moving.array[positions].astype(np.int64)


def select(
    version: Version,
    episode_mask: Mask,
    idle_threshold: float | None = None,
    max_steps_per_episode: int | None = None,
    layer: Layer | None = None,
    margins: Margins = NO_MARGINS,
) -> Selection:
    """Choose the samples of some episodes. The margins are cut first, then idle steps, and the cap applies last.

    Args:
        version: The dataset version.
        episode_mask: (episodes,), true for the episodes to take samples from.
        idle_threshold: If set, a step is left out when nothing changes after it by more than this many standard
            deviations.
        max_steps_per_episode: If set, at most this many evenly spaced steps of each episode are kept.
        layer: If set, only the steps at which this latent layer has a record are kept.
        margins: The steps to leave out at both ends of every episode.
    """
    episodes = version.episodes[episode_mask]
    spacing = layer.stride if layer and layer.stride else 1
    # The first sample must fall on one of the layer's records, so the margin is rounded up to a multiple of `spacing`.
    start_margin = math.ceil(margins.start / spacing) * spacing
    starts = episodes["start"] + np.minimum(start_margin, episodes["length"])
    lengths = np.maximum(episodes["length"] - start_margin - margins.end, 0)

    moving_rows = None
    if idle_threshold is not None:
        moving_rows = _collect_moving_rows(version, idle_threshold)
        # From here on the spans index the list of moving rows. Matching its dtype saves searchsorted a copy of it.
        rows = moving_rows.array
        stops = rows.searchsorted((starts + lengths).astype(rows.dtype))
        starts = rows.searchsorted(starts.astype(rows.dtype))
        lengths = stops - starts

    if layer:
        lengths = record_counts(lengths, layer.stride)
    counts = lengths if max_steps_per_episode is None else np.minimum(lengths, max_steps_per_episode)
    return Selection(starts, lengths, counts, moving_rows, spacing)


def select_training_steps(version: Version) -> Selection:
    """Select every step of the training split. Statistics are measured on these, whichever split a loader reads."""
    is_training = version.in_split("train")
    if not is_training.any():
        raise ConfigError(f"{version} has no training episode to take statistics from.")
    return select(version, is_training)


def _collect_moving_rows(version: Version, threshold: float) -> SharedArray:
    """Return the rows that are not idle, in ascending order, in memory that the workers share."""
    dtype = np.uint32 if version.samples < 2**32 else np.int64
    moving_rows = SharedArray((version.samples,), dtype)
    count = 0
    for rows in _find_moving_rows(version, threshold):
        moving_rows.array[count : count + len(rows)] = rows
        count += len(rows)
    moving_rows.array = moving_rows.array[:count]
    return moving_rows


def _find_moving_rows(version: Version, threshold: float) -> Iterator[Ints]:
    """Yield, block by block, the rows after which a dimension changes by over `threshold` standard deviations.

    Both the state and the action are looked at, which suits position control and velocity control alike.
    """
    total_rows = len(version.index)
    first_rows = version.episodes["start"]
    last_rows = first_rows + version.episodes["length"] - 1
    for block_start in range(0, total_rows, _ROWS_AT_ONCE):
        rows = np.arange(block_start, min(block_start + _ROWS_AT_ONCE, total_rows))
        episode = last_rows.searchsorted(rows)
        # Each step is compared with the next one. An episode's last step is compared with the previous one instead.
        previous_rows = np.maximum(rows - 1, first_rows[episode])
        neighbours = np.where(rows < last_rows[episode], rows + 1, previous_rows)
        is_moving = neighbours == rows  # an episode of one step has nothing to compare with, and is kept

        read_start = max(block_start - 1, 0)  # a neighbour can lie one row outside the block
        for track, statistics in (("state", version.manifest.state), ("action", version.manifest.action)):
            values = version.track(track).span(read_start, block_start + _ROWS_AT_ONCE + 1)
            change = abs(values[neighbours - read_start] - values[rows - read_start])
            is_moving |= (change > threshold * statistics.vector("std")).any(axis=1)
        yield rows[is_moving]
