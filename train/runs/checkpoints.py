"""Checkpoints: safetensors and JSON in a folder that appears whole or not at all. Nothing is pickled."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from roboshard.atomic import new_folder
from roboshard.errors import ConfigError, DamagedError, StorageError, suggest, summary
from roboshard.loaders import Preprocessor
from roboshard.train.policies import find_policy
from roboshard.train.policies.base import Policy, PolicySpec
from roboshard.train.runs.records import read_record, write_record

_WEIGHTS, _OPTIMIZER = "model.safetensors", "optimizer.safetensors"
_AVERAGE = "ema.safetensors"


@dataclass(frozen=True)
class CheckpointRecord:
    """checkpoint.json."""

    step: int
    refs: list[str]  # STORE@ID
    datasets: list[str]  # their names
    spec: PolicySpec | None = None  # None for a PPO model that is no robot's policy
    sha256: dict[str, str] = field(default_factory=dict)  # of the checkpoint's other files

    # After imitation:
    strides: list[int] = field(default_factory=list)  # of each dataset
    action_kinds: list[str | None] = field(default_factory=list)  # likewise, where --action-kind said
    loader: dict[str, Any] = field(default_factory=dict)  # its state
    random: dict[str, int] = field(default_factory=dict)  # the seed, and how many samples have drawn noise from it
    window: dict[str, Any] = field(default_factory=dict)  # the sums for the next line of metrics

    # After PPO:
    env: str | None = None
    model: str | None = None  # MODULE:CLASS
    episodes: dict[str, Any] = field(default_factory=dict)  # their statistics
    prefix: str = ""  # before the names of a fine-tuned policy's weights
    action_steps: int | None = None  # of each chunk, that fine-tuning trained


def _sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _preprocessor_name(place: int) -> str:
    return f"preprocessor-{place}.json" if place else "preprocessor.json"


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    # Copies, since safetensors takes neither channels-last nor tied weights.
    plain = {k: v.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for k, v in tensors.items()}
    try:
        save_file(plain, path)
    except SafetensorError as error:
        raise StorageError(f"{path} could not be written: {summary(error)}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # it is made private, whatever the umask


def save(
    folder: Path,
    model: nn.Module,
    optimizer: Optimizer,
    preprocessors: Sequence[Preprocessor],
    record: CheckpointRecord,
    average: Mapping[str, Tensor] | None = None,
) -> None:
    """`average` is a moving average of the model's weights, if there is one."""
    moments = {
        f"{name}/{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    with new_folder(folder) as draft:
        save_tensors(model.state_dict(), draft / _WEIGHTS)
        save_tensors(moments, draft / _OPTIMIZER)
        if average:
            save_tensors(average, draft / _AVERAGE)
        for place, preprocessor in enumerate(preprocessors):
            preprocessor.save(draft / _preprocessor_name(place))
        hashes = {path.name: _sha256(path) for path in sorted(draft.iterdir())}
        write_record(draft / "checkpoint.json", replace(record, sha256=hashes))
    logging.getLogger("roboshard").info("saved %s", folder)


class Checkpoint:
    """Each file is checked against its hash when it is read. Only resuming needs the optimizer's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = read_record(folder / "checkpoint.json", CheckpointRecord)

    @property
    def spec(self) -> PolicySpec:
        if self.record.spec is None:
            raise ConfigError(f"{self.folder} is of a PPO run without --init, and no robot's policy: see load_agent.")
        return self.record.spec

    def _checked(self, name: str) -> Path:
        path = self.folder / name
        if not path.is_file() or _sha256(path) != self.record.sha256.get(name):
            raise DamagedError(f"{path} is missing or damaged. RUN@STEP names another checkpoint.")
        return path

    def average(self) -> dict[str, Tensor]:
        """The weights of --ema, or none."""
        return load_file(self._checked(_AVERAGE)) if _AVERAGE in self.record.sha256 else {}

    def weights(self, averaged: bool = True) -> dict[str, Tensor]:
        """The policy's: by default those that are deployed."""
        prefix, saved = self.record.prefix, load_file(self._checked(_WEIGHTS))
        own = {name.removeprefix(prefix): weight for name, weight in saved.items() if name.startswith(prefix)}
        return own | self.average() if averaged else own

    def policy(self, averaged: bool = True) -> Policy:
        with torch.random.fork_rng(devices=[]):
            policy = find_policy(self.spec.policy)(self.spec)
        self._load(policy, self.weights(averaged=False))
        for name, weight in (self.average() if averaged else {}).items():  # by parameter, which tied names share
            policy.get_parameter(name).detach().copy_(weight)
        return policy

    def load_weights(self, model: nn.Module) -> None:
        """All that were saved, into a model of the kind that was trained."""
        self._load(model, load_file(self._checked(_WEIGHTS)))

    def _load(self, model: nn.Module, weights: Mapping[str, Tensor]) -> None:
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            found = f"The weights in {self.folder} do not fit {type(model).__name__}"
            raise ConfigError(f"{found}: {summary(error)}") from None

    def restore(self, model: nn.Module, optimizer: Optimizer) -> None:
        parameters = dict(model.named_parameters())
        for label, saved in load_file(self._checked(_OPTIMIZER)).items():
            name, _, key = label.rpartition("/")
            parameter = parameters[name]
            # Fused AdamW walks memory in order, so a moment must lie as its channels-last parameter does.
            laid_out = saved.to(parameter.device, copy=True) if key == "step" else torch.empty_like(parameter)
            optimizer.state[parameter][key] = laid_out.copy_(saved)

    def place(self, dataset: int | str | None) -> int:
        names = self.record.datasets
        places = [place for place, name in enumerate(names) if dataset in (None, place, str(place), name)]
        if len(places) != 1:
            found = "Say which dataset's robot this is, by name or position, since each has its own statistics."
            raise ConfigError(f"{found} {suggest(str(dataset), names)}")
        return places[0]

    def preprocessor(self, dataset: int | str | None) -> Preprocessor:
        return Preprocessor.load(self._checked(_preprocessor_name(self.place(dataset))))
