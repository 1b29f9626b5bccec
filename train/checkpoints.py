"""Checkpoints: safetensors and JSON in a folder that appears whole or not at all. Nothing is pickled."""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.optim import Optimizer

from loaders import Preprocessor
from roboshard.errors import ConfigError, DamagedError, StorageError, suggest, summary
from train.policies import find_policy
from train.policies.base import Policy, PolicySpec
from train.runs import flush, read_record, write_record

_WEIGHTS, _OPTIMIZER = "model.safetensors", "optimizer.safetensors"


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
    folder: Path, policy: Policy, optimizer: Optimizer, preprocessors: Sequence[Preprocessor], record: dict[str, Any]
) -> None:
    draft = folder.with_name(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        save_tensors(policy.state_dict(), draft / _WEIGHTS)
        moments = {
            f"{name}/{key}": value
            for name, parameter in policy.named_parameters()
            for key, value in optimizer.state.get(parameter, {}).items()
        }
        save_tensors(moments, draft / _OPTIMIZER)
        for place, preprocessor in enumerate(preprocessors):
            preprocessor.save(draft / _preprocessor_name(place))
        hashes = {path.name: _sha256(path) for path in sorted(draft.iterdir())}
        write_record(draft / "checkpoint.json", {"spec": asdict(policy.spec), **record, "sha256": hashes})
        for path in (*draft.iterdir(), draft):
            flush(path)
        draft.rename(folder)
        flush(folder.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class Checkpoint:
    """Each file is checked against its hash when it is read. Only resuming needs the optimizer's."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / "checkpoint.json"
        self.record = read_record(path, "spec", "sha256", "step", "refs", "datasets")
        try:
            self.spec = msgspec.convert(self.record["spec"], PolicySpec)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{path} does not describe a policy: {error}.") from None

    def _checked(self, name: str) -> Path:
        path = self.folder / name
        if not path.is_file() or _sha256(path) != self.record["sha256"].get(name):
            raise DamagedError(f"{path} is missing or damaged. RUN@STEP names another checkpoint.")
        return path

    def policy(self) -> Policy:
        with torch.random.fork_rng(devices=[]):
            policy = find_policy(self.spec.policy)(self.spec)
        try:
            policy.load_state_dict(load_file(self._checked(_WEIGHTS)))
        except RuntimeError as error:
            raise ConfigError(f"The weights in {self.folder} do not fit {self.spec.policy}: {summary(error)}") from None
        return policy

    def restore(self, policy: Policy, optimizer: Optimizer) -> None:
        parameters = dict(policy.named_parameters())
        for label, saved in load_file(self._checked(_OPTIMIZER)).items():
            name, _, key = label.rpartition("/")
            parameter = parameters[name]
            # Fused AdamW walks memory in order, so a moment must lie as its channels-last parameter does.
            laid_out = saved.to(parameter.device, copy=True) if key == "step" else torch.empty_like(parameter)
            optimizer.state[parameter][key] = laid_out.copy_(saved)

    def preprocessor(self, dataset: int | str | None) -> Preprocessor:
        names = self.record["datasets"]
        places = [place for place, name in enumerate(names) if dataset in (None, place, str(place), name)]
        if len(places) != 1:
            found = "Say which dataset's robot this is, by name or position, since each has its own statistics."
            raise ConfigError(f"{found} {suggest(str(dataset), names)}")
        return Preprocessor.load(self._checked(_preprocessor_name(places[0])))
