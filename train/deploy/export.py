"""Converts a trained ACT into a LeRobot checkpoint that gives the same actions, for `roboshard export-policy`.

The weights have LeRobot's names already. What LeRobot's ACT lacks (an instruction, a smaller backbone, padded
dimensions) is folded into them, and the normalization is rewritten for LeRobot's two processor pipelines.
"""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roboshard.atomic import new_folder
from roboshard.errors import ConfigError
from roboshard.loaders import Preprocessor
from roboshard.train.policies import vision
from roboshard.train.policies.act import SIZES, Act
from roboshard.train.policies.base import PolicySpec
from roboshard.train.runs.checkpoints import Checkpoint, save_tensors
from roboshard.train.runs.folder import find_checkpoint
from roboshard.train.runs.records import write_record

Tensors = dict[str, Tensor]
Json = dict[str, Any]

_STATE_KEY = "observation.state"
_EPS = 1e-8  # LeRobot adds this to a standard deviation before it divides by it.
_NORMALIZER_FILE = "policy_preprocessor_step_3_normalizer_processor.safetensors"
_UNNORMALIZER_FILE = "policy_postprocessor_step_0_unnormalizer_processor.safetensors"


@torch.no_grad()
def export_lerobot(run: str | os.PathLike[str], folder: Path, dataset: str | None, instruction: str | None) -> None:
    """Write a folder that LeRobot's `ACTPolicy.from_pretrained` and `make_pre_post_processors` load.

    Args:
        run: A run's folder, RUN@STEP, RUN@best, or a checkpoint's folder.
        folder: A new or empty folder to write to.
        dataset: After training on a mixture, the name or the index of the dataset whose robot the export is for.
        instruction: For an ACT that reads instructions, the one that the exported policy always follows.

    Raises:
        ConfigError: If LeRobot's ACT cannot represent this policy, or `instruction` is missing or of no use.
    """
    checkpoint = Checkpoint(find_checkpoint(run))
    spec = checkpoint.spec
    preprocessor = checkpoint.preprocessor(dataset)
    _check_exportable(spec, preprocessor, instruction)
    with new_folder(folder) as draft:
        act = checkpoint.policy().eval()
        assert isinstance(act, Act)
        # PPO fine-tuning trains only a chunk's first action, so the later ones must not be averaged into it.
        ensemble = None if checkpoint.record.action_steps else act.ensemble
        _write_json(draft / "config.json", _policy_config(spec, preprocessor, ensemble))
        save_tensors(_lerobot_weights(act, preprocessor, instruction), draft / "model.safetensors")
        _write_processors(draft, preprocessor)

        # LeRobot ignores these two files. The first lets a robot resize its images as in training.
        preprocessor.save(draft / "roboshard_preprocessor.json")
        provenance = {"refs": checkpoint.record.refs, "step": checkpoint.record.step, "instruction": instruction}
        write_record(draft / "roboshard.json", provenance)


def _check_exportable(spec: PolicySpec, preprocessor: Preprocessor, instruction: str | None) -> None:
    if spec.policy != "act":
        raise ConfigError(f"This policy is {spec.policy}, and only act has a counterpart in LeRobot.")
    if preprocessor.relative or spec.text_encoder == "stored":
        raise ConfigError(
            "LeRobot's ACT has neither relative actions nor stored embeddings, and this policy was trained with one."
        )
    if preprocessor.state_order or preprocessor.action_order:
        raise ConfigError(
            "The mixture put this dataset's dimensions in another order, which LeRobot's processors cannot."
        )
    if not any(preprocessor.cameras.values()) or not preprocessor.state.width:
        raise ConfigError("LeRobot's ACT needs a camera and a state, and this dataset lacks one.")
    if spec.text_encoder != "none" and instruction is None:
        raise ConfigError(
            "This ACT reads an instruction, and LeRobot's takes none. Give --instruction TEXT to build one in."
        )
    if spec.text_encoder == "none" and instruction is not None:
        raise ConfigError("This ACT was trained without instructions, so --instruction would do nothing.")


def _lerobot_weights(act: Act, preprocessor: Preprocessor, instruction: str | None) -> Tensors:
    """The state dict of LeRobot's `ACTPolicy`."""
    weights = {name: value.clone() for name, value in act.state_dict().items() if not name.startswith("language.")}
    if instruction is not None:
        _fold_instruction(weights, act, instruction)
    if act.spec.size == "tiny":
        _widen_backbone(weights)
    _keep_recorded_dimensions(weights, preprocessor)
    return {f"model.{name}": value for name, value in weights.items()}


def _fold_instruction(weights: Tensors, act: Act, instruction: str) -> None:
    """Change `weights` so that they act, with no language input, as `act` does with this instruction.

    A fixed instruction adds a constant to the latent's token, which goes into a bias. It also scales and shifts the
    backbone's first features (FiLM), which goes into the batch norm before them.
    """
    assert act.language
    token_offsets, films = act.language(act.prepare({"instruction": [instruction]}))
    weights["encoder_latent_input_proj.bias"] += token_offsets[0]
    log_gain, shift = films[0].chunk(2)
    weights["backbone.bn1.weight"] *= log_gain.exp()
    weights["backbone.bn1.bias"] = weights["backbone.bn1.bias"] * log_gain.exp() + shift


def _widen_backbone(weights: Tensors) -> None:
    """Replace the tiny backbone in `weights` with a ResNet-18 that computes the same, by padding it with zeros.

    A channel whose kernels are zero adds nothing, and a residual block whose kernels are zero passes its input on.
    """
    resnet = vision.Backbone("base")
    widened = {f"backbone.{name}": value for name, value in resnet.state_dict().items()}
    projection = "encoder_img_feat_input_proj.weight"  # It reads the backbone's output, and so widens with it.
    widened[projection] = torch.empty(len(weights[projection]), resnet.width, 1, 1)
    for name, value in widened.items():
        is_kernel = value.ndim == 4
        if is_kernel:
            value.zero_()
        if name in weights:
            corner = tuple(slice(length) for length in weights[name].shape)
            value[corner] = weights[name]
    weights.update(widened)


def _keep_recorded_dimensions(weights: Tensors, preprocessor: Preprocessor) -> None:
    """Make the layers that read the state or the action, or predict it, have the robot's dimensions in its order.

    In training, those dimensions were the first of a padded vector, or else were in the slots that the user named.
    """
    state = preprocessor.state
    state_indices = list(preprocessor.state_places or range(state.width))
    action_indices = list(preprocessor.action_places or range(preprocessor.action.width))
    # A dimension that was constant in the data ("parked", with a scale of 0 or 1) is fed to the policy as 0. LeRobot
    # would pass its value on, so its weights are zeroed.
    is_constant = state.parked & np.isin(state.vector("scale"), (0, 1))
    for name in ("encoder_robot_state_input_proj.weight", "vae_encoder_robot_state_input_proj.weight"):
        weights[name] = weights[name][:, state_indices] * torch.from_numpy(~is_constant)
    name = "vae_encoder_action_input_proj.weight"
    weights[name] = weights[name][:, action_indices]
    for name in ("action_head.weight", "action_head.bias"):
        weights[name] = weights[name][action_indices]


def _policy_config(spec: PolicySpec, preprocessor: Preprocessor, ensemble: float | None) -> Json:
    """The fields of LeRobot's `ACTConfig`."""
    size = SIZES[spec.size]
    return {
        "type": "act",
        "input_features": _input_features(preprocessor),
        "output_features": _output_features(preprocessor),
        "device": "cpu",
        "chunk_size": spec.chunk,
        "n_action_steps": 1,
        "temporal_ensemble_coeff": ensemble,
        "dim_model": size.width,
        "n_heads": size.heads,
        "dim_feedforward": size.feedforward_width,
        "dropout": size.dropout,
        "n_encoder_layers": size.encoder_layers,
        "n_vae_encoder_layers": size.encoder_layers,
        "pretrained_backbone_weights": None,
    }


def _camera_keys(preprocessor: Preprocessor) -> list[str]:
    """LeRobot's key for each of the dataset's cameras. A camera that came from a LeRobot dataset keeps its key."""
    keys = []
    for camera in preprocessor.cameras.values():
        if camera:  # It is empty where only other datasets of a mixture have a camera.
            name, source_key = camera
            keys.append(source_key if source_key.startswith("observation.image") else f"observation.images.{name}")
    return keys


def _input_features(preprocessor: Preprocessor) -> Json:
    features = {key: {"type": "VISUAL", "shape": [3, *preprocessor.image_size]} for key in _camera_keys(preprocessor)}
    return features | {_STATE_KEY: {"type": "STATE", "shape": [preprocessor.state.width]}}


def _output_features(preprocessor: Preprocessor) -> Json:
    return {"action": {"type": "ACTION", "shape": [preprocessor.action.width]}}


def _write_processors(folder: Path, preprocessor: Preprocessor) -> None:
    """Write the pipelines that LeRobot runs before and after the policy, and their statistics.

    Every method of normalization is an offset and a scale, so each is exported as LeRobot's mean and std.
    """
    inputs = _input_features(preprocessor)
    outputs = _output_features(preprocessor)
    method = {"eps": _EPS, "norm_map": {"VISUAL": "MEAN_STD", "STATE": "MEAN_STD", "ACTION": "MEAN_STD"}}
    rename = _processor_step("rename_observations", rename_map={})
    to_batch = _processor_step("to_batch")
    to_cpu = _processor_step("device", device="cpu", float_dtype=None)
    normalize = _processor_step("normalizer", features=inputs | outputs, **method) | {"state_file": _NORMALIZER_FILE}
    unnormalize = _processor_step("unnormalizer", features=outputs, **method) | {"state_file": _UNNORMALIZER_FILE}
    pipelines = {
        "policy_preprocessor": [rename, to_batch, to_cpu, normalize],
        "policy_postprocessor": [unnormalize, to_cpu],
    }
    for name, steps in pipelines.items():
        _write_json(folder / f"{name}.json", {"name": name, "steps": steps})

    action_statistics = _action_statistics(preprocessor)
    save_tensors(action_statistics | _observation_statistics(preprocessor), folder / _NORMALIZER_FILE)
    save_tensors(action_statistics, folder / _UNNORMALIZER_FILE)


def _processor_step(name: str, **config: Any) -> Json:
    return {"registry_name": f"{name}_processor", "config": config}


def _action_statistics(preprocessor: Preprocessor) -> Tensors:
    """The mean and std with which `normalized * std + mean` is the action as the robot recorded it."""
    action = preprocessor.action
    mean = torch.tensor(action.vector("offset"))
    std = torch.tensor(action.vector("scale"))
    is_constant = torch.from_numpy(action.parked) & (std == 1)
    std[is_constant] = 0  # Otherwise an error in the prediction would move a joint that never moved in the data.
    if preprocessor.gripper:  # A preset rescaled the gripper to run from 0 to 1, which is undone here too.
        index, recorded_for_0, recorded_for_1 = preprocessor.gripper
        span = recorded_for_1 - recorded_for_0
        mean[index] = recorded_for_0 + span * mean[index]
        std[index] = span * std[index]
    return {"action.mean": mean, "action.std": std}


def _observation_statistics(preprocessor: Preprocessor) -> Tensors:
    statistics = {}
    for key in _camera_keys(preprocessor):
        statistics[f"{key}.mean"] = torch.tensor(vision.IMAGENET_MEAN)[:, None, None]
        statistics[f"{key}.std"] = torch.tensor(vision.IMAGENET_STD)[:, None, None]
    scale = torch.tensor(preprocessor.state.vector("scale"))
    statistics[f"{_STATE_KEY}.mean"] = torch.tensor(preprocessor.state.vector("offset"))
    statistics[f"{_STATE_KEY}.std"] = (scale - _EPS).where(scale != 0, 1)
    return statistics


def _write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2))
