"""What fewer bytes and fewer requests cost: the pictures' quality, and a trained policy's result."""

import time
from functools import cache
from unittest import mock

import numpy as np

from benchmarks.datasets import DROID, WORK, built
from benchmarks.measure import Result, epochs, in_turns, rate
from roboshard import pipeline
from roboshard.loaders import ShardLoader
from roboshard.train import fit, load_policy
from roboshard.train.demo.record import record
from roboshard.train.deploy.evaluation import evaluate
from testkit.support import metrics

EPISODES, STEPS, BATCH, SEEDS = 600, 900, 32, (0, 1, 2)  # too few steps to reach 100% every time
CODECS = {
    "raw": {},
    "JPEG 98, 4:4:4": {"codec": "jpeg", "jpeg_quality": 98, "jpeg_chroma": "444"},
    "JPEG 95": {"codec": "jpeg"},
    "JPEG 90": {"codec": "jpeg", "jpeg_quality": 90},
}
ORDERS = {
    "global": {"order": "global"},
    "interleaved": {"order": "interleaved"},
    "runs of 16": {"order": "global", "run_length": 16},
}


def _psnr(ref, raw):
    errors = []
    with ShardLoader(ref, 64, shuffle=False) as lossy, ShardLoader(raw, 64, shuffle=False) as exact:
        for ours, theirs in zip(lossy, exact, strict=True):
            errors += (ours["image"].float() - theirs["image"]).square().flatten(1).mean(1).tolist()
    return 10 * np.log10(255**2 / np.mean(errors))


def codecs():
    """On real frames of 224x224."""
    raw = built(DROID)
    for name, options in CODECS.items():
        data = built(DROID, **options)
        with ShardLoader(data.ref, 64) as loader:
            epochs(loader)
            (speed,) = in_turns(5, lambda loader=loader: rate(lambda: epochs(loader, 2)))
        quality = f"PSNR {_psnr(data.ref, raw.ref):.1f} dB" if options else "exact"
        yield Result(name, f"{data.sample_bytes / 1e3:.0f} kB a sample, {quality}", "", speed, unit=" samples/s")


@cache
def _demonstrations(codec):
    video = WORK / "fidelity-video"
    if not video.exists():
        record(video, EPISODES)
    return pipeline.build(video, WORK / f"fidelity-{codec}", image_size="native", progress=False, **CODECS[codec])


def _training_loader(order):
    """The trainer has no flag for plain runs, which are measured only to show why."""

    def make(refs, **options):
        is_training = options.get("split") != "val"
        return ShardLoader(refs, **(options | ORDERS[order] if is_training else options))

    return mock.patch("roboshard.train.loop.data.ShardLoader", make)


def _trained(codec, order):
    successes, errors = [], []
    for seed in SEEDS:
        options = {"size": "tiny", "text_encoder": "words", "steps": STEPS, "batch_size": BATCH, "seed": seed}
        with _training_loader(order):
            run = fit(_demonstrations(codec), WORK / f"fidelity-run-{time.time_ns()}", **options).run
        successes.append(100 * evaluate(load_policy(run), episodes=100).success_rate)
        errors.append(metrics(run)[-1]["val_action_error"])
    success_words = "success " + ", ".join(f"{success:.0f}%" for success in successes)
    error_words = "validation error " + ", ".join(f"{error:.3f}" for error in errors)
    return Result(f"tiny ACT, {codec}, {order}", success_words, error_words, np.mean(successes), unit="%")


def policies():
    """On the demo task, whose pictures are 64x64. The policy is scored on the simulator's exact pictures."""
    for order in ORDERS:
        yield _trained("raw", order)
    for codec in list(CODECS)[1:]:
        yield _trained(codec, "global")
