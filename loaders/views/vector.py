"""Reads the state or the action of one dataset version, with the statistics that normalize it.

A version stores each as a track: a table with one row of raw values per step. A `Vector` reads that track, or what the
user's adapter made of it, and knows where its dimensions go in a batch. Every `View` (view.py) has two of them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from roboshard.errors import ConfigError, suggest
from roboshard.format.npy import Array
from roboshard.loaders.options import Dimensions
from roboshard.loaders.preprocessor import Adapter
from roboshard.loaders.shared_memory import SharedArray
from roboshard.loaders.views.selection import select_training_steps
from roboshard.store.version import Version
from roboshard.transforms.chunking import Ints
from roboshard.transforms.normalization import Floats, Method, Statistics, measure_all, padded

_ROWS_AT_ONCE = 1 << 16


class RowStream(NamedTuple):
    """Raw values to measure statistics on, which are read in blocks because they may not fit in memory."""

    row_count: int
    read_blocks: Callable[[], Iterable[Floats]]  # each call goes through all rows again, in blocks of (n, width)


@dataclass(frozen=True)
class Vector:
    """The state or the action of a version.

    A value reaches a batch in three steps: `take` reads it and applies `order`, `statistics` normalize it, and `padded`
    puts it among the batch's dimensions.

    Attributes:
        version: The dataset version.
        track: "state" or "action".
        statistics: Of the dimensions that are kept, in the order that `take` returns them. Their number is the width.
        adapted: With an adapter, its output for every step, float32 (steps, n). This is read instead of the track.
        order: For each kept dimension, its column in the track. Empty if the first columns are kept as they lie.
        batch_indices: Each kept dimension's index in a batch's vector. Empty if they are its first dimensions.
    """

    version: Version
    track: str
    statistics: Statistics
    adapted: SharedArray | None = None
    order: tuple[int, ...] = ()
    batch_indices: tuple[int, ...] = ()

    def take(self, rows: Ints) -> Floats:
        """Return the raw values at these rows of the version, as float32 (*rows.shape, width)."""
        values = self.version.track(self.track).take(rows) if self.adapted is None else self.adapted.array[rows]
        if self.order:
            values = values[..., self.order]
        return values[..., : self.statistics.width]

    def padded(self, values: Array, batch_width: int) -> Array:
        """Spread values (..., width) over a batch's (..., batch_width), with zeros in the other dimensions."""
        return padded(values, batch_width, self.batch_indices)

    def reordered(self, order: tuple[int, ...]) -> "Vector":
        """Return a copy that keeps these columns of the track, in this order. It must not have an order yet."""
        dimensions = tuple(self.statistics.dimensions[column] for column in order)
        return replace(self, statistics=replace(self.statistics, dimensions=dimensions), order=order)

    def truncated(self, width: int) -> "Vector":
        """Return a copy that keeps only the first `width` dimensions."""
        dimensions = self.statistics.dimensions[:width]
        return replace(self, statistics=replace(self.statistics, dimensions=dimensions))

    def find_dimensions(self, option: str, dimensions: Dimensions) -> list[int]:
        """Return the index of each dimension that a user gave by name or by index. `option` is named in the error."""
        names = self.statistics.names
        indices = []
        for dimension in dimensions:
            if isinstance(dimension, str) and dimension in names:
                indices.append(names.index(dimension))
            elif isinstance(dimension, int) and 0 <= dimension < len(names):
                indices.append(dimension)
            else:
                raise ConfigError(
                    f"{option}: the {self.track} of {self.version.name} has {len(names)} dimensions, "
                    f"and no {dimension!r}. {suggest(str(dimension), names)}"
                )
        return indices

    def training_values(self) -> RowStream:
        """Return the raw values at every step of the training split."""
        training = select_training_steps(self.version)

        def read_blocks() -> Iterator[Floats]:
            for start in range(0, len(training), _ROWS_AT_ONCE):
                samples = np.arange(start, min(start + _ROWS_AT_ONCE, len(training)))
                yield self.take(training.rows(samples))

        return RowStream(len(training), read_blocks)


def open_vector(
    version: Version, dataset_name: str, track: str, adapter: Adapter | None, method: Method | None
) -> Vector:
    """Open the "state" or "action" track, normalized by `method`, or if that is None by the version's own method.

    An adapter is applied to every step now, and the statistics are then measured on its output.
    """
    stored_statistics: Statistics = getattr(version.manifest, track)
    method = method or stored_statistics.method
    if adapter is not None:
        adapted = _apply_adapter(version, dataset_name, track, adapter)
        statistics = _measure_adapted(version, track, adapted.array)
        return Vector(version, track, statistics.using(method), adapted)
    if method == stored_statistics.method:
        # The stored offsets and scales are kept as they are, since the numbers in the shards were made with them.
        return Vector(version, track, stored_statistics)
    return Vector(version, track, stored_statistics.using(method))


def _apply_adapter(version: Version, dataset_name: str, track: str, adapter: Adapter) -> SharedArray:
    """Return the adapter's output for every step, as float32 (steps, n) in memory that the workers share."""
    raw = version.track(track).span(0, len(version.index))
    # The adapter gets copies, since the track is read-only and an adapter may change its argument.
    width = np.asarray(adapter(raw[0].copy(), dataset_name)).size
    shared = SharedArray((len(raw), width), np.float32)
    adapted = shared.array
    for row, raw_vector in enumerate(raw):
        result = np.asarray(adapter(raw_vector.copy(), dataset_name), np.float32)
        if result.shape != (width,) or not np.isfinite(result).all():
            raise ConfigError(
                f"{track}_adapter gave {result} for {dataset_name}; it must give finite vectors of one length."
            )
        adapted[row] = result
    return shared


def _measure_adapted(version: Version, track: str, adapted: Floats) -> Statistics:
    """Measure an adapter's output (steps, n) over the training episodes. Its dimensions are named like "state[0]"."""
    training = select_training_steps(version)
    names = [f"{track}[{index}]" for index in range(adapted.shape[1])]

    def read_episodes() -> Iterator[Floats]:
        for start, length in zip(training.starts, training.lengths, strict=True):
            yield adapted[start : start + length]

    return measure_all(names, len(training), read_episodes)
