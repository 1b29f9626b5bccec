"""Small runs, and what is in their folders."""

import json
import os
import subprocess
import sys

from safetensors.torch import load_file

from testkit.support import ROOT

SMALL = {"size": "tiny", "batch_size": 4, "steps": 6, "log_freq": 1, "eval_freq": 3, "num_workers": 1, "lr": 1e-3}
RESTLESS, COUNTING = "tests.policies:Restless", "tests.policies:Counting"
EXACT = ("step", "loss", "grad_norm", "lr", "val_loss", "val_action_error")


def flags(**options):
    return [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", str(value))]


def weights(run, step):
    return load_file(run / f"checkpoints/{step:08d}/model.safetensors")


def status(run):
    return json.loads((run / "status.json").read_text())


def two_ranks(*arguments, **variables):
    code = "import sys; from roboshard.train.loop.world import launch; sys.exit(launch(2, sys.argv[1:]))"
    arguments = [sys.executable, "-c", code, "train", *map(str, arguments)]
    return subprocess.run(arguments, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True, timeout=240)
