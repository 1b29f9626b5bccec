"""Builds the policy for a run that starts at step 0. A resumed run loads its policy from a checkpoint instead.

The weights are first drawn from the run's seed. Pretrained weights then replace those of the image encoder, and with
`--init`, an earlier run's weights replace every layer that they fit.
"""

import logging
from collections.abc import Iterable
from pathlib import Path

from roboshard.errors import ConfigError
from roboshard.train.loop.config import TrainConfig
from roboshard.train.loop.data import TrainingData
from roboshard.train.loop.learner import seed_everything
from roboshard.train.loop.world import World
from roboshard.train.policies import find_policy
from roboshard.train.policies.base import Policy
from roboshard.train.policies.vision import IMAGENET_WEIGHTS, Backbone
from roboshard.train.runs.checkpoints import Checkpoint

_MAX_LAYERS_IN_WARNING = 20

_log = logging.getLogger("roboshard")


def new_policy(config: TrainConfig, data: TrainingData, world: World) -> Policy:
    """Build the policy that `config` names, on the CPU, in the shape of `data`. Every rank gets the same weights."""
    policy_class = find_policy(config.policy)
    spec = data.policy_spec()
    seed_everything(world.device, config.seed)
    policy = policy_class(spec)

    init = Checkpoint(Path(config.init)) if config.init else None
    _load_pretrained_backbones(policy, config, init)
    if init:
        _load_matching_layers(policy, init, world)
        if world.rank == 0 and init.preprocessor(0).relative and not data.preprocessors[0].relative:
            _log.warning("The actions of --init were relative, and these are not. --relative makes them so.")
    return policy


def _load_pretrained_backbones(policy: Policy, config: TrainConfig, init: Checkpoint | None) -> None:
    default_weights = IMAGENET_WEIGHTS if config.size == "base" else "none"
    weights = config.backbone_weights or default_weights
    if weights == "none":
        return
    if init and init.spec.cameras and init.spec.size == config.size:
        return  # The checkpoint has a backbone of this size, which would overwrite the download.
    for module in policy.modules():
        if isinstance(module, Backbone):
            module.load_pretrained(weights)


def _load_matching_layers(policy: Policy, init: Checkpoint, world: World) -> None:
    """Copy each layer whose weights all have the same names and shapes in `init`. The other layers stay as they are."""
    saved = init.deployed_weights()
    current = policy.state_dict()
    mismatched = {name for name in current if name not in saved or saved[name].shape != current[name].shape}
    if init.spec.text_encoder != policy.spec.text_encoder:  # Its embeddings mean something else, even at one width.
        mismatched |= {name for name in current if "instructions." in name}
    mismatched_layers = {_layer_of(name) for name in mismatched}
    matching = {name: saved[name] for name in current if _layer_of(name) not in mismatched_layers}
    if not matching:
        raise ConfigError(f"--init: no weight in {init.folder} fits this policy. Is it of another kind or size?")
    policy.load_state_dict(current | matching)

    if world.rank != 0:
        return
    _log.info("Starting from %s.", init.folder)
    not_loaded = [name for name in current if name not in matching]
    if not_loaded:
        _log.warning("These layers are new or have another shape, and are made anew: %s.", _list_layers(not_loaded))
    unused = [name for name in saved if name not in current]
    if unused:
        _log.warning("These layers of --init are not in this policy: %s.", _list_layers(unused))


def _layer_of(weight_name: str) -> str:
    """The module that owns a weight, as "head" for "head.bias". A weight of the policy itself is its own layer."""
    return weight_name.rpartition(".")[0] or weight_name


def _list_layers(weight_names: Iterable[str]) -> str:
    layers = list(dict.fromkeys(map(_layer_of, weight_names)))
    text = ", ".join(layers[:_MAX_LAYERS_IN_WARNING])
    if len(layers) > _MAX_LAYERS_IN_WARNING:
        text += f" and {len(layers) - _MAX_LAYERS_IN_WARNING} more"
    return text
