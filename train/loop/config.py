"""`TrainConfig`: the settings of a run of imitation learning.

The flags of `roboshard train`, the keys of its --config file and the arguments of `roboshard.fit` are all these fields,
together with the loader's other options, which loader_options.py gathers into the field `loader`. A run saves its
settings as JSON and parses them again to resume, so each parser here returns plain JSON values, and accepts them back.
"""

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

# The settings that shape the model or the order of the data. A resumed run cannot change them.
_FIXED_ON_RESUME = (
    "policy",
    "size",
    "backbone_weights",
    "text_encoder",
    "observe",
    "predict_latents",
    "weights",
    "cameras",
    "chunk",
    "normalize",
    "relative",
    "seed",
    "order",
    "init",
)

_JOB_NAME = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,200}")  # without control characters or lone surrogates


def _as_list(value: Any) -> list[Any]:
    """The items of text with commas or of a list. Any other value is one item."""
    if isinstance(value, str):
        return value.split(",")
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def _parse_weights(name: str, value: Any) -> list[float]:
    return [real(0)(name, weight) for weight in _as_list(value)]


def _parse_cameras(name: str, value: Any) -> Any:
    """A list of names. A mapping, which pairs the cameras of several datasets, is left for the loader to check."""
    return value if isinstance(value, Mapping) else list(settings.names(name, value))


def _parse_action_kind(name: str, value: Any) -> Any:
    """One kind for all datasets, or a mapping from datasets to kinds."""
    parse_kind = settings.choice("position", "velocity")
    if isinstance(value, Mapping):
        return {str(dataset): parse_kind(name, kind) for dataset, kind in value.items()}
    return parse_kind(name, value)


def _parse_ema_decay(name: str, value: Any) -> float | None:
    decay = real(0, 1)(name, value)
    if decay == 1:
        raise ConfigError(f"{name} must be below 1, as in 0.999; 0 turns it off.")
    return decay or None


def _parse_relative(name: str, value: Any) -> Any:
    """Which dimensions of the action are counted from the state.

    Returns:
        True or False, or a list of pairs [action's dimension, state's dimension], or a mapping from datasets to those.
        A dimension is a position or a name. The pairs are no mapping, since JSON would turn its positions into text.
    """
    if not isinstance(value, Mapping | list | tuple):
        return boolean(name, value)
    if isinstance(value, Mapping):
        if value and all(_is_whole_relative_setting(entry) for entry in value.values()):
            return {str(dataset): _parse_relative(name, entry) for dataset, entry in value.items()}
        pairs = [list(pair) for pair in value.items()]
    else:  # an item is a pair already, or one dimension that is the same in the action and the state
        pairs = [item if isinstance(item, list) else [item, item] for item in value]
    return [[loader_options.position_or_name(dimension) for dimension in pair] for pair in pairs]


def _is_whole_relative_setting(value: Any) -> bool:
    """Whether a value in a `relative` mapping is one dataset's setting, and not a dimension of the state."""
    return isinstance(value, Mapping | list | tuple) or str(value).lower() in ("true", "false")


def _parse_byte_size(name: str, value: Any) -> str:
    """A size such as "1GB" is checked, but kept as text for the loader."""
    byte_count(name, value)
    return str(value)


def _parse_gpus(name: str, value: Any) -> str:
    """Returns "all", "none", or distinct GPU numbers with commas."""
    if value == "all":
        return "all"
    if value in ("none", "cpu"):
        return "none"
    parse_number = integer(0, 1023)
    numbers = [str(parse_number(f"Each of {name}, unless it is all or none,", item)) for item in _as_list(value)]
    return ",".join(settings.names(name, numbers)) or "none"


def _parse_job_name(name: str, value: Any) -> str:
    if not _JOB_NAME.fullmatch(text(name, value)):
        raise ConfigError(f"{name} must be one line of up to 200 characters.")
    return str(value)


def _as_text(value: Any) -> Any:
    """The value with each scalar in it as text, so that 4 from Python and "4" from a flag compare equal."""
    if isinstance(value, Mapping):
        return {key: _as_text(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    return str(value)


@dataclass(frozen=True)
class TrainConfig:
    """A run's settings, each explained by the help beside it. Make one with `TrainConfig.parse`, which checks them.

    None means that a setting was not given. Its default may then depend on the policy or the data.
    """

    # The policy.
    policy: str = flagged(
        "act", text, "act|flow|MODULE:CLASS", "What to train: ACT, a flow-matching policy, or a class of your own."
    )
    size: Literal["base", "tiny"] = flagged_choice(
        "base", ("base", "tiny"), "The model's size. `tiny` trains on a CPU and downloads nothing."
    )
    init: str | None = flagged(
        None, text, "RUN[@STEP]", "Fine-tune this run's weights. The flags that shaped its model become the defaults."
    )
    backbone_weights: str | None = flagged(
        None, text, "FILE_OR_HUB_ID|none", "The image encoder's first weights. Default: ImageNet's, or none if tiny."
    )
    text_encoder: str | None = flagged(
        None,
        text,
        "HUB_ID|words|stored|none",
        "What reads the instruction: a frozen model, learned word embeddings, the embeddings in a clip layer, or "
        "nothing. Default: google-t5/t5-small for flow at base size, `words` for tiny flow or if the data has several "
        "instructions, and else `none`.",
    )
    observe: Literal["pixels", "latents"] = flagged_choice(
        "pixels", ("pixels", "latents"), "What a flow policy sees: pictures, or the first latent of a clip layer."
    )
    predict_latents: float = flagged(
        0.0, real(0), "WEIGHT", "Also teach a flow policy to predict a clip's future latents, with this loss weight."
    )

    # The data.
    weights: list[float] | None = flagged(
        None, _parse_weights, "W,W", "The proportion of samples from each REF, as in 3,1. Default: their sizes."
    )
    cameras: Any = flagged(None, _parse_cameras, "A,B", "The cameras that the policy sees. Default: all.")
    chunk: int | None = flagged(None, integer(1, MAX_CHUNK), "N", "Actions in a prediction. Default: the version's.")
    normalize: str | None = flagged_choice(
        None, METHODS, "How states and actions are normalized. Default: as the version was built."
    )
    relative: Any = flagged(
        False,
        _parse_relative,
        None,
        "Predict actions as offsets from the current state, except for grippers. A --config can list the dimensions.",
    )
    action_kind: Any = flagged(
        None,
        _parse_action_kind,
        "position|velocity",
        "What the actions are, if --relative or --stride takes them for displacements by mistake.",
    )
    augment: bool = flagged(False, boolean, None, "Change the colours and the perspective of pictures at random.")
    advantage_temperature: float | None = flagged(
        None, real(1e-3), "T", "Weigh each sample's loss by exp(advantage / T). The data must have rewards."
    )
    gamma: float = flagged(GAMMA, real(0, 1), "G", "The discount in that advantage.")
    order: str | None = flagged_choice(
        None, ORDERS, "The order of the samples. Default: interleaved if a store is remote, and else global."
    )
    read_ahead: str | None = flagged(
        None,
        _parse_byte_size,
        "SIZE",
        "Memory for prefetching, for each GPU. Default: 256MiB and two batches, or 1GB in the interleaved order.",
    )
    cache_dir: str | None = flagged(None, optional_folder, "DIR", "Keep what is read from an object store here.")
    cache_limit: str | None = flagged(
        None, _parse_byte_size, "SIZE", "The most that the cache holds, as in 200GB. Default: 80% of the free disk."
    )

    # The run.
    job_name: str | None = flagged(None, _parse_job_name, "NAME", "A label for the run. Default: the policy's name.")
    batch_size: int = flagged(16, integer(1, 65_536), "N", "The samples in a batch, on each GPU.")
    steps: int = flagged(20_000, integer(1, 10**9), "N", "The optimizer steps in all.")
    seed: int = flagged(1000, integer(0, 2**32 - 1), "N", "Fixes the first weights, the order and all noise.")
    num_workers: int = flagged(4, integer(0, 256), "N", "Loader processes for each GPU. 0 lets the loader choose.")
    eval_freq: int = flagged(1000, integer(0, 10**9), "N", "The steps between validations. 0 turns them off.")
    eval_samples: int = flagged(2048, integer(1), "N", "The most held-out samples that a validation uses.")
    log_freq: int = flagged(100, integer(1, 10**9), "N", "The steps between lines of metrics.")
    save_checkpoint: bool = flagged(True, boolean, "true|false", "Whether any checkpoint is written.")
    save_freq: int = flagged(5000, integer(1, 10**9), "N", "The steps between checkpoints. The last step has one too.")
    keep_last: int | None = flagged(
        None, integer(1), "N", "Keep only the last N checkpoints, and the best by validation. Default: all."
    )
    ema: float | None = flagged(
        None, _parse_ema_decay, "DECAY", "Validate and deploy a moving average of the weights, with a decay like 0.999."
    )
    wandb: str | None = flagged(None, text, "[TEAM/]PROJECT", "Also log to this project of Weights & Biases.")
    gpus: str | None = flagged(
        None, _parse_gpus, "0,1|all|none", "The GPUs to train on, by number. Default: the first, if there is one."
    )
    compile: bool = flagged(False, boolean, None, "Compile the policy with torch.compile.")

    # The optimizer, which is AdamW.
    lr: float | None = flagged(
        None, real(0), "RATE", "The peak learning rate. Default: 1e-5 for ACT, 1e-4 for flow, and 1e-3 if tiny."
    )
    lr_schedule: str = flagged_choice("cosine", ("cosine", "constant"), "The learning rate's course after the warm-up.")
    warmup_steps: int | None = flagged(
        None, integer(0), "N", "The length of the warm-up. Default: a twentieth of --steps, up to 1000."
    )
    weight_decay: float = flagged(1e-4, real(0), "DECAY", "AdamW's weight decay.")
    grad_clip: float = flagged(10.0, real(0), "NORM", "The largest norm of the gradient. 0 turns clipping off.")
    grad_accumulation: int = flagged(1, integer(1, 65_536), "N", "The batches in one optimizer step.")

    # The options of the loader and of its augmentation that have no field above, by name.
    loader: dict[str, Any] = settings.setting({}, loader_options.parse)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "TrainConfig":
        """Check settings.

        Args:
            given: Values by name, as text or as Python values. None keeps a default. The loader's other options may
                stand among them under their own names, and `augment` may be a mapping or an `Augment`.

        Raises:
            ConfigError: A name is unknown, or a value is wrong.
        """
        settings.refuse_unknown("training setting", given, [*settings.keys(cls), *loader_options.KEYS])
        augment_options = loader_options.from_augment(given.get("augment"))
        named_options = {key: given[key] for key in loader_options.KEYS if given.get(key) is not None}
        values = dict(given)
        values["loader"] = {**(given.get("loader") or {}), **augment_options, **named_options}
        if augment_options:
            values["augment"] = True
        return settings.parse(cls, values, flag)

    @property
    def needs_layer(self) -> bool:
        """Whether the run reads a version's layer of clip latents."""
        return self.observe == "latents" or bool(self.predict_latents) or self.text_encoder == "stored"

    def overridden(self, given: Mapping[str, Any]) -> "TrainConfig":
        """These settings with the given ones on top, for a resumed run. `gpus` is not kept: the machine may differ."""
        changes = {key: value for key, value in given.items() if value is not None}
        return self.parse(asdict(replace(self, gpus=None)) | changes)

    def check_resumable_as(self, changed: "TrainConfig") -> None:
        """Check that a run with these settings can go on with the changed ones.

        Raises:
            ConfigError: A setting differs that shapes the model, the samples or their order.
        """
        before = vars(self) | self.loader
        after = vars(changed) | changed.loader
        sample_options = [key for key in loader_options.for_loader(changed.loader) if key not in loader_options.READING]
        for key in (*_FIXED_ON_RESUME, *sample_options):
            old_value = before.get(key)
            if _as_text(after[key]) != _as_text(old_value):
                shown = "not set" if old_value is None else old_value
                raise ConfigError(f"{flag(key)} was {shown}, and --resume cannot change it.")
