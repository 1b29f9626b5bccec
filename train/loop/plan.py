"""Turns what the user passed to `fit` or `roboshard train` into a checked plan for the trainer.

It merges the settings from the arguments, the `--config` file and any resumed run, and fills in the defaults that
depend on the data. It also pins each dataset: a reference such as STORE@tag becomes STORE@ID, so that a tag that moves
later changes nothing. The web console checks its form with `make_plan` too, so this module does not import torch.
"""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.loaders import Preprocessor
from roboshard.loaders.options import ViewOptions
from roboshard.loaders.views.mixture import open_mixture
from roboshard.store import load_version
from roboshard.store.episode_ranges import Ranges
from roboshard.store.marks import Marks
from roboshard.store.version import Version
from roboshard.train.loop import loader_options
from roboshard.train.loop.config import TrainConfig
from roboshard.train.runs.folder import Run, Start, find_checkpoint, resuming
from roboshard.train.runs.records import read_record
from roboshard.yaml_file import read_flags

_SETTINGS_FROM_INIT = ("policy", "size", "text_encoder", "observe", "predict_latents", "chunk")


@dataclass(frozen=True, kw_only=True)
class TrainingPlan(Start):
    """What to train, and on which data. From `Start` it has the run's folder and the checkpoint to start from."""

    refs: tuple[str, ...]  # each dataset, as STORE@ID
    config: TrainConfig

    def continued(self) -> "TrainingPlan":
        """The plan for a restart after a crash, which resumes from the last checkpoint that earlier attempts saved."""
        if not self.run.config.exists():
            return self
        last_step = max(self.run.steps(), default=0)
        if not last_step:
            return replace(self, in_place=True)
        return replace(self, source_run=self.run, step=last_step, in_place=True)


def make_plan(given: Mapping[str, Any]) -> TrainingPlan:
    """Check the user's settings, and resolve them against the data and any earlier run. It writes no run folder.

    Args:
        given: The arguments of `fit`, by name. A value of None counts as not given.

    Returns:
        The plan for a new run, or with `resume` for the rest of an earlier one.

    Raises:
        ConfigError: If a setting is unknown or invalid, a resume would change what it cannot, or training would
            overwrite another run.
    """
    known_keys = ["refs", "output", "resume", *settings.keys(TrainConfig), *loader_options.KEYS]
    settings.refuse_unknown("training setting", given, [*known_keys, "config"])
    options = read_flags(given["config"], known_keys) if given.get("config") else {}
    options |= {key: value for key, value in given.items() if value is not None and key != "config"}

    refs = options.pop("refs", None)
    output = options.pop("output", None)
    resume = options.pop("resume", None)
    if isinstance(refs, Mapping):
        options = {"weights": list(refs.values())} | options
        refs = list(refs)
    if output:
        output = settings.text("--output", output)

    if resume:
        plan = _plan_resumed_run(refs, output, settings.text("--resume", resume), options)
    else:
        plan = _plan_new_run(refs, output, options)
    plan.check_output()

    if plan.config.cache_dir:  # It is made absolute because Ray's workers have another current folder.
        cache_dir = os.path.abspath(os.path.expanduser(plan.config.cache_dir))
        plan = replace(plan, config=replace(plan.config, cache_dir=cache_dir))
    return plan


def count_samples(version: Version, split: str) -> int:
    """The number of steps in the split's episodes."""
    return int(version.episodes["length"][version.in_split(split)].sum())


def _plan_new_run(refs: Any, output: str | None, options: Mapping[str, Any]) -> TrainingPlan:
    config = TrainConfig.parse(options)
    if not refs or not output:
        raise ConfigError("Give a REF and --output DIR, or --resume RUN.")
    versions = _load_versions(refs)
    for version in versions:
        _refuse_training_on_held_out(version)
    if config.init:
        config = TrainConfig.parse(_with_defaults_from_init(options, versions))
    _refuse_unusable_options(config)
    config = _pin_settings(config, _pinned_refs(refs, versions))

    weights = config.weights or _default_weights(versions, config)
    if len(weights) != len(versions):
        raise ConfigError(f"--weights has {len(weights)} numbers for {len(versions)} datasets.")
    is_local = all(version.storage.is_local for version in versions)
    default_order = "global" if is_local else "interleaved"
    config = replace(
        config,
        weights=weights,
        order=config.order or default_order,
        job_name=config.job_name or config.policy,
        backbone_weights=_absolute_if_path(config.backbone_weights),
        text_encoder=_absolute_if_path(config.text_encoder),
    )
    return TrainingPlan(Run(output), refs=tuple(map(str, versions)), config=config)


def _plan_resumed_run(refs: Any, output: str | None, resume: str, options: Mapping[str, Any]) -> TrainingPlan:
    start, record = resuming(resume, output)
    if record.command == "ppo":
        raise ConfigError(f"{resume} is a PPO run. Go on with `roboshard ppo --resume`.")
    # A job that the scheduler requeues repeats all its first flags. Its --init was applied before the first step.
    if options.get("init") and record.settings.get("init"):
        options = {key: value for key, value in options.items() if key != "init"}

    refs = refs or record.refs
    versions = _load_versions(refs)
    trained_ids = [ref.rpartition("@")[2] for ref in record.refs]
    if [version.id for version in versions] != trained_ids:
        problem = f"{resume} trained on {', '.join(record.refs)}, not on {', '.join(map(str, versions))}"
        raise ConfigError(f"{problem}. Leave out REF, or name those versions.")

    # If a store has moved, the saved settings name its old location and the new ones its new location.
    pinned_refs = _pinned_refs(record.refs, versions) | _pinned_refs(refs, versions)
    saved_settings = {"order": "global"} | record.settings  # A run that recorded no order used the global one.
    saved_config = _pin_settings(TrainConfig.parse(saved_settings), pinned_refs)
    config = _pin_settings(saved_config.overridden(options), pinned_refs)
    saved_config.check_resumable_as(config)
    if start.step > config.steps:
        raise ConfigError(f"The checkpoint is at step {start.step}, past --steps {config.steps}.")
    return TrainingPlan(**vars(start), refs=tuple(map(str, versions)), config=config)


def _as_list(refs: Any) -> list[Any]:
    return list(refs) if isinstance(refs, list | tuple) else [refs]


def _load_versions(refs: Any) -> list[Version]:
    versions = [load_version(ref) for ref in _as_list(refs)]
    settings.names("The list of datasets", [version.id for version in versions])  # This refuses a repeated version.
    return versions


def _refuse_training_on_held_out(version: Version) -> None:
    """Raise if the training split has episodes that a user has marked as held out, with the command that mends it."""
    marks = Marks.of_version(version)
    leaked = marks.leaked(version.numbers("train"))
    if not leaked.spans:
        return
    held_out = Ranges.of([*version.numbers("val"), *marks.numbers("held_out")])
    command = ["roboshard", "build", str(version), version.storage.location, "--val-episodes", str(held_out)]
    rejected = marks.numbers("rejected")
    if len(rejected):
        command += ["--exclude", str(Ranges.of(rejected))]
    problem = f"{version} trains on episodes {leaked}, which are marked as held out"
    latents_hint = ", with the flags that made its latents" if version.manifest.layers else ""
    raise ConfigError(f"{problem}. Train on the version that this prints{latents_hint}:\n  {shlex.join(command)}")


def _refuse_unusable_options(config: TrainConfig) -> None:
    """Raise for an option that a built-in policy would ignore, or whose library is not installed."""
    ignored = [key for key in loader_options.FOR_OWN_POLICIES if key in config.loader]
    if ignored and config.policy in ("act", "flow"):
        problem = f"{config.policy} would not look at what {settings.flag(ignored[0])} adds"
        raise ConfigError(f"{problem}. It is for a policy of your own.")
    if config.wandb and not find_spec("wandb"):
        raise ConfigError("--wandb needs the extra of that name: from a checkout, `pip install '.[wandb]'`.")


@dataclass(frozen=True)
class _CheckpointSpec:
    """The policy's spec in a `checkpoint.json`, as a plain dict. Reading it as a `PolicySpec` would import torch."""

    spec: dict[str, Any] | None = None


def _with_defaults_from_init(options: Mapping[str, Any], versions: list[Version]) -> dict[str, Any]:
    """Add the settings that shaped the model of --init, where `options` lacks them, and pin --init to a checkpoint."""
    folder = find_checkpoint(settings.text("--init", options["init"])).absolute()
    spec = read_record(folder / "checkpoint.json", _CheckpointSpec).spec
    if spec is None:
        raise ConfigError(f"--init: {folder} is of a PPO run without --init, and no robot's policy.")

    defaults = {key: spec[key] for key in _SETTINGS_FROM_INIT}
    if defaults["text_encoder"] == "none":  # The new data may have several instructions, and so need an encoder.
        del defaults["text_encoder"]
    is_same_policy = options.get("policy", spec["policy"]) == spec["policy"]
    if is_same_policy:
        defaults |= {key: spec[key] for key in ("history", "windows") if spec.get(key)}

    preprocessor = Preprocessor.load(folder / "preprocessor.json")
    if preprocessor.relative and all(_has_same_dimensions(version, preprocessor) for version in versions):
        defaults |= {"relative": dict(preprocessor.relative), "action_kind": "position"}
    return {**defaults, **options, "init": str(folder)}


def _has_same_dimensions(version: Version, preprocessor: Preprocessor) -> bool:
    manifest = version.manifest
    return manifest.state.names == preprocessor.state.names and manifest.action.names == preprocessor.action.names


def _pinned_refs(refs: Any, versions: list[Version]) -> dict[str, str]:
    """Map each reference, as the user wrote it, to its STORE@ID."""
    return {str(ref): str(version) for ref, version in zip(_as_list(refs), versions, strict=True)}


def _pin_settings(config: TrainConfig, pinned_refs: Mapping[str, str]) -> TrainConfig:
    """Rewrite the references inside the settings as STORE@ID, which is how the loader will know each dataset."""
    cameras = config.cameras
    if isinstance(cameras, Mapping):  # The outer keys are camera slots, so only the inner ones can be references.
        cameras = {slot: _pin_keys(names, pinned_refs) for slot, names in cameras.items()}
    loader = {key: _pin_keys(value, pinned_refs) for key, value in config.loader.items()}
    statistics = loader.get("statistics", "pooled")
    if statistics.lower() != "pooled":
        loader["statistics"] = pinned_refs.get(statistics) or str(load_version(statistics))
    return replace(
        config,
        cameras=cameras,
        loader=loader,
        relative=_pin_keys(config.relative, pinned_refs),
        action_kind=_pin_keys(config.action_kind, pinned_refs),
    )


def _pin_keys(value: Any, pinned_refs: Mapping[str, str]) -> Any:
    """If `value` is a mapping, replace each key that is a dataset's reference with its STORE@ID, at any depth."""
    if not isinstance(value, Mapping):
        return value
    return {pinned_refs.get(key, key): _pin_keys(item, pinned_refs) for key, item in value.items()}


def _default_weights(versions: list[Version], config: TrainConfig) -> list[float]:
    """Each dataset's number of training steps, without those that options such as --episodes leave out."""
    options = loader_options.for_loader(config.loader)
    if len(versions) == 1 or not options:
        return [float(count_samples(version, "train") or 1) for version in versions]
    options |= {"cameras": config.cameras, "chunk": config.chunk, "action_kind": config.action_kind}
    view_options = settings.parse(ViewOptions, options, settings.flag)
    mixture = open_mixture([str(version) for version in versions], view_options, None)
    return [float(weight) for weight in mixture.weights]


def _absolute_if_path(name: str | None) -> str | None:
    """Make the name of a pretrained model absolute if it is a local path, so that it holds in any current folder."""
    if name is None or name in ("none", "words", "stored") or not os.path.exists(name):
        return name
    return os.path.abspath(name)
