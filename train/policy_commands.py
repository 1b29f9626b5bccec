"""`roboshard eval`, `serve` and `export-policy`: the commands that use a trained policy.

Each imports torch only when it runs, so that `--help` is quick. The work itself is in train/deploy/.
"""

import argparse
import json
import os
import signal
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roboshard import cli
from roboshard.cli.flags import ParserOrGroup
from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.store import load_version
from roboshard.train.runs.folder import find_checkpoint

if TYPE_CHECKING:
    from roboshard.train.runs.checkpoints import Checkpoint

# `eval` scores either in an environment or on recorded data, and the flags that are given tell which. So these flags
# have no default in the parser, and get theirs only after that choice.
_ENVIRONMENT_FLAGS = ("env", "episodes", "max_steps", "ensemble", "action_steps", "seed", "video")
_DATA_FLAGS = ("data", "split", "samples", "plot")
DEFAULT_EPISODES = 100
_DEFAULT_SPLIT = "val"
_DEFAULT_SAMPLES = 2048


def add_policy_arguments(parser: argparse.ArgumentParser, with_device: bool = True) -> None:
    """Add the positional argument RUN, which names a checkpoint, with --dataset and, if asked, --device."""
    parser.add_argument(
        "run",
        metavar="RUN",
        help="A run's folder for its latest checkpoint, or RUN@STEP, RUN@best, or a checkpoint's own folder.",
    )
    parser.add_argument(
        "--dataset", metavar="NAME", help="If the policy trained on several datasets, the one whose robot this is."
    )
    if with_device:
        parser.add_argument("--device", help="Where the policy runs. Default: cuda if there is one, and else cpu.")


def add_rollout_flags(group: ParserOrGroup, default_seed: str) -> None:
    """Add the flags for running a policy in an environment, which `eval` and `collect` share.

    Args:
        group: The parser or argument group to add them to.
        default_seed: What the help gives as the default of --seed.
    """
    group.add_argument(
        "--env", metavar="[MODULE:]ID", help="The Gymnasium environment. Default: a PPO run's own, or the demo's."
    )
    group.add_argument("--episodes", metavar="N", help=f"The episodes to play. Default: {DEFAULT_EPISODES}.")
    group.add_argument("--seed", metavar="N", help=f"The seed of the first episode. Default: {default_seed}.")
    group.add_argument(
        "--max-steps", metavar="N", help="End an episode after so many steps. Default: the environment's own limit."
    )
    group.add_argument(
        "--ensemble",
        metavar="DECAY",
        help="Predict at every step, and average the predictions for it with this decay. ACT does so with 0.01.",
    )
    group.add_argument(
        "--action-steps",
        metavar="N",
        help="Instead, play N actions of each predicted chunk. Policies other than ACT play a quarter of it.",
    )


def policy_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `load_policy`, from the flags of the same names."""
    return {key: getattr(arguments, key) for key in ("dataset", "device", "ensemble", "action_steps")}


def parse_max_steps(arguments: argparse.Namespace) -> int | None:
    """The value of --max-steps, or None if it was not given."""
    return None if arguments.max_steps is None else settings.integer(1)("--max-steps", arguments.max_steps)


def _declare_eval(parser: argparse.ArgumentParser) -> None:
    add_policy_arguments(parser)
    parser.add_argument("--json", action="store_true", help="Print the score as JSON.")

    data = parser.add_argument_group("on recorded data")
    data.add_argument("--data", metavar="REF", help="The version to compare with. Default: the one that it trained on.")
    cli.add_choice_flag(data, "--split", ("val", "train", "all"), f"The episodes to use. Default: {_DEFAULT_SPLIT}.")
    data.add_argument("--samples", metavar="N", help=f"Use at most so many steps. Default: {_DEFAULT_SAMPLES}.")
    data.add_argument("--plot", metavar="FILE.png", type=Path, help="Where the plots go. Default: eval-STEP.png.")

    environment = parser.add_argument_group("in an environment")
    add_rollout_flags(environment, default_seed="1000000")  # `evaluation.UNSEEN`, whose module imports torch
    environment.add_argument("--video", metavar="FILE.mp4", type=Path, help="Film the first ten episodes.")


def _given_flags(arguments: argparse.Namespace, keys: Iterable[str]) -> list[str]:
    return [settings.flag(key) for key in keys if getattr(arguments, key) is not None]


def _eval(arguments: argparse.Namespace) -> None:
    from roboshard.train.runs.checkpoints import Checkpoint

    checkpoint = Checkpoint(find_checkpoint(arguments.run))
    environment_flags = _given_flags(arguments, _ENVIRONMENT_FLAGS)
    data_flags = _given_flags(arguments, _DATA_FLAGS)
    if environment_flags and data_flags:
        raise ConfigError(
            f"{environment_flags[0]} is for an environment, and {data_flags[0]} for recorded data. Choose one."
        )

    if data_flags:
        score = _score_on_data(checkpoint, arguments)
    elif environment_flags or _has_an_environment(checkpoint, arguments.dataset):
        score = _score_in_environment(checkpoint, arguments)
    else:
        score = _score_on_data(checkpoint, arguments)
    cli.show(json.dumps(asdict(score)) if arguments.json else score)


def _has_an_environment(checkpoint: "Checkpoint", dataset: str | None) -> bool:
    """Whether the policy was trained in an environment, or on recordings of the demo's."""
    from roboshard.train.tabletop import ACTION_NAMES

    return bool(checkpoint.record.env) or checkpoint.preprocessor(dataset).action.names == list(ACTION_NAMES)


def _score_in_environment(checkpoint: "Checkpoint", arguments: argparse.Namespace) -> Any:
    from roboshard.train.deploy.evaluation import UNSEEN, evaluate
    from roboshard.train.deploy.inference import load_policy
    from roboshard.train.rl.agent import load_agent
    from roboshard.train.tabletop import ENV_ID

    episodes = settings.integer(1)("--episodes", arguments.episodes or DEFAULT_EPISODES)
    seed = settings.integer(0)("--seed", arguments.seed or UNSEEN)
    folder = checkpoint.folder
    # Only a robot's policy has a spec. Without one it is a small network that PPO trained from scratch.
    policy = load_policy(folder, **policy_options(arguments)) if checkpoint.record.spec else load_agent(folder)
    env_id = arguments.env or checkpoint.record.env or ENV_ID
    return evaluate(policy, env_id, episodes, seed, arguments.video, parse_max_steps(arguments))


def _dataset_index(checkpoint: "Checkpoint", dataset: str | None, version_id: str) -> int:
    """Which of the run's datasets gives the cameras and statistics: --dataset, or else the one that is scored on."""
    if dataset is None:
        for index, ref in enumerate(checkpoint.record.refs):
            if ref.endswith(version_id):
                return checkpoint.dataset_index(index)
    return checkpoint.dataset_index(dataset)


def _score_on_data(checkpoint: "Checkpoint", arguments: argparse.Namespace) -> Any:
    from roboshard.train.deploy import offline, plots
    from roboshard.train.deploy.inference import load_policy

    record = checkpoint.record
    samples = settings.integer(1)("--samples", arguments.samples or _DEFAULT_SAMPLES)
    split = arguments.split or _DEFAULT_SPLIT
    plot_path = arguments.plot or Path(f"eval-{record.step}.png")
    if plot_path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot must end in .png, .svg or .pdf, and is {plot_path}.")

    version = load_version(arguments.data or record.refs[checkpoint.dataset_index(arguments.dataset)])
    index = _dataset_index(checkpoint, arguments.dataset, version.id)
    policy = load_policy(checkpoint.folder, dataset=index, device=arguments.device)
    stride = record.strides[index] if record.strides else 1
    action_kind = record.action_kinds[index] if record.action_kinds else None
    replay = offline.Replay(policy, version, stride, action_kind)

    score = offline.score(replay, version, split, samples)
    plots.draw(score, offline.traces(replay, version, split), plot_path)
    cli.show(f"The plots are in {plot_path}.", sys.stderr)
    return score


EVAL = cli.Command(
    usage="RUN [FLAG...]",
    description="""
        Score a trained policy, either by how far its actions are from recorded ones, or by how it does in a Gymnasium
        environment. The flags that you give choose which. Without any, a policy from PPO or from the demo plays in its
        environment, and any other is compared with its own held-out episodes.
    """,
    examples=[
        cli.Example("Compare the best checkpoint with a version's actions.", "runs/first@best --data stores/arm"),
        cli.Example("Film the demo's policy.", "roboshard-demo/runs/act-1 --episodes 20 --video play.mp4"),
    ],
    declare=_declare_eval,
    run=_eval,
)


def _declare_serve(parser: argparse.ArgumentParser) -> None:
    add_policy_arguments(parser)
    network = parser.add_argument_group("where it listens")
    network.add_argument("--port", metavar="N", default=8000, help="The port. 0 takes any free one.")
    network.add_argument("--host", metavar="ADDRESS", default="127.0.0.1", help="Any but loopback needs an API key.")
    network.add_argument("--api-key", metavar="KEY", help="What clients must send. Default: $ROBOSHARD_API_KEY.")


def _serve(arguments: argparse.Namespace) -> None:
    from roboshard.train.deploy.inference import load_policy
    from roboshard.train.deploy.server import PolicyServer
    from roboshard.train.runs.checkpoints import Checkpoint

    port = settings.integer(0, 65_535)("--port", arguments.port)
    host = settings.text("--host", arguments.host)
    checkpoint = Checkpoint(find_checkpoint(arguments.run))
    policy = load_policy(checkpoint.folder, dataset=arguments.dataset, device=arguments.device)
    api_key = arguments.api_key or os.environ.get("ROBOSHARD_API_KEY")
    with PolicyServer(policy, checkpoint.record.refs, api_key).listen(host, port) as server:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM closes the server as Ctrl-C does
        url_host = f"[{host}]" if ":" in host else host  # a URL has an IPv6 address in brackets
        cli.show(f"ws://{url_host}:{server.socket.getsockname()[1]}")
        server.serve_forever()


SERVE = cli.Command(
    usage="RUN [FLAG...]",
    description="""
        Serve a trained policy over a websocket, and print its address. It speaks openpi's protocol, so the robot needs
        only the package openpi-client. Nothing is encrypted.
    """,
    examples=[cli.Example("Serve a run's best checkpoint on this machine.", "runs/first@best")],
    declare=_declare_serve,
    run=_serve,
)


def _declare_export(parser: argparse.ArgumentParser) -> None:
    add_policy_arguments(parser, with_device=False)
    parser.add_argument("folder", metavar="DIR", type=Path, help="A new or empty folder for the checkpoint.")
    cli.add_choice_flag(parser, "--format", ("lerobot",), "The checkpoint's format.", default="lerobot")
    parser.add_argument(
        "--instruction", metavar="TEXT", help="The instruction to fold into the weights, as LeRobot's ACT reads none."
    )


def _export(arguments: argparse.Namespace) -> None:
    from roboshard.train.deploy.export import export_lerobot

    export_lerobot(arguments.run, arguments.folder, arguments.dataset, arguments.instruction)
    cli.show(arguments.folder.absolute())


EXPORT_POLICY = cli.Command(
    usage="RUN DIR [FLAG...]",
    description="Write a trained ACT as a checkpoint that LeRobot's `ACTPolicy.from_pretrained` loads.",
    examples=[cli.Example("Export a policy for one task.", "runs/first exported --instruction 'lift the cup'")],
    declare=_declare_export,
    run=_export,
)
