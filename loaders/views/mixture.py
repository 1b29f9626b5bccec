"""One or more views brought to a common shape, so that their samples can share a batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

from roboshard.config import settings
from roboshard.errors import ConfigError, suggest
from roboshard.format.fields import Kind
from roboshard.format.manifest import Layer, Shard
from roboshard.loaders.augment import Augment
from roboshard.loaders.options import PerDataset, ViewOptions
from roboshard.loaders.views import dimensions
from roboshard.loaders.views.actions import Actions
from roboshard.loaders.views.cameras import check_slots, common_size, fill_depth_slots, fill_slots
from roboshard.loaders.views.relative import make_relative
from roboshard.loaders.views.statistics import borrowed, pooled
from roboshard.loaders.views.view import View, open_view
from roboshard.loaders.windows import Offsets, Window, chunk_window
from roboshard.store import load_version
from roboshard.store.version import Version
from roboshard.transforms.geometry import Size

BATCH_KEYS = (
    *("image", "image_mask", "state", "raw_state", "state_mask", "action", "raw_action", "action_mask"),
    *("action_chunk", "action_is_pad", "instruction", "dataset_name", "episode_index", "frame_index"),
    *("dataset_index", "sample_mask", "image_history", "state_history", "history_is_pad"),
)


class Stack(NamedTuple):
    """The fields of one kind, which a batch has along one axis."""

    kind: Kind
    slots: tuple[str, ...]
    fields: tuple[dict[int, int], ...]  # for each view, its field in each slot that it fills
    keys: dict[str, Offsets]  # of a batch: those of any windows, and then the kind's own


@dataclass(frozen=True)
class Mixture:
    views: tuple[View, ...]
    weights: tuple[float, ...]
    slots: tuple[str, ...]  # the batch's cameras
    cameras: tuple[dict[int, int], ...]  # for each view, its camera in each slot that it fills
    depth_slots: tuple[str, ...]
    depth_fields: tuple[dict[int, int], ...]  # for each view, its field in each of those that it fills
    size: Size
    state_dim: int
    action_dim: int
    windows: tuple[Window, ...]  # the chunk first
    extra: tuple[str, ...]
    other_tracks: tuple[str, ...]  # those and any that has a window, but for the pictures, the state and the action
    latent_slots: tuple[str, ...]
    latent_cameras: tuple[dict[int, int], ...]

    @property
    def versions(self) -> list[Version]:
        return [view.version for view in self.views]

    @property
    def is_remote(self) -> bool:
        return not all(version.storage.is_local for version in self.versions)

    @cached_property
    def stored_bytes(self) -> int:
        """What reading one step takes from the shards, on average, in the dataset where that is the most."""
        most = 0
        for view, cameras, depth in zip(self.views, self.cameras, self.depth_fields, strict=True):
            frames = view.version.manifest.shards if cameras or depth else ()
            records = view.layer.shards if view.layer else ()
            most = max(most, _mean_sample_bytes(frames) + _mean_sample_bytes(records))
        return most

    def _keys(self, kind: Kind) -> dict[str, Offsets]:
        return {window.key: window.offsets for window in self.windows if window.track == kind} | {kind: (0,)}

    @cached_property
    def pictures(self) -> dict[str, Offsets]:
        """The offsets of each of a batch's keys that holds pictures: those of any windows, and then "image"."""
        return self._keys("image")

    @cached_property
    def depth_maps(self) -> dict[str, Offsets]:
        """Likewise for depth, if a batch has any."""
        return self._keys("depth") if self.depth_slots else {}

    @cached_property
    def stacks(self) -> list[Stack]:
        images = Stack("image", self.slots, self.cameras, self.pictures)
        depth = Stack("depth", self.depth_slots, self.depth_fields, self.depth_maps)
        return [images, depth] if depth.slots else [images]

    @cached_property
    def picture_offsets(self) -> list[int]:
        """All that a sample reads, in ascending order."""
        return sorted({offset for stack in self.stacks for offsets in stack.keys.values() for offset in offsets})

    @property
    def scales_pictures(self) -> bool:
        pairs = zip(self.versions, self.cameras, strict=True)
        return any(version.manifest.fields[place].size != self.size for version, own in pairs for place in own.values())

    @property
    def track_widths(self) -> dict[str, int]:
        """Of `other_tracks`."""
        owners = ((name, version) for name in self.other_tracks for version in self.versions)
        return {name: version.track(name).shape[1] for name, version in owners if name in version.manifest.tracks}

    @cached_property
    def calibration(self) -> set[str]:
        return {key for view in self.views for key in view.version.manifest.calibration()}

    def fetch_tables(self) -> None:
        """Bring the tables that batches need to this machine, before any other process looks for them."""
        for view in self.views:
            if layer := view.layer:
                for table in (layer.index, *((layer.text.tokens, layer.text.starts) if layer.text else ())):
                    view.version.table(table)
            others = (name for name in self.other_tracks if name in view.version.manifest.tracks)
            for name in ("state", "action", "instruction", *others):
                view.version.track(name)
            view.version.instructions()
            len(view.version.index)


def _mean_sample_bytes(shards: Sequence[Shard]) -> int:
    return sum(shard.size for shard in shards) // max(1, sum(shard.samples for shard in shards))


def open_mixture(references: object, options: ViewOptions, augment: Augment | None = None) -> Mixture:
    """`references` is one reference, a list of them, or a mapping from them to weights."""
    listed = list(references) if isinstance(references, Mapping | list | tuple) else [references]
    if not listed or len(set(map(str, listed))) < len(listed):
        raise ConfigError("Give one reference, or several different ones: [ref, ...] or {ref: weight, ...}.")
    views = [open_view(load_version(reference), str(reference), options) for reference in listed]
    weights = _weights(references, views)
    for name, values in _per_dataset(options, augment):
        settings.refuse_unknown(f"dataset for {name}=", values.named, {a: 0 for view in views for a in view.aliases})
    if len({view.chunk for view in views}) > 1:
        raise ConfigError(f"The datasets have chunks of {[view.chunk for view in views]} steps. Pass chunk=.")
    depth_slots, depth_fields = fill_depth_slots(views, options)
    _check_tracks(views, options, bool(depth_slots))
    state_dim, action_dim, views = _with_vectors(views, options, augment)

    stored = [view.version.manifest.cameras for view in views]
    slots, cameras = fill_slots(views, stored, options.cameras)
    layers = [view.layer for view in views if view.layer]
    encoded = [layer.cameras for layer in layers]
    latent_slots, latent_cameras = fill_slots(views[: len(layers)], encoded, options.latent_cameras)
    if options.preprocessors is None:
        check_slots("cameras", views, stored, options.cameras)
        check_slots("latent_cameras", views, encoded, options.latent_cameras)
    _check_layers(views, layers, augment)

    read = [[*pictures.values(), *depth.values()] for pictures, depth in zip(cameras, depth_fields, strict=True)]
    mixture = Mixture(
        views=tuple(views),
        weights=weights,
        slots=slots,
        cameras=cameras,
        depth_slots=depth_slots,
        depth_fields=depth_fields,
        size=common_size(views, read, options.image_size),
        state_dim=state_dim,
        action_dim=action_dim,
        windows=(chunk_window(views[0].chunk), *options.asked_windows(bool(depth_slots))),
        extra=options.extra,
        other_tracks=tuple(_other_tracks(options, bool(depth_slots))),
        latent_slots=latent_slots,
        latent_cameras=latent_cameras,
    )
    mixture.fetch_tables()
    return mixture


def _weights(references: object, views: list[View]) -> tuple[float, ...]:
    if not isinstance(references, Mapping):
        return tuple(max(1, len(view.selection)) for view in views)
    weights = tuple(settings.real(0)(f"The weight of {ref}", weight) for ref, weight in references.items())
    if not any(weights):
        raise ConfigError("At least one weight must be above 0.")
    return weights


def _per_dataset(options: ViewOptions, augment: Augment | None) -> Iterator[tuple[str, PerDataset[object]]]:
    named = [(entry.name, getattr(options, entry.name)) for entry in fields(options)]
    for option in ("cameras", "depth", "latent_cameras", "state_slots", "action_slots"):
        named += [(option, names) for names in (getattr(options, option) or {}).values()]
    named += augment.signs().items() if augment else ()
    return ((name, value) for name, value in named if isinstance(value, PerDataset))


def _with_vectors(views: list[View], options: ViewOptions, augment: Augment | None) -> tuple[int, int, list[View]]:
    """The widths of a batch's state and action, and the views with those two placed and their statistics settled."""
    saved = options.preprocessors
    if saved is not None and [each.version for each in saved] != [view.version.id for view in views]:
        raise ConfigError("preprocessors= needs one for each dataset, in order, and of the same version.")
    orders = {track: dimensions.common_orders(track, views) for track in dimensions.TRACKS}
    state_dim, views = dimensions.common_width("state", views, options)
    action_dim, views = dimensions.common_width("action", views, options)
    views = [_with_mirror(view, augment) for view in views]
    if saved is not None:
        return state_dim, action_dim, list(map(dimensions.as_saved, views, saved))

    # Options name a dataset's own positions, so its dimensions are moved only after those are applied.
    views = [_with_actions(view, options) for view in views]
    for track, slots in (("action", options.action_slots), ("state", options.state_slots)):
        if slots:
            views = dimensions.in_slots(track, views, slots, options.truncate)
        else:
            views = [dimensions.in_order(track, *each) for each in zip(views, orders[track], strict=True)]
    return state_dim, action_dim, _with_statistics(views, options)


def _with_actions(view: View, options: ViewOptions) -> View:
    kind = view.option(options.action_kind)
    if view.stride > 1 and kind is None:
        Actions(view).check_stride()
    return make_relative(view, view.option(options.relative), kind)


def _with_statistics(views: list[View], options: ViewOptions) -> list[View]:
    if options.statistics is None:
        return views
    if options.statistics.lower() == "pooled":
        return pooled("action", pooled("state", views))
    other = load_version(options.statistics)
    views = [borrowed("state", view, other, options.normalize_state or options.normalize) for view in views]
    return [borrowed("action", view, other, options.normalize) for view in views]


def _with_mirror(view: View, augment: Augment | None) -> View:
    if not augment or not augment.mirror:
        return view
    flipped = []
    for (option, signs), vector in zip(augment.signs().items(), (view.state, view.action), strict=True):
        dimensions = view.option(signs)
        if dimensions is None and vector.statistics.width:
            found = f"A mirrored picture needs a mirrored {vector.track}"
            raise ConfigError(f"{found}: give {option}, the dimensions of {view.name} that change sign, or [].")
        flipped.append(vector.positions(option, dimensions or ()))
    return replace(view, mirrored=(flipped[0], flipped[1]))


def _check_layers(views: list[View], layers: list[Layer], augment: Augment | None) -> None:
    if layers and augment and augment.mirror:
        raise ConfigError("Latents cannot be mirrored, so mirror= cannot go with layer=.")
    kinds = {
        (
            layer.vae,
            layer.frame_step,
            layer.cameras[0].height,
            layer.cameras[0].width,
            layer.text and layer.text.weights,
            view.version.manifest.chunk,
        )
        for view, layer in zip(views, layers, strict=False)
    }
    if len(kinds) > 1:
        raise ConfigError("The layers of a mixture need the same VAE, size, frame step, text encoder and chunk.")


def _check_tracks(views: list[View], options: ViewOptions, has_depth: bool) -> None:
    """Those that `extra` and `windows` name. A dataset may lack one, as long as some dataset has it."""
    taken = {key for window in options.asked_windows(has_depth) for key in (window.key, window.pad_key)}
    taken.update(BATCH_KEYS, ("depth", "depth_mask") if has_depth else ())
    for name in options.extra:
        if name in taken:
            raise ConfigError(f"extra= cannot add {name!r}: batches already have that key.")
        if options.gamma is not None and name in ("done", "return_to_go"):
            raise ConfigError(f"extra= cannot add {name!r}: gamma= already gives that key.")
    known = dict.fromkeys(name for view in views for name in view.version.manifest.tracks if name != "instruction")
    for name in _other_tracks(options, has_depth):
        if name not in known:
            owners = f"{views[0].name} has no" if len(views) == 1 else "No dataset has a"
            choices = [track for track in known if track not in BATCH_KEYS]
            if name not in options.extra:
                choices = ["image", *known]
            raise ConfigError(f"{owners} track {name!r}; --extra adds one. {suggest(name, choices)}")
        if len({view.version.track(name).shape[1:] for view in views if name in view.version.manifest.tracks}) > 1:
            raise ConfigError(f"The track {name!r} has different widths in the datasets.")


def _other_tracks(options: ViewOptions, has_depth: bool) -> list[str]:
    """Beside the pictures, the depth maps, the state and the action."""
    kinds = ("image", "depth") if has_depth else ("image",)
    windowed = (track for track in options.windows or () if track not in (*kinds, *dimensions.TRACKS))
    return list(dict.fromkeys((*options.extra, *windowed)))
