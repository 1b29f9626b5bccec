"""`Command`: one subcommand of `roboshard`, with its help, its flags and the function that runs it.

`main.py` finds a command by name and calls its `execute`. The scripts in jobs/ call `run_as_script`.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from roboshard.cli.help import Example, HelpfulParser
from roboshard.cli.output import report
from roboshard.errors import ConfigError, suggest

# The start of a command line that runs roboshard in a subprocess. -P keeps the current folder's modules off the path.
ROBOSHARD = (sys.executable, "-P", "-m", "roboshard")


@dataclass(frozen=True, kw_only=True)
class Command:
    """A subcommand.

    Attributes:
        usage: What follows the command's name in the usage line, as in "REF [FLAG...]".
        description: What the command does, in whole sentences. A blank line begins a new paragraph.
        examples: One or two calls, which are shown at the end of the help.
        declare: Adds the command's arguments and flags to a parser.
        run: Does the work, given the parsed arguments. It raises a `RoboshardError` for an expected failure.
        runs_program: If true, the words after `--` are another program's command line. They are not parsed, and
            `run` gets them as `arguments.program`.
    """

    usage: str
    description: str
    examples: Sequence[Example]
    declare: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], None]
    runs_program: bool = False

    def make_parser(self, name: str) -> HelpfulParser:
        """The command's parser. `name` is the command as the user types it, such as "roboshard build"."""
        parser = HelpfulParser(name, self.usage, self.description, self.examples)
        self.declare(parser)
        return parser

    def parse(self, name: str, words: Sequence[str]) -> argparse.Namespace:
        """Parse the words that follow the command's name. Flags may stand between the positional arguments."""
        parser = self.make_parser(name)
        has_program = self.runs_program and "--" in words
        end = words.index("--") if has_program else len(words)
        if self.runs_program:
            parser.set_defaults(program=list(words[end + 1 :]))

        arguments, unknown = parser.parse_known_intermixed_args(words[:end])
        if not unknown:
            return arguments

        # The value of an unknown flag is unknown too, and the flag is the better thing to complain about.
        wrong = next((word for word in unknown if word.startswith("-")), unknown[0])
        if self.runs_program and not has_program:
            raise ConfigError(f"`{name}` does not take {wrong!r}. Put -- before the script and its arguments.")
        without_value = wrong.partition("=")[0]
        raise ConfigError(f"`{name}` does not take {wrong!r}. {suggest(without_value, parser.flag_names())}")

    def execute(self, name: str, words: Sequence[str]) -> None:
        """Parse the words that follow the command's name, and run the command."""
        self.run(self.parse(name, words))

    def run_as_script(self) -> NoReturn:
        """Execute the command with this process's arguments, under the script's name, and exit with its status."""
        script_name = os.path.basename(sys.argv[0])
        sys.exit(report(lambda: self.execute(script_name, sys.argv[1:])))
