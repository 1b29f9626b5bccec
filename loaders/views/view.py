"""One version as a loader sees it: its samples, and how their numbers are worked out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from roboshard.errors import ConfigError, suggest
from roboshard.format.manifest import Layer
from roboshard.format.npy import Array
from roboshard.loaders.options import Dimensions, PerDataset, ViewOptions, Weights
from roboshard.loaders.preprocessor import Adapter
from roboshard.loaders.sampling.shares import EpisodeShares
from roboshard.loaders.shared_memory import SharedArray
from roboshard.loaders.views.rewards import returns_to_go
from roboshard.loaders.views.selection import Selection, select
from roboshard.loaders.windows import Offsets, chunk_window
from roboshard.store.episode_ranges import Ranges
from roboshard.store.identity import identities
from roboshard.store.version import Version
from roboshard.transforms import chunking
from roboshard.transforms.chunking import Ints, Mask
from roboshard.transforms.normalization import Floats, Method, Statistics, measure_all, padded

T = TypeVar("T")

_ROWS_AT_ONCE = 1 << 16


class Values(NamedTuple):
    """Rows that statistics are taken from."""

    total: int
    pieces: Callable[[], Iterable[Floats]]  # each (n, width)


@dataclass(frozen=True)
class Vector:
    """The state or the action."""

    version: Version
    track: str
    statistics: Statistics
    adapted: SharedArray | None = None  # every row, in place of the track
    order: tuple[int, ...] = ()  # the track's dimension for each that is kept, if they differ
    places: tuple[int, ...] = ()  # where in a batch each of those lies, if slots were given

    def take(self, rows: Ints) -> Floats:
        """Raw values, (*rows.shape, width)."""
        values = self.version.track(self.track).take(rows) if self.adapted is None else self.adapted.array[rows]
        if self.order:
            values = values[..., self.order]
        return values[..., : self.statistics.width]

    def reordered(self, order: tuple[int, ...]) -> "Vector":
        dimensions = tuple(self.statistics.dimensions[place] for place in order)
        return replace(self, statistics=replace(self.statistics, dimensions=dimensions), order=order)

    def padded(self, values: Array, width: int) -> Array:
        """Values (..., own width) in their places among a batch's `width` dimensions."""
        return padded(values, width, self.places)

    def training_values(self) -> Values:
        training = training_steps(self.version)

        def pieces() -> Iterator[Floats]:
            for start in range(0, len(training), _ROWS_AT_ONCE):
                yield self.take(training.rows(np.arange(start, min(start + _ROWS_AT_ONCE, len(training)))))

        return Values(len(training), pieces)

    def narrowed(self, width: int) -> "Vector":
        return replace(self, statistics=replace(self.statistics, dimensions=self.statistics.dimensions[:width]))

    def positions(self, option: str, dimensions: Dimensions) -> list[int]:
        names = self.statistics.names
        for dimension in dimensions:
            if dimension not in (names if isinstance(dimension, str) else range(len(names))):
                found = f"the {self.track} of {self.version.name} has {len(names)} dimensions, and no {dimension!r}."
                raise ConfigError(f"{option}: {found} {suggest(str(dimension), names)}")
        return [names.index(dimension) if isinstance(dimension, str) else dimension for dimension in dimensions]


@dataclass(frozen=True)
class View:
    version: Version
    aliases: tuple[str, str]  # its reference as given, and its name
    selection: Selection
    state: Vector
    action: Vector
    chunk: int
    target_offsets: Offsets  # of all the actions that a sample has: in its chunk, and in any window
    stride: int
    layer: Layer | None
    returns: SharedArray | None  # to go, for every row
    relative: tuple[list[int], list[int]] = ([], [])  # action dimensions, and the state's that are taken from them
    mirrored: tuple[list[int], list[int]] | None = None  # state and action dimensions whose sign a mirror flips
    shares: EpisodeShares | None = None  # if its episodes have weights

    @property
    def name(self) -> str:
        return self.aliases[1]

    def vector(self, track: str) -> Vector:
        return self.state if track == "state" else self.action

    def with_vector(self, vector: Vector) -> "View":
        return replace(self, state=vector) if vector.track == "state" else replace(self, action=vector)

    def reordered(self, track: str, order: tuple[int, ...]) -> "View":
        """With these of a track's dimensions, and `relative` and `mirrored` still about the same ones."""
        moved = {old: new for new, old in enumerate(order)}
        pairs = list(zip(*self.relative, strict=True))
        mirrored = self.mirrored
        if track == "action":
            pairs = [(moved[action], state) for action, state in pairs if action in moved]
            mirrored = mirrored and (mirrored[0], [moved[old] for old in mirrored[1] if old in moved])
        else:
            if lost := [self.state.statistics.names[state] for _, state in pairs if state not in moved]:
                raise ConfigError(f"relative= counts from {lost[0]} of {self.name}'s state, so that needs a slot.")
            pairs = [(action, moved[state]) for action, state in pairs]
            mirrored = mirrored and ([moved[old] for old in mirrored[0] if old in moved], mirrored[1])
        relative = ([action for action, _ in pairs], [state for _, state in pairs])
        return replace(self.with_vector(self.vector(track).reordered(order)), relative=relative, mirrored=mirrored)

    def option(self, values: PerDataset[T] | None) -> T | None:
        return values.get(*self.aliases) if values else None

    @cached_property
    def _starts(self) -> Ints:
        return np.ascontiguousarray(self.version.episodes["start"])

    def _episodes(self, rows: Ints) -> Ints:
        return self._starts.searchsorted(rows, side="right") - 1

    def bounds(self, rows: Ints) -> tuple[Ints, Ints]:
        """The first and last row of each row's episode."""
        episodes = self.version.episodes[self._episodes(rows)]
        return episodes["start"], episodes["start"] + episodes["length"] - 1

    def records(self, rows: Ints) -> Ints:
        """The rows of the layer's index for these steps, each of which starts a record."""
        episodes = self._episodes(rows)
        within = rows - self.version.episodes["start"][episodes]
        return np.asarray(
            self.version.first_records(self.layer.stride if self.layer else 1)[episodes]
            + within // ((self.layer and self.layer.stride) or 1)
        )

    def window(self, rows: Ints, offsets: Offsets) -> tuple[Ints, Mask]:
        """The rows at these offsets from each, (N, offsets), and where they are padding."""
        return chunking.window(rows, *self.bounds(rows), np.array(offsets, np.int64) * self.stride)

    def from_state(self, chunks: Floats, states: Floats) -> Floats:
        """Raw chunks (N, K, A), with the relative dimensions counted from the raw states (N, S)."""
        if self.relative[0]:
            chunks = chunks.copy()
            chunks[:, :, self.relative[0]] -= states[:, None, self.relative[1]]
        return chunks


def open_view(version: Version, reference: str, options: ViewOptions) -> View:
    name = (options.names and options.names.get(reference)) or version.name
    aliases, manifest, episodes = (reference, name), version.manifest, version.episodes
    chosen = version.in_split(options.split)
    if wanted := options.episodes and options.episodes.get(*aliases):
        if (absent := wanted.unmatched(episodes["number"])).spans:
            raise ConfigError(f"episodes= names {absent}, which {reference} does not have.")
        # One list can serve a training and a validation loader, so the latter needs only some of it.
        elsewhere = wanted.unmatched(episodes["number"][chosen])
        if elsewhere.spans and (options.split == "train" or elsewhere == wanted):
            found = f"episodes= names {elsewhere}, which {reference} does not have in its {options.split} split"
            raise ConfigError(f"{found}. Leave that out, or pass split='all'.")
        chosen &= wanted.mask(episodes["number"])
    layer = version.layer(options.layer) if options.layer else None
    if layer is None and not manifest.shards:
        raise ConfigError(f"{reference} was built with --no-frames. Pass layer={next(iter(manifest.layers), None)!r}.")
    if layer and (options.drop_idle is not None or options.stride):
        raise ConfigError("A layer's records are fixed runs of steps, so drop_idle= and stride= cannot go with layer=.")
    if layer and not layer.stride and options.whole_windows:
        raise ConfigError("An episode layer's samples are whole episodes, so whole_windows= cannot go with it.")
    chunk = options.chunk or manifest.chunk
    stride = (options.stride and options.stride.get(*aliases)) or 1
    margins = _margins(options, chunk, stride) if options.whole_windows else (0, 0)
    selection = select(version, chosen, options.drop_idle, options.max_steps_per_episode, layer, margins)
    weights = options.episode_weights and options.episode_weights.get(*aliases)
    return View(
        version,
        aliases,
        selection,
        _vector(version, name, "state", options.state_adapter, options.normalize_state or options.normalize),
        _vector(version, name, "action", options.action_adapter, options.normalize),
        chunk,
        tuple(dict.fromkeys((*range(chunk), *(options.windows or {}).get("action", ())))),
        stride,
        layer,
        None if options.gamma is None else returns_to_go(version, chosen, options.gamma),
        shares=_shares(version, chosen, selection, weights) if weights and options.split != "val" else None,
    )


def _shares(version: Version, chosen: Mask, selection: Selection, weights: Weights) -> EpisodeShares:
    numbers = version.episodes["number"]
    if unknown := weights.by_episode.keys() - set(numbers.tolist()):
        raise ConfigError(f"episode_weights= names {str(Ranges.of(unknown))[:200]}, which {version} does not have.")
    if lacking := set(numbers[chosen].tolist()) - weights.by_episode.keys():
        found = f"episode_weights= has no weight for episodes {str(Ranges.of(lacking))[:200]} of {version}"
        raise ConfigError(f"{found}. Give them one, 0 if they are not to be drawn, or choose with episodes=.")
    for identity in identities(version) if weights.checks else ():
        if identity.number in weights.checks and not identity.has_check(weights.checks[identity.number]):
            raise ConfigError(
                f"The table of episode_weights= is about another episode {identity.number} than {version}."
            )
    own = np.array([weights.by_episode[number] for number in numbers[chosen].tolist()], np.float64)
    if not own[selection.counts > 0].any():
        raise ConfigError(f"episode_weights= gives no episode of {version} that has samples a weight above 0.")
    return EpisodeShares.of(selection.counts, own)


def _margins(options: ViewOptions, chunk: int, stride: int) -> tuple[int, int]:
    """How many steps the windows reach back and ahead. Beside `windows`, the chunk counts only if it was asked for."""
    windows = options.asked_windows()
    if options.chunk or not options.windows:
        windows.append(chunk_window(chunk))
    offsets = [0, *(offset for window in windows for offset in window.offsets)]
    return -min(offsets) * stride, max(offsets) * stride


def training_steps(version: Version) -> Selection:
    training = version.in_split("train")
    if not training.any():
        raise ConfigError(f"{version} has no training episode to take statistics from.")
    return select(version, training)


def _vector(version: Version, name: str, track: str, adapter: Adapter | None, method: Method | None) -> Vector:
    statistics: Statistics = getattr(version.manifest, track)
    method = method or statistics.method
    if adapter is None:
        return Vector(version, track, statistics if method == statistics.method else statistics.using(method))
    raw = version.track(track).span(0, len(version.index))
    first = np.asarray(adapter(raw[0].copy(), name))
    shared = SharedArray((len(raw), first.size), np.float32)
    adapted = shared.array
    for row, vector in enumerate(raw):
        result = np.asarray(adapter(vector.copy(), name), np.float32)
        if result.shape != (first.size,) or not np.isfinite(result).all():
            raise ConfigError(f"{track}_adapter gave {result} for {name}; it must give finite vectors of one length.")
        adapted[row] = result
    training = training_steps(version)
    spans = list(zip(training.starts, training.starts + training.lengths, strict=True))
    names = [f"{track}[{place}]" for place in range(first.size)]
    measured = measure_all(names, len(training), lambda: (adapted[start:stop] for start, stop in spans))
    return Vector(version, track, measured.using(method), shared)
