"""A run's settings. Flags, YAML keys and Python arguments are all these fields."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from roboshard.config import settings
from roboshard.config.settings import boolean, flag, flagged, flagged_choice, integer, optional_folder, real, text
from roboshard.errors import ConfigError
from roboshard.format.manifest import MAX_CHUNK
from roboshard.loaders.options import ORDERS, byte_count
from roboshard.train.loop import loader_options
from roboshard.transforms.normalization import METHODS
from roboshard.transforms.returns import GAMMA

# What makes the model and the data order. A resumed run cannot change these.
_FIXED = (
    *("policy", "size", "backbone_weights", "text_encoder", "observe", "predict_latents"),
    *("weights", "cameras", "chunk", "normalize", "relative", "seed", "order", "init"),
)


def _listed(value: Any) -> list[Any]:
    return value.split(",") if isinstance(value, str) else list(value) if isinstance(value, list | tuple) else [value]


def _weights(name: str, value: Any) -> list[float]:
    return [real(0)(name, weight) for weight in _listed(value)]


def _cameras(name: str, value: Any) -> Any:
    return value if isinstance(value, Mapping) else list(settings.names(name, value))


def _is_for_a_dataset(value: Any) -> bool:
    """As opposed to the name or the position of a dimension of the state."""
    return isinstance(value, Mapping | list | tuple) or str(value).lower() in ("true", "false")


def _action_kind(name: str, value: Any) -> Any:
    kind = settings.choice("position", "velocity")
    return (
        {str(key): kind(name, own) for key, own in value.items()} if isinstance(value, Mapping) else kind(name, value)
    )


def _as_text(value: Any) -> Any:
    """With its numbers as a flag gives them, since the loader's options are kept as they were given."""
    if isinstance(value, Mapping):
        return {key: _as_text(each) for key, each in value.items()}
    return list(map(_as_text, value)) if isinstance(value, list | tuple) else str(value)


def _decay(name: str, value: Any) -> float | None:
    decay = real(0, 1)(name, value)
    if decay == 1:
        raise ConfigError(f"{name} must be below 1, as in 0.999; 0 turns it off.")
    return decay or None


def _relative(name: str, value: Any) -> Any:
    """True or false, or the loader's dimensions as pairs, since JSON would turn a mapping's positions into text."""
    if not isinstance(value, Mapping | list | tuple):
        return boolean(name, value)
    if isinstance(value, Mapping) and value and all(map(_is_for_a_dataset, value.values())):
        return {str(dataset): _relative(name, own) for dataset, own in value.items()}
    pairs = value.items() if isinstance(value, Mapping) else (v if isinstance(v, list) else (v, v) for v in value)
    return [[int(side) if str(side).isdecimal() else side for side in pair] for pair in pairs]


def _size(name: str, value: Any) -> str:
    byte_count(name, value)
    return str(value)


def _gpus(name: str, value: Any) -> str:
    if value in ("all", "none", "cpu"):
        return "all" if value == "all" else "none"
    numbers = [integer(0, 1023)(f"Each of {name}, unless it is all or none,", number) for number in _listed(value)]
    return ",".join(settings.names(name, list(map(str, numbers)))) or "none"


def _job_name(name: str, value: Any) -> str:
    if not re.fullmatch(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,200}", text(name, value)):
        raise ConfigError(f"{name} must be one line of up to 200 characters.")
    return str(value)


@dataclass(frozen=True)
class TrainConfig:
    """None stands for a default that depends on the policy or the data."""

    policy: str = flagged("act", text, "act|flow|MODULE:CLASS", "what to train")
    size: Literal["base", "tiny"] = flagged_choice("base", ("base", "tiny"), "tiny fits a CPU and downloads nothing")
    init: str | None = flagged(None, text, "RUN[@STEP]", "start from these weights, with a fresh optimizer")
    backbone_weights: str | None = flagged(None, text, "FILE_OR_HUB_ID|none", "default: ImageNet's, or none if tiny")
    text_encoder: str | None = flagged(None, text, "NAME|words|stored|none", "how instructions are read")
    observe: Literal["pixels", "latents"] = flagged_choice("pixels", ("pixels", "latents"), "flow can see latent 0")
    predict_latents: float = flagged(0.0, real(0), "WEIGHT", "also teach flow the clip's future latents")
    weights: list[float] | None = flagged(None, _weights, "3,1", "each REF's share of samples; default: its size")
    cameras: Any = flagged(None, _cameras, "A,B", "default: all")
    chunk: int | None = flagged(None, integer(1, MAX_CHUNK), "16", "actions in a prediction; default: the store's")
    normalize: str | None = flagged_choice(None, METHODS, "default: the store's")
    relative: Any = flagged(False, _relative, None, "count actions from the state; a --config can say which")
    action_kind: Any = flagged(None, _action_kind, "position|velocity", "if --relative takes them for changes")
    augment: bool = flagged(False, boolean, None, "jitter colours and perspective")
    advantage_temperature: float | None = flagged(None, real(1e-3), "T", "weigh each loss by exp(advantage / T)")
    gamma: float = flagged(GAMMA, real(0, 1), "0.99", "the discount in that advantage")
    order: str | None = flagged_choice(None, ORDERS, "of the samples; default: interleaved on an object store")
    read_ahead: str | None = flagged(None, _size, "1GB", "memory for data that is read ahead, for each GPU")
    cache_dir: str | None = flagged(None, optional_folder, "DIR", "keep what is read from an object store here")
    cache_limit: str | None = flagged(None, _size, "200GB", "the most that the cache holds")
    job_name: str | None = flagged(None, _job_name, "NAME", "what the run is called; default: the policy's name")
    batch_size: int = flagged(16, integer(1, 65_536), "16", "samples at a time on each GPU")
    steps: int = flagged(20_000, integer(1, 10**9), "20000", "optimizer steps in all")
    seed: int = flagged(1000, integer(0, 2**32 - 1), "1000", "fixes the first weights, the order and all noise")
    num_workers: int = flagged(4, integer(0, 256), "4", "reading processes for each GPU; 0 lets the loader choose")
    eval_freq: int = flagged(1000, integer(0, 10**9), "1000", "steps between validations; 0 for none")
    eval_samples: int = flagged(2048, integer(1), "2048", "held-out samples in a validation, at most")
    log_freq: int = flagged(100, integer(1, 10**9), "100", "steps between lines of metrics")
    save_checkpoint: bool = flagged(True, boolean, "true|false", "whether any checkpoint is written")
    save_freq: int = flagged(5000, integer(1, 10**9), "5000", "steps between checkpoints; the last step has one too")
    keep_last: int | None = flagged(None, integer(1), "N", "delete older checkpoints, but for the best by validation")
    ema: float | None = flagged(None, _decay, "0.999", "validate and deploy a moving average of the weights")
    wandb: str | None = flagged(None, text, "[TEAM/]PROJECT", "also log to Weights & Biases")
    gpus: str | None = flagged(None, _gpus, "0,1|all|none", "GPUs by number; default: the first, if there is one")
    compile: bool = flagged(False, boolean, None, "use torch.compile")
    lr: float | None = flagged(None, real(0), "RATE", "the highest learning rate; default: the policy's")
    lr_schedule: str = flagged_choice("cosine", ("cosine", "constant"), "after the warm-up")
    warmup_steps: int | None = flagged(None, integer(0), "N", "default: a twentieth of the steps, up to 1000")
    weight_decay: float = flagged(1e-4, real(0), "0.0001", "AdamW's")
    grad_clip: float = flagged(10.0, real(0), "10", "the largest gradient norm; 0 for no limit")
    grad_accumulation: int = flagged(1, integer(1, 65_536), "1", "batches in an optimizer step")
    loader: dict[str, Any] = settings.setting({}, loader_options.parse)  # its options that have no field here

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "TrainConfig":
        """The loader's other options stand among the settings, under their own names."""
        settings.refuse_unknown("training setting", given, [*settings.keys(cls), *loader_options.KEYS])
        augment = loader_options.from_augment(given.get("augment"))
        flat = {key: given[key] for key in loader_options.KEYS if given.get(key) is not None}
        loader = {**(given.get("loader") or {}), **augment, **flat}
        return settings.parse(cls, {**given, "loader": loader, **({"augment": True} if augment else {})}, flag)

    @property
    def needs_layer(self) -> bool:
        return self.observe == "latents" or bool(self.predict_latents) or self.text_encoder == "stored"

    def overridden(self, given: Mapping[str, Any]) -> "TrainConfig":
        """These settings with the given ones on top. The GPUs are chosen anew, since the machine may be another."""
        changes = {key: value for key, value in given.items() if value is not None}
        return self.parse(asdict(replace(self, gpus=None)) | changes)

    def check_resumable_as(self, changed: "TrainConfig") -> None:
        before, after = vars(self) | self.loader, vars(changed) | changed.loader
        of_samples = (key for key in loader_options.for_loader(changed.loader) if key not in loader_options.READING)
        for key in (*_FIXED, *of_samples):
            if _as_text(after[key]) != _as_text(was := before.get(key)):
                raise ConfigError(
                    f"{flag(key)} was {'not set' if was is None else was}, and --resume cannot change it."
                )
