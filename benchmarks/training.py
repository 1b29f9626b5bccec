"""The trainer on real recordings, and beside LeRobot's."""

import re
import statistics
import subprocess
import sys
import time

import numpy as np

from benchmarks.datasets import DATA, DROID, G1, WORK, built
from benchmarks.measure import Result, in_turns
from roboshard import pipeline
from roboshard.store import load_version
from roboshard.train import fit
from testkit import peers
from testkit.support import metrics, read_all

_BATCH, _STEPS, _WARM = 4, 14, 3


def plain_errors(ref):
    """The validation action error of guesses that need no learning, worked out from raw actions."""
    raw = {"normalize": "none", "cameras": []}
    taught, held_out = read_all(ref, split="train", **raw)["raw_action"], read_all(ref, split="val", **raw)
    guesses = {"the mean action": taught.mean(0), "the median action": np.median(taught, 0)}
    manifest = load_version(ref).manifest
    if manifest.state.names == manifest.action.names:
        guesses["the current state"] = held_out["raw_state"][:, None]
    real = ~held_out["action_is_pad"]
    return {name: float(abs(held_out["action_chunk"] - guess)[real].mean()) for name, guess in guesses.items()}


def real_data():
    sets = {
        "g1-v30": (G1, {"image_size": "48x64", "val_episodes": 5}, {"steps": 1000}),
        "Bridge": (DATA.parent / "rlds/bridge_dataset", {"image_size": 64}, {"steps": 600}),
    }
    for name, (source, recipe, options) in sets.items():
        data = pipeline.build(source, WORK / name, progress=False, **recipe)
        plain = plain_errors(data)
        for policy in ("act", "flow"):
            run = fit(data, WORK / f"{name}-{policy}", policy=policy, size="tiny", **options).run
            error = metrics(run)[-1]["val_action_error"]
            for guess, theirs in plain.items():
                what, bound = f"{name}, tiny {policy}: action error", 0.8 if guess == "the mean action" else None
                yield Result(what, f"{error:.4f}", f"{guess}: {theirs:.4f}", error / theirs, at_most=bound)


def steps_a_second(command, environment=None):
    """From when each step's line arrives, so that both trainers are timed by one clock, without their start-up."""
    arrivals, lines = [], []
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), env=environment, **output) as process:
        for line in process.stdout:
            lines.append(line)
            if re.search(r"step[: ]\d+ .*loss", line):
                arrivals.append(time.perf_counter())
    if process.returncode or len(arrivals) != _STEPS:
        raise RuntimeError("".join(lines)[-3000:])
    return 1 / statistics.median(np.diff(arrivals[_WARM:]))


def lerobot_train():
    data, runs = built(DROID, image_size="native"), (WORK / f"timed-{number}" for number in range(99))
    common = {"steps": _STEPS, "batch_size": _BATCH, "log_freq": 1, "save_checkpoint": "false"}
    waits = []

    def ours():
        given = common | {"backbone_weights": "none", "text_encoder": "none", "eval_freq": 0, "output": next(runs)}
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in given.items()]
        speed = steps_a_second([sys.executable, "-m", "roboshard", "train", data.ref, *flags])
        waits.extend(row["data_wait"] for row in metrics(given["output"]))
        return speed

    def theirs(workers):
        policy = {"type": "act", "device": "cpu", "push_to_hub": "false", "pretrained_backbone_weights": "null"}
        policy |= {"chunk_size": 16, "n_action_steps": 16}
        given = common | {"dataset.repo_id": "local/x", "dataset.root": DROID, "trackio.enable": "false"}
        given |= {"output_dir": next(runs), "num_workers": workers} | {f"policy.{k}": v for k, v in policy.items()}
        command = [peers.PYTHON.with_name("lerobot-train"), *(f"--{key}={value}" for key, value in given.items())]
        return steps_a_second(command, peers.environment(WORK / "hub"))

    speed, *others = in_turns(2, ours, lambda: theirs(0), lambda: theirs(4))
    what, best = f"ACT, 3 cameras of 180x320, batches of {_BATCH}", max(others)
    yield Result(what, f"{speed:.3f} steps/s", f"lerobot-train: {best:.3f} steps/s", speed / best, at_least=1)
    yield Result(what, "data_wait", "", 100 * statistics.mean(waits), at_most=1, unit="%")
