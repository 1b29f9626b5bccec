"""The `roboshard` command line: what a command is made of, and how it prints.

`main.py` lists the commands. Each is a `Command` that is defined beside the code that it runs.
"""

from roboshard.cli.command import ROBOSHARD, Command
from roboshard.cli.flags import add_choice_flag, add_flag_groups, add_flags, add_ref_argument, add_store_argument
from roboshard.cli.help import Example
from roboshard.cli.output import report, show

__all__ = [
    "ROBOSHARD",
    "Command",
    "Example",
    "add_choice_flag",
    "add_flag_groups",
    "add_flags",
    "add_ref_argument",
    "add_store_argument",
    "report",
    "show",
]
