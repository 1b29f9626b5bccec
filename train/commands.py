"""`roboshard train`, `ppo` and `collect`. Each imports torch only when it runs."""

import argparse
import signal
import sys
from typing import TYPE_CHECKING

from roboshard import cli
from roboshard.config import settings
from roboshard.train.loop import loader_options
from roboshard.train.loop.config import TrainConfig
from roboshard.train.loop.plan import make_plan
from roboshard.train.policy_commands import declare_playing, max_steps, policy_options
from roboshard.train.rl.config import PPOConfig, RunConfig
from roboshard.train.runs.folder import find_checkpoint
from roboshard.yaml_file import read_flags

if TYPE_CHECKING:
    from roboshard.train.runs.session import Trained


def declare_run(parser: argparse.ArgumentParser, subject: str) -> None:
    """`subject` is the key that a --config file has for the positional argument."""
    parser.add_argument("--output", metavar="DIR", help="the run's folder")
    parser.add_argument("--resume", metavar="RUN[@STEP]", help="go on from a checkpoint, by default the latest")
    words = f"any of these flags as keys, and {subject}; flags override it"
    parser.add_argument("--config", metavar="FILE.yaml", help=words)


def declare_training(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("refs", metavar="REF", nargs="*", help="STORE, STORE@tag or STORE@id-prefix")
    declare_run(parser, "refs")
    cli.add_flags(parser, TrainConfig)
    loader_options.add_flags(parser)


def conclude(trained: "Trained") -> None:
    if not trained.finished:
        cli.show(f"Stopped at step {trained.step}. `--resume {trained.run}` goes on.", file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)  # a scheduler must not take it for finished
    cli.show(f"{trained.run}@{trained.step}")


def _train(arguments: argparse.Namespace) -> None:
    plan = make_plan(vars(arguments) | {"refs": arguments.refs or None})
    from roboshard.loaders.sampling.ranks import find_rank
    from roboshard.train.loop import world
    from roboshard.train.loop.trainer import run_plan

    if not world.is_launched() and (count := len(world.gpu_numbers(plan.config.gpus))) > 1:
        flags = [f"{settings.flag(k)}={v}" for k, v in vars(arguments).items() if isinstance(v, str)]
        switches = [settings.flag(key) for key, value in vars(arguments).items() if value is True]
        sys.exit(world.launch(count, ["train", *arguments.refs, *switches, *flags]))
    trained = run_plan(plan)
    if find_rank(None, None)[0] == 0:
        conclude(trained)


TRAIN = cli.Command("Train a policy on one or more versions, and print RUN@STEP.", declare_training, _train)


def _declare_ppo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV_ID", nargs="?", help="[MODULE:]ID; with --init, by default the demo's")
    declare_run(parser, "env")
    cli.add_flags(parser, RunConfig)
    cli.add_flags(parser, PPOConfig)
    parser.epilog = "CartPole-v1, Pendulum-v1 and --init have tuned defaults of their own, which config.json shows."


def _ppo(arguments: argparse.Namespace) -> None:
    given = {key: value for key, value in vars(arguments).items() if value is not None}
    stored = (
        read_flags(given.pop("config"), [key for key in vars(arguments) if key != "config"]) if arguments.config else {}
    )
    from roboshard.train.rl.run import run_ppo

    conclude(run_ppo(stored | given))


def _declare_collect(parser: argparse.ArgumentParser) -> None:
    declare_playing(parser)
    parser.add_argument("store", metavar="STORE", help="or STORE@tag, the version to add to")
    parser.add_argument("--seed", metavar="N", help="of the first episode; default: 2000000 plus its number")
    parser.add_argument("--only-successes", action="store_true", help="leave out the episodes that failed")
    parser.add_argument("--tag", metavar="NAME", default="latest", help="for the new version; default: latest")


def _collect(arguments: argparse.Namespace) -> None:
    from roboshard.train.deploy.inference import load_policy
    from roboshard.train.rl.collection import Collection, collect
    from roboshard.train.runs.checkpoints import Checkpoint

    episodes = settings.integer(1, 1_000_000)("--episodes", arguments.episodes or 100)
    seed = None if arguments.seed is None else settings.integer(0)("--seed", arguments.seed)
    plan = Collection(episodes, arguments.env, seed, arguments.only_successes, arguments.tag, max_steps(arguments))
    checkpoint = Checkpoint(find_checkpoint(arguments.run))
    cli.show(collect(load_policy(checkpoint.folder, **policy_options(arguments)), checkpoint, arguments.store, plan))


PPO = cli.Command("Train or fine-tune a policy by trial, and print RUN@STEP.", _declare_ppo, _ppo)
COLLECT = cli.Command(
    "Add a policy's rollouts to a store as a new version, and print STORE@ID.", _declare_collect, _collect
)
