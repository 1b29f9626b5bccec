"""The table of subcommands. Only the one that is chosen is imported."""

import sys
from collections.abc import Sequence
from importlib import metadata
from pkgutil import resolve_name
from typing import NoReturn

from roboshard.cli.shell import Command, report
from roboshard.errors import ConfigError, suggest

COMMANDS = {
    "bench": "roboshard.loaders.bench:BENCH",
    "build": "roboshard.pipeline.command:BUILD",
    "collect": "roboshard.train.commands:COLLECT",
    "console": "roboshard.train.console.command:CONSOLE",
    "copy": "roboshard.maintenance.copy:COPY",
    "demo": "roboshard.train.demo.command:DEMO",
    "diff": "roboshard.maintenance.diff:DIFF",
    "doctor": "roboshard.pipeline.doctor.command:DOCTOR",
    "eval": "roboshard.train.policy_commands:EVAL",
    "export": "roboshard.pipeline.exports.command:EXPORT",
    "export-policy": "roboshard.train.policy_commands:EXPORT_POLICY",
    "gc": "roboshard.maintenance.remove:GC",
    "info": "roboshard.maintenance.info:INFO",
    "lerobot": "roboshard.loaders.integrations.lerobot_folder.command:LEROBOT",
    "openpi": "roboshard.loaders.integrations.openpi:OPENPI",
    "ppo": "roboshard.train.commands:PPO",
    "preview": "roboshard.pipeline.preview:PREVIEW",
    "remove": "roboshard.maintenance.remove:REMOVE",
    "serve": "roboshard.train.policy_commands:SERVE",
    "tag": "roboshard.maintenance.tag:TAG",
    "train": "roboshard.train.commands:TRAIN",
    "urls": "roboshard.maintenance.info:URLS",
    "verify": "roboshard.maintenance.verify:VERIFY",
    "versions": "roboshard.maintenance.info:VERSIONS",
}


def _command(name: str) -> Command:
    if name not in COMMANDS:
        raise ConfigError(f"There is no command {name!r}. {suggest(name, COMMANDS)}")
    command: Command = resolve_name(COMMANDS[name])
    return command


def _usage() -> str:
    lines = [f"  {name:<15}{_command(name).summary}" for name in COMMANDS]
    return "\n".join(("usage: roboshard COMMAND ...", "", *lines, "", "`roboshard COMMAND --help` lists its flags."))


def _dispatch(arguments: Sequence[str]) -> None:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        print(_usage())
    elif name == "--version":
        print(metadata.version("roboshard"))
    else:
        _command(name).execute(f"roboshard {name}", arguments[1:])


def main(arguments: Sequence[str]) -> int:
    """Run `roboshard ARGUMENTS`, and return its exit status."""
    return report(lambda: _dispatch(arguments))


def run() -> NoReturn:
    sys.exit(main(sys.argv[1:]))
