"""Checks for values that come from a flag, a YAML file or Python. Each takes (name, value) and returns it typed."""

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

_END = 2**62
# Three digits after a point could be a thousand in another country's writing.
_NUMBER = re.compile(r"[-+]?([1-9]\d{0,2}(,\d{3}){1,6}|\d(_?\d){0,20}(?!\.\d{3}$)(\.\d{0,20})?([eE][-+]?\d{1,2})?)")


def setting(default: Any, parse: Parser[Any], **notes: Any) -> Any:
    """A dataclass field that knows how to check its values."""
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata={"parse": parse, **notes})
    return field(default=default, metadata={"parse": parse, **notes})


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def flagged(default: Any, parse: Parser[Any], shape: str | None, help: str) -> Any:
    """A setting that is also a flag. `shape` shows the value's form in --help; a switch has none."""
    return setting(default, parse, shape=shape, help=help)


def flagged_choice(default: str | None, valid: tuple[str, ...], help: str) -> Any:
    return flagged(default, choice(*valid), "|".join(valid), help)


def keys(*classes: Any) -> list[str]:
    return [entry.name for cls in classes for entry in fields(cls)]


def parse(cls: type[T], given: Mapping[str, Any], spell: Callable[[str], str] = str) -> T:
    """A dataclass of settings from those of the given values that are its own. None keeps a default."""
    own = (entry for entry in fields(cls) if given.get(entry.name) is not None)  # type: ignore[arg-type]
    return cls(**{entry.name: entry.metadata["parse"](spell(entry.name), given[entry.name]) for entry in own})


def refuse_unknown(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for key in given:
        if key not in known:
            raise ConfigError(f"There is no {what} {key!r}. {suggest(str(key), known)}")


def choice(*valid: T) -> Parser[T]:
    """One of these, in any letter case."""

    def parse(name: str, value: Any) -> T:
        for each in valid:
            if str(each).lower() == str(value).lower():
                return each
        raise ConfigError(f"{name} cannot be {quoted(value)}. {suggest(str(value), map(str, valid))}")

    return parse


@dataclass(frozen=True)
class Integer:
    """A class, so that a form can read the bounds."""

    low: int
    high: int

    def __call__(self, name: str, value: Any) -> int:
        number = _whole(value)
        if number is None or not self.low <= number <= self.high:
            bounds = f"of at least {self.low}" if self.high == _END else f"from {self.low} to {self.high}"
            raise ConfigError(f"{name} must be a whole number {bounds}, not {quoted(value)}.")
        return number


def _whole(value: Any) -> int | None:
    """From a number, or from text such as 100000, 100_000, 100,000 or 1e5."""
    if isinstance(value, bool):
        return None
    if isinstance(value, numbers.Integral):
        return int(value)
    if not isinstance(value, str | float) or not _NUMBER.fullmatch(str(value).strip()):
        return None
    number = Decimal(str(value).replace(",", ""))
    return int(number) if number == number.to_integral_value() else None


def integer(low: int, high: int = _END) -> Parser[int]:
    return Integer(low, high)


def real(low: float, high: float = math.inf) -> Parser[float]:
    def parse(name: str, value: Any) -> float:
        number = math.nan
        with contextlib.suppress(TypeError, ValueError):
            number = float(value)
        if isinstance(value, bool) or not (math.isfinite(number) and low <= number <= high):
            bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise ConfigError(f"{name} must be a number {bounds}, not {quoted(value)}.")
        return number

    return parse


def boolean(name: str, value: Any) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ConfigError(f"{name} must be true or false, not {quoted(value)}.")
    return word in ("true", "yes", "on", "1")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ConfigError(f"{name} must be text that is not empty, not {quoted(value)}.")
    if value == "None":  # YAML reads Python's word as text
        raise ConfigError(
            f"{name} is the word None. Leave it out for the default, or write `none` where that is meant."
        )
    return str(os.fspath(value))


def optional_folder(name: str, value: Any) -> str | None:
    """A path, or None for that word."""
    return None if isinstance(value, str) and value.lower() in ("none", "null", "false") else text(name, value)


def _items(name: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise ConfigError(f"{name} must be a list, or text with commas, not {quoted(value)}.")
    return list(value)


def names(name: str, value: Any) -> tuple[str, ...]:
    """Distinct names. The word "none" stands for no names."""
    items = () if value == "none" else tuple(text(name, item) for item in _items(name, value))
    if len(set(items)) < len(items):
        raise ConfigError(f"{name} names something twice: {', '.join(items)[:200]}.")
    return items


def ranges(name: str, value: Any) -> Ranges:
    """From text such as "0:10,12" or "50:", a number, a range, or a list of those."""
    if isinstance(value, Ranges):
        return value
    spans = []
    for item in [value] if isinstance(value, numbers.Integral) else _items(name, value):
        match = re.fullmatch(r"(\d{1,18})|(\d{0,18})\s*:\s*(\d{0,18})", str(item).strip())
        if not match:
            raise ConfigError(f"{name} takes episode numbers and ranges, as in 0:10,12; {quoted(item)} is neither.")
        single, low, high = match.groups()
        span = (int(single), int(single) + 1) if single else (int(low or 0), int(high or NO_END))
        if span[0] >= span[1]:
            raise ConfigError(f"The range {item} in {name} is empty: a range stops before its second number.")
        spans.append(span)
    return Ranges.joining(spans)


def picture_size(name: str, value: Any) -> tuple[int, int]:
    """(height, width) from 224, "180x320" or a pair."""
    sides = re.split(r"[xX]", value) if isinstance(value, str) else value
    sides = list(sides) if isinstance(sides, list | tuple) else [sides]
    with contextlib.suppress(ConfigError):
        if len(sides) in (1, 2):
            return integer(1, MAX_SIDE)(name, sides[0]), integer(1, MAX_SIDE)(name, sides[-1])
    raise ConfigError(f"{name} must be like 224 or 180x320, with sides from 1 to {MAX_SIDE}, not {quoted(value)}.")
