"""`roboshard demo`: the whole path from a recording to a scored policy, on a small simulated task.

It records a scripted expert as a LeRobot dataset, builds a store from that, streams it, trains a tiny ACT, and scores
the policy in the simulator. It prints a line after each stage.
"""

import argparse
import time
from pathlib import Path

from roboshard.cli import Command, Example
from roboshard.cli.progress import format_bytes
from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.train.commands import print_outcome

_MARKER_FILE = ".roboshard-demo"  # shows that the demo made a folder, and so may overwrite the recording in it
_STREAM_SECONDS = 2.0
_MAX_SCORED_EPISODES = 50


def _declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", default="roboshard-demo", metavar="DIR", help="The folder for all that it makes.")
    parser.add_argument("--episodes", default=600, metavar="N", help="The episodes to record.")
    parser.add_argument("--steps", default=1400, metavar="N", help="The optimizer steps to train for.")


def _stream(ref: str) -> None:
    """Read whole epochs for a few seconds, and print the rate."""
    from roboshard.loaders import ShardLoader

    with ShardLoader(ref, batch_size=64) as loader:
        first_batch = next(iter(loader))
        picture_bytes = first_batch["image"][0].nbytes  # of one sample
        del first_batch  # a batch that is held keeps one of the loader's buffers
        samples = 0
        start = time.perf_counter()
        while time.perf_counter() - start < _STREAM_SECONDS:
            samples += sum(len(batch["image"]) for batch in loader)
        rate = samples / (time.perf_counter() - start)
    print(f"streamed  {rate:,.0f} samples/s, {format_bytes(rate * picture_bytes)}/s of pictures, shuffled and checked")


def _unused_run_folder(runs: Path) -> Path:
    number = 1
    while (runs / f"act-{number}").exists():
        number += 1
    return runs / f"act-{number}"


def _run(arguments: argparse.Namespace) -> None:
    from roboshard.pipeline import build
    from roboshard.train import fit, load_policy
    from roboshard.train.demo.record import record
    from roboshard.train.deploy.evaluation import evaluate

    episodes = settings.integer(1, 100_000)("--episodes", arguments.episodes)
    training_steps = settings.integer(1)("--steps", arguments.steps)
    folder = Path(arguments.output).absolute()
    source = folder / "lerobot"
    if source.exists() and not (folder / _MARKER_FILE).exists():
        raise ConfigError(f"{source} exists, and the demo did not make it. Choose another --output.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER_FILE).touch()

    samples = record(source, episodes)
    print(f"recorded  {episodes:,} episodes, {samples:,} steps, as LeRobot v3.0 in {source}", flush=True)

    start = time.perf_counter()
    ref = build(source, folder / "tabletop", image_size="native").ref
    print(f"sharded   {samples / (time.perf_counter() - start):,.0f} samples/s, start-up included", flush=True)

    _stream(ref)
    print(f"version   {ref}", flush=True)

    run = _unused_run_folder(folder / "runs")
    start = time.perf_counter()
    trained = fit(ref, run, policy="act", size="tiny", steps=training_steps, log_freq=200, eval_samples=256)
    if not trained.finished:
        print_outcome(trained)  # which says how to resume, and exits
    seconds = time.perf_counter() - start
    print(f"trained   a tiny ACT for {training_steps:,} steps in {seconds:.0f} s, into {run}", flush=True)

    score = evaluate(load_policy(run), episodes=min(_MAX_SCORED_EPISODES, episodes))
    print(f"scored    {score}, from unseen starts")


DEMO = Command(
    usage="[FLAG...]",
    description="""
        Record a small simulated dataset, build a store from it, stream that, train a tiny policy and score it. It needs
        no data, no GPU and no download.
    """,
    examples=[
        Example("Run the whole demo.", ""),
        Example("Only check that everything works. The policy will be poor.", "--episodes 20 --steps 50"),
    ],
    declare=_declare,
    run=_run,
)
