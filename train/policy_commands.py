"""`roboshard eval`, `serve` and `export-policy`. Each imports torch only when it runs."""

import argparse
import json
import os
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roboshard import cli
from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.store import load_version
from roboshard.train.runs.folder import find_checkpoint

if TYPE_CHECKING:
    from roboshard.train.runs.checkpoints import Checkpoint

_FOR_AN_ENVIRONMENT = ("env", "episodes", "max_steps", "ensemble", "action_steps", "seed", "video")
_FOR_DATA = ("data", "split", "samples", "plot")


def _declare_policy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, RUN@STEP, RUN@best, or a checkpoint's folder")
    parser.add_argument("--dataset", metavar="NAME", help="after a mixture, the dataset whose robot this is")


def declare_playing(parser: argparse.ArgumentParser) -> None:
    _declare_policy(parser)
    parser.add_argument("--env", metavar="[MODULE:]ID", help="default: a PPO run's own environment, or the demo's")
    parser.add_argument("--episodes", metavar="N", help="default: 100")
    parser.add_argument("--max-steps", metavar="N", help="end an episode here; default: the environment's own limit")
    parser.add_argument("--ensemble", metavar="DECAY", help="average every step's predictions; ACT's default is 0.01")
    parser.add_argument("--action-steps", metavar="N", help="or play N actions of each chunk")
    parser.add_argument("--device", help="default: cuda if there is one")


def policy_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {key: getattr(arguments, key) for key in ("dataset", "device", "ensemble", "action_steps")}


def max_steps(arguments: argparse.Namespace) -> int | None:
    return None if arguments.max_steps is None else settings.integer(1)("--max-steps", arguments.max_steps)


def _declare_eval(parser: argparse.ArgumentParser) -> None:
    declare_playing(parser)
    parser.add_argument("--seed", metavar="N", help="of the first episode; default: 1000000")
    parser.add_argument("--video", metavar="FILE.mp4", type=Path, help="film the first ten episodes")
    parser.add_argument("--data", metavar="REF", help="compare with this version's actions, in place of playing")
    parser.add_argument("--split", choices=("val", "train", "all"), help="of the data; default: val")
    parser.add_argument("--samples", metavar="N", help="steps of the data, at most; default: 2048")
    parser.add_argument("--plot", metavar="FILE.png", type=Path, help="for the data; default: eval-STEP.png")
    parser.add_argument("--json", action="store_true", help="print the score as JSON")


def _eval(arguments: argparse.Namespace) -> None:
    from roboshard.train.runs.checkpoints import Checkpoint

    checkpoint = Checkpoint(find_checkpoint(arguments.run))
    playing, comparing = (
        [settings.flag(key) for key in keys if getattr(arguments, key) is not None]
        for keys in (_FOR_AN_ENVIRONMENT, _FOR_DATA)
    )
    if playing and comparing:
        raise ConfigError(f"{playing[0]} is for an environment, and {comparing[0]} for recorded data. Choose one.")
    if comparing or not (playing or _has_an_environment(checkpoint, arguments.dataset)):
        score: Any = _compare(checkpoint, arguments)
    else:
        score = _play(checkpoint, arguments)
    cli.show(json.dumps(asdict(score)) if arguments.json else score)


def _has_an_environment(checkpoint: "Checkpoint", dataset: str | None) -> bool:
    """Whether it was trained in one, or on the demo's recordings."""
    from roboshard.train.tabletop import ACTION_NAMES

    return bool(checkpoint.record.env) or checkpoint.preprocessor(dataset).action.names == list(ACTION_NAMES)


def _play(checkpoint: "Checkpoint", arguments: argparse.Namespace) -> object:
    from roboshard.train.deploy.evaluation import UNSEEN, evaluate
    from roboshard.train.deploy.inference import load_policy
    from roboshard.train.rl.agent import load_agent
    from roboshard.train.tabletop import ENV_ID

    episodes = settings.integer(1)("--episodes", arguments.episodes or 100)
    seed = settings.integer(0)("--seed", arguments.seed or UNSEEN)
    folder, record = checkpoint.folder, checkpoint.record
    policy = load_policy(folder, **policy_options(arguments)) if record.spec else load_agent(folder)
    return evaluate(
        policy, arguments.env or record.env or ENV_ID, episodes, seed, arguments.video, max_steps(arguments)
    )


def _compare(checkpoint: "Checkpoint", arguments: argparse.Namespace) -> object:
    from roboshard.train.deploy import offline, plots
    from roboshard.train.deploy.inference import load_policy

    samples = settings.integer(1)("--samples", arguments.samples or 2048)
    path = arguments.plot or Path(f"eval-{checkpoint.record.step}.png")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot must end in .png, .svg or .pdf, and is {path}.")
    record = checkpoint.record
    version = load_version(arguments.data or record.refs[checkpoint.place(arguments.dataset)])
    own = [place for place, ref in enumerate(record.refs) if ref.endswith(version.id)]
    place = checkpoint.place(own[0] if own and arguments.dataset is None else arguments.dataset)
    controller = load_policy(checkpoint.folder, dataset=place, device=arguments.device)
    stride = record.strides[place] if record.strides else 1
    replay = offline.Replay(controller, version, stride, record.action_kinds[place] if record.action_kinds else None)
    split = arguments.split or "val"
    score = offline.score(replay, version, split, samples)
    plots.draw(score, offline.traces(replay, version, split), path)
    cli.show(f"The plots are in {path}.", sys.stderr)
    return score


def _declare_serve(parser: argparse.ArgumentParser) -> None:
    _declare_policy(parser)
    parser.add_argument("--port", metavar="N", default=8000, help="default: 8000; 0 takes a free one")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs --api-key")
    parser.add_argument("--api-key", metavar="KEY", help="that clients must send; default: ROBOSHARD_API_KEY")
    parser.add_argument("--device", help="default: cuda if there is one")


def _serve(arguments: argparse.Namespace) -> None:
    from roboshard.train.deploy.inference import load_policy
    from roboshard.train.deploy.server import PolicyServer
    from roboshard.train.runs.checkpoints import Checkpoint

    port, host = settings.integer(0, 65_535)("--port", arguments.port), settings.text("--host", arguments.host)
    checkpoint = Checkpoint(find_checkpoint(arguments.run))
    controller = load_policy(checkpoint.folder, dataset=arguments.dataset, device=arguments.device)
    api_key = arguments.api_key or os.environ.get("ROBOSHARD_API_KEY")
    with PolicyServer(controller, checkpoint.record.refs, api_key).listen(host, port) as server:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        cli.show(f"ws://{f'[{host}]' if ':' in host else host}:{server.socket.getsockname()[1]}")
        server.serve_forever()


def _declare_export(parser: argparse.ArgumentParser) -> None:
    _declare_policy(parser)
    parser.add_argument("folder", metavar="DIR", type=Path, help="a new or empty folder")
    parser.add_argument("--format", choices=("lerobot",), default="lerobot")
    parser.add_argument("--instruction", metavar="TEXT", help="the one to build in, since LeRobot's ACT reads none")


def _export(arguments: argparse.Namespace) -> None:
    from roboshard.train.deploy.export import export_lerobot

    export_lerobot(arguments.run, arguments.folder, arguments.dataset, arguments.instruction)
    cli.show(arguments.folder.absolute())


EVAL = cli.Command("Score a trained policy, on recorded data or in a Gymnasium environment.", _declare_eval, _eval)
SERVE = cli.Command("Serve a trained policy to openpi's client, and print its address.", _declare_serve, _serve)
EXPORT_POLICY = cli.Command("Write a trained ACT as a checkpoint that LeRobot loads.", _declare_export, _export)
