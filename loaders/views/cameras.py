"""Decides which of each dataset's cameras goes to each position on a batch's camera axis, and the pictures' size.

A position on that axis is a "slot". A dataset that has no camera for a slot leaves it black and masked. The options
`cameras=`, `depth=` and `latent_cameras=` each name the slots of one such axis, and `open_mixture` resolves them here.
"""

from collections.abc import Sequence
from typing import NamedTuple

from roboshard.errors import ConfigError, suggest
from roboshard.format.manifest import Camera
from roboshard.loaders.options import PerDataset, Slots, ViewOptions
from roboshard.loaders.views.view import View
from roboshard.store import lineage
from roboshard.transforms.geometry import Size

# For one dataset, `{slot: index of the camera that fills it}`. A slot that the dataset leaves empty is absent.
FilledSlots = dict[int, int]


class CameraAxis(NamedTuple):
    """The slots along one axis of a batch, and how each dataset fills them."""

    slot_names: tuple[str, ...]
    filled_by_dataset: list[FilledSlots]


class _DatasetCameras(NamedTuple):
    """The cameras that one dataset can put on an axis: its RGB cameras, its depth maps or its layer's cameras."""

    view: View
    cameras: tuple[Camera, ...]


def picture_axis(views: list[View], options: ViewOptions) -> CameraAxis:
    """Resolve `cameras=`. An index points into the manifest's `cameras`, which are also the first of its `fields`."""
    datasets = [_DatasetCameras(view, view.version.manifest.cameras) for view in views]
    return _resolve_axis("cameras", options.cameras, datasets, is_resuming=options.preprocessors is not None)


def depth_axis(views: list[View], options: ViewOptions) -> CameraAxis:
    """Resolve `depth=`. An index points into the manifest's `fields`, where the depth maps follow the RGB cameras."""
    datasets = [_DatasetCameras(view, view.version.manifest.depth) for view in views]
    axis = _resolve_axis("depth", options.depth, datasets, is_resuming=options.preprocessors is not None)
    fields_by_dataset = []
    for view, filled in zip(views, axis.filled_by_dataset, strict=True):
        first_depth_field = len(view.version.manifest.cameras)
        fields_by_dataset.append({slot: first_depth_field + index for slot, index in filled.items()})
    return CameraAxis(axis.slot_names, fields_by_dataset)


def latent_axis(views: list[View], options: ViewOptions) -> CameraAxis:
    """Resolve `latent_cameras=`. An index points into the `cameras` of the dataset's latent layer."""
    datasets = [_DatasetCameras(view, view.layer.cameras) for view in views if view.layer]
    is_resuming = options.preprocessors is not None
    axis = _resolve_axis("latent_cameras", options.latent_cameras, datasets, is_resuming=is_resuming)
    if not datasets:  # `layer=` is not set, so no dataset fills anything
        return CameraAxis(axis.slot_names, [{} for _ in views])
    return axis


def _resolve_axis(option: str, slots: Slots | None, datasets: list[_DatasetCameras], is_resuming: bool) -> CameraAxis:
    """Fill the slots that the user gave, or by default one slot for each distinct camera name."""
    # A resumed run must go on with the slots that it began with, even if the checks would refuse them.
    needs_checks = bool(slots) and not is_resuming
    if slots is None:
        slots = {name: PerDataset((name,), {}) for name in _camera_names(datasets)}
    filled_by_dataset = [_fill_slots(dataset, slots) for dataset in datasets]
    if needs_checks:
        # Without these checks, a misspelled name would silently train a policy on black pictures.
        _check_names_exist(slots, datasets)
        for dataset, filled in zip(datasets, filled_by_dataset, strict=True):
            _check_some_camera_is_used(option, slots, dataset, filled)
    return CameraAxis(tuple(slots), filled_by_dataset)


def _camera_names(datasets: list[_DatasetCameras]) -> list[str]:
    """Return the distinct names, in the order in which they first appear."""
    return list(dict.fromkeys(camera.name for dataset in datasets for camera in dataset.cameras))


def _fill_slots(dataset: _DatasetCameras, slots: Slots) -> FilledSlots:
    filled = {}
    for slot, (slot_name, candidates) in enumerate(slots.items()):
        names = dataset.view.option_value(candidates) or ()
        index = _find_camera(dataset.cameras, names)
        if index is not None:
            filled[slot] = index
        elif names and candidates.common is None:  # the names were given for this very dataset
            choices = [camera.name for camera in dataset.cameras]
            raise ConfigError(
                f"{dataset.view.name} has no camera {names[0]!r} for the slot {slot_name!r}. "
                f"{suggest(names[0], choices)}"
            )
    return filled


def _find_camera(cameras: Sequence[Camera], names: Sequence[str]) -> int | None:
    """Return the index of the camera for the first name that fits. The source dataset's key counts as a name too."""
    for name in names:
        for index, camera in enumerate(cameras):
            if name in (camera.name, camera.key):
                return index
    return None


def _check_names_exist(slots: Slots, datasets: list[_DatasetCameras]) -> None:
    """A name that is meant for any dataset must be a camera of at least one."""
    all_cameras = [camera for dataset in datasets for camera in dataset.cameras]
    for candidates in slots.values():
        for name in candidates.common or ():
            if _find_camera(all_cameras, [name]) is None:
                raise ConfigError(f"There is no camera {name!r}. {suggest(name, _camera_names(datasets))}")


def _check_some_camera_is_used(option: str, slots: Slots, dataset: _DatasetCameras, filled: FilledSlots) -> None:
    """A dataset that has cameras must fill a slot, unless the user gave it an empty list for one."""
    view = dataset.view
    is_empty_on_purpose = any(view.option_value(candidates) == () for candidates in slots.values())
    if dataset.cameras and not filled and not is_empty_on_purpose:
        names = ", ".join(camera.name for camera in dataset.cameras)
        raise ConfigError(
            f"{option}= takes none of {view.name}'s cameras, which are {names}. "
            f"Name one, or for no pictures of it give a slot {{{view.name!r}: []}}."
        )


def batch_image_size(views: list[View], pictures: CameraAxis, depth: CameraAxis, requested: Size | None) -> Size:
    """Return the (height, width) of all pictures and depth maps in a batch, or (0, 0) if it has none.

    That is `requested`, the option `image_size=`. Without it, all the cameras that are read must have one stored size.
    """
    example_by_size: dict[Size, str] = {}
    for dataset, view in enumerate(views):
        manifest = view.version.manifest
        fields = [*pictures.filled_by_dataset[dataset].values(), *depth.filled_by_dataset[dataset].values()]
        for field in fields:
            camera = manifest.fields[field].camera
            stored_size = (camera.height, camera.width)
            example_by_size[stored_size] = f"{camera.name} of {view.name} is {camera.height}x{camera.width}"
            if requested:
                obstacle = lineage.obstacle_to_resizing(view.version, camera, requested, manifest.resize)
                if obstacle:
                    raise ConfigError(f"{obstacle}. Give an image_size of that aspect.")
    if requested:
        return requested
    if len(example_by_size) > 1:
        raise ConfigError(
            f"A batch has one picture size, but {' and '.join(example_by_size.values())}. "
            "Give the loader an image_size=, build at one size, or choose with cameras=."
        )
    return next(iter(example_by_size), (0, 0))
