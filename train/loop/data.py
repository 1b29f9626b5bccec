"""A run's loaders, and what a policy has to know of their batches."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from roboshard.config.settings import integer, text
from roboshard.errors import ConfigError, RoboshardError
from roboshard.loaders import ShardLoader
from roboshard.loaders.batching.device import upload
from roboshard.loaders.options import per_dataset
from roboshard.loaders.sampling.permutation import derive_key
from roboshard.machine import cores
from roboshard.store import load_version
from roboshard.train.loop import loader_options
from roboshard.train.loop.plan import Plan, count_samples
from roboshard.train.loop.weighting import AdvantageWeights
from roboshard.train.loop.world import World
from roboshard.train.policies.base import Batch, PolicySpec
from roboshard.train.policies.text import PRETRAINED
from roboshard.train.runs.checkpoints import Checkpoint

_LOADER_SETTINGS = (
    *("seed", "chunk", "normalize", "relative", "action_kind"),
    *("order", "read_ahead", "cache_dir", "cache_limit"),
)
_LEAST_EPOCH = 1 << 16  # the loader starts afresh at an epoch's end, so a small dataset is gone over many times in one


class DataError(RoboshardError):
    """The next batch cannot be had. The weights are good, and are saved first."""


def _guarded(loader: ShardLoader) -> Iterator[Batch]:
    try:
        yield from loader
    except (RoboshardError, OSError) as error:
        raise DataError(str(error)) from error


def _relative(relative: Any, refs: Iterable[str]) -> Any:
    """As the loader takes it, from the pairs that a run's settings have."""
    if isinstance(relative, list):
        return {ref: dict(relative) for ref in refs}
    if isinstance(relative, dict):
        return {dataset: dict(own) if isinstance(own, list) else own for dataset, own in relative.items()}
    return relative


class Data:
    def __init__(self, plan: Plan, world: World) -> None:
        config, self._world = plan.config, world
        self._config, self._versions = config, [load_version(ref) for ref in plan.refs]
        refs = dict(zip(plan.refs, config.weights or (), strict=True))
        options: dict[str, Any] = {key: getattr(config, key) for key in _LOADER_SETTINGS}
        if plan.checkpoint:
            options["preprocessors"] = list(map(Checkpoint(plan.checkpoint).preprocessor, range(len(refs))))
        options |= {"cameras": config.cameras, "depth": [], "layer": "clip" if config.needs_layer else None}
        options["relative"] = _relative(config.relative, refs)
        if config.observe == "latents":
            options |= {"cameras": [], "latent_cameras": config.cameras}
        options |= loader_options.for_loader(config.loader)
        options |= {"batch_size": config.batch_size, "num_workers": min(config.num_workers, cores()) or None}
        options["device"] = world.device if world.device.type != "cpu" else None
        self.weigh = None
        if config.advantage_temperature:
            self.weigh = AdvantageWeights(self._versions, config.gamma, config.advantage_temperature, world.device)
        size = sum(count_samples(version, "train") for version in self._versions) or 1
        if len(refs) == 1:  # a layer has fewer records than steps, and an epoch should be whole passes
            size = ShardLoader(refs, **options).samples
        epoch = size * -(-_LEAST_EPOCH // size)
        gamma = config.gamma if self.weigh else None
        augment = loader_options.augmentation(config.loader, config.augment)
        self.loader = ShardLoader(
            refs, drop_last=True, samples_per_epoch=epoch, augment=augment, gamma=gamma, **options
        )
        self.preprocessors = [self.loader.preprocessor(place) for place in range(len(refs))]
        self.names = [preprocessor.dataset for preprocessor in self.preprocessors]
        strides = per_dataset(integer(1))("--stride", options.get("stride", 1))
        self.strides = [strides.get(ref, name) or 1 for ref, name in zip(refs, self.names, strict=True)]
        kinds = per_dataset(text)("--action-kind", config.action_kind) if config.action_kind else None
        self.action_kinds = [
            kinds.get(ref, name) if kinds else None for ref, name in zip(refs, self.names, strict=True)
        ]
        held_out = config.eval_freq and any(count_samples(version, "val") for version in self._versions)
        # A validation takes only an epoch's first samples, so reading runs for later ones would be wasted.
        options |= {"num_workers": 1, "order": "global", "read_ahead": None}
        options |= dict.fromkeys(loader_options.TRAINING_ONLY)
        self.validation = ShardLoader(refs, split="val", **options) if held_out else None
        self.seen = 0  # samples, on all ranks together

    def state(self) -> tuple[dict[str, Any], int]:
        """The loader's, and the samples that were seen."""
        return self.loader.state_dict(), self.seen

    def close(self) -> None:
        for loader in (self.loader, self.validation):
            if loader:
                loader.close()

    def instructions(self) -> list[str]:
        """Every distinct one, in the same order on every rank and after a resume."""
        return list(dict.fromkeys(text for version in self._versions for text in version.instructions()))

    def spec(self) -> PolicySpec:
        config, first = self._config, self.preprocessors[0]
        text_encoder = config.text_encoder
        if text_encoder is None:
            varied = len(self.instructions()) > 1
            pretrained = (config.policy, config.size) == ("flow", "base")
            text_encoder = PRETRAINED if pretrained else "words" if varied or config.policy == "flow" else "none"
        batch = next(iter(self.loader))
        if text_encoder == "stored" and "prompt_emb" not in batch:
            raise ConfigError("--text-encoder stored needs a clip layer that was built with --text-encoder.")
        spec = PolicySpec(
            config.policy,
            config.size,
            cameras=len(first.cameras),
            image_size=first.image_size,
            state_dim=first.state_dim,
            action_dim=first.action_dim,
            chunk=batch["action_chunk"].shape[1],
            text_encoder=text_encoder,
            prompt_dim=batch["prompt_emb"].shape[2] if text_encoder == "stored" else 0,
            observe=config.observe,
            predict_latents=config.predict_latents,
            history=first.history,
            windows=first.windows,
        )
        return replace(spec, latent_shape=tuple(batch["latent"].shape[1:])) if config.needs_layer else spec

    def _seeds(self, start: int, loader: ShardLoader) -> Tensor:
        """A step's samples count off from `start` by their positions, whichever rank and row they are in."""
        assert loader.step
        return upload(start + (loader.step.positions - loader.step.begin), self._world.device)

    def batches(self) -> Iterator[Batch]:
        """Training batches without end."""
        key = derive_key(self._config.seed, "train") >> 2
        while True:
            for batch in _guarded(self.loader):
                batch["seed"] = self._seeds(key + self.seen, self.loader)
                self.seen += self._config.batch_size * self._world.size
                yield batch

    def held_out(self) -> Iterator[Batch]:
        """The same samples with the same seeds every time, whatever the batch size and the number of ranks."""
        assert self.validation
        key, limit = derive_key(self._config.seed, "val") >> 2, self._config.eval_samples
        self.validation.set_epoch(0)
        starts = range(0, limit, self._config.batch_size * self._world.size)
        for start, batch in zip(starts, _guarded(self.validation), strict=False):
            seeds = self._seeds(key + start, self.validation)
            yield batch | {"seed": seeds, "sample_mask": batch["sample_mask"] & (seeds < key + limit)}
