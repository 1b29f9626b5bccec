"""Parsers for settings, and the means to declare a dataclass of settings whose fields check their own values.

A setting may come from a flag or a YAML file, as text, or from Python, in any type. A parser is a function
`(name, value)` that returns the value in its proper type, or raises a `ConfigError`. `name` is only for that message,
and is spelled as the user spelled it. A field that is declared with `setting` or `flagged` carries its parser, and
`parse` applies them all.
"""

import contextlib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Any, TypeVar

from roboshard.errors import ConfigError, quoted, suggest
from roboshard.store.episode_ranges import NO_END, Ranges
from roboshard.transforms.geometry import MAX_SIDE

T = TypeVar("T")
Parser = Callable[[str, Any], T]

_NO_UPPER_BOUND = 2**62
_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")

_NUMBER = re.compile(
    r"""
    [-+]?
    (
        [1-9]\d{0,2} (,\d{3}){1,6}  # with commas between the thousands: 100,000
      | \d(_?\d){0,20}              # or as Python writes it: 100000 or 100_000,
        (?!\.\d{3}$)                # but not 100.000, which is a hundred thousand in some countries,
        (\.\d{0,20})?               # with any other fraction
        ([eE][-+]?\d{1,2})?         # and any exponent
    )
    """,
    re.VERBOSE,
)
_EPISODE_RANGE = re.compile(r"(?P<single>\d{1,18})|(?P<start>\d{0,18})\s*:\s*(?P<stop>\d{0,18})")


def setting(default: Any, parse: Parser[Any], **metadata: Any) -> Any:
    """Declare a dataclass field that carries its parser.

    Args:
        default: The field's default. A dict is copied for each instance.
        parse: Checks and converts a value that is given for the field.
        **metadata: More entries for the field's metadata.
    """
    metadata = {"parse": parse, **metadata}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def flagged(default: Any, parse: Parser[Any], metavar: str | None, help: str) -> Any:
    """Declare a setting that is also a command's flag.

    Args:
        default: The field's default. `--help` shows it, unless it is None or empty.
        parse: Checks and converts a value that is given for the field.
        metavar: The placeholder for the value in `--help`, such as "N". With None the flag is a switch.
        help: What the flag does, in whole sentences. If None stands for a default, the help must say which.
    """
    return setting(default, parse, metavar=metavar, help=help)


def flagged_choice(default: str | None, valid: tuple[str, ...], help: str) -> Any:
    """Declare a setting that is also a flag, and takes one of the words in `valid`. See `flagged`."""
    return flagged(default, choice(*valid), "|".join(valid), help)


def flag(key: str) -> str:
    """A setting's name as a flag: "image_size" gives "--image-size"."""
    return "--" + key.replace("_", "-")


def keys(*classes: Any) -> list[str]:
    """The names of all fields of these dataclasses."""
    return [entry.name for cls in classes for entry in fields(cls)]


def parse(cls: type[T], given: Mapping[str, Any], spell: Callable[[str], str] = str) -> T:
    """Make a dataclass of settings, with each given value checked by its field's parser.

    Args:
        cls: A dataclass whose fields were declared with `setting` or `flagged`.
        given: Values by field name. None keeps the default, and keys that are not fields of `cls` are ignored.
        spell: Turns a field's name into the name that an error shows, as `flag` does.

    Raises:
        ConfigError: A value is wrong.
    """
    values = {}
    for entry in fields(cls):  # type: ignore[arg-type]
        value = given.get(entry.name)
        if value is not None:
            parser = entry.metadata["parse"]
            values[entry.name] = parser(spell(entry.name), value)
    return cls(**values)


def refuse_unknown(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    """Check names against those that exist.

    Args:
        what: The kind of name, for the message "There is no {what} ...".
        given: The names that the user gave.
        known: The valid names.

    Raises:
        ConfigError: A name is not known. The message lists the valid ones.
    """
    known = list(known)
    for key in given:
        if key not in known:
            raise ConfigError(f"There is no {what} {key!r}. {suggest(str(key), known)}")


def choice(*valid: T) -> Parser[T]:
    """A parser for one of these values, in any letter case."""

    def parse_choice(name: str, value: Any) -> T:
        for candidate in valid:
            if str(candidate).lower() == str(value).lower():
                return candidate
        raise ConfigError(f"{name} cannot be {quoted(value)}. {suggest(str(value), map(str, valid))}")

    return parse_choice


@dataclass(frozen=True)
class Integer:
    """The parser that `integer` returns. It is a class so that the console's form can read its bounds."""

    low: int
    high: int

    def __call__(self, name: str, value: Any) -> int:
        number = _whole_number(value)
        if number is None or not self.low <= number <= self.high:
            bounds = f"of at least {self.low}" if self.high == _NO_UPPER_BOUND else f"from {self.low} to {self.high}"
            raise ConfigError(f"{name} must be a whole number {bounds}, not {quoted(value)}.")
        return number


def _whole_number(value: Any) -> int | None:
    """From a number, or from text such as 100000, 100_000, 100,000 or 1e5. None if it is no whole number."""
    if isinstance(value, bool):
        return None
    if isinstance(value, numbers.Integral):
        return int(value)
    if not isinstance(value, str | float) or not _NUMBER.fullmatch(str(value).strip()):
        return None
    number = Decimal(str(value).replace(",", ""))
    return int(number) if number == number.to_integral_value() else None


def integer(low: int, high: int = _NO_UPPER_BOUND) -> Parser[int]:
    """A parser for a whole number from `low` to `high`, both included."""
    return Integer(low, high)


def real(low: float, high: float = math.inf) -> Parser[float]:
    """A parser for a finite number from `low` to `high`, both included."""

    def parse_real(name: str, value: Any) -> float:
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        is_in_range = math.isfinite(number) and low <= number <= high
        if isinstance(value, bool) or not is_in_range:
            bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise ConfigError(f"{name} must be a number {bounds}, not {quoted(value)}.")
        return number

    return parse_real


def boolean(name: str, value: Any) -> bool:
    """Parse true, yes, on or 1, and their opposites, in any letter case."""
    word = str(value).lower()
    if word not in _TRUE_WORDS + _FALSE_WORDS:
        raise ConfigError(f"{name} must be true or false, not {quoted(value)}.")
    return word in _TRUE_WORDS


def text(name: str, value: Any) -> str:
    """Parse a string or a path that is not blank."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ConfigError(f"{name} must be text that is not empty, not {quoted(value)}.")
    if value == "None":  # YAML reads Python's None as text, which would then become a folder's name
        raise ConfigError(
            f"{name} is the word None. Leave it out for the default, or write `none` where that is meant."
        )
    return str(os.fspath(value))


def optional_folder(name: str, value: Any) -> str | None:
    """Parse a path. The words none, null and false give None."""
    if isinstance(value, str) and value.lower() in ("none", "null", "false"):
        return None
    return text(name, value)


def _items(name: str, value: Any) -> list[Any]:
    """The items of a list, or of text with commas."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise ConfigError(f"{name} must be a list, or text with commas, not {quoted(value)}.")
    return list(value)


def names(name: str, value: Any) -> tuple[str, ...]:
    """Parse distinct names, from a list or from text with commas. The word "none" stands for no names."""
    if value == "none":
        return ()
    items = tuple(text(name, item) for item in _items(name, value))
    if len(set(items)) < len(items):
        raise ConfigError(f"{name} names something twice: {', '.join(items)[:200]}.")
    return items


def ranges(name: str, value: Any) -> Ranges:
    """Parse episode numbers, from text such as "0:10,12" or "50:", a number, a range, or a list of those."""
    if isinstance(value, Ranges):
        return value
    items = [value] if isinstance(value, numbers.Integral) else _items(name, value)
    return Ranges.joining([_episode_span(name, item) for item in items])


def _episode_span(name: str, item: Any) -> tuple[int, int]:
    """(start, stop) from one item, such as 12, "0:10" or "50:". The episode `stop` is not included."""
    match = _EPISODE_RANGE.fullmatch(str(item).strip())
    if not match:
        raise ConfigError(f"{name} takes episode numbers and ranges, as in 0:10,12; {quoted(item)} is neither.")
    if match["single"]:
        episode = int(match["single"])
        return episode, episode + 1
    start = int(match["start"] or 0)
    stop = int(match["stop"] or NO_END)
    if start >= stop:
        raise ConfigError(f"The range {item} in {name} is empty: a range stops before its second number.")
    return start, stop


def picture_size(name: str, value: Any) -> tuple[int, int]:
    """Parse (height, width) in pixels, from 224, "180x320" or a pair."""
    if isinstance(value, str):
        sides = re.split(r"[xX]", value)
    elif isinstance(value, list | tuple):
        sides = list(value)
    else:
        sides = [value]

    parse_side = integer(1, MAX_SIDE)
    if len(sides) in (1, 2):
        with contextlib.suppress(ConfigError):  # the message below says more than that about one side
            return parse_side(name, sides[0]), parse_side(name, sides[-1])
    raise ConfigError(f"{name} must be like 224 or 180x320, with sides from 1 to {MAX_SIDE}, not {quoted(value)}.")
