"""The entry point of `roboshard`: the table of its commands, and the overview that `roboshard --help` prints.

Only the command that is chosen is imported, so that each starts quickly and needs only its own libraries.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pkgutil import resolve_name
from typing import NoReturn

from roboshard.cli.command import Command
from roboshard.cli.help import help_width, wrap
from roboshard.cli.output import report
from roboshard.errors import ConfigError, suggest


@dataclass(frozen=True)
class _Listing:
    """A command's line in the table."""

    name: str
    summary: str
    path: str  # where its `Command` is defined, as "module:NAME" below the package roboshard


_GROUPS = {
    "Try it": [
        _Listing("demo", "Record, shard and train on a small simulated task", "train.demo.command:DEMO"),
        _Listing("console", "Review episodes and watch runs in a browser", "train.console.command:CONSOLE"),
    ],
    "Build a store": [
        _Listing("doctor", "Report what is damaged or odd in a dataset", "pipeline.doctor.command:DOCTOR"),
        _Listing("build", "Decode datasets into shards, as a version in a store", "pipeline.command:BUILD"),
    ],
    "Look at a store": [
        _Listing("versions", "List a store's versions and tags", "maintenance.versions:VERSIONS"),
        _Listing("info", "Describe a version", "maintenance.info:INFO"),
        _Listing("preview", "Draw an episode as a picture or a video", "pipeline.preview:PREVIEW"),
        _Listing("diff", "Show what changed from one version to another", "maintenance.diff:DIFF"),
        _Listing("bench", "Measure how fast the loader reads a version", "loaders.bench:BENCH"),
    ],
    "Maintain a store": [
        _Listing("verify", "Check every file of a version against its hash", "maintenance.verify:VERIFY"),
        _Listing("tag", "Give a version a name", "maintenance.tag:TAG"),
        _Listing("copy", "Copy a version to another store", "maintenance.copy:COPY"),
        _Listing("remove", "Take versions out of a store", "maintenance.remove:REMOVE"),
        _Listing("gc", "Find or delete the files that no version needs", "maintenance.garbage:GC"),
    ],
    "Feed another trainer": [
        _Listing("lerobot", "Let lerobot-train read a version", "loaders.integrations.lerobot_folder.command:LEROBOT"),
        _Listing("openpi", "Run one of openpi's scripts on a version", "loaders.integrations.openpi:OPENPI"),
        _Listing("urls", "List a version's shards, for other WebDataset readers", "maintenance.urls:URLS"),
        _Listing("export", "Write a version in another tool's format", "pipeline.exports.command:EXPORT"),
    ],
    "Train and use a policy": [
        _Listing("train", "Train a policy to imitate recorded episodes", "train.commands:TRAIN"),
        _Listing("eval", "Score a policy, on recorded data or in an environment", "train.policy_commands:EVAL"),
        _Listing("ppo", "Train or fine-tune a policy by reinforcement learning", "train.commands:PPO"),
        _Listing("collect", "Add a policy's rollouts to a store", "train.commands:COLLECT"),
        _Listing("serve", "Serve a policy to a robot over a websocket", "train.policy_commands:SERVE"),
        _Listing("export-policy", "Write a trained ACT as a LeRobot checkpoint", "train.policy_commands:EXPORT_POLICY"),
    ],
}

_INTRODUCTION = """
    roboshard decodes robot datasets once, into shards that stream quickly to a trainer. A store is a folder or a bucket
    of shards, and each build adds a version to it. Commands name a version by a REF: STORE, STORE@tag or STORE@id.
"""
_WHERE_TO_START = """\
Start with `roboshard demo`, which needs no data. With a dataset of your own:
  $ roboshard doctor data/arm
  $ roboshard build data/arm stores/arm
  $ roboshard train stores/arm --output runs/first"""
_MORE_HELP = "`roboshard COMMAND --help` shows a command's flags and examples. `roboshard --version` shows the release."
_SUMMARY_COLUMN = 17


def _listings() -> dict[str, _Listing]:
    return {listing.name: listing for group in _GROUPS.values() for listing in group}


def command_names() -> list[str]:
    """The name of every command, in alphabetical order."""
    return sorted(_listings())


def find_command(name: str) -> Command:
    """Import the command of this name."""
    listing = _listings().get(name)
    if listing is None:
        raise ConfigError(f"There is no command {name!r}. {suggest(name, command_names())}")
    command: Command = resolve_name(f"roboshard.{listing.path}")
    return command


def _overview() -> str:
    """The text of `roboshard --help`."""
    width = help_width()
    sections = ["usage: roboshard COMMAND [ARGUMENT...]", "\n".join(wrap(_INTRODUCTION, width)), _WHERE_TO_START]
    for title, group in _GROUPS.items():
        lines = [f"  {listing.name}".ljust(_SUMMARY_COLUMN) + listing.summary for listing in group]
        sections.append("\n".join([f"{title}:", *lines]))
    sections.append("\n".join(wrap(_MORE_HELP, width)))
    return "\n\n".join(sections)


def _dispatch(arguments: Sequence[str]) -> None:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        print(_overview())
    elif name == "--version":
        print(metadata.version("roboshard"))
    else:
        find_command(name).execute(f"roboshard {name}", arguments[1:])


def main(arguments: Sequence[str]) -> int:
    """Run `roboshard ARGUMENTS`, and return its exit status."""
    return report(lambda: _dispatch(arguments))


def run() -> NoReturn:
    """The installed `roboshard` script."""
    sys.exit(main(sys.argv[1:]))
