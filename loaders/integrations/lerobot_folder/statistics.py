"""Measures the content of LeRobot's meta/stats.json, which its policies normalize with.

The version's own statistics will not do: LeRobot needs more quantiles, those of pictures, and the values exactly as the
reader gives them. A "row" is a step's position among all of the version's steps.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from roboshard.errors import ConfigError
from roboshard.format.manifest import Camera
from roboshard.format.npy import Array
from roboshard.loaders.integrations.lerobot_folder.features import Features, dimension_names
from roboshard.loaders.integrations.lerobot_folder.pointer import FolderOptions
from roboshard.loaders.integrations.recorded import RecordedSteps
from roboshard.loaders.views.relative import MAX_MEASURED_CHUNKS
from roboshard.transforms.chunking import Ints
from roboshard.transforms.normalization import measure

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_STATISTIC_NAMES = ("mean", "std", "min", "max", *_QUANTILES)
_ROWS_AT_ONCE = 1 << 16
_PICTURES_AT_ONCE = 16
_MAX_PICTURES = 128  # A camera's statistics come from this many evenly spaced steps,
_PIXELS_PER_PICTURE = 10_000  # and from about this many pixels of each picture.

# One feature's entry of stats.json: for each statistic a list with a value for each dimension, and also "count".
FeatureStats = dict[str, Any]


def measure_features(steps: RecordedSteps, features: Features, options: FolderOptions) -> dict[str, FeatureStats]:
    """Measure every feature over the chosen episodes. One that has a dimension with no finite value is left out."""
    rows = steps.selection.rows(np.arange(len(steps.selection)))
    stats = {key: _measure_camera(steps, camera, rows) for key, camera in features.cameras.items()}
    for key, column in features.columns.items():
        stats[key] = _measure_rows(partial(steps.numbers, column), column.width, rows, _ROWS_AT_ONCE)
    if options.relative_chunk:
        stats["action"] = _measure_relative_actions(steps, rows, options.relative_chunk, options.relative_exclude)
    return {key: feature_stats for key, feature_stats in stats.items() if feature_stats}


def _measure_rows(read: Callable[[Ints], Array], width: int, rows: Ints, rows_at_once: int) -> FeatureStats:
    """Measure the values (n, width) that `read` gives for blocks of these rows."""
    blocks = _split_into_blocks(rows, rows_at_once)

    def read_dimensions() -> Iterator[Array]:
        # Exact quantiles need all of a dimension's values in memory, so only one dimension is held at a time.
        for index in range(width):
            yield np.concatenate([read(block)[:, index].astype(np.float32) for block in blocks])

    return _measure_dimensions(read_dimensions())


def _measure_dimensions(dimensions: Iterator[Array]) -> FeatureStats:
    """Measure the finite values of each dimension, given as float32 (N,). Return {} if some dimension has none."""
    stats: FeatureStats = {name: [] for name in _STATISTIC_NAMES}
    for values in dimensions:
        finite = values[np.isfinite(values)]
        if not len(finite):
            return {}
        measured = measure("", finite)
        quantiles = np.quantile(finite, list(_QUANTILES.values())).tolist()
        results = (measured.mean, measured.std, measured.min, measured.max, *quantiles)
        for name, result in zip(_STATISTIC_NAMES, results, strict=True):
            stats[name].append(result)
        stats["count"] = [len(finite)]
    return stats


def _measure_camera(steps: RecordedSteps, camera: Camera, rows: Ints) -> FeatureStats:
    """Measure each colour channel on a scale of 0 to 1. Each statistic has the shape (3, 1, 1), as LeRobot's do."""
    sampled_rows = _evenly_spaced(rows, _MAX_PICTURES)
    pixel_step = max(1, round((camera.height * camera.width / _PIXELS_PER_PICTURE) ** 0.5))
    pixel_blocks = []
    for block in _split_into_blocks(sampled_rows, _PICTURES_AT_ONCE):
        pictures = steps.pictures([camera], block)[0]
        pixel_blocks.append(pictures[:, ::pixel_step, ::pixel_step].reshape(-1, 3))
    channels = np.concatenate(pixel_blocks).T

    by_channel = _measure_dimensions(channel.astype(np.float32) / 255 for channel in channels)
    stats: FeatureStats = {name: np.reshape(by_channel[name], (3, 1, 1)).tolist() for name in _STATISTIC_NAMES}
    stats["count"] = [len(sampled_rows)]
    return stats


def _measure_relative_actions(
    steps: RecordedSteps, rows: Ints, chunk: int, excluded_words: tuple[str, ...]
) -> FeatureStats:
    """Measure relative actions as LeRobot defines them.

    It takes only chunks that lie wholly within an episode, and subtracts the state at a chunk's first step, dimension
    by dimension. An action dimension whose name contains one of `excluded_words` stays absolute.
    """
    action = steps.whole("action")
    state = steps.whole("state")
    if state.width < action.width:
        raise ConfigError(
            f"The state has {state.width} dimensions and the action {action.width}, "
            "so LeRobot cannot count one from the other. Leave out --relative-chunk."
        )
    names = dimension_names(steps.version.manifest, "action") or [""] * action.width
    is_relative = np.array([not _contains_any(name, excluded_words) for name in names])

    _, last_step_is_pad = steps.window(rows, [chunk - 1])
    chunk_starts = rows[~last_step_is_pad[:, 0]]
    if not len(chunk_starts):
        raise ConfigError(f"No episode has the {chunk} steps of --relative-chunk.")

    def read_relative_actions(starts: Ints) -> Array:
        states = steps.numbers(state, starts)[:, None, : action.width]  # (n, 1, A)
        chunks = steps.numbers(action, starts[:, None] + np.arange(chunk))  # (n, chunk, A)
        relative: Array = chunks - states * is_relative
        return relative.reshape(-1, action.width)

    sampled_starts = _evenly_spaced(chunk_starts, MAX_MEASURED_CHUNKS)
    return _measure_rows(read_relative_actions, action.width, sampled_starts, _ROWS_AT_ONCE // chunk)


def _contains_any(name: str, words: tuple[str, ...]) -> bool:
    return any(word.lower() in name.lower() for word in words)


def _evenly_spaced(rows: Ints, max_count: int) -> Ints:
    count = min(len(rows), max_count)
    return rows[np.arange(count) * len(rows) // count]


def _split_into_blocks(rows: Ints, max_size: int) -> list[Ints]:
    return np.array_split(rows, math.ceil(len(rows) / max_size))
