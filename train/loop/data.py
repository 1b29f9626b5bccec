"""The training and validation batches of an imitation run.

It turns the run's settings into two `ShardLoader`s, and derives from them the shapes that the policy is built with. It
also adds `seed` to every batch: a number for each sample, from which the built-in policies compute their noise.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from roboshard.config import settings
from roboshard.errors import ConfigError, RoboshardError
from roboshard.loaders import ShardLoader
from roboshard.loaders.batching.device import upload
from roboshard.loaders.options import per_dataset
from roboshard.loaders.sampling.permutation import derive_key
from roboshard.machine import cores
from roboshard.store import load_version
from roboshard.train.loop import loader_options
from roboshard.train.loop.plan import TrainingPlan, count_samples
from roboshard.train.loop.weighting import AdvantageWeights
from roboshard.train.loop.world import World
from roboshard.train.policies.base import Batch, PolicySpec
from roboshard.train.policies.text import DEFAULT_PRETRAINED_ENCODER
from roboshard.train.runs.checkpoints import Checkpoint

# The loader's prefetching starts anew at each epoch, so an epoch repeats a small dataset up to at least this size.
_MIN_EPOCH_SAMPLES = 1 << 16


class DataError(RoboshardError):
    """A batch could not be loaded. The weights are still good, so the trainer saves them before it gives up."""


@dataclass(frozen=True)
class DataState:
    """How far the training data has been read, as a checkpoint stores it."""

    loader: dict[str, Any]  # the training loader's `state_dict()`
    samples_seen: int


class TrainingData:
    """One rank's loaders. Close it to end their workers.

    Args:
        plan: The datasets and the settings, and any checkpoint whose normalization must be kept.
        world: This process's rank, and the device that batches are delivered to.

    Attributes:
        loader: The loader of the training split.
        validation_loader: The loader of the held-out split, or None if there is none or validation is turned off.
        loss_weights: With `--advantage-temperature`, a function from a batch to its samples' weights. Otherwise None.
        preprocessors: For each dataset, how its observations and actions are normalized.
        names: Each dataset's name.
        strides: For each dataset, the recorded steps between two actions of a chunk.
        action_kinds: For each dataset, its `--action-kind`, or None.
        samples_seen: The number of training samples so far, on all ranks together.
    """

    def __init__(self, plan: TrainingPlan, world: World) -> None:
        config = plan.config
        self._config = config
        self._world = world
        self._versions = [load_version(ref) for ref in plan.refs]
        self._weights_by_ref = dict(zip(plan.refs, config.weights or (), strict=True))
        self.samples_seen = 0

        options = _common_loader_options(plan, world)
        self.loss_weights = None
        if config.advantage_temperature:
            self.loss_weights = AdvantageWeights(
                self._versions, config.gamma, config.advantage_temperature, world.device
            )
        self.loader = self._open_training_loader(options)

        self.preprocessors = [self.loader.preprocessor(index) for index in range(len(plan.refs))]
        self.names = [preprocessor.dataset for preprocessor in self.preprocessors]
        refs_and_names = list(zip(plan.refs, self.names, strict=True))
        strides = per_dataset(settings.integer(1))("--stride", options.get("stride", 1))
        self.strides = [strides.get(ref, name) or 1 for ref, name in refs_and_names]
        self.action_kinds: list[str | None] = [None] * len(plan.refs)
        if config.action_kind:
            action_kinds = per_dataset(settings.text)("--action-kind", config.action_kind)
            self.action_kinds = [action_kinds.get(ref, name) for ref, name in refs_and_names]

        self.validation_loader = None
        if config.eval_freq and any(count_samples(version, "val") for version in self._versions):
            self.validation_loader = self._open_validation_loader(options)

    def _open_training_loader(self, options: dict[str, Any]) -> ShardLoader:
        config = self._config
        if len(self._versions) == 1:
            # An epoch should be a whole number of passes. Only a loader knows the size of one pass, since video
            # latents and options such as --episodes can leave fewer samples than there are steps.
            samples = ShardLoader(self._weights_by_ref, **options).samples
        else:
            samples = sum(count_samples(version, "train") for version in self._versions) or 1
        passes_per_epoch = math.ceil(_MIN_EPOCH_SAMPLES / samples)
        return ShardLoader(
            self._weights_by_ref,
            drop_last=True,
            samples_per_epoch=samples * passes_per_epoch,
            augment=loader_options.augmentation(config.loader, config.augment),
            gamma=config.gamma if self.loss_weights else None,  # It adds the returns that the weights are made from.
            **options,
        )

    def _open_validation_loader(self, options: dict[str, Any]) -> ShardLoader:
        # A validation takes only an epoch's first samples, so reading far ahead or in long sequences would be wasted.
        overrides: dict[str, Any] = {"num_workers": 1, "order": "global", "read_ahead": None}
        overrides |= dict.fromkeys(loader_options.TRAINING_ONLY, None)
        return ShardLoader(self._weights_by_ref, split="val", **(options | overrides))

    def close(self) -> None:
        for loader in (self.loader, self.validation_loader):
            if loader:
                loader.close()

    def state(self) -> DataState:
        return DataState(self.loader.state_dict(), self.samples_seen)

    def instructions(self) -> list[str]:
        """Every distinct instruction of the datasets, in the same order on every rank and after a resume."""
        instructions: list[str] = []
        for version in self._versions:
            instructions += version.instructions()
        return list(dict.fromkeys(instructions))

    def policy_spec(self) -> PolicySpec:
        """The spec of a new policy for this data. It loads one batch to see its shapes."""
        config = self._config
        text_encoder = config.text_encoder or self._default_text_encoder()
        batch = next(iter(self.loader))
        if text_encoder == "stored" and "prompt_emb" not in batch:
            raise ConfigError("--text-encoder stored needs a clip layer that was built with --text-encoder.")
        preprocessor = self.preprocessors[0]  # The datasets of a mixture are all padded to the same shapes.
        return PolicySpec(
            config.policy,
            config.size,
            cameras=len(preprocessor.cameras),
            image_size=preprocessor.image_size,
            state_dim=preprocessor.state_dim,
            action_dim=preprocessor.action_dim,
            chunk=batch["action_chunk"].shape[1],
            text_encoder=text_encoder,
            prompt_dim=batch["prompt_emb"].shape[2] if text_encoder == "stored" else 0,
            latent_shape=tuple(batch["latent"].shape[1:]) if config.needs_layer else None,
            observe=config.observe,
            predict_latents=config.predict_latents,
            history=preprocessor.history,
            windows=preprocessor.windows,
        )

    def _default_text_encoder(self) -> str:
        if self._config.policy == "flow":
            return DEFAULT_PRETRAINED_ENCODER if self._config.size == "base" else "words"
        return "words" if len(self.instructions()) > 1 else "none"

    def batches(self) -> Iterator[Batch]:
        """Yield training batches, epoch after epoch, without end. Raises DataError if one cannot be loaded."""
        first_seed = self._first_seed("train")
        while True:
            for batch in _iterate(self.loader):
                batch["seed"] = self._sample_seeds(self.loader, first_seed + self.samples_seen)
                self.samples_seen += self._global_batch_size
                yield batch

    def validation_batches(self) -> Iterator[Batch]:
        """Yield the first `eval_samples` held-out samples. `sample_mask` is false for rows that only fill up a batch.

        The samples and their seeds are the same every time, whatever the batch size and the number of ranks.
        """
        loader = self.validation_loader
        assert loader
        first_seed = self._first_seed("val")
        limit = self._config.eval_samples
        loader.set_epoch(0)
        offsets = range(0, limit, self._global_batch_size)
        for offset, batch in zip(offsets, _iterate(loader), strict=False):
            seeds = self._sample_seeds(loader, first_seed + offset)
            is_within_limit = seeds < first_seed + limit
            yield batch | {"seed": seeds, "sample_mask": batch["sample_mask"] & is_within_limit}

    @property
    def _global_batch_size(self) -> int:
        return self._config.batch_size * self._world.size

    def _first_seed(self, split: str) -> int:
        """The seed of a split's first sample. It has 62 bits, so that counting up from it stays within an int64."""
        return derive_key(self._config.seed, split) >> 2

    def _sample_seeds(self, loader: ShardLoader, start: int) -> Tensor:
        """The seeds, int64 (B,), of the batch that `loader` has just given.

        Each is `start` plus the sample's index among all ranks' samples of this step, so no rank count changes it.
        """
        assert loader.step
        indices = loader.step.positions - loader.step.begin
        return upload(start + indices, self._world.device)


def _common_loader_options(plan: TrainingPlan, world: World) -> dict[str, Any]:
    """The arguments of `ShardLoader` that the training and the validation loader both start from."""
    config = plan.config
    options: dict[str, Any] = {
        "batch_size": config.batch_size,
        "device": None if world.device.type == "cpu" else world.device,
        "seed": config.seed,
        "order": config.order,
        "cameras": config.cameras,
        "depth": [],
        "layer": "clip" if config.needs_layer else None,
        "chunk": config.chunk,
        "normalize": config.normalize,
        "relative": _relative_option(config.relative, plan.refs),
        "action_kind": config.action_kind,
        "num_workers": min(config.num_workers, cores()) or None,
        "read_ahead": config.read_ahead,
        "cache_dir": config.cache_dir,
        "cache_limit": config.cache_limit,
    }
    if plan.checkpoint:  # A resumed run keeps the normalization that it started with.
        checkpoint = Checkpoint(plan.checkpoint)
        options["preprocessors"] = [checkpoint.preprocessor(index) for index in range(len(plan.refs))]
    if config.observe == "latents":  # No images are loaded then, and --cameras chooses among the latents.
        options |= {"cameras": [], "latent_cameras": config.cameras}
    return options | loader_options.for_loader(config.loader)


def _relative_option(relative: Any, refs: Iterable[str]) -> Any:
    """Convert the settings' lists of [action dimension, state dimension] pairs into the dicts that the loader takes."""
    if isinstance(relative, list):
        return {ref: dict(relative) for ref in refs}
    if isinstance(relative, dict):  # Each dataset has its own pairs, or a bool.
        return {dataset: dict(value) if isinstance(value, list) else value for dataset, value in relative.items()}
    return relative


def _iterate(loader: ShardLoader) -> Iterator[Batch]:
    """Yield one epoch, and raise the loader's failures as DataError."""
    try:
        yield from loader
    except (RoboshardError, OSError) as error:
        raise DataError(str(error)) from error
