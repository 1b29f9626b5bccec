"""From what the user gave to what will be trained: pinned versions, settings, and a checkpoint to start from."""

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


@dataclass(frozen=True, kw_only=True)
class Plan(Start):
    refs: tuple[str, ...]  # STORE@ID
    config: TrainConfig

    def continued(self) -> "Plan":
        """For another attempt at it: from the last checkpoint that earlier ones saved."""
        if not self.run.config.exists():
            return self
        last = max(self.run.steps(), default=0)
        return replace(self, origin=self.run, step=last, again=True) if last else replace(self, again=True)


def count_samples(version: Version, split: str) -> int:
    return int(version.episodes["length"][version.in_split(split)].sum())


def _open(refs: Any) -> list[Version]:
    listed = refs if isinstance(refs, list | tuple) else [refs]
    versions = [load_version(ref) for ref in listed]
    settings.names("The list of datasets", [version.id for version in versions])
    return versions


def _check_marks(version: Version) -> None:
    marked = Marks.of_version(version)
    if (leaked := marked.leaked(version.numbers("train"))).spans:
        held_out = Ranges.of([*version.numbers("val"), *marked.numbers("held_out")])
        build = ["roboshard", "build", str(version), version.storage.location, "--val-episodes", str(held_out)]
        if len(rejected := marked.numbers("rejected")):
            build += ["--exclude", str(Ranges.of(rejected))]
        found = f"{version} trains on episodes {leaked}, which are marked as held out"
        layer = ", with the flags that made its latents" if version.manifest.layers else ""
        raise ConfigError(f"{found}. Train on the version that this prints{layer}:\n  {shlex.join(build)}")


def make_plan(given: Mapping[str, Any]) -> Plan:
    """`given` has `refs`, `output`, `resume`, `config` and the settings. None stands for not given."""
    known = ["refs", "output", "resume", *settings.keys(TrainConfig), *loader_options.KEYS]
    settings.refuse_unknown("training setting", given, [*known, "config"])
    options = read_flags(given["config"], known) if given.get("config") else {}
    options |= {key: value for key, value in given.items() if value is not None and key != "config"}
    refs, output, resume = (options.pop(key, None) for key in ("refs", "output", "resume"))
    if isinstance(refs, Mapping):
        options = {"weights": list(refs.values())} | options
        refs = list(refs)
    output = output and settings.text("--output", output)
    plan = _resumed(refs, output, settings.text("--resume", resume), options) if resume else _new(refs, output, options)
    plan.check_output()
    if cache_dir := plan.config.cache_dir:  # Ray's workers have another current folder
        plan = replace(plan, config=replace(plan.config, cache_dir=os.path.abspath(os.path.expanduser(cache_dir))))
    return plan


@dataclass(frozen=True)
class _Shaped:
    """What checkpoint.json says of a policy, read without torch."""

    spec: dict[str, Any] | None = None


def _from_init(options: Mapping[str, Any], versions: list[Version]) -> dict[str, Any]:
    """With the checkpoint of --init pinned, and its model wherever the options name no other."""
    folder = find_checkpoint(settings.text("--init", options["init"])).absolute()
    spec = read_record(folder / "checkpoint.json", _Shaped).spec
    if spec is None:
        raise ConfigError(f"--init: {folder} is of a PPO run without --init, and no robot's policy.")
    model = {key: spec[key] for key in ("policy", "size", "text_encoder", "observe", "predict_latents", "chunk")}
    if model["text_encoder"] == "none":  # the new data may have instructions that differ
        del model["text_encoder"]
    if options.get("policy", spec["policy"]) == spec["policy"]:
        model |= {key: spec[key] for key in ("history", "windows") if spec.get(key)}
    robot = Preprocessor.load(folder / "preprocessor.json")
    names = [(version.manifest.state.names, version.manifest.action.names) for version in versions]
    if robot.relative and all(own == (robot.state.names, robot.action.names) for own in names):
        model |= {"relative": dict(robot.relative), "action_kind": "position"}
    return model | dict(options) | {"init": str(folder)}


def _by_pinned_refs(value: Any, pinned: Mapping[str, str]) -> Any:
    """The loader will know each dataset by its pinned reference, and not by the one that was given."""
    if not isinstance(value, Mapping):
        return value
    return {pinned.get(key, key): _by_pinned_refs(own, pinned) for key, own in value.items()}


def _pinned(config: TrainConfig, pinned: Mapping[str, str]) -> TrainConfig:
    """With every reference in its settings as STORE@ID. `pinned` has that for each dataset's other spellings."""
    slots = config.cameras
    if isinstance(slots, Mapping):
        slots = {slot: _by_pinned_refs(names, pinned) for slot, names in slots.items()}
    loader = {key: _by_pinned_refs(value, pinned) for key, value in config.loader.items()}
    if (statistics := loader.get("statistics", "pooled")).lower() != "pooled":
        loader["statistics"] = pinned.get(statistics) or str(load_version(statistics))
    by_dataset = {key: _by_pinned_refs(getattr(config, key), pinned) for key in ("relative", "action_kind")}
    return replace(config, cameras=slots, loader=loader, **by_dataset)


def _spellings(refs: Any, versions: list[Version]) -> dict[str, str]:
    given = refs if isinstance(refs, list | tuple) else [refs]
    return dict(zip(map(str, given), map(str, versions), strict=True))


def _sizes(versions: list[Version], config: TrainConfig) -> list[float]:
    """The default weights: each dataset's steps, less those that the loader's options leave out."""
    options = loader_options.for_loader(config.loader)
    if len(versions) == 1 or not options:
        return [float(count_samples(version, "train") or 1) for version in versions]
    options |= {key: getattr(config, key) for key in ("cameras", "chunk", "action_kind")}
    view = settings.parse(ViewOptions, options, settings.flag)
    return list(map(float, open_mixture(list(map(str, versions)), view, None).weights))


def _check_needs(config: TrainConfig) -> None:
    unused = [key for key in loader_options.FOR_OWN_POLICIES if key in config.loader]
    if unused and config.policy in ("act", "flow"):
        found = f"{config.policy} would not look at what {settings.flag(unused[0])} adds"
        raise ConfigError(f"{found}. It is for a policy of your own.")
    if config.wandb and not find_spec("wandb"):
        raise ConfigError("--wandb needs the extra of that name: from a checkout, `pip install '.[wandb]'`.")


def _new(refs: Any, output: str | None, options: Mapping[str, Any]) -> Plan:
    config = TrainConfig.parse(options)
    if not refs or not output:
        raise ConfigError("Give a REF and --output DIR, or --resume RUN.")
    versions = _open(refs)
    for version in versions:
        _check_marks(version)
    if config.init:
        config = TrainConfig.parse(_from_init(options, versions))
    _check_needs(config)
    config = _pinned(config, _spellings(refs, versions))
    weights = config.weights or _sizes(versions, config)
    if len(weights) != len(versions):
        raise ConfigError(f"--weights has {len(weights)} numbers for {len(versions)} datasets.")
    files = ((key, getattr(config, key)) for key in ("backbone_weights", "text_encoder"))
    absolute = {
        key: os.path.abspath(name)
        for key, name in files
        if name not in (None, "none", "words", "stored") and os.path.exists(name)
    }
    is_local = all(version.storage.is_local for version in versions)
    order = config.order or ("global" if is_local else "interleaved")
    config = replace(config, weights=weights, order=order, job_name=config.job_name or config.policy, **absolute)
    return Plan(Run(output), refs=tuple(map(str, versions)), config=config)


def _resumed(refs: Any, output: str | None, resume: str, options: Mapping[str, Any]) -> Plan:
    start, record = resuming(resume, output)
    if record.command == "ppo":
        raise ConfigError(f"{resume} is a PPO run. Go on with `roboshard ppo --resume`.")
    if options.get("init") and record.settings.get("init"):  # a requeued job has all the first one's flags
        options = {key: value for key, value in options.items() if key != "init"}
    versions = _open(refs or record.refs)
    if [version.id for version in versions] != [ref.rpartition("@")[2] for ref in record.refs]:
        found = f"{resume} trained on {', '.join(record.refs)}, not on {', '.join(map(str, versions))}"
        raise ConfigError(f"{found}. Leave out REF, or name those versions.")
    spellings = _spellings(record.refs, versions) | _spellings(refs or record.refs, versions)  # a store may have moved
    saved = _pinned(TrainConfig.parse({"order": "global"} | record.settings), spellings)
    config = _pinned(saved.overridden(options), spellings)
    saved.check_resumable_as(config)
    if start.step > config.steps:
        raise ConfigError(f"The checkpoint is at step {start.step}, past --steps {config.steps}.")
    return Plan(**vars(start), refs=tuple(map(str, versions)), config=config)
