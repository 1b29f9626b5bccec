"""The layout of `roboshard COMMAND --help`: a short usage line, a description, the flags, and examples.

It is argparse's help with three changes. Defaults are shown, lines never break inside a flag's name, and the examples
can be pasted into a shell at any terminal width. `Command` makes one `HelpfulParser` for each call.
"""

import argparse
import re
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

_MAX_WIDTH = 118  # longer lines are hard to read, however wide the terminal is
_MIN_WIDTH = 50
_HELP_COLUMN = 28  # where the text beside a flag begins


@dataclass(frozen=True)
class Example:
    """A call that is shown in a command's help.

    Attributes:
        purpose: What the call does, as a short sentence.
        arguments: What follows the command's name, as it is typed in a shell.
    """

    purpose: str
    arguments: str


def help_width() -> int:
    """The columns that help may fill. Like argparse, it leaves two of the terminal's free."""
    return min(max(shutil.get_terminal_size().columns - 2, _MIN_WIDTH), _MAX_WIDTH)


def wrap(text: str, width: int, indent: str = "") -> list[str]:
    """One paragraph as lines, broken only at spaces, so that names such as --stats-from stay whole."""
    return textwrap.wrap(
        " ".join(text.split()),
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def format_value(value: object) -> str:
    """A setting's value as a user would type it after its flag."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, tuple):
        is_picture_size = all(isinstance(part, int) for part in value)
        separator = "x" if is_picture_size else ","
        return separator.join(map(str, value))
    return str(value)


def with_default(help: str, default: object) -> str:
    """A flag's help with its default at the end. None and empty values mean "not set", and are not shown."""
    if default in (None, "", (), {}):
        return help
    return f"{help} Default: {format_value(default)}."


class _Formatter(argparse.HelpFormatter):
    """Overrides the same three hooks as argparse's own `RawTextHelpFormatter` and `ArgumentDefaultsHelpFormatter`."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=_HELP_COLUMN, width=help_width())

    def _split_lines(self, text: str, width: int) -> list[str]:
        return wrap(text, width)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        paragraphs = re.split(r"\n\s*\n", text.strip())
        return "\n\n".join("\n".join(wrap(paragraph, width, indent)) for paragraph in paragraphs)

    def _get_help_string(self, action: argparse.Action) -> str:
        help = action.help or ""
        is_flag_with_value = bool(action.option_strings) and action.nargs != 0
        return with_default(help, action.default) if is_flag_with_value else help


def _wrap_command_line(command_line: str, width: int) -> str:
    """Indent a command line. If it is too long, continue it with a backslash before a flag."""
    first, *flags_with_values = re.split(r" (?=--)", command_line)
    lines = [f"  {first}"]
    for flag in flags_with_values:
        if len(f"{lines[-1]} {flag} \\") <= width:
            lines[-1] += f" {flag}"
        else:
            lines.append(f"      {flag}")
    return " \\\n".join(lines)


class HelpfulParser(argparse.ArgumentParser):
    """An argument parser whose help has the layout that this module describes."""

    def __init__(self, name: str, usage: str, description: str, examples: Sequence[Example]) -> None:
        super().__init__(
            prog=name,
            usage=f"%(prog)s {usage}",
            description=description,
            formatter_class=_Formatter,
            allow_abbrev=False,
        )
        self._examples = examples

    def flag_names(self) -> list[str]:
        """The long name of every flag but --help, such as "--image-size"."""
        return [name for name in self._option_string_actions if name not in ("-h", "--help")]

    def format_help(self) -> str:
        width = help_width()
        blocks = []
        for example in self._examples:
            comment = wrap(example.purpose, width, indent="  # ")
            command_line = _wrap_command_line(f"{self.prog} {example.arguments}".rstrip(), width)
            blocks.append("\n".join([*comment, command_line]))
        return super().format_help() + "\nexamples:\n" + "\n\n".join(blocks) + "\n"
