"""Saves and loads checkpoints, for the imitation trainer, for PPO, and for everything that uses a trained policy.

A checkpoint is a folder that appears whole or not at all. It has the weights and the optimizer's state as safetensors,
a preprocessor for each dataset, and `checkpoint.json`, with the SHA-256 of every other file. Nothing is pickled.
"""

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

_RECORD_FILE = "checkpoint.json"
_WEIGHTS_FILE = "model.safetensors"
_OPTIMIZER_FILE = "optimizer.safetensors"  # Its keys are PARAMETER/STATE, as in "action_head.bias/exp_avg".
_EMA_FILE = "ema.safetensors"  # the moving average of the weights, in a run with --ema

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class CheckpointRecord:
    """The content of `checkpoint.json`. The field names are the file's keys."""

    step: int
    refs: list[str]  # each dataset that was trained on, as STORE@ID
    datasets: list[str]  # the names of those datasets
    spec: PolicySpec | None = None  # None for a PPO model that was trained from scratch, which is not a `Policy`
    sha256: dict[str, str] = field(default_factory=dict)  # the hash of each other file, by name; `save` fills it in

    # Imitation sets these fields, and PPO fine-tuning copies them.
    strides: list[int] = field(default_factory=list)  # for each dataset, the recorded steps between two actions
    action_kinds: list[str | None] = field(default_factory=list)  # for each dataset, its --action-kind if one was set

    # Only imitation sets these fields.
    loader: dict[str, Any] = field(default_factory=dict)  # the training loader's `state_dict()`
    random: dict[str, int] = field(default_factory=dict)  # "seed", and "samples": how many were drawn so far
    window: dict[str, Any] = field(default_factory=dict)  # the trainer's `MetricSums` since the last line of metrics

    # Only PPO sets these fields.
    env: str | None = None  # the Gymnasium environment's id
    model: str | None = None  # a user's model class, as MODULE:CLASS
    episodes: dict[str, Any] = field(default_factory=dict)  # the state of the episode statistics
    prefix: str = ""  # After fine-tuning, the policy is one part of the saved model, and its keys begin with this.
    action_steps: int | None = None  # how many of each chunk's first actions the fine-tuning trained


def save(
    folder: Path,
    model: nn.Module,
    optimizer: Optimizer,
    preprocessors: Sequence[Preprocessor],
    record: CheckpointRecord,
    ema_weights: Mapping[str, Tensor] | None = None,
) -> None:
    """Write a checkpoint as the new folder `folder`. `preprocessors` are in the order of `record.datasets`."""
    optimizer_state = {}
    for parameter_name, parameter in model.named_parameters():
        for state_name, tensor in optimizer.state.get(parameter, {}).items():
            optimizer_state[f"{parameter_name}/{state_name}"] = tensor

    with new_folder(folder) as draft:
        save_tensors(model.state_dict(), draft / _WEIGHTS_FILE)
        save_tensors(optimizer_state, draft / _OPTIMIZER_FILE)
        if ema_weights:
            save_tensors(ema_weights, draft / _EMA_FILE)
        for dataset_index, preprocessor in enumerate(preprocessors):
            preprocessor.save(draft / _preprocessor_file(dataset_index))
        hashes = {path.name: _sha256(path) for path in sorted(draft.iterdir())}
        write_record(draft / _RECORD_FILE, replace(record, sha256=hashes))
    _log.info("saved %s", folder)


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write tensors from any device as a safetensors file."""
    # Safetensors refuses channels-last and tied weights, so each tensor is saved as a contiguous copy.
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    try:
        save_file(copies, path)
    except SafetensorError as error:
        raise StorageError(f"{path} could not be written: {summary(error)}") from None
    # Safetensors makes the file private whatever the umask, so it gets its folder's read and write permissions.
    path.chmod(path.parent.stat().st_mode & 0o666)


class Checkpoint:
    """Reads a saved checkpoint. Each file is opened only when it is needed, and is then checked against its hash.

    A copy without the optimizer's file therefore still serves for everything but resuming.

    Attributes:
        folder: The checkpoint's folder.
        record: The content of its `checkpoint.json`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = read_record(folder / _RECORD_FILE, CheckpointRecord)

    @property
    def spec(self) -> PolicySpec:
        """What the policy is built from. Raises ConfigError if the checkpoint holds a PPO model that is no policy."""
        if self.record.spec is None:
            raise ConfigError(f"{self.folder} is of a PPO run without --init, and no robot's policy: see load_agent.")
        return self.record.spec

    def policy(self, use_ema: bool = True) -> Policy:
        """Build the policy on the CPU and load its weights: by default their moving average, if the run kept one."""
        with torch.random.fork_rng(devices=[]):  # Building draws initial weights, which must not move the caller's RNG.
            policy_class = find_policy(self.spec.policy)
            policy = policy_class(self.spec)
        self._load_state_dict(policy, self._last_policy_weights())
        if use_ema:
            # The average has tied weights under only one of their names, so it is copied into the parameter itself.
            for name, weight in self.ema_weights().items():
                policy.get_parameter(name).detach().copy_(weight)
        return policy

    def deployed_weights(self) -> dict[str, Tensor]:
        """The policy's state dict, with the moving average in place of each weight that has one."""
        return self._last_policy_weights() | self.ema_weights()

    def ema_weights(self) -> dict[str, Tensor]:
        """The moving average of each trained parameter. It is empty unless the run used `--ema`."""
        if _EMA_FILE not in self.record.sha256:
            return {}
        return load_file(self._verified_path(_EMA_FILE))

    def load_weights(self, model: nn.Module) -> None:
        """Load the whole saved state dict into `model`. After PPO, that includes the critic."""
        self._load_state_dict(model, load_file(self._verified_path(_WEIGHTS_FILE)))

    def restore(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Load the optimizer's state. `model` is not changed: it only gives each of the parameters its name."""
        parameters = dict(model.named_parameters())
        for key, saved in load_file(self._verified_path(_OPTIMIZER_FILE)).items():
            parameter_name, _, state_name = key.rpartition("/")
            parameter = parameters[parameter_name]
            if state_name == "step":
                restored = saved.to(parameter.device, copy=True)
            else:  # Fused AdamW walks memory in order, so a moment needs its parameter's layout, such as channels-last.
                restored = torch.empty_like(parameter).copy_(saved)
            optimizer.state[parameter][state_name] = restored

    def dataset_index(self, dataset: int | str | None) -> int:
        """The index in `record.datasets` of the dataset with this name or index. None will do if there is only one."""
        names = self.record.datasets
        matches = [index for index, name in enumerate(names) if dataset in (None, index, str(index), name)]
        if len(matches) != 1:
            problem = "Say which dataset's robot this is, by name or position, since each has its own statistics."
            raise ConfigError(f"{problem} {suggest(str(dataset), names)}")
        return matches[0]

    def preprocessor(self, dataset: int | str | None) -> Preprocessor:
        """The preprocessor of the dataset with this name or index. None will do if there is only one."""
        file_name = _preprocessor_file(self.dataset_index(dataset))
        return Preprocessor.load(self._verified_path(file_name))

    def _last_policy_weights(self) -> dict[str, Tensor]:
        """The policy's state dict as the last step left it, without the layers that PPO fine-tuning adds."""
        prefix = self.record.prefix
        saved = load_file(self._verified_path(_WEIGHTS_FILE))
        return {name.removeprefix(prefix): weight for name, weight in saved.items() if name.startswith(prefix)}

    def _load_state_dict(self, model: nn.Module, weights: Mapping[str, Tensor]) -> None:
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            problem = f"The weights in {self.folder} do not fit {type(model).__name__}"
            raise ConfigError(f"{problem}: {summary(error)}") from None

    def _verified_path(self, file_name: str) -> Path:
        """The path of one of the checkpoint's files. Raises DamagedError unless the file has the recorded hash."""
        path = self.folder / file_name
        if not path.is_file() or _sha256(path) != self.record.sha256.get(file_name):
            raise DamagedError(f"{path} is missing or damaged. RUN@STEP names another checkpoint.")
        return path


def _preprocessor_file(dataset_index: int) -> str:
    return "preprocessor.json" if dataset_index == 0 else f"preprocessor-{dataset_index}.json"


def _sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
