"""The plan of a build, and how it is made from the scanned episodes.

The plan holds every decision that the stored bytes depend on: each episode's split, the statistics, the picture sizes,
and which steps go into which shard. Once it exists, each shard can be written by itself, by any worker.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from roboshard.format import tar
from roboshard.format.manifest import SPLITS, Camera, Split
from roboshard.format.sample import describe
from roboshard.pipeline.context import Context
from roboshard.pipeline.faults import Faults
from roboshard.pipeline.gather.episodes import GatheredEpisodes
from roboshard.pipeline.plan.native_size import find_native_sizes
from roboshard.pipeline.plan.packing import Piece, pack
from roboshard.pipeline.plan.shard_format import ShardFormat
from roboshard.pipeline.plan.split import assign_splits
from roboshard.pipeline.plan.statistics import inherited_statistics, training_statistics, with_exempt_dimensions
from roboshard.pipeline.scan import Kept
from roboshard.pipeline.sources import Source
from roboshard.pipeline.spool import Spool
from roboshard.store.origins import Origins
from roboshard.store.version import Version
from roboshard.transforms.normalization import Statistics


@dataclass(frozen=True)
class PlannedShard:
    """The steps that one shard will hold. They all come from one source, and are all in one split."""

    split: Split
    pieces: list[Piece]

    @property
    def samples(self) -> int:
        return sum(map(len, self.pieces))


@dataclass(frozen=True)
class PlannedSource:
    """A source, and the corrections that its pictures need. Cameras go by their keys in the new version.

    Attributes:
        source: The dataset that is read.
        bgr: The cameras whose red and blue must be swapped.
        upside_down: The cameras whose rows must be reversed.
        depth_units: For each depth camera, the metres that a value of 1 stands for.
    """

    source: Source
    bgr: tuple[str, ...]
    upside_down: tuple[str, ...]
    depth_units: tuple[float, ...]


@dataclass(frozen=True)
class BuildPlan:
    """What a build will write.

    Attributes:
        format: How samples are stored, with the picture corrections of the first source.
        episodes: The episodes by number, in ascending order.
        shards: The shards to write.
        splits: Each episode's split, by its number.
        forced_splits: By uid, the splits that differ from what the hash of the uid gives.
        faults: What is wrong with each bad episode that is left out.
        camera_indices: For each camera of `format`, its position among all the cameras that are read. A layer of
            latents can use other cameras than the pictures do.
        sources: One for each of the build's sources.
        origins: The source that each episode was recorded in, and its number there.
    """

    format: ShardFormat
    episodes: dict[int, Kept]
    shards: list[PlannedShard]
    splits: dict[int, Split]
    forced_splits: dict[str, Split]
    faults: Faults
    camera_indices: tuple[int, ...]
    sources: tuple[PlannedSource, ...]
    origins: Origins

    @property
    def samples(self) -> int:
        return sum(episode.length for episode in self.episodes.values())

    @cached_property
    def _format_by_source(self) -> list[ShardFormat]:
        formats = []
        for source in self.sources:
            depth_units = source.depth_units[: len(self.format.depth)]  # the format of a layer has no depth cameras
            formats.append(
                replace(self.format, bgr=source.bgr, upside_down=source.upside_down, depth_units=depth_units)
            )
        return formats

    def reading(self, episode: int) -> tuple[Source, ShardFormat]:
        """Return the source of the episode with this number, and the format with that source's picture corrections."""
        source_index = self.episodes[episode].source_index
        return self.sources[source_index].source, self._format_by_source[source_index]

    def picture_refs(self, episode: Kept) -> tuple[Any, ...]:
        """Return where an episode's pictures are for the cameras of `format`, as `Source.frames` takes it."""
        return tuple(episode.picture_refs[index] for index in self.camera_indices)

    def instructions(self) -> list[str]:
        """Return the distinct instructions of all the episodes, sorted."""
        return sorted({text for episode in self.episodes.values() for text in episode.texts})

    def shard_bytes(self, shard: PlannedShard, picture_bytes: float) -> int:
        """Return a shard's size, given the bytes that the pictures of one step take up."""
        piece_sizes = []
        for piece in shard.pieces:
            step_bytes = picture_bytes + numbers_bytes(self.format, self.episodes[piece.episode])
            piece_sizes.append(len(piece) * step_bytes)
        return round(sum(piece_sizes)) + len(tar.END)

    def without(self, faults: Faults) -> "BuildPlan":
        """Return the plan without some bad episodes.

        The other episodes stay in their shards. So if the statistics stay too, the shards that are written can be kept.
        """
        shards = []
        for shard in self.shards:
            pieces = [piece for piece in shard.pieces if piece.episode not in faults]
            if pieces:
                shards.append(PlannedShard(shard.split, pieces))
        episodes = {number: episode for number, episode in self.episodes.items() if number not in faults}
        return replace(self, episodes=episodes, shards=shards, faults=self.faults | faults)

    def with_statistics_remeasured(self, spool: Spool) -> "BuildPlan":
        """Return the plan with the statistics of the training episodes that it has, for use after `without`."""
        training = _training_episodes(self.episodes.values(), self.splits)
        old = self.format
        state = training_statistics("state", old.state.names, training, spool, old.state.method)
        action = training_statistics("action", old.action.names, training, spool, old.action.method)
        action = with_exempt_dimensions(action, [dimension.exempt for dimension in old.action.dimensions])
        return replace(self, format=replace(old, state=state, action=action))


def make_plan(gathered: GatheredEpisodes, stats_version: Version | None) -> BuildPlan:
    """Plan a build.

    Args:
        gathered: The good episodes of all the sources.
        stats_version: The version whose statistics are applied, or None to measure them on the training episodes.

    Raises:
        ConfigError: No episode is left for training, or the statistics of `stats_version` do not fit these episodes.
        SourceError: --image-size native is asked for, and a camera has no frame that can be decoded.
    """
    context = gathered.context
    splits = assign_splits(gathered.episodes, context.recipe, stats_version, context.spool)
    training = _training_episodes(gathered.episodes, splits.by_episode)
    state = _choose_statistics("state", gathered, training, stats_version)
    action = _choose_statistics("action", gathered, training, stats_version)
    action = with_exempt_dimensions(action, gathered.dimensions["action"].exempt)
    format = _make_format(gathered, state, action)

    def count_and_size(episode: Kept) -> tuple[int, int]:
        return episode.length, format.raw_picture_bytes + numbers_bytes(format, episode)

    episodes = {episode.number: episode for episode in gathered.episodes}
    shards = []
    if not context.recipe.no_frames:
        shards = pack_shards(episodes, splits.by_episode, count_and_size, context.recipe.shard_mb)
    return BuildPlan(
        format=format,
        episodes=episodes,
        shards=shards,
        splits=splits.by_episode,
        forced_splits=splits.forced,
        faults=gathered.faults,
        camera_indices=context.schema.camera_indices(context.schema.stored_cameras),
        sources=_plan_sources(gathered.contexts),
        origins=gathered.origins,
    )


def pack_shards(
    episodes: dict[int, Kept],
    splits: dict[int, Split],
    count_and_size: Callable[[Kept], tuple[int, int]],
    megabytes: float,
) -> list[PlannedShard]:
    """Divide episodes among shards.

    A shard holds only one split, and only one block, which is a fixed group of a source's episodes. So when a dataset
    grows or is repaired, the shards of the other blocks stay the same.

    Args:
        episodes: The episodes, by number.
        splits: Each episode's split, by its number.
        count_and_size: Returns how many samples an episode has, and the bytes of each.
        megabytes: The size limit of a shard.
    """
    groups: dict[tuple[int, int], list[tuple[int, int, int]]] = defaultdict(list)
    for number, episode in episodes.items():
        sample_count, sample_bytes = count_and_size(episode)
        split_index = SPLITS.index(splits[number])
        groups[split_index, episode.source.block].append((number, sample_count, sample_bytes))
    max_bytes = round(megabytes * 1e6) - len(tar.END)
    shards = []
    for split_index, block in sorted(groups):
        for pieces in pack(groups[split_index, block], max_bytes):
            shards.append(PlannedShard(SPLITS[split_index], pieces))
    return shards


def numbers_bytes(format: ShardFormat, episode: Kept) -> int:
    """Return the most bytes that a sample of this episode needs beside its pictures: state, actions and JSON."""
    json_bytes = max(len(describe(text, episode.number, episode.last_frame)) for text in episode.texts)
    return format.numbers_layout.json_offset + json_bytes + len(tar.padding(json_bytes))


def _training_episodes(episodes: Iterable[Kept], splits: Mapping[int, Split]) -> list[Kept]:
    return [episode for episode in episodes if splits[episode.number] == "train"]


def _choose_statistics(
    track: str, gathered: GatheredEpisodes, training: list[Kept], stats_version: Version | None
) -> Statistics:
    recipe = gathered.context.recipe
    spool = gathered.context.spool
    names = list(gathered.dimensions[track].names)
    if stats_version is None:
        return training_statistics(track, names, training, spool, recipe.normalize or "mean_std")
    values = (spool.fetch(episode.tracks[track]) for episode in gathered.episodes)
    return inherited_statistics(getattr(stats_version.manifest, track), track, names, values, recipe)


def _make_format(gathered: GatheredEpisodes, state: Statistics, action: Statistics) -> ShardFormat:
    recipe = gathered.context.recipe
    schema = gathered.context.schema
    if recipe.image_size == "native":
        sizes = find_native_sizes(gathered)
    else:
        sizes = [recipe.image_size] * len(schema.stored_cameras)
    cameras = []
    for (name, key), (height, width) in zip(schema.stored_cameras.items(), sizes, strict=True):
        cameras.append(Camera(name, key, height, width))
    colour_count = len(schema.cameras)
    return ShardFormat(
        cameras=tuple(cameras[:colour_count]),
        native=recipe.image_size == "native",
        resize=recipe.resize,
        codec=recipe.codec,
        jpeg=recipe.jpeg,
        chunk=recipe.chunk,
        state=state,
        action=action,
        bgr=schema.bgr,
        upside_down=schema.upside_down,
        depth=tuple(cameras[colour_count:]),
        depth_units=schema.depth_units,
    )


def _plan_sources(contexts: Sequence[Context]) -> tuple[PlannedSource, ...]:
    """Translate each later source's camera keys into those of the first source, which the version uses."""
    first = contexts[0]
    sources = [PlannedSource(first.source, first.schema.bgr, first.schema.upside_down, first.schema.depth_units)]
    for context in contexts[1:]:
        schema = context.schema
        key_pairs = list(zip(schema.camera_keys, first.schema.camera_keys, strict=True))
        bgr = tuple(version_key for key, version_key in key_pairs if key in schema.bgr)
        upside_down = tuple(version_key for key, version_key in key_pairs if key in schema.upside_down)
        sources.append(PlannedSource(context.source, bgr, upside_down, schema.depth_units))
    return tuple(sources)
