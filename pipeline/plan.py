"""The plan: splits, statistics, picture sizes, and which steps go into which shard."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pipeline.faults import Faults
from pipeline.packing import Piece, pack
from pipeline.recipe import Recipe
from pipeline.resize import size_of
from pipeline.schema import Schema
from pipeline.sources import BadEpisode, Description, Source
from pipeline.split import assign_splits
from pipeline.spool import Spool
from pipeline.survey import Kept
from pipeline.writer import ShardFormat
from roboshard import tar
from roboshard.errors import ConfigError, SourceError
from roboshard.geometry import Size
from roboshard.manifest import SPLITS, Camera, Manifest, Split
from roboshard.normalization import Statistics, measure_all
from roboshard.sample import describe

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class PlannedShard:
    split: Split
    pieces: list[Piece]

    @property
    def samples(self) -> int:
        return sum(map(len, self.pieces))


@dataclass(frozen=True)
class Plan:
    format: ShardFormat
    episodes: dict[int, Kept]  # by number, ascending
    shards: list[PlannedShard]
    splits: dict[int, Split]
    forced_splits: dict[str, Split]
    faults: Faults
    views: tuple[int, ...]  # where the format's cameras are in an episode's footage

    def footage(self, episode: Kept) -> tuple[Any, ...]:
        return tuple(episode.footage[place] for place in self.views)

    def instructions(self) -> list[str]:
        return sorted({text for episode in self.episodes.values() for text in episode.texts})

    def without(self, faults: Faults) -> "Plan":
        """The plan less some episodes. Nothing is repacked or measured again, so the other shards stay valid."""
        shards = (replace(s, pieces=[piece for piece in s.pieces if piece.episode not in faults]) for s in self.shards)
        return replace(
            self,
            episodes={number: episode for number, episode in self.episodes.items() if number not in faults},
            shards=[shard for shard in shards if shard.pieces],
            faults=self.faults | faults,
        )

    def bytes(self, shard: PlannedShard, picture_bytes: float) -> int:
        """A shard's size, if the pictures of a step take up `picture_bytes`."""
        steps = (len(p) * (picture_bytes + numbers_bytes(self.format, self.episodes[p.episode])) for p in shard.pieces)
        return round(sum(steps)) + len(tar.END)


def raw_picture_bytes(format: ShardFormat) -> int:
    return sum(tar.member_size(tar.BLOCK + camera.height * camera.width * 3) for camera in format.cameras)


def numbers_bytes(format: ShardFormat, episode: Kept) -> int:
    last = episode.first_frame + episode.length - 1
    longest = max(len(describe(text, episode.source.number, last)) for text in episode.texts)
    return format.numbers.json_offset + longest + len(tar.padding(longest))


def make_plan(
    source: Source,
    description: Description,
    schema: Schema,
    recipe: Recipe,
    pinned: Manifest | None,
    episodes: list[Kept],
    faults: Faults,
    spool: Spool,
) -> Plan:
    splits, forced = assign_splits([kept.source for kept in episodes], recipe, pinned.forced_splits if pinned else {})
    training = [episode for episode, split in zip(episodes, splits, strict=True) if split == "train"]
    if not training and not pinned:
        raise ConfigError(
            "Every episode is held out, so there is nothing to take statistics from. Keep one for training."
        )
    widths = dict(episodes[0].widths)
    state, action = (
        _statistics(track, dimension_names(schema.vectors[track], widths, description), training, spool, recipe, pinned)
        for track in ("state", "action")
    )
    exempt = [
        name in schema.unnormalized or (name in description.columns and place in description.columns[name].exempt)
        for name in schema.vectors["action"]
        for place in range(widths[name])
    ]
    marked = (
        replace(dimension, exempt=own or dimension.exempt)
        for dimension, own in zip(action.dimensions, exempt, strict=True)
    )
    action = replace(action, dimensions=tuple(marked)).using(action.method)
    native = recipe.image_size == "native"
    sizes = (
        _native_sizes(source, schema, episodes)
        if recipe.image_size == "native"
        else [recipe.image_size] * len(schema.cameras)
    )
    cameras = tuple(Camera(name, key, *size) for (name, key), size in zip(schema.cameras.items(), sizes, strict=True))
    format = ShardFormat(cameras, native, recipe.resize, recipe.codec, recipe.chunk, state, action, schema.bgr)
    by_number = {episode.source.number: episode for episode in episodes}
    split_of, pictures = dict(zip(by_number, splits, strict=True)), raw_picture_bytes(format)
    shards = pack_shards(
        by_number, split_of, lambda e: (e.length, pictures + numbers_bytes(format, e)), recipe.shard_mb
    )
    return Plan(
        format, by_number, [] if recipe.no_frames else shards, split_of, forced, faults, schema.places(schema.cameras)
    )


def pack_shards(
    episodes: dict[int, Kept], splits: dict[int, Split], records: Callable[[Kept], tuple[int, int]], megabytes: float
) -> list[PlannedShard]:
    """`records` gives an episode's number of records, and the bytes of each."""
    groups: dict[tuple[int, int], list[tuple[int, int, int]]] = defaultdict(list)
    for number, episode in episodes.items():
        groups[SPLITS.index(splits[number]), episode.source.block].append((number, *records(episode)))
    limit = round(megabytes * 1e6) - len(tar.END)
    return [PlannedShard(SPLITS[key[0]], pieces) for key in sorted(groups) for pieces in pack(groups[key], limit)]


def dimension_names(columns: tuple[str, ...], widths: dict[str, int], description: Description) -> list[str]:
    names: list[str] = []
    for name in columns:
        width, column = widths[name], description.columns.get(name)
        if column and column.width not in (None, width):
            found = f"{name} is declared with {column.width} values and has {width}"
            _log.warning("%s. All are kept.", found, extra={"kind": "declared width"})
        if column and len(column.names) == width:
            names += column.names
        else:
            names += [name] if width == 1 else [f"{name}[{place}]" for place in range(width)]
    return names


def _statistics(
    track: str, names: list[str], training: list[Kept], spool: Spool, recipe: Recipe, pinned: Manifest | None
) -> Statistics:
    if pinned is None:
        count = sum(episode.length for episode in training)
        measured = measure_all(names, count, lambda: (spool.fetch(episode.tracks[track]) for episode in training))
        return measured.using(recipe.normalize or "mean_std")
    statistics: Statistics = getattr(pinned, track)
    given = "--append-to" if recipe.append_to else "--stats-from"
    if statistics.width != len(names):
        raise ConfigError(f"The {track} has {len(names)} dimensions here, and {statistics.width} in {given}.")
    if statistics.names != names and recipe.append_to:
        raise ConfigError(f"The {track} is {names} here, and {statistics.names} in {given}. Pass --{track}.")
    if statistics.names != names:
        _log.warning("--stats-from names the %s %s, and this dataset %s.", track, statistics.names, names)
        renamed = (replace(dimension, name=name) for dimension, name in zip(statistics.dimensions, names, strict=True))
        statistics = replace(statistics, dimensions=tuple(renamed))
    return statistics.using(recipe.normalize or statistics.method)


def _native_sizes(source: Source, schema: Schema, episodes: list[Kept]) -> list[Size]:
    """Each camera's size in the first episode that shows it. Declared shapes are too often wrong."""
    sizes: dict[int, Size] = {}
    problem = "there is no video"
    with contextlib.closing(source):
        for episode in episodes:
            try:
                (pictures,) = source.frames(episode.footage[: len(schema.cameras)], 0, 1, 1)
            except BadEpisode as error:
                problem = error.detail
                continue
            sizes = {camera: size_of(picture) for camera, picture in enumerate(pictures) if picture is not None} | sizes
            if len(sizes) == len(schema.cameras):
                return [sizes[camera] for camera in range(len(sizes))]
    raise SourceError(f"--image-size native needs one good frame from each camera, but {problem}.")
