"""Sets up the loader's `relative=` option, which gives a chunk's actions as differences from the sample's state.

`open_mixture` calls `make_relative` on each dataset's view. That pairs action dimensions with state dimensions and
measures new statistics for the differences. The subtraction itself happens later, as each batch is made.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from roboshard.errors import ConfigError
from roboshard.loaders.views.actions import ActionClassifier
from roboshard.loaders.views.selection import select_training_steps
from roboshard.loaders.views.vector import RowStream
from roboshard.loaders.views.view import RelativeDimensions, View
from roboshard.transforms.normalization import Floats, measure_all

MAX_MEASURED_CHUNKS = 100_000  # The statistics come from at most this many evenly spaced chunks.
_CHUNKS_AT_ONCE = 1024


def make_relative(view: View, relative: bool | dict[int | str, int | str] | None, action_kind: str | None) -> View:
    """Return the view with relative action dimensions, and with statistics measured for them.

    Args:
        view: One dataset's view, with its dimensions still in their recorded order.
        relative: True for all dimensions but the grippers, or a mapping from action dimensions to the state dimensions
            to subtract, by name or index. False or None leaves the view as it is.
        action_kind: "position" skips the check that the dimensions look like positions.
    """
    if not relative:
        return view
    classifier = ActionClassifier(view)
    if relative is True:
        pairs = _pair_all_but_grippers(view, classifier)
    else:
        action_indices = view.action.find_dimensions("relative", tuple(relative.keys()))
        state_indices = view.state.find_dimensions("relative", tuple(relative.values()))
        pairs = dict(zip(action_indices, state_indices, strict=True))
    if action_kind != "position":
        classifier.check_relative(pairs)
    view = replace(view, relative=RelativeDimensions(action=list(pairs.keys()), state=list(pairs.values())))
    return _with_relative_statistics(view)


def relative_training_actions(view: View) -> RowStream:
    """Return the actions of training chunks with the state subtracted, not normalized, and without padding steps."""
    training = select_training_steps(view.version)
    chunk_count = min(len(training), MAX_MEASURED_CHUNKS)
    evenly_spaced_samples = np.arange(chunk_count) * len(training) // chunk_count
    block_count = math.ceil(chunk_count / _CHUNKS_AT_ONCE)
    row_blocks = np.array_split(training.rows(evenly_spaced_samples), block_count)

    action_count = 0
    for rows in row_blocks:
        _, is_pad = view.window(rows, view.action_offsets)
        action_count += int((~is_pad).sum())

    def read_blocks() -> Iterator[Floats]:
        for rows in row_blocks:
            action_rows, is_pad = view.window(rows, view.action_offsets)
            chunks = view.subtract_state(view.action.take(action_rows), view.state.take(rows))
            yield chunks[~is_pad]

    return RowStream(action_count, read_blocks)


def _pair_all_but_grippers(view: View, classifier: ActionClassifier) -> dict[int, int]:
    """Map action dimensions to state dimensions: by name if both have the same distinct names, otherwise by index."""
    action_names = view.action.statistics.names
    state_names = view.state.statistics.names
    if len(action_names) != len(state_names):
        raise ConfigError(
            f"{view.name} has {len(action_names)} action and {len(state_names)} state dimensions, "
            "so relative=True is unclear. Pair them, as in relative={0: 0, 1: 1}."
        )
    pair_by_name = set(action_names) == set(state_names) and len(set(action_names)) == len(action_names)
    pairs = {}
    for index, name in enumerate(action_names):
        if not classifier.is_gripper(index):
            pairs[index] = state_names.index(name) if pair_by_name else index
    return pairs


def _with_relative_statistics(view: View) -> View:
    """Measure the relative dimensions again. The absolute ones keep their statistics."""
    statistics = view.action.statistics
    indices = view.relative.action
    actions = relative_training_actions(view)

    def read_relative_columns() -> Iterator[Floats]:
        for block in actions.read_blocks():
            yield block[:, indices]

    names = [statistics.names[index] for index in indices]
    measured = measure_all(names, actions.row_count, read_relative_columns).using(statistics.method)
    dimensions = list(statistics.dimensions)
    for index, dimension in zip(indices, measured.dimensions, strict=True):
        dimensions[index] = dimension
    statistics = replace(statistics, dimensions=tuple(dimensions))
    return view.with_vector(replace(view.action, statistics=statistics))
