"""A worker's task in the scan: read the numbers and the text of some episodes, and check them.

The scan is a build's first pass over a source, and decodes no picture. For each episode the worker applies the preset's
transforms and the filters, and joins the columns into tracks, which are arrays with one row for each step: the state,
the action, the reward and any extra columns. `scan.py` makes these tasks and collects their results.
"""

import contextlib
import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from roboshard.format.manifest import MAX_WIDTH, canonical_json
from roboshard.format.npy import Array
from roboshard.format.sample import MAX_INSTRUCTION
from roboshard.pipeline import last_step, outliers
from roboshard.pipeline.edits import Edit
from roboshard.pipeline.instructions import conflicts_with
from roboshard.pipeline.presets.transforms import FRAME, Columns
from roboshard.pipeline.schema import Schema
from roboshard.pipeline.sources import BadEpisode, Episode, Source, Steps
from roboshard.pipeline.sources.base import Skimmable
from roboshard.store import scans
from roboshard.store.storage import FileInfo, Storage


@dataclass(frozen=True)
class ScanTask:
    """Some episodes of one source, for a worker to scan.

    Attributes:
        source: The dataset to read.
        schema: Which columns to read, and how to transform and join them.
        episodes: The episodes to scan.
        edits: The user's edits to them, by episode number. Steps that an edit cuts off may hold any value.
        cache: The store that keeps the bytes which are read from a remote source, or None not to keep them.
        may_skim: The numbers of the episodes that may be skimmed, which means fetching their numbers without the
            pictures that lie between them.
    """

    source: Source
    schema: Schema
    episodes: list[Episode]
    edits: dict[int, Edit]
    cache: Storage | None
    may_skim: frozenset[int]

    @property
    def cache_key(self) -> str:
        """A hash that is equal for tasks that will read the same bytes of the source."""
        uids = [episode.uid for episode in self.episodes]
        inputs = (self.source.storage.location, uids, self.schema.source_columns, self.schema.camera_keys)
        return hashlib.sha256(canonical_json(inputs)).hexdigest()


@dataclass(frozen=True)
class EpisodeData:
    """The checked numbers and text of one episode, as a worker sends them back.

    Attributes:
        first_frame: The frame number of the first step that the transforms left.
        tracks: Arrays (steps, width) by name. The track "instruction" is uint32 (steps,) of positions in `texts`.
        column_widths: The name and the width of each column that went into a track.
        texts: The episode's distinct instructions.
        picture_refs: Where each camera's pictures are, in the form that `Source.frames` takes.
        files: The files that the columns were read from.
        warnings: Messages about the episode, by their kind.
        warning_severities: For some kinds of warning, a number by which episodes are ranked, the worst highest.
        conflicting_tasks: The tasks that the episode's metadata lists, if its steps have none of them.
        large_dimensions: Each (track, dimension) with a value so large that it may be an outlier. Only a comparison
            with all the episodes can tell.
        is_skimmed: Whether the pictures were skipped, and with them the checksum of the numbers.
    """

    first_frame: int
    tracks: dict[str, Array]
    column_widths: tuple[tuple[str, int], ...]
    texts: tuple[str, ...]
    picture_refs: tuple[Any, ...]
    files: tuple[FileInfo, ...]
    warnings: dict[str, str]
    warning_severities: dict[str, float]
    conflicting_tasks: tuple[str, ...]
    large_dimensions: tuple[tuple[str, int], ...]
    is_skimmed: bool


def run_scan_task(task: ScanTask) -> list[EpisodeData | BadEpisode | None]:
    """Return for each of the task's episodes its data, or why it is bad, or None if a filter leaves it out."""
    results: list[EpisodeData | BadEpisode | None] = []
    column_names = task.schema.source_columns

    def is_safe_to_cache() -> bool:
        """A suspect result may come from bytes that were damaged on their way, and a rerun should fetch those again."""
        return not any(map(_is_suspect, results))

    caching: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if task.cache:
        caching = scans.saved_in(task.cache, task.cache_key, task.source.storage, is_safe_to_cache)
    with caching, contextlib.closing(task.source):
        for episode in task.episodes:
            try:
                results.append(_scan_episode(task, column_names, episode))
            except BadEpisode as error:
                results.append(error.with_traceback(None))
    return results


def _is_suspect(result: EpisodeData | BadEpisode | None) -> bool:
    if isinstance(result, EpisodeData):
        return bool(result.large_dimensions)
    return isinstance(result, BadEpisode)


def _scan_episode(task: ScanTask, column_names: tuple[str, ...], episode: Episode) -> EpisodeData | None:
    source = task.source
    edit = task.edits.get(episode.number)
    if not isinstance(source, Skimmable):
        return _process_steps(source.read(episode, column_names), task.schema, edit)

    # No checksum has verified the numbers of a skim. So they can accept an episode, but one that looks bad, suspect or
    # filtered out is read again, whole.
    if episode.number in task.may_skim:
        with contextlib.suppress(BadEpisode):
            steps = source.skim(episode, column_names)
            data = _process_steps(steps, task.schema, edit) if steps else None
            if data and not data.large_dimensions:
                return data
    with source.storage.saving_reads(None):  # a whole episode is mostly pictures, which are too large to cache
        return _process_steps(source.read(episode, column_names), task.schema, edit)


def _process_steps(steps: Steps, schema: Schema, edit: Edit | None) -> EpisodeData | None:
    """Turn an episode's columns into checked tracks. Return None if it is filtered out, and raise if it is bad."""
    warnings = dict(steps.warnings)
    columns = _transform_columns(steps, schema, warnings)
    if columns is None:
        return None
    _check_cameras(steps, schema, warnings)

    path = steps.files[0].path
    frames = columns[FRAME][:, 0]
    tracks = {}
    column_widths = []
    for track, names in schema.track_columns.items():
        tracks[track] = _join_columns(track, names, columns, path)
        column_widths += [(name, columns[name].shape[1]) for name in names]

    kept_steps = _steps_kept_by_edit(edit, steps, frames)
    large_dimensions = []
    for track in ("state", "action"):
        values = tracks[track][kept_steps]
        _check_finite(track, values, kept_steps.start, path)
        large_dimensions += [(track, dimension) for dimension in _large_dimensions(values)]

    step_texts = columns[schema.instruction].tolist() if schema.instruction else [""] * len(frames)
    texts, tracks["instruction"] = _number_texts(step_texts, path)
    return EpisodeData(
        first_frame=int(frames[0]),
        tracks=tracks,
        column_widths=tuple(column_widths),
        texts=texts,
        picture_refs=steps.footage,
        files=steps.files,
        warnings=warnings,
        warning_severities=steps.extents,
        conflicting_tasks=steps.listed_tasks if conflicts_with(texts, steps.listed_tasks) else (),
        large_dimensions=tuple(large_dimensions),
        is_skimmed=steps.is_skimmed,
    )


def _transform_columns(steps: Steps, schema: Schema, warnings: dict[str, str]) -> Columns | None:
    """Apply the transforms, and drop a last step whose action is a filler, which adds an entry to `warnings`."""
    frames = steps.first_frame + np.arange(steps.length)
    columns = steps.columns | {FRAME: frames[:, None]}
    has_filler = steps.ends_without_action and last_step.has_filler_action(columns, schema.source_action_columns)
    if has_filler:
        columns = last_step.make_last_action_finite(columns, schema.source_action_columns)
    for transform in schema.transforms:
        transformed = transform(columns)
        if transformed is None:
            return None
        columns = transformed
    # A transform may have dropped the last step already.
    if has_filler and columns[FRAME][-1, 0] == frames[-1] and len(columns[FRAME]) > 1:
        columns = last_step.drop_last_step(columns, schema.track_columns.get("reward", ()))
        warnings["filler action"] = "the action of its is_last step is a filler, so that step is left out"
    return columns


def _check_cameras(steps: Steps, schema: Schema, warnings: dict[str, str]) -> None:
    """Raise if the episode has an unexpected camera or lacks one. If it may lack one, add an entry to `warnings`."""
    if steps.other_cameras and schema.takes_every_camera:
        problem = f"{steps.files[0].path} also has {', '.join(steps.other_cameras)}, which other episodes lack"
        raise BadEpisode("other cameras", f"{problem}; say which are meant with --cameras")
    for fault in steps.absent.values():
        if not schema.allow_missing_video:
            raise fault
        warnings["missing video"] = f"{fault.detail}, so that camera is masked"


def _join_columns(track: str, names: tuple[str, ...], columns: Columns, path: str) -> Array:
    """Join columns into a track (steps, width). It is float32, except that an extra track may be bool or int64."""
    for name in names:
        if columns[name].dtype == object:
            raise BadEpisode("wrong column type", f"{name} in {path} holds text, where numbers are needed")
    if not names:
        values = np.empty((len(columns[FRAME]), 0))
    elif len(names) == 1:
        values = columns[names[0]]
    else:
        values = np.concatenate([columns[name] for name in names], axis=1)
    if values.shape[1] > MAX_WIDTH:
        raise BadEpisode("vector too wide", f"its {track} has {values.shape[1]} values, and the limit is {MAX_WIDTH}")
    if track not in ("state", "action", "reward") and values.dtype.kind != "f":
        return values.astype(bool if values.dtype == bool else np.int64)
    with np.errstate(over="ignore"):  # a value that is too large for float32 becomes infinite
        return values.astype(np.float32)


def _steps_kept_by_edit(edit: Edit | None, steps: Steps, frames: Array) -> slice:
    """Return the rows that lie in an edit's range. `frames` has the frame number of each row."""
    if edit is None:
        return slice(0, len(frames))
    recorded_start = steps.first_frame
    recorded_stop = steps.first_frame + steps.length
    start = recorded_start if edit.start is None else edit.start
    stop = edit.stop or recorded_stop
    start_row, stop_row = np.searchsorted(frames, [start, stop]).tolist()
    if start < recorded_start or stop > recorded_stop or start_row >= stop_row:
        problem = f"episode {edit.episode} has frames {recorded_start} to {recorded_stop - 1} here"
        raise edit.error(f"{problem}, so it cannot go from {start} to before {stop}.")
    return slice(start_row, stop_row)


def _check_finite(track: str, values: Array, first_step: int, path: str) -> None:
    if np.isfinite(values).all():
        return
    row, dimension = np.argwhere(~np.isfinite(values))[0]
    detail = f"dimension {dimension} of its {track} is {values[row, dimension]} at step {first_step + row}, in {path}"
    raise BadEpisode("not a finite number", detail)


def _large_dimensions(values: Array) -> list[int]:
    """List the dimensions that may hold an extreme value.

    If a value lies EXTREME_DISTANCE from the median, then it or the median lies at least half as far from 0.
    """
    magnitudes = np.maximum(values.max(axis=0), -values.min(axis=0))  # abs(values) would make a copy
    return [int(dimension) for dimension in np.flatnonzero(magnitudes > outliers.EXTREME_DISTANCE / 2)]


def _number_texts(step_texts: list[Any], path: str) -> tuple[tuple[str, ...], Array]:
    """Return the distinct instructions, and for each step the position of its own among them, as uint32."""
    positions = {text: position for position, text in enumerate(dict.fromkeys(step_texts))}
    if not all(isinstance(text, str) and len(text) <= MAX_INSTRUCTION for text in positions):
        raise BadEpisode("bad instruction", f"in {path} it is not text of at most {MAX_INSTRUCTION:,} characters")
    return tuple(positions), np.array([positions[text] for text in step_texts], np.uint32)
