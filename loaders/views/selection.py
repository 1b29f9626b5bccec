"""Which steps of a version are samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from roboshard.format.layers import record_counts
from roboshard.format.manifest import Layer
from roboshard.loaders.shared_memory import SharedArray
from roboshard.store.version import Version
from roboshard.transforms.chunking import Ints, Mask

_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Selection:
    """Takes `counts` evenly spaced steps from each of some spans. It grows with episodes, and not with samples."""

    starts: Ints
    lengths: Ints
    counts: Ints
    moving: SharedArray | None  # if set, the spans are of this list of rows, which leaves out the idle ones
    spacing: int = 1  # rows from one of a span's entries to the next

    @cached_property
    def _ends(self) -> Ints:
        return np.cumsum(self.counts)

    @property
    def is_contiguous(self) -> bool:
        """Whether an episode's samples are all of its steps."""
        return self.moving is None and self.spacing == 1 and np.array_equal(self.counts, self.lengths)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self.counts) else 0

    def rows(self, samples: Ints) -> Ints:
        """The rows of the index and the tracks that these samples are."""
        span = self._ends.searchsorted(samples, side="right")
        count = self.counts[span]
        within = samples - self._ends[span] + count
        places = self.starts[span] + within * (self.lengths[span] - 1) // np.maximum(count - 1, 1) * self.spacing
        return places if self.moving is None else self.moving.array[places].astype(np.int64)


def select(
    version: Version,
    chosen: Mask,
    idle: float | None = None,
    cap: int | None = None,
    layer: Layer | None = None,
    margins: tuple[int, int] = (0, 0),
) -> Selection:
    """The steps of the chosen episodes: within the margins, not idle, and then at most `cap` of each, first to last.

    `margins` are the numbers of steps that are left out at each episode's start and at its end.
    """
    episodes = version.episodes[chosen]
    spacing = (layer and layer.stride) or 1
    before, after = margins
    before += -before % spacing  # a layer has a record only at every so many steps
    starts = episodes["start"] + np.minimum(before, episodes["length"])
    lengths = np.maximum(episodes["length"] - before - after, 0)
    moving = None
    if idle is not None:
        moving = _moving_rows(version, idle)
        rows = moving.array
        stops = rows.searchsorted((starts + lengths).astype(rows.dtype))
        starts = rows.searchsorted(starts.astype(rows.dtype))
        lengths = stops - starts
    if layer:
        lengths = record_counts(lengths, layer.stride)
    counts = lengths if cap is None else np.minimum(lengths, cap)
    return Selection(starts, lengths, counts, moving, spacing)


def _moving_rows(version: Version, threshold: float) -> SharedArray:
    """In ascending order."""
    moving = SharedArray((version.samples,), np.uint32 if version.samples < 2**32 else np.int64)
    count = 0
    for rows in _find_moving(version, threshold):
        moving.array[count : count + len(rows)] = rows
        count += len(rows)
    moving.array = moving.array[:count]
    return moving


def _find_moving(version: Version, threshold: float) -> Iterator[Ints]:
    """Rows after which the state or the action changes. Looking at both suits position and velocity control alike."""
    total, episodes = len(version.index), version.episodes
    lasts = episodes["start"] + episodes["length"] - 1
    for start in range(0, total, _ROWS_AT_ONCE):
        rows = np.arange(start, min(start + _ROWS_AT_ONCE, total))
        episode = lasts.searchsorted(rows)
        # An episode's last step has no next one, and is judged by the one before it.
        other = np.where(rows < lasts[episode], rows + 1, np.maximum(rows - 1, episodes["start"][episode]))
        moves = other == rows
        for name, statistics in (("state", version.manifest.state), ("action", version.manifest.action)):
            first = max(start - 1, 0)
            values = version.track(name).span(first, start + _ROWS_AT_ONCE + 1)
            change = abs(values[other - first] - values[rows - first])
            moves |= (change > threshold * statistics.vector("std")).any(axis=1)
        yield rows[moves]
