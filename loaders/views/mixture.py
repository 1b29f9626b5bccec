"""Opens the datasets that a loader reads, and brings them to one shape so that their samples can share a batch.

`ShardLoader` and `ShardDataset` call `open_mixture` once, also for a single dataset. It checks the options against the
data and settles the batch's cameras, picture size, vector widths, windows and statistics. The resulting `Mixture` is
sent to the worker processes, which make batches from it.

A "track" is one of a version's tables of per-step numbers, such as the state or the reward. A "window" is a track, or
the pictures, at some offsets from a sample's step.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

from roboshard.config import settings
from roboshard.errors import ConfigError, suggest
from roboshard.format.fields import Kind
from roboshard.format.manifest import Shard
from roboshard.loaders.augment import Augment
from roboshard.loaders.options import Dimensions, PerDataset, ViewOptions
from roboshard.loaders.views import dimensions
from roboshard.loaders.views.actions import ActionClassifier
from roboshard.loaders.views.cameras import FilledSlots, batch_image_size, depth_axis, latent_axis, picture_axis
from roboshard.loaders.views.relative import make_relative
from roboshard.loaders.views.shared_statistics import borrow_statistics, pool_statistics
from roboshard.loaders.views.view import MirroredDimensions, View, open_view
from roboshard.loaders.windows import Offsets, Window, chunk_window
from roboshard.store import load_version
from roboshard.store.version import Version
from roboshard.transforms.geometry import Size

# The standard keys of a batch. An extra track cannot be added under one of these names.
BATCH_KEYS = (
    "image",
    "image_mask",
    "state",
    "raw_state",
    "state_mask",
    "action",
    "raw_action",
    "action_mask",
    "action_chunk",
    "action_is_pad",
    "instruction",
    "dataset_name",
    "episode_index",
    "frame_index",
    "dataset_index",
    "sample_mask",
    "image_history",
    "state_history",
    "history_is_pad",
)


@dataclass(frozen=True)
class MixedDataset:
    """One dataset of a mixture.

    A "slot" is a position on one of the batch's camera axes. A slot that the dataset leaves empty is not in its dict.

    Attributes:
        view: The dataset's version, with the loader's options applied.
        weight: How many of an epoch's samples it gives, relative to the other datasets.
        cameras: `{slot: index in the manifest's fields}`, for the RGB pictures.
        depth_fields: `{slot: index in the manifest's fields}`, for the depth maps.
        latent_cameras: `{slot: index in the latent layer's cameras}`.
    """

    view: View
    weight: float
    cameras: FilledSlots
    depth_fields: FilledSlots
    latent_cameras: FilledSlots

    @property
    def stored_bytes(self) -> int:
        """The mean size of one step in the shards that are read."""
        total = 0
        if self.cameras or self.depth_fields:
            total += _mean_sample_bytes(self.view.version.manifest.shards)
        if self.view.layer:
            total += _mean_sample_bytes(self.view.layer.shards)
        return total


def _mean_sample_bytes(shards: Sequence[Shard]) -> int:
    return sum(shard.size for shard in shards) // max(1, sum(shard.samples for shard in shards))


class Stack(NamedTuple):
    """A batch's RGB pictures or its depth maps, described alike so that one piece of code can read either."""

    kind: Kind  # "image" or "depth"
    slots: tuple[str, ...]  # the names along the camera axis
    fields: tuple[FilledSlots, ...]  # for each dataset, `{slot: index in the manifest's fields}`
    keys: dict[str, Offsets]  # the batch keys that hold this kind, each with the offsets of its steps


@dataclass(frozen=True)
class Mixture:
    """The datasets of a loader, and the batch shape that they share.

    Attributes:
        datasets: In the order that the user listed them. A batch's `dataset_index` is a position in this.
        slots: The names along the camera axis of `image`.
        depth_slots: The names along the camera axis of `depth`. If there are none, batches have no depth.
        latent_slots: The names along the camera axis of `latent`.
        size: The (height, width) of every picture and depth map in a batch.
        state_dim: The width of a batch's state, to which narrower datasets are padded.
        action_dim: The width of a batch's action, to which narrower datasets are padded.
        windows: The runs of steps that a sample holds: first the action chunk, then any history and `windows=`.
        extra: The tracks that `extra=` adds to a batch under their own names.
        other_tracks: All tracks that are read besides the state and the action: `extra`, and those with a window.
    """

    datasets: tuple[MixedDataset, ...]
    slots: tuple[str, ...]
    depth_slots: tuple[str, ...]
    latent_slots: tuple[str, ...]
    size: Size
    state_dim: int
    action_dim: int
    windows: tuple[Window, ...]
    extra: tuple[str, ...]
    other_tracks: tuple[str, ...]

    # Each of the next three properties has one entry for each dataset, in the order of `datasets`.

    @cached_property
    def views(self) -> tuple[View, ...]:
        return tuple(dataset.view for dataset in self.datasets)

    @cached_property
    def weights(self) -> tuple[float, ...]:
        return tuple(dataset.weight for dataset in self.datasets)

    @property
    def versions(self) -> list[Version]:
        return [view.version for view in self.views]

    @property
    def is_remote(self) -> bool:
        """Whether any dataset is read over the network."""
        return not all(version.storage.is_local for version in self.versions)

    @cached_property
    def stored_bytes(self) -> int:
        """The mean size of one step in the shards that are read, for the dataset where that is the largest."""
        return max(dataset.stored_bytes for dataset in self.datasets)

    @cached_property
    def pictures(self) -> dict[str, Offsets]:
        """The batch keys that hold RGB pictures, each with the offsets of its steps: any windows, and then "image"."""
        return self._offsets_by_key("image")

    @cached_property
    def depth_maps(self) -> dict[str, Offsets]:
        """The batch keys that hold depth maps, each with the offsets of its steps. Empty if there is no depth."""
        return self._offsets_by_key("depth") if self.depth_slots else {}

    def _offsets_by_key(self, kind: Kind) -> dict[str, Offsets]:
        offsets_by_key = {window.key: window.offsets for window in self.windows if window.track == kind}
        offsets_by_key[kind] = (0,)  # the sample's own step
        return offsets_by_key

    @cached_property
    def stacks(self) -> list[Stack]:
        """The RGB pictures, and then the depth maps if there are any."""
        cameras = tuple(dataset.cameras for dataset in self.datasets)
        stacks = [Stack("image", self.slots, cameras, self.pictures)]
        if self.depth_slots:
            depth_fields = tuple(dataset.depth_fields for dataset in self.datasets)
            stacks.append(Stack("depth", self.depth_slots, depth_fields, self.depth_maps))
        return stacks

    @cached_property
    def picture_offsets(self) -> list[int]:
        """The distinct offsets at which a sample reads pictures or depth maps, in ascending order."""
        distinct: set[int] = set()
        for stack in self.stacks:
            for offsets in stack.keys.values():
                distinct.update(offsets)
        return sorted(distinct)

    @property
    def scales_pictures(self) -> bool:
        """Whether the workers have to resize some RGB pictures."""
        for dataset in self.datasets:
            stored_fields = dataset.view.version.manifest.fields
            if any(stored_fields[index].size != self.size for index in dataset.cameras.values()):
                return True
        return False

    @property
    def track_widths(self) -> dict[str, int]:
        """The number of values per step in each of `other_tracks`. All datasets that have a track agree on it."""
        widths = {}
        for track in self.other_tracks:
            for version in self.versions:
                if track in version.manifest.tracks:
                    widths[track] = version.track(track).shape[1]
        return widths

    @cached_property
    def calibration(self) -> set[str]:
        """Which of the batch keys "extrinsic" and "intrinsic" some dataset's episode layer has values for."""
        return {key for version in self.versions for key in version.manifest.calibration()}

    def fetch_tables(self) -> None:
        """Open every table that batches need, which downloads those of a remote store to this machine.

        The main process calls this first, so that its workers find the files and do not each download them.
        """
        for view in self.views:
            version = view.version
            if view.layer:
                version.table(view.layer.index)
                if view.layer.text:
                    version.table(view.layer.text.tokens)
                    version.table(view.layer.text.starts)
            other_tracks = [track for track in self.other_tracks if track in version.manifest.tracks]
            for track in ("state", "action", "instruction", *other_tracks):
                version.track(track)
            version.instructions()
            _ = version.index  # reading this property opens the table


def open_mixture(references: object, options: ViewOptions, augment: Augment | None = None) -> Mixture:
    """Open the datasets, check the options against them, and settle the shape of a batch.

    Args:
        references: One reference (STORE or STORE@ID), a list of references, or a mapping from references to weights.
        options: The loader's options that say which samples there are and what each holds.
        augment: The loader's augmentation. Only its mirroring matters here, which also changes states and actions.

    Raises:
        ConfigError: The options do not fit the datasets, or the datasets cannot share a batch.
    """
    views = _open_views(references, options)
    weights = _dataset_weights(references, views)
    _check_dataset_names(views, options, augment)
    chunks = [view.chunk for view in views]
    if len(set(chunks)) > 1:
        raise ConfigError(f"The datasets have chunks of {chunks} steps. Pass chunk=.")

    depth = depth_axis(views, options)
    has_depth = bool(depth.slot_names)
    other_tracks = _list_other_tracks(options, has_depth)
    _check_extra_keys_are_free(options, has_depth)
    _check_tracks_exist(views, other_tracks, options)

    _check_saved_preprocessors(views, options)
    state_dim = dimensions.batch_width("state", views, options)
    action_dim = dimensions.batch_width("action", views, options)
    views = _settle_vectors(views, state_dim, action_dim, options, augment)

    pictures = picture_axis(views, options)
    latents = latent_axis(views, options)
    _check_layers(views, augment)

    datasets = tuple(
        MixedDataset(
            view=view,
            weight=weights[index],
            cameras=pictures.filled_by_dataset[index],
            depth_fields=depth.filled_by_dataset[index],
            latent_cameras=latents.filled_by_dataset[index],
        )
        for index, view in enumerate(views)
    )
    mixture = Mixture(
        datasets=datasets,
        slots=pictures.slot_names,
        depth_slots=depth.slot_names,
        latent_slots=latents.slot_names,
        size=batch_image_size(views, pictures, depth, options.image_size),
        state_dim=state_dim,
        action_dim=action_dim,
        windows=(chunk_window(chunks[0]), *options.asked_windows(has_depth)),
        extra=options.extra,
        other_tracks=other_tracks,
    )
    mixture.fetch_tables()
    return mixture


def _open_views(references: object, options: ViewOptions) -> list[View]:
    reference_list = list(references) if isinstance(references, Mapping | list | tuple) else [references]
    distinct = {str(reference) for reference in reference_list}
    if not reference_list or len(distinct) < len(reference_list):
        raise ConfigError("Give one reference, or several different ones: [ref, ...] or {ref: weight, ...}.")
    return [open_view(load_version(reference), str(reference), options) for reference in reference_list]


def _dataset_weights(references: object, views: list[View]) -> list[float]:
    """Return the weights that the user gave, or by default each dataset's number of samples."""
    if not isinstance(references, Mapping):
        return [max(1, len(view.selection)) for view in views]
    parse_weight = settings.real(0)
    weights = [parse_weight(f"The weight of {reference}", weight) for reference, weight in references.items()]
    if not any(weights):
        raise ConfigError("At least one weight must be above 0.")
    return weights


def _check_dataset_names(views: list[View], options: ViewOptions, augment: Augment | None) -> None:
    """Refuse an option of the form `{dataset: value}` that names a dataset which is not in the mixture."""
    known_datasets = dict.fromkeys(alias for view in views for alias in view.aliases)
    for option, value in _option_values(options, augment):
        if isinstance(value, PerDataset):
            settings.refuse_unknown(f"dataset for {option}=", value.named, known_datasets)


def _option_values(options: ViewOptions, augment: Augment | None) -> Iterator[tuple[str, object]]:
    """Yield (option's name, value) for every value that could differ by dataset, including those of single slots."""
    for field in fields(options):
        yield field.name, getattr(options, field.name)
    for option in ("cameras", "depth", "latent_cameras", "state_slots", "action_slots"):
        slots = getattr(options, option) or {}
        for candidates in slots.values():
            yield option, candidates
    if augment:
        yield from augment.mirror_dimensions().items()


def _list_other_tracks(options: ViewOptions, has_depth: bool) -> tuple[str, ...]:
    """List the tracks of `extra=`, and those of `windows=` other than the pictures, depth maps, state and action."""
    standard = {"image", "state", "action"}
    if has_depth:  # without depth maps, "depth" can be the name of an ordinary track
        standard.add("depth")
    windowed = [track for track in options.windows or {} if track not in standard]
    return tuple(dict.fromkeys([*options.extra, *windowed]))


def _check_extra_keys_are_free(options: ViewOptions, has_depth: bool) -> None:
    """Refuse an extra track whose name is already a key of the batch."""
    used_keys = set(BATCH_KEYS)
    if has_depth:
        used_keys.update(("depth", "depth_mask"))
    for window in options.asked_windows(has_depth):
        used_keys.update((window.key, window.pad_key))
    for track in options.extra:
        if track in used_keys:
            raise ConfigError(f"extra= cannot add {track!r}: batches already have that key.")
        if options.gamma is not None and track in ("done", "return_to_go"):
            raise ConfigError(f"extra= cannot add {track!r}: gamma= already gives that key.")


def _check_tracks_exist(views: list[View], tracks: tuple[str, ...], options: ViewOptions) -> None:
    """Each track must be in at least one dataset, and have the same width in all the datasets that have it."""
    known_tracks = dict.fromkeys(track for view in views for track in view.version.manifest.tracks)
    known_tracks.pop("instruction", None)  # it holds numbers of texts, which mean nothing in a batch
    for track in tracks:
        if track not in known_tracks:
            if track in options.extra:
                choices = [name for name in known_tracks if name not in BATCH_KEYS]
            else:
                choices = ["image", *known_tracks]
            subject = f"{views[0].name} has no" if len(views) == 1 else "No dataset has a"
            raise ConfigError(f"{subject} track {track!r}; --extra adds one. {suggest(track, choices)}")
        versions = [view.version for view in views if track in view.version.manifest.tracks]
        if len({version.track(track).shape[1:] for version in versions}) > 1:
            raise ConfigError(f"The track {track!r} has different widths in the datasets.")


def _check_saved_preprocessors(views: list[View], options: ViewOptions) -> None:
    if options.preprocessors is None:
        return
    saved_ids = [preprocessor.version for preprocessor in options.preprocessors]
    if saved_ids != [view.version.id for view in views]:
        raise ConfigError("preprocessors= needs one for each dataset, in order, and of the same version.")


def _settle_vectors(
    views: list[View], state_dim: int, action_dim: int, options: ViewOptions, augment: Augment | None
) -> list[View]:
    """Return the views with their state and action laid out for the batch, and with their final statistics."""
    # Names are compared before truncation, so that dropping different dimensions from two datasets is noticed.
    orders = {track: dimensions.orders_by_name(track, views) for track in ("state", "action")}
    views = dimensions.truncate_to_width("state", views, state_dim, options)
    views = dimensions.truncate_to_width("action", views, action_dim, options)
    if augment and augment.mirror:
        views = [_with_mirror(view, augment) for view in views]
    if options.preprocessors is not None:
        return [
            dimensions.apply_saved_layout(view, saved) for view, saved in zip(views, options.preprocessors, strict=True)
        ]

    # Options refer to a dataset's dimensions by their recorded indices, so they apply before any dimension is moved.
    views = [_with_action_options(view, options) for view in views]
    for track, slots in (("action", options.action_slots), ("state", options.state_slots)):
        if slots:
            views = dimensions.apply_slots(track, views, slots, options.truncate)
        else:
            views = [
                dimensions.apply_order(track, view, order) for view, order in zip(views, orders[track], strict=True)
            ]
    return _with_shared_statistics(views, options)


def _with_mirror(view: View, augment: Augment) -> View:
    """Record which dimensions change sign in a mirrored sample."""
    signs = augment.mirror_dimensions()
    state = _find_mirrored_dimensions(view, "state", signs["mirror_state"])
    action = _find_mirrored_dimensions(view, "action", signs["mirror_action"])
    return replace(view, mirrored=MirroredDimensions(state, action))


def _find_mirrored_dimensions(view: View, track: str, option: PerDataset[Dimensions] | None) -> list[int]:
    """Resolve `mirror_state` or `mirror_action` to indices. It must be given, unless the track has no dimensions."""
    vector = view.vector(track)
    requested = view.option_value(option)
    if requested is None and vector.statistics.width:
        raise ConfigError(
            f"A mirrored picture needs a mirrored {track}: "
            f"give mirror_{track}, the dimensions of {view.name} that change sign, or []."
        )
    return vector.find_dimensions(f"mirror_{track}", requested or ())


def _with_action_options(view: View, options: ViewOptions) -> View:
    """Check that `stride=` suits the dataset's actions, and apply `relative=`."""
    action_kind = view.option_value(options.action_kind)
    if view.stride > 1 and action_kind is None:
        ActionClassifier(view).check_stride()
    return make_relative(view, view.option_value(options.relative), action_kind)


def _with_shared_statistics(views: list[View], options: ViewOptions) -> list[View]:
    """Apply `statistics=`, which is "pooled" or the reference of a version to borrow from."""
    if options.statistics is None:
        return views
    if options.statistics.lower() == "pooled":
        views = pool_statistics("state", views)
        return pool_statistics("action", views)
    lender = load_version(options.statistics)
    state_method = options.normalize_state or options.normalize
    views = [borrow_statistics("state", view, lender, state_method) for view in views]
    return [borrow_statistics("action", view, lender, options.normalize) for view in views]


def _check_layers(views: list[View], augment: Augment | None) -> None:
    """With `layer=`, the latents of all datasets must have been encoded alike, and cannot be mirrored."""
    encodings = set()
    for view in views:
        layer = view.layer
        if layer is None:
            continue
        size = (layer.cameras[0].height, layer.cameras[0].width)
        text_encoder = layer.text.weights if layer.text else None
        encodings.add((layer.vae, size, layer.frame_step, text_encoder, view.version.manifest.chunk))
    if encodings and augment and augment.mirror:
        raise ConfigError("Latents cannot be mirrored, so mirror= cannot go with layer=.")
    if len(encodings) > 1:
        raise ConfigError("The layers of a mixture need the same VAE, size, frame step, text encoder and chunk.")
