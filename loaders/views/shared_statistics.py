"""Applies the loader's `statistics=` option, which normalizes all datasets of a mixture with the same numbers.

By default each dataset keeps its own statistics. `statistics="pooled"` measures one set over all the datasets, and
`statistics=REF` borrows another version's. `open_mixture` calls this last, once the batch's dimensions are laid out.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from roboshard.errors import ConfigError, suggest
from roboshard.loaders.views.relative import relative_training_actions
from roboshard.loaders.views.view import View
from roboshard.store.version import Version
from roboshard.transforms.normalization import Dimension, Floats, Method, Statistics, measure_all

# One dimension of a batch, as `{dataset's position in the mixture: index of the dataset's dimension that fills it}`.
BatchDimension = dict[int, int]


class _GroupKey(NamedTuple):
    """Batch dimensions that agree in both of these are measured on the same rows, so they can be read together."""

    datasets: tuple[int, ...]  # the positions of the datasets that fill the dimension
    is_relative: bool


def pool_statistics(track: str, views: list[View]) -> list[View]:
    """Measure each batch dimension of the "state" or "action" over the training steps of all datasets that fill it."""
    method = _common_method(track, views)
    dimensions_by_dataset = [list(view.vector(track).statistics.dimensions) for view in views]
    for key, group in _group_batch_dimensions(track, views).items():
        measured = _measure_group(track, views, key, group)
        for batch_dimension, pooled in zip(group, measured.dimensions, strict=True):
            # The dimension stays unnormalized only if every dataset left it so. Each dataset keeps its name for it.
            exempt = all(dimensions_by_dataset[dataset][index].exempt for dataset, index in batch_dimension.items())
            for dataset, index in batch_dimension.items():
                name = dimensions_by_dataset[dataset][index].name
                dimensions_by_dataset[dataset][index] = replace(pooled, name=name, exempt=exempt)

    step_count = sum(view.vector(track).statistics.count for view in views)
    return [
        _with_statistics(view, track, Statistics(method, step_count, tuple(dimensions)).using(method))
        for view, dimensions in zip(views, dimensions_by_dataset, strict=True)
    ]


def _common_method(track: str, views: list[View]) -> Method:
    methods = {view.vector(track).statistics.method for view in views}
    if len(methods) > 1:
        raise ConfigError(f"The datasets are normalized by {' and '.join(sorted(methods))}. Pass normalize=.")
    return methods.pop()


def _group_batch_dimensions(track: str, views: list[View]) -> dict[_GroupKey, list[BatchDimension]]:
    """Find what fills each dimension of the batch, and group the dimensions that can be measured together."""
    batch_dimensions: defaultdict[int, BatchDimension] = defaultdict(dict)
    for dataset, view in enumerate(views):
        vector = view.vector(track)
        batch_indices = vector.batch_indices or range(vector.statistics.width)
        for index, batch_index in enumerate(batch_indices):
            batch_dimensions[batch_index][dataset] = index

    groups = defaultdict(list)
    for batch_index, batch_dimension in batch_dimensions.items():
        is_relative = [
            track == "action" and index in views[dataset].relative.action for dataset, index in batch_dimension.items()
        ]
        if any(is_relative) and not all(is_relative):
            raise ConfigError(
                f"Dimension {batch_index} of the action is relative in some datasets and absolute in others, "
                "so it has no pooled statistics. Change relative=, or pass action_slots=."
            )
        key = _GroupKey(datasets=tuple(batch_dimension.keys()), is_relative=all(is_relative))
        groups[key].append(batch_dimension)
    return groups


def _measure_group(track: str, views: list[View], key: _GroupKey, group: list[BatchDimension]) -> Statistics:
    """Return statistics with one unnamed dimension for each batch dimension of the group."""
    if key.is_relative:
        streams = {dataset: relative_training_actions(views[dataset]) for dataset in key.datasets}
    else:
        streams = {dataset: views[dataset].vector(track).training_values() for dataset in key.datasets}

    def read_blocks() -> Iterator[Floats]:
        for dataset, stream in streams.items():
            columns = [batch_dimension[dataset] for batch_dimension in group]
            for block in stream.read_blocks():
                yield block[:, columns]

    row_count = sum(stream.row_count for stream in streams.values())
    return measure_all([""] * len(group), row_count, read_blocks)


def borrow_statistics(track: str, view: View, lender: Version, method: Method | None) -> View:
    """Give the view's "state" or "action" the statistics that `lender` has for the dimensions of the same names.

    If `method` is None, the lender's normalization method is taken too.
    """
    vector = view.vector(track)
    if vector.adapted is not None or (track == "action" and view.relative.action):
        raise ConfigError(
            f"{lender.name} has statistics of recorded values, and relative= or an adapter changes the {track}. "
            "Pass statistics='pooled', or leave it out."
        )
    statistics: Statistics = getattr(lender.manifest, track)
    if statistics.names != vector.statistics.names:
        dimensions = tuple(_find_dimension(track, name, lender) for name in vector.statistics.names)
        statistics = replace(statistics, dimensions=dimensions)

    method = method or statistics.method
    for original, borrowed in zip(vector.statistics.dimensions, statistics.dimensions, strict=True):
        if method != "none" and _is_too_narrow(borrowed, original):
            raise ConfigError(
                f"{original.name} of the {track} barely moves in {lender.name}, and has other values in {view.name}, "
                "which those statistics would lose or blow up. Pass statistics='pooled'."
            )
    if method != statistics.method:
        statistics = statistics.using(method)
    return _with_statistics(view, track, statistics)


def _find_dimension(track: str, name: str, lender: Version) -> Dimension:
    """Return the lender's statistics of the one dimension that has this name."""
    statistics: Statistics = getattr(lender.manifest, track)
    if statistics.names.count(name) != 1:
        raise ConfigError(
            f"statistics= pairs dimensions by name, and the {track} of {lender.name} has no single {name!r}. "
            f"{suggest(name, statistics.names)}"
        )
    return statistics.dimensions[statistics.names.index(name)]


def _is_too_narrow(borrowed: Dimension, original: Dimension) -> bool:
    """Whether a dimension was all but constant in the lender, and takes other values in the dataset that borrows."""
    combined = replace(borrowed, min=min(original.min, borrowed.min), max=max(original.max, borrowed.max))
    return not borrowed.exempt and borrowed.barely_moves and not combined.barely_moves


def _with_statistics(view: View, track: str, statistics: Statistics) -> View:
    return view.with_vector(replace(view.vector(track), statistics=statistics))
