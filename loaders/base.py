"""The base class of `ShardLoader` and `ShardDataset`: it opens the datasets, describes them, and closes the workers."""

from typing import Any

from typing_extensions import Self

from roboshard.errors import ConfigError, suggest
from roboshard.loaders.batching.delivery import Delivery, OutputOptions
from roboshard.loaders.hints import suggest_camera_pairs
from roboshard.loaders.options import ReadOptions, ViewOptions
from roboshard.loaders.preprocessor import Preprocessor
from roboshard.loaders.views.actions import recorded_gripper
from roboshard.loaders.views.mixture import open_mixture
from roboshard.loaders.views.view import View
from roboshard.loaders.workers.pool import WorkerPool


class LoaderBase:
    """Holds the opened datasets, and the pool of workers once a subclass has started one.

    Args:
        ref: One reference to a dataset, a list of them, or `{reference: weight}`.
        view_options: Which samples there are, and what each holds.
        read_options: How shards are read.
        output_options: The form in which batches are handed over.
    """

    def __init__(
        self, ref: object, view_options: ViewOptions, read_options: ReadOptions, output_options: OutputOptions
    ) -> None:
        self._mixture = open_mixture(ref, view_options, output_options.augment)
        suggest_camera_pairs(self._mixture, view_options)
        self._read_options = read_options
        self._processing = output_options.processing
        self._delivery = Delivery(self._mixture.slots, output_options, tuple(self._mixture.depth_maps))
        self._pool: WorkerPool | None = None

        # The rest is kept only for `preprocessor()`.
        self._keys = output_options.keys
        self._history = view_options.history
        self._windows = view_options.windows or {}
        if view_options.preprocessors:
            self._state_slots = view_options.preprocessors[0].state_slots
            self._action_slots = view_options.preprocessors[0].action_slots
        else:
            self._state_slots = tuple(view_options.state_slots or ())
            self._action_slots = tuple(view_options.action_slots or ())
        adapters = {"state": view_options.state_adapter, "action": view_options.action_adapter}
        self._adapters = {track: adapter for track, adapter in adapters.items() if adapter}

    def __getstate__(self) -> dict[str, Any]:
        # Workers belong to one process. The adapters may be lambdas, and have already been applied to every step.
        return vars(self) | {"_pool": None, "_adapters": {}}

    @property
    def refs(self) -> list[str]:
        """Each dataset as STORE@ID. Record these to know exactly which data a run saw."""
        return [str(view.version) for view in self._mixture.views]

    @property
    def cameras(self) -> list[str]:
        """The names along the camera axis of a batch's `image`."""
        return list(self._mixture.slots)

    @property
    def depth_cameras(self) -> list[str]:
        """The names along the second axis of a batch's `depth`."""
        return list(self._mixture.depth_slots)

    @property
    def latent_cameras(self) -> list[str]:
        """The names along the camera axis of a batch's `latent`."""
        return list(self._mixture.latent_slots)

    def preprocessor(self, dataset: int | str | None = None) -> Preprocessor:
        """Return what a robot needs in order to prepare its observations as this loader prepares samples.

        Args:
            dataset: In a mixture, which dataset the robot belongs to: its index, its name or its reference.

        Returns:
            A `Preprocessor` with that dataset's cameras, picture size, statistics and dimensions.

        Raises:
            ConfigError: `dataset` does not identify exactly one dataset.
        """
        mixture = self._mixture
        index = self._find_dataset(dataset)
        view = mixture.views[index]
        manifest = view.version.manifest
        return Preprocessor(
            version=view.version.id,
            cameras=_stored_camera_names(view, mixture.slots, mixture.datasets[index].cameras),
            depth=_stored_camera_names(view, mixture.depth_slots, mixture.datasets[index].depth_fields),
            image_size=mixture.size,
            resize=manifest.resize,
            state=view.state.statistics,
            action=view.action.statistics,
            state_dim=mixture.state_dim,
            action_dim=mixture.action_dim,
            relative=tuple(zip(*view.relative, strict=True)),
            fps=manifest.fps / view.stride if manifest.fps else manifest.fps,
            recorded_state_dim=manifest.state.width,
            recorded_action_dim=manifest.action.width,
            dataset=view.name,
            history=self._history,
            windows=self._windows,
            track_widths=mixture.track_widths,
            lacking_tracks=tuple(name for name in mixture.other_tracks if name not in manifest.tracks),
            keys=self._keys,
            state_order=view.state.order,
            action_order=view.action.order,
            state_slots=self._state_slots,
            action_slots=self._action_slots,
            state_places=view.state.batch_indices,
            action_places=view.action.batch_indices,
            gripper=recorded_gripper(view),
            adapted=tuple(vector.track for vector in (view.state, view.action) if vector.adapted is not None),
            adapters=self._adapters,
        )

    def _find_dataset(self, dataset: int | str | None) -> int:
        """Return a dataset's index in the mixture. None matches all of them, and so works if there is only one."""
        views = self._mixture.views
        matches = [index for index, view in enumerate(views) if dataset in (None, index, *view.aliases)]
        if len(matches) != 1:
            names = [view.name for view in views]
            raise ConfigError(f"Name one dataset, or give its position. {suggest(str(dataset), names)}")
        return matches[0]

    def close(self) -> None:
        """Stop the workers, if any are running."""
        if self._pool:
            self._pool.close()
            self._pool = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _stored_camera_names(
    view: View, batch_cameras: tuple[str, ...], stored_cameras: dict[int, int]
) -> dict[str, tuple[str, ...]]:
    """Map each of a batch's cameras to the name and key of the dataset's camera that fills it, or to () if none does.

    `stored_cameras` maps an index into `batch_cameras` to an index into the manifest's fields.
    """
    names: dict[str, tuple[str, ...]] = dict.fromkeys(batch_cameras, ())
    for batch_camera, stored_camera in stored_cameras.items():
        camera = view.version.manifest.fields[stored_camera].camera
        names[batch_cameras[batch_camera]] = (camera.name, camera.key)
    return names
