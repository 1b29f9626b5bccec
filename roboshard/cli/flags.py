"""Adding arguments to a command's parser: flags made from dataclasses of settings, and those that commands share.

A field that is declared with `roboshard.config.settings.flagged` carries its metavar and its help. Its flag is parsed
as plain text, and as None if it is absent, so that the dataclass checks the value and a config file can fill the gap.
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

from roboshard.cli.help import with_default

ParserOrGroup = argparse._ActionsContainer  # the base class of a parser and of its argument groups

# For each title in a command's help, the names of the settings whose flags stand under it, in order.
FlagGroups = Mapping[str, Sequence[str]]


def add_setting_flag(parser: ParserOrGroup, name: str, metavar: str | None, help: str, default: object) -> None:
    """Add the flag of one setting.

    Args:
        parser: A parser, or one of its argument groups.
        name: The setting's name. "image_size" gives --image-size.
        metavar: The placeholder for the value. With None the flag is a switch, and with one like "OLD=NEW" it is a
            list of pairs that may be given several times.
        help: What the flag does, in whole sentences.
        default: The setting's default. It is only shown: an absent flag is always parsed as None.
    """
    flag = "--" + name.replace("_", "-")
    help = help.replace("%", "%%")  # argparse treats help as a format string
    if metavar is None:
        parser.add_argument(flag, action="store_const", const=True, help=help)
        return

    help = with_default(help, default)
    if "=" in metavar:
        parser.add_argument(flag, action="extend", type=lambda text: text.split(","), metavar=metavar, help=help)
    elif default is True:  # the value may be left out: `--shuffle` means `--shuffle true`
        parser.add_argument(flag, nargs="?", const=True, metavar=metavar, help=help)
    else:
        parser.add_argument(flag, metavar=metavar, help=help)


def field_defaults(*settings_classes: Any) -> dict[str, Any]:
    """The default of each field of these dataclasses. It is None for a field whose default comes from a factory."""
    defaults = {}
    for settings_class in settings_classes:
        for field in fields(settings_class):
            defaults[field.name] = None if field.default is MISSING else field.default
    return defaults


def add_flags(parser: ParserOrGroup, settings_class: Any, names: Sequence[str] = ()) -> None:
    """Add flags for the `flagged` fields of a dataclass of settings.

    Args:
        parser: A parser, or one of its argument groups.
        settings_class: The dataclass.
        names: The fields to add, in this order. By default, every `flagged` field.
    """
    defaults = field_defaults(settings_class)
    metadata = {field.name: field.metadata for field in fields(settings_class) if "help" in field.metadata}
    for name in names or metadata:
        add_setting_flag(parser, name, metadata[name]["metavar"], metadata[name]["help"], defaults[name])


def add_flag_groups(parser: argparse.ArgumentParser, settings_class: Any, groups: FlagGroups) -> None:
    """Add flags for a dataclass of settings, under titles.

    Args:
        parser: The command's parser.
        settings_class: The dataclass.
        groups: For each title, the names of the `flagged` fields that stand under it.
    """
    for title, names in groups.items():
        add_flags(parser.add_argument_group(title), settings_class, names)


def add_choice_flag(
    parser: ParserOrGroup,
    flag: str,
    choices: Sequence[str],
    help: str,
    default: str | None = None,
    required: bool = False,
) -> None:
    """Add a flag that takes one of a few words, which its help shows as a|b|c.

    Args:
        parser: A parser, or one of its argument groups.
        flag: The flag, such as "--split".
        choices: The valid words.
        help: What the flag does.
        default: The value if the flag is absent.
        required: Whether the flag must be given.
    """
    parser.add_argument(flag, choices=choices, metavar="|".join(choices), help=help, default=default, required=required)


def add_ref_argument(parser: argparse.ArgumentParser, what: str) -> None:
    """Add the positional argument REF, which names a version, as `arguments.ref`.

    Args:
        parser: The command's parser.
        what: The start of its help, such as "The version to copy".
    """
    forms = "STORE@tag, STORE@id (six characters of the id are enough), or STORE for its tag `latest`"
    parser.add_argument("ref", metavar="REF", help=f"{what}: {forms}.")


def add_store_argument(parser: argparse.ArgumentParser, what: str) -> None:
    """Add the positional argument STORE, as `arguments.store`.

    Args:
        parser: The command's parser.
        what: The start of its help, such as "The store to copy to".
    """
    parser.add_argument("store", metavar="STORE", help=f"{what}: a folder, or a URL such as s3://bucket/arm.")
