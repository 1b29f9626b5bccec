"""`roboshard train`, `ppo` and `collect`: the commands that train a policy, or record more data with one.

Each imports torch only when it runs, so that `--help` and a mistake in a flag are answered quickly.
"""

import argparse
import signal
import sys
from typing import TYPE_CHECKING

from roboshard import cli
from roboshard.cli.help import format_value
from roboshard.config import settings
from roboshard.store import LATEST
from roboshard.train.loop import loader_options
from roboshard.train.loop.config import TrainConfig
from roboshard.train.loop.plan import make_plan
from roboshard.train.policy_commands import (
    DEFAULT_EPISODES,
    add_policy_arguments,
    add_rollout_flags,
    parse_max_steps,
    policy_options,
)
from roboshard.train.rl.config import PPOConfig, RunConfig, tuned
from roboshard.train.runs.folder import find_checkpoint
from roboshard.yaml_file import read_flags

if TYPE_CHECKING:
    from roboshard.train.runs.session import Trained

_TRAIN_GROUPS = {
    "the policy": ("policy", "size", "init", "backbone_weights", "text_encoder", "observe", "predict_latents"),
    "the optimizer": (
        "steps",
        "batch_size",
        "grad_accumulation",
        "lr",
        "lr_schedule",
        "warmup_steps",
        "weight_decay",
        "grad_clip",
        "ema",
        "seed",
    ),
    "validation and logging": ("eval_freq", "eval_samples", "log_freq", "job_name", "wandb"),
    "checkpoints": ("save_checkpoint", "save_freq", "keep_last"),
    "the machine": ("gpus", "compile", "num_workers", "order", "read_ahead", "cache_dir", "cache_limit"),
    "the data": ("weights", "cameras", "chunk", "normalize", "relative", "action_kind", "augment"),
    "weighting by reward": ("advantage_temperature", "gamma"),
}

_PPO_RUN_GROUPS = {
    "the run": ("steps", "num_envs", "save_freq", "job_name", "device"),
    "the model": ("init", "dataset", "model", "noise"),
}
_PPO_ALGORITHM_GROUPS = {
    "rollouts": ("rollout_steps", "gamma", "lam", "normalize_advantages", "reward_scale", "final_noise", "seed"),
    "updates": ("epochs", "minibatch", "lr", "lr_schedule", "grad_clip", "target_kl"),
    "the loss": ("clip", "value_coef", "entropy_coef"),
    "logging": ("window",),
}


def _add_run_flags(parser: argparse.ArgumentParser, positional_key: str) -> None:
    """`positional_key` is the key that stands for the command's positional argument in a --config file."""
    parser.add_argument("--output", metavar="DIR", help="The run's folder, for its checkpoints, metrics and log.")
    parser.add_argument(
        "--resume",
        metavar="RUN[@STEP]",
        help="Go on from a run's latest checkpoint, or from that of STEP, with the run's own settings.",
    )
    parser.add_argument(
        "--config",
        metavar="FILE.yaml",
        help=f"A file with any of these flags as keys, and `{positional_key}`. Flags override it.",
    )


def print_outcome(trained: "Trained") -> None:
    """Print RUN@STEP for a run that finished. For one that was stopped, say how to resume it and exit."""
    if not trained.finished:
        cli.show(f"Stopped at step {trained.step}. `--resume {trained.run}` goes on.", file=sys.stderr)
        sys.exit(128 + signal.SIGTERM)  # as if SIGTERM had killed it, so that a scheduler does not count it as done
    cli.show(f"{trained.run}@{trained.step}")


def _declare_train(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "refs", metavar="REF", nargs="*", help="The versions to train on, each as STORE, STORE@tag or STORE@id."
    )
    _add_run_flags(parser, "refs")
    cli.add_flag_groups(parser, TrainConfig, _TRAIN_GROUPS)
    loader_options.add_flags(parser)


def _train_command_line(arguments: argparse.Namespace) -> list[str]:
    """The arguments of `roboshard` that would be parsed into these again."""
    switches = [settings.flag(key) for key, value in vars(arguments).items() if value is True]
    flags = [f"{settings.flag(key)}={value}" for key, value in vars(arguments).items() if isinstance(value, str)]
    return ["train", *arguments.refs, *switches, *flags]


def _train(arguments: argparse.Namespace) -> None:
    plan = make_plan(vars(arguments) | {"refs": arguments.refs or None})

    from roboshard.loaders.sampling.ranks import find_rank
    from roboshard.train.loop import world
    from roboshard.train.loop.trainer import run_plan

    if not world.is_launched():  # by torchrun, by Slurm, or by the lines below
        gpu_count = len(world.gpu_numbers(plan.config.gpus))
        if gpu_count > 1:  # this process only starts the same command once for each GPU, and waits
            sys.exit(world.launch(gpu_count, _train_command_line(arguments)))
    trained = run_plan(plan)
    rank, _ = find_rank(None, None)
    if rank == 0:
        print_outcome(trained)


TRAIN = cli.Command(
    usage="REF... --output DIR [FLAG...]",
    description="""
        Train a policy to imitate the episodes of one or more versions, and print RUN@STEP. Ctrl-C saves a checkpoint
        and stops, and `--resume RUN` goes on from there.
    """,
    examples=[
        cli.Example("Train a tiny ACT, which a CPU can do.", "stores/arm --output runs/first --size tiny --steps 2000"),
        cli.Example(
            "Train a flow policy on all GPUs, with three samples of one dataset for each of another.",
            "stores/arm s3://lab/bridge --weights 3,1 --policy flow --gpus all --output runs/mixed",
        ),
    ],
    declare=_declare_train,
    run=_train,
)


def _tuned_flags(env: str, fine_tuning: bool) -> str:
    """The defaults that were tuned for a case, written as flags."""
    return " ".join(f"{settings.flag(key)}={format_value(value)}" for key, value in tuned(env, fine_tuning).items())


def _declare_ppo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "env",
        metavar="ENV_ID",
        nargs="?",
        help="A Gymnasium id, or MODULE:ID for one that a module registers. Default: with --init, the demo's task.",
    )
    _add_run_flags(parser, "env")
    cli.add_flag_groups(parser, RunConfig, _PPO_RUN_GROUPS)
    cli.add_flag_groups(parser, PPOConfig, _PPO_ALGORITHM_GROUPS)
    parser.epilog = f"""
        Three cases have tuned defaults, which replace those above.

        CartPole-v1: {_tuned_flags("CartPole-v1", fine_tuning=False)}

        Pendulum-v1: {_tuned_flags("Pendulum-v1", fine_tuning=False)}

        With --init: {_tuned_flags("", fine_tuning=True)}
    """


def _ppo(arguments: argparse.Namespace) -> None:
    flags = dict(vars(arguments))
    config_path = flags.pop("config")
    in_file = read_flags(config_path, list(flags)) if config_path else {}
    given = {key: value for key, value in flags.items() if value is not None}

    from roboshard.train.rl.run import run_ppo

    print_outcome(run_ppo(in_file | given))


PPO = cli.Command(
    usage="[ENV_ID] --output DIR [FLAG...]",
    description="""
        Train a policy by reinforcement learning (PPO) in a Gymnasium environment, and print RUN@STEP. With --init it
        fine-tunes a policy from `roboshard train`.
    """,
    examples=[
        cli.Example("Learn to balance a pole.", "CartPole-v1 --output runs/pole"),
        cli.Example("Improve the demo's policy.", "--init roboshard-demo/runs/act-1 --output runs/improved"),
    ],
    declare=_declare_ppo,
    run=_ppo,
)


def _declare_collect(parser: argparse.ArgumentParser) -> None:
    add_policy_arguments(parser)
    parser.add_argument("store", metavar="STORE", help="The store to add to, or STORE@tag for another of its versions.")
    parser.add_argument("--only-successes", action="store_true", help="Leave out the episodes that failed.")
    parser.add_argument("--tag", metavar="NAME", default=LATEST, help="The tag to point at the new version.")
    add_rollout_flags(parser.add_argument_group("the rollouts"), default_seed="2000000 plus that episode's number")


def _collect(arguments: argparse.Namespace) -> None:
    from roboshard.train.deploy.inference import load_policy
    from roboshard.train.rl.collection import Collection, collect
    from roboshard.train.runs.checkpoints import Checkpoint

    episodes = settings.integer(1, 1_000_000)("--episodes", arguments.episodes or DEFAULT_EPISODES)
    seed = None if arguments.seed is None else settings.integer(0)("--seed", arguments.seed)
    collection = Collection(
        episodes=episodes,
        env=arguments.env,
        seed=seed,
        only_successes=arguments.only_successes,
        tag=arguments.tag,
        max_steps=parse_max_steps(arguments),
    )
    checkpoint = Checkpoint(find_checkpoint(arguments.run))
    policy = load_policy(checkpoint.folder, **policy_options(arguments))
    cli.show(collect(policy, checkpoint, arguments.store, collection))


COLLECT = cli.Command(
    usage="RUN STORE [FLAG...]",
    description="""
        Run a trained policy in an environment, add its episodes and their rewards to a store as a new version, and
        print STORE@ID.
    """,
    examples=[
        cli.Example(
            "Play 200 episodes, and keep those that succeed.",
            "runs/improved roboshard-demo/tabletop --episodes 200 --only-successes",
        )
    ],
    declare=_declare_collect,
    run=_collect,
)
