"""A worker's part of the first pass: read and check the numbers of some episodes."""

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
from roboshard.pipeline.instructions import disagrees
from roboshard.pipeline.presets.transforms import FRAME, Columns
from roboshard.pipeline.schema import Schema
from roboshard.pipeline.sources import BadEpisode, Episode, Source, Steps
from roboshard.pipeline.sources.base import Skimmable
from roboshard.store import scans
from roboshard.store.storage import FileInfo, Storage


@dataclass(frozen=True)
class ScanTask:
    source: Source
    schema: Schema
    episodes: list[Episode]
    edits: dict[int, Edit]  # by episode
    saved_in: Storage | None  # the store that keeps what is read, if the source is remote
    may_skim: frozenset[int]  # the numbers of the episodes that need not be read whole

    @property
    def key(self) -> str:
        """Equal for tasks that will ask for the same ranges."""
        uids = [episode.uid for episode in self.episodes]
        asked = (self.source.storage.location, uids, self.schema.columns, self.schema.keys)
        return hashlib.sha256(canonical_json(asked)).hexdigest()


@dataclass(frozen=True)
class Scanned:
    first_frame: int
    tracks: dict[str, Array]  # (steps, width), and under "instruction" (steps,) of positions in `texts`
    widths: tuple[tuple[str, int], ...]  # of each column that went into a track
    texts: tuple[str, ...]
    footage: tuple[Any, ...]
    files: tuple[FileInfo, ...]
    warnings: dict[str, str]
    extents: dict[str, float]
    disputed: tuple[str, ...]
    large: tuple[tuple[str, int], ...]  # each track and dimension that may have a value far out
    is_skimmed: bool


def scan_episodes(task: ScanTask) -> list[Scanned | BadEpisode | None]:
    """For each episode its numbers, or why it is bad, or None if the recipe filters it out."""
    results: list[Scanned | BadEpisode | None] = []
    columns = task.schema.columns
    saving: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if task.saved_in:
        saving = scans.saved_in(task.saved_in, task.key, task.source.storage, lambda: not any(map(_is_odd, results)))
    with saving, contextlib.closing(task.source):
        for episode in task.episodes:
            try:
                results.append(_scan_episode(task, columns, episode))
            except BadEpisode as error:
                results.append(error.with_traceback(None))
    return results


def _is_odd(result: Scanned | BadEpisode | None) -> bool:
    return isinstance(result, BadEpisode) or bool(result and result.large)


def _scan_episode(task: ScanTask, columns: tuple[str, ...], episode: Episode) -> Scanned | None:
    source = task.source
    edit = task.edits.get(episode.number)
    if not isinstance(source, Skimmable):
        return _check(source.read(episode, columns), task.schema, edit)
    # A skim's numbers are unchecked until the pictures are read, so they decide against no episode.
    if episode.number in task.may_skim:
        with contextlib.suppress(BadEpisode):
            steps = source.skim(episode, columns)
            scanned = steps and _check(steps, task.schema, edit)
            if scanned and not scanned.large:
                return scanned
    with source.storage.saving_reads(None):  # it is mostly pictures
        return _check(source.read(episode, columns), task.schema, edit)


def _kept_steps(edit: Edit | None, steps: Steps, frames: Array) -> slice:
    """Which of the frames that the transforms left are in an edit's range."""
    if edit is None:
        return slice(0, len(frames))
    first, end = steps.first_frame, steps.first_frame + steps.length
    start, stop = first if edit.start is None else edit.start, edit.stop or end
    kept = slice(*np.searchsorted(frames, [start, stop]).tolist())
    if start < first or stop > end or kept.start >= kept.stop:
        found = f"episode {edit.episode} has frames {first} to {end - 1} here"
        raise edit.refusal(f"{found}, so it cannot go from {start} to before {stop}.")
    return kept


def _check(steps: Steps, schema: Schema, edit: Edit | None) -> Scanned | None:
    columns = steps.columns | {FRAME: steps.first_frame + np.arange(steps.length)[:, None]}
    has_filler = steps.ends_without_action and last_step.is_filler(columns, schema.recorded_action)
    if has_filler:
        columns = last_step.made_finite(columns, schema.recorded_action)
    for transform in schema.transforms:
        transformed = transform(columns)
        if transformed is None:
            return None
        columns = transformed
    warnings = steps.warnings
    if has_filler and columns[FRAME][-1, 0] == steps.first_frame + steps.length - 1 and len(columns[FRAME]) > 1:
        columns = last_step.dropped(columns, schema.vectors.get("reward", ()))
        warnings = warnings | {"filler action": "the action of its is_last step is a filler, so that step is left out"}
    if steps.other_cameras and schema.takes_every_camera:
        found = f"{steps.files[0].path} also has {', '.join(steps.other_cameras)}, which other episodes lack"
        raise BadEpisode("other cameras", f"{found}; say which are meant with --cameras")
    for fault in steps.absent.values():
        if not schema.allow_missing_video:
            raise fault
        warnings = warnings | {"missing video": f"{fault.detail}, so that camera is masked"}
    where, length = steps.files[0].path, len(columns[FRAME])
    tracks = {track: _join(track, parts, columns, length, where) for track, parts in schema.vectors.items()}
    widths = tuple((name, columns[name].shape[1]) for parts in schema.vectors.values() for name in parts)
    kept = _kept_steps(edit, steps, columns[FRAME][:, 0])
    for track in ("state", "action"):
        _check_finite(track, tracks[track][kept], kept.start, where)
    said = columns[schema.instruction].tolist() if schema.instruction else [""] * length
    texts = {text: place for place, text in enumerate(dict.fromkeys(said))}
    if not all(isinstance(text, str) and len(text) <= MAX_INSTRUCTION for text in texts):
        raise BadEpisode("bad instruction", f"in {where} it is not text of at most {MAX_INSTRUCTION:,} characters")
    tracks["instruction"] = np.array([texts[text] for text in said], np.uint32)
    is_large = {track: _furthest(tracks[track][kept]) > outliers.FAR / 2 for track in ("state", "action")}
    return Scanned(
        int(columns[FRAME][0, 0]),
        tracks,
        widths,
        tuple(texts),
        steps.footage,
        steps.files,
        warnings,
        steps.extents,
        disputed=steps.listed_tasks if disagrees(tuple(texts), steps.listed_tasks) else (),
        large=tuple((track, int(at)) for track, mask in is_large.items() for at in np.flatnonzero(mask)),
        is_skimmed=steps.is_skimmed,
    )


def _furthest(values: Array) -> Array:
    """Each dimension's largest distance from 0, found without a copy of the values."""
    return np.asarray(np.maximum(values.max(axis=0), -values.min(axis=0)))


def _join(track: str, parts: tuple[str, ...], columns: Columns, length: int, where: str) -> Array:
    for name in parts:
        if columns[name].dtype == object:
            raise BadEpisode("wrong column type", f"{name} in {where} holds text, where numbers are needed")
    arrays = [columns[name] for name in parts] or [np.empty((length, 0))]
    values = np.concatenate(arrays, axis=1) if len(arrays) > 1 else arrays[0]
    if values.shape[1] > MAX_WIDTH:
        raise BadEpisode("vector too wide", f"its {track} has {values.shape[1]} values, and the limit is {MAX_WIDTH}")
    if track not in ("state", "action", "reward") and values.dtype.kind != "f":
        return values.astype(bool if values.dtype == bool else np.int64)
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _check_finite(track: str, values: Array, first: int, where: str) -> None:
    if not np.isfinite(values).all():
        row, dimension = np.argwhere(~np.isfinite(values))[0]
        found = f"dimension {dimension} of its {track} is {values[row, dimension]} at step {first + row}, in {where}"
        raise BadEpisode("not a finite number", found)
