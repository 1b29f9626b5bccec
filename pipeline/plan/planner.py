"""The plan, and how it is made from the scanned episodes."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from roboshard.errors import ConfigError, SourceError
from roboshard.format import tar
from roboshard.format.manifest import SPLITS, Camera, Split
from roboshard.format.sample import describe
from roboshard.pipeline.context import Context
from roboshard.pipeline.faults import Faults, refusal
from roboshard.pipeline.gather.episodes import Gathered
from roboshard.pipeline.plan.packing import Piece, pack
from roboshard.pipeline.plan.shard_format import ShardFormat, raw_picture_bytes
from roboshard.pipeline.plan.split import assign_splits, earlier_splits, with_drawn_splits
from roboshard.pipeline.plan.statistics import carried_over, exempting
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.scan import Kept
from roboshard.pipeline.sources import BadEpisode, Source
from roboshard.pipeline.sources.base import size_of
from roboshard.pipeline.spool import Spool
from roboshard.store.origins import Origins
from roboshard.store.version import Version
from roboshard.transforms.geometry import Size
from roboshard.transforms.normalization import Floats, Method, Statistics, measure_all


@dataclass(frozen=True)
class PlannedShard:
    split: Split
    pieces: list[Piece]

    @property
    def samples(self) -> int:
        return sum(map(len, self.pieces))


@dataclass(frozen=True)
class Reader:
    """A source, and what must be done to its pictures to make them like the others'."""

    source: Source
    bgr: tuple[str, ...]
    upside_down: tuple[str, ...]
    depth_units: tuple[float, ...]


@dataclass(frozen=True)
class Plan:
    format: ShardFormat
    episodes: dict[int, Kept]  # by number, ascending
    shards: list[PlannedShard]
    splits: dict[int, Split]
    forced_splits: dict[str, Split]
    faults: Faults
    views: tuple[int, ...]  # where the format's fields are in an episode's footage
    readers: tuple[Reader, ...]  # one for each source
    origins: Origins

    @cached_property
    def _formats(self) -> list[ShardFormat]:
        return [
            replace(
                self.format,
                bgr=own.bgr,
                upside_down=own.upside_down,
                depth_units=own.depth_units[: len(self.format.depth)],
            )
            for own in self.readers
        ]

    def reading(self, episode: int) -> tuple[Source, ShardFormat]:
        """An episode's source, and the format as it applies there. A shard's episodes all have the same."""
        part = self.episodes[episode].part
        return self.readers[part].source, self._formats[part]

    @property
    def samples(self) -> int:
        return sum(episode.length for episode in self.episodes.values())

    def footage(self, episode: Kept) -> tuple[Any, ...]:
        return tuple(episode.footage[place] for place in self.views)

    def instructions(self) -> list[str]:
        return sorted({text for episode in self.episodes.values() for text in episode.texts})

    def without(self, faults: Faults) -> "Plan":
        """The plan less some episodes. Nothing is repacked, so with the same statistics the other shards stay valid."""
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


def numbers_bytes(format: ShardFormat, episode: Kept) -> int:
    last = episode.first_frame + episode.length - 1
    longest = max(len(describe(text, episode.source.number, last)) for text in episode.texts)
    return format.numbers.json_offset + longest + len(tar.padding(longest))


def _kept_splits(pinned: Version | None, recipe: Recipe, episodes: list[Kept], spool: Spool) -> dict[str, Split]:
    """What a dataset's earlier version held out stays held out as it grows, unless another split is asked for."""
    if not pinned or recipe.append_to or recipe.val_episodes is not None or not pinned.in_split("val").any():
        return {}
    if recipe.val_ratio not in (None, pinned.manifest.recipe.get("val_ratio")):
        return {}
    uids = (episode.source.uid for episode in episodes)
    return earlier_splits(pinned, dict(zip(uids, (episode.identity(spool) for episode in episodes), strict=True)))


def _training(episodes: Iterable[Kept], splits: Mapping[int, Split]) -> list[Kept]:
    return [episode for episode in episodes if splits[episode.source.number] == "train"]


def _rows(track: str, episodes: list[Kept], spool: Spool) -> Callable[[], Iterator[Floats]]:
    return lambda: (spool.fetch(episode.tracks[track]) for episode in episodes)


def _measure(track: str, names: list[str], training: list[Kept], spool: Spool, method: Method) -> Statistics:
    if not training:
        found = "Every episode is held out, so there is nothing to take statistics from"
        raise ConfigError(f"{found}. Keep one for training: --val-episodes overrules the source's own splits.")
    return measure_all(names, sum(episode.length for episode in training), _rows(track, training, spool)).using(method)


def remeasured(plan: Plan, spool: Spool) -> Plan:
    """With the statistics of the training episodes that it has now."""
    training, format = _training(plan.episodes.values(), plan.splits), plan.format
    state = _measure("state", format.state.names, training, spool, format.state.method)
    action = _measure("action", format.action.names, training, spool, format.action.method)
    action = exempting(action, [dimension.exempt for dimension in format.action.dimensions])
    return replace(plan, format=replace(format, state=state, action=action))


def make_plan(gathered: Gathered, pinned: Version | None) -> Plan:
    """`pinned` is the version whose statistics apply. Without one they are measured on the training episodes."""
    episodes, context = gathered.kept, gathered.context
    schema, recipe, spool = context.schema, context.recipe, context.spool
    by_number = {episode.source.number: episode for episode in episodes}
    kept = _kept_splits(pinned, recipe, episodes, spool)
    sources = with_drawn_splits([(episode.part, episode.source) for episode in episodes], recipe)
    splits, forced = assign_splits(sources, recipe, pinned.manifest.forced_splits if pinned else {}, kept)
    split_of = dict(zip(by_number, splits, strict=True))
    training = _training(episodes, split_of)

    def statistics(track: str) -> Statistics:
        names = list(gathered.dimensions[track].names)
        if pinned:
            return carried_over(getattr(pinned.manifest, track), track, names, _rows(track, episodes, spool), recipe)
        return _measure(track, names, training, spool, recipe.normalize or "mean_std")

    state = statistics("state")
    action = exempting(statistics("action"), list(gathered.dimensions["action"].exempt))
    native = recipe.image_size == "native"
    sizes = _native_sizes(gathered) if recipe.image_size == "native" else [recipe.image_size] * len(schema.stored)
    stored = tuple(Camera(name, key, *size) for (name, key), size in zip(schema.stored.items(), sizes, strict=True))
    format = ShardFormat(
        cameras=stored[: len(schema.cameras)],
        native=native,
        resize=recipe.resize,
        codec=recipe.codec,
        jpeg=recipe.jpeg,
        chunk=recipe.chunk,
        state=state,
        action=action,
        bgr=schema.bgr,
        upside_down=schema.upside_down,
        depth=stored[len(schema.cameras) :],
        depth_units=schema.depth_units,
    )
    pictures = raw_picture_bytes(format)
    shards = pack_shards(
        by_number, split_of, lambda e: (e.length, pictures + numbers_bytes(format, e)), recipe.shard_mb
    )
    return Plan(
        format=format,
        episodes=by_number,
        shards=[] if recipe.no_frames else shards,
        splits=split_of,
        forced_splits=forced,
        faults=gathered.faults,
        views=schema.places(schema.stored),
        readers=_readers(gathered.contexts),
        origins=gathered.origins,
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


def _readers(contexts: Sequence[Context]) -> tuple[Reader, ...]:
    """Each with its cameras under the first source's keys, which are the version's."""
    first = contexts[0].schema
    readers = [Reader(contexts[0].source, first.bgr, first.upside_down, first.depth_units)]
    for context in contexts[1:]:
        schema = context.schema
        keys = list(zip(schema.keys, first.keys, strict=True))
        bgr = tuple(shared for own, shared in keys if own in schema.bgr)
        upside_down = tuple(shared for own, shared in keys if own in schema.upside_down)
        readers.append(Reader(context.source, bgr, upside_down, schema.depth_units))
    return tuple(readers)


def _native_sizes(gathered: Gathered) -> list[Size]:
    """Each camera's size in the first episode that shows it. Declared shapes are too often wrong."""
    episodes, context = gathered.kept, gathered.context
    schema = context.schema
    sizes: dict[int, Size] = {}
    faults: Faults = {}
    for part, own in groupby(episodes, lambda episode: episode.part):
        with contextlib.closing(gathered.contexts[part].source) as source:
            for episode in own:
                try:
                    (pictures,) = source.frames(episode.footage[: len(schema.stored)], 0, 1, 1)
                except BadEpisode as error:
                    faults[episode.source.number] = error
                    continue
                sizes = {
                    camera: size_of(picture) for camera, picture in enumerate(pictures) if picture is not None
                } | sizes
                if len(sizes) == len(schema.stored):
                    return [sizes[camera] for camera in range(len(sizes))]
    declared = {camera.key: camera.size for camera in context.description.cameras}
    for place, key in enumerate(schema.stored.values()):
        match declared.get(key):
            case (int(height), int(width)) if sizes and place not in sizes:  # it is masked in every episode
                sizes[place] = (height, width)
    if len(sizes) == len(schema.stored):
        return [sizes[camera] for camera in range(len(sizes))]
    if len(faults) == len(episodes):
        raise refusal(faults, len(episodes), gathered.origins)
    problem = next(iter(faults.values())).detail if faults else "there is no video"
    raise SourceError(f"--image-size native needs one good frame from each camera, but {problem}.")
