"""Run by the peers' Python: what LeRobot does with exported policies. lerobot_actions.py FOLDER..."""

import sys

import numpy as np
import torch
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors

for folder in sys.argv[1:]:
    policy = ACTPolicy.from_pretrained(folder, strict=True)
    before, after = make_pre_post_processors(policy.config, pretrained_path=folder)
    given, actions = dict(np.load(f"{folder}.npz")), []
    for step in range(3):
        observation = {key: torch.from_numpy(value[step]) for key, value in given.items()}
        actions.append(after(policy.select_action(before(observation)))[0].numpy())
    np.save(f"{folder}.npy", actions)
