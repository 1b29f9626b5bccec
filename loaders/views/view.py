"""Applies the loader's options to one dataset version: which steps are samples, and how their numbers are read.

`open_mixture` (mixture.py) opens a `View` for each dataset, and then adjusts the views so that they fit one batch. The
workers use the finished views to look up each sample's state, actions and windows. A "row" is a step's position in the
version's tables, where all episodes lie one after another. A "track" is one such table, here the state or the action.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from roboshard.errors import ConfigError
from roboshard.format.manifest import Layer
from roboshard.loaders.options import PerDataset, ViewOptions
from roboshard.loaders.sampling.episode_weights import WeightedEpisodes
from roboshard.loaders.shared_memory import SharedArray
from roboshard.loaders.views.episode_weights import weigh_episodes
from roboshard.loaders.views.rewards import returns_to_go
from roboshard.loaders.views.selection import NO_MARGINS, Margins, Selection, select
from roboshard.loaders.views.vector import Vector, open_vector
from roboshard.loaders.windows import Offsets, chunk_window
from roboshard.store.episode_ranges import Ranges
from roboshard.store.version import Version
from roboshard.transforms import chunking
from roboshard.transforms.chunking import Ints, Mask
from roboshard.transforms.normalization import Floats

T = TypeVar("T")


class RelativeDimensions(NamedTuple):
    """For relative actions: the state's dimension `state[i]` is subtracted from the action's dimension `action[i]`."""

    action: list[int]
    state: list[int]


class MirroredDimensions(NamedTuple):
    """The dimensions whose sign flips when augmentation mirrors a sample's pictures."""

    state: list[int]
    action: list[int]


_NO_RELATIVE_DIMENSIONS = RelativeDimensions(action=[], state=[])


@dataclass(frozen=True)
class View:
    """One dataset version as a loader reads it.

    Attributes:
        version: The dataset version.
        reference: The text that the user opened the version by, such as "stores/arm@3fa9c1".
        name: The dataset's name in batches and messages. By default it is the last part of the store's path.
        selection: Which steps are samples.
        state: Reads and normalizes the state.
        action: Reads and normalizes the action.
        chunk: The number of actions in a sample's action chunk.
        action_offsets: The offsets of all the actions that a sample holds, in its chunk and in any action window.
        stride: The number of steps that one offset of a chunk or a window stands for.
        layer: With `layer=`, the precomputed latents that samples also hold.
        returns: With `gamma=`, the discounted return of every row, as float32 (steps,).
        relative: The action dimensions that are given relative to the state.
        mirrored: With a mirroring augmentation, the dimensions whose sign it flips.
        weighted_episodes: With `episode_weights=`, the fraction of this dataset's draws that each episode gets.
    """

    version: Version
    reference: str
    name: str
    selection: Selection
    state: Vector
    action: Vector
    chunk: int
    action_offsets: Offsets
    stride: int
    layer: Layer | None
    returns: SharedArray | None
    relative: RelativeDimensions = _NO_RELATIVE_DIMENSIONS
    mirrored: MirroredDimensions | None = None
    weighted_episodes: WeightedEpisodes | None = None

    @property
    def aliases(self) -> tuple[str, str]:
        """The two keys by which an option of the form `{dataset: value}` can refer to this dataset."""
        return self.reference, self.name

    def option_value(self, option: PerDataset[T] | None) -> T | None:
        """Return this dataset's value of an option that can differ between datasets, or None if it has none."""
        return _value_for_dataset(option, self.aliases)

    def vector(self, track: str) -> Vector:
        """Return `self.state` for "state", and `self.action` for "action"."""
        return self.state if track == "state" else self.action

    def with_vector(self, vector: Vector) -> "View":
        """Return a copy that has this vector as its state or as its action, whichever the vector reads."""
        if vector.track == "state":
            return replace(self, state=vector)
        return replace(self, action=vector)

    def reordered(self, track: str, order: tuple[int, ...]) -> "View":
        """Return a copy whose state or action keeps only the dimensions in `order`, in that order.

        `relative` and `mirrored` hold indices of dimensions, so they are renumbered to follow those dimensions.
        """
        new_index = {old: new for new, old in enumerate(order)}
        return replace(
            self.with_vector(self.vector(track).reordered(order)),
            relative=self._renumbered_relative(track, new_index),
            mirrored=self._renumbered_mirrored(track, new_index),
        )

    def _renumbered_relative(self, track: str, new_index: dict[int, int]) -> RelativeDimensions:
        """A relative action may be dropped, but the state dimension that a kept one counts from may not."""
        renumbered = RelativeDimensions(action=[], state=[])
        for action_index, state_index in zip(self.relative.action, self.relative.state, strict=True):
            if track == "state":
                if state_index not in new_index:
                    dropped = self.state.statistics.names[state_index]
                    raise ConfigError(f"relative= counts from {dropped} of {self.name}'s state, so that needs a slot.")
                renumbered.action.append(action_index)
                renumbered.state.append(new_index[state_index])
            elif action_index in new_index:
                renumbered.action.append(new_index[action_index])
                renumbered.state.append(state_index)
        return renumbered

    def _renumbered_mirrored(self, track: str, new_index: dict[int, int]) -> MirroredDimensions | None:
        if self.mirrored is None:
            return None
        if track == "state":
            return self.mirrored._replace(state=[new_index[old] for old in self.mirrored.state if old in new_index])
        return self.mirrored._replace(action=[new_index[old] for old in self.mirrored.action if old in new_index])

    def records(self, rows: Ints) -> Ints:
        """Return the rows of the latent layer's index for the records that start at these rows of the version.

        A clip layer has a record at every `layer.stride` steps. An episode layer has no stride, and has one record at
        each episode's first step.
        """
        layer_stride = self.layer.stride if self.layer else 1
        episodes = self.version.episode_indices(rows)
        step_in_episode = rows - self.version.episodes["start"][episodes]
        first_records = self.version.first_records(layer_stride)[episodes]
        return np.asarray(first_records + step_in_episode // (layer_stride or 1))

    def window(self, rows: Ints, offsets: Offsets) -> tuple[Ints, Mask]:
        """Return the rows that lie `offsets` strides from each row, and a padding mask. Both are (N, len(offsets)).

        An offset that falls outside the episode gives the episode's first or last row, and is true in the mask.
        """
        first_rows, last_rows = self.version.episode_bounds(rows)
        return chunking.window(rows, first_rows, last_rows, np.array(offsets, np.int64) * self.stride)

    def subtract_state(self, chunks: Floats, states: Floats) -> Floats:
        """Subtract each sample's raw state (N, S) from the relative dimensions of its raw actions (N, K, A)."""
        if not self.relative.action:
            return chunks
        chunks = chunks.copy()
        chunks[:, :, self.relative.action] -= states[:, None, self.relative.state]
        return chunks


def open_view(version: Version, reference: str, options: ViewOptions) -> View:
    """Apply the options that concern one dataset by itself. `reference` is the text that the version was opened by.

    Relative actions, mirroring and the layout of dimensions are left for `open_mixture` to add.
    """
    name = _value_for_dataset(options.names, (reference,)) or version.name
    aliases = (reference, name)
    episode_mask = _choose_episodes(version, reference, options.split, _value_for_dataset(options.episodes, aliases))
    layer = _open_layer(version, reference, options)

    chunk = options.chunk or version.manifest.chunk
    stride = _value_for_dataset(options.stride, aliases) or 1
    margins = _window_margins(options, chunk, stride) if options.whole_windows else NO_MARGINS
    selection = select(version, episode_mask, options.drop_idle, options.max_steps_per_episode, layer, margins)

    state = open_vector(version, name, "state", options.state_adapter, options.normalize_state or options.normalize)
    action = open_vector(version, name, "action", options.action_adapter, options.normalize)
    action_window = options.windows.get("action", ()) if options.windows else ()
    action_offsets = tuple(dict.fromkeys([*range(chunk), *action_window]))  # without repeats

    returns = None
    if options.gamma is not None:
        returns = returns_to_go(version, episode_mask, options.gamma)
    weighted_episodes = None
    weights = _value_for_dataset(options.episode_weights, aliases)
    if weights and options.split != "val":  # validation is never weighted
        weighted_episodes = weigh_episodes(version, episode_mask, selection, weights)

    return View(
        version=version,
        reference=reference,
        name=name,
        selection=selection,
        state=state,
        action=action,
        chunk=chunk,
        action_offsets=action_offsets,
        stride=stride,
        layer=layer,
        returns=returns,
        weighted_episodes=weighted_episodes,
    )


def _value_for_dataset(option: PerDataset[T] | None, aliases: tuple[str, ...]) -> T | None:
    return option.get(*aliases) if option else None


def _choose_episodes(version: Version, reference: str, split: str, requested: Ranges | None) -> Mask:
    """Return a mask over the version's episodes: those in the split, and among the `episodes=` option if it is set."""
    in_split = version.in_split(split)
    if not requested:
        return in_split
    numbers = version.episodes["number"]
    absent = requested.unmatched(numbers)
    if absent.spans:
        raise ConfigError(f"episodes= names {absent}, which {reference} does not have.")

    # One list can serve both a training and a validation loader. So the validation loader accepts a list that is
    # partly outside its split, and refuses only one that is wholly outside.
    outside_split = requested.unmatched(numbers[in_split])
    if outside_split.spans and (split == "train" or outside_split == requested):
        raise ConfigError(
            f"episodes= names {outside_split}, which {reference} does not have in its {split} split. "
            "Leave that out, or pass split='all'."
        )
    return in_split & requested.mask(numbers)


def _open_layer(version: Version, reference: str, options: ViewOptions) -> Layer | None:
    """Return the latent layer that `layer=` names, if any, and refuse the options that cannot go with it."""
    if not options.layer:
        if not version.manifest.shards:
            first_layer = next(iter(version.manifest.layers), None)
            raise ConfigError(f"{reference} was built with --no-frames. Pass layer={first_layer!r}.")
        return None
    layer = version.layer(options.layer)
    if options.drop_idle is not None or options.stride:
        raise ConfigError("A layer's records are fixed runs of steps, so drop_idle= and stride= cannot go with layer=.")
    if not layer.stride and options.whole_windows:
        raise ConfigError("An episode layer's samples are whole episodes, so whole_windows= cannot go with it.")
    return layer


def _window_margins(options: ViewOptions, chunk: int, stride: int) -> Margins:
    """For `whole_windows=`: return how many steps a sample's windows reach back and ahead."""
    windows = options.asked_windows()
    # Every batch has an action chunk, but a user who gave `windows=` and no `chunk=` is not going to read it.
    if options.chunk or not options.windows:
        windows.append(chunk_window(chunk))
    offsets = [0]
    for window in windows:
        offsets.extend(window.offsets)
    return Margins(start=-min(offsets) * stride, end=max(offsets) * stride)
