"""The exceptions for failures that are expected, and helpers that word their messages.

Every part of roboshard raises these. The command line prints each as one message, with no traceback.
"""

import os
import re
from collections.abc import Iterable, Sequence

# Control characters other than tab and newline, the codes that override the direction of text, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_MAX_LISTED_NAMES = 60
_MAX_QUOTED_LENGTH = 200
_MAX_SUMMARY_LENGTH = 500

# The fewest characters of a name in which one typo, or two, still leave it recognizable.
_LENGTH_FOR_ONE_TYPO = 3
_LENGTH_FOR_TWO_TYPOS = 10


class RoboshardError(Exception):
    """A failure whose message names its cause and what to do about it."""


class ConfigError(RoboshardError, ValueError):
    """A flag, argument, recipe or saved state is wrong."""


class SourceError(RoboshardError):
    """A source dataset cannot be used as it is."""


class StoreError(RoboshardError):
    """A store lacks what was asked for, or is of a newer format."""


class DamagedError(StoreError):
    """Stored bytes are missing or do not match their hash."""


class StorageError(RoboshardError):
    """A disk or server failed. This says nothing about the data, so a build never skips an episode because of it."""


class DiskError(StorageError, OSError):
    """A folder is full or read-only."""


class NotFoundError(StorageError):
    """No file or object has this name. A store turns it into a DamagedError if a version needs that file."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The sentences that follow a complaint about an unknown name: "Did you mean 'x'? Choose from: x, y."

    The question is left out unless a valid name is really close, since a wrong guess misleads more than none.
    """
    names = list(valid)
    if not names:
        return "There are none to choose from."
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        listed += ", ..."
    meant = _closest_name(wrong, names)
    question = "" if meant is None else f"Did you mean {meant!r}? "
    return f"{question}Choose from: {listed}."


def _closest_name(wrong: str, names: Sequence[str]) -> str | None:
    """The name that `wrong` is a typo of, or else the only one that it is a short or long form of, or else None."""
    typed = _simplify(wrong)
    simplified = {name: _simplify(name) for name in names if name != wrong}
    min_length_by_typos = {0: 1, 1: _LENGTH_FOR_ONE_TYPO, 2: _LENGTH_FOR_TWO_TYPOS}
    for typos, min_length in min_length_by_typos.items():
        for name, candidate in simplified.items():
            if max(len(typed), len(candidate)) >= min_length and _is_within_typos(typed, candidate, typos):
                return name
    other_forms = [name for name, candidate in simplified.items() if _is_shortened(typed, candidate)]
    return other_forms[0] if len(other_forms) == 1 else None


def _simplify(name: str) -> str:
    """A name without what does not count as a difference: letter case, a flag's dashes, and - in place of _."""
    return name.lower().lstrip("-").replace("-", "_")


def _is_within_typos(first: str, second: str, typos: int) -> bool:
    """Whether at most so many typos turn one text into the other.

    A typo is a character that is added, dropped or replaced, or two neighbours that are swapped.
    """
    if first == second:
        return True
    if not typos or abs(len(first) - len(second)) > typos:
        return False
    common = len(os.path.commonprefix([first, second]))  # noqa: RUF071 - these are names, and not paths
    first = first[common:]
    second = second[common:]
    # They now differ in their first character. These are the rests to compare after each kind of typo there.
    rests = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    if first[:2] == second[:2][::-1]:
        rests.append((first[2:], second[2:]))
    return any(_is_within_typos(first_rest, second_rest, typos - 1) for first_rest, second_rest in rests)


def _is_shortened(first: str, second: str) -> bool:
    """Whether one name is the start or the last words of the other, and at least half of it.

    So "batch" goes with "batch_size" and "workers" with "num_workers", but "video" not with "allow_missing_video".
    """
    short, long = sorted((first, second), key=len)
    if len(short) < _LENGTH_FOR_ONE_TYPO or 2 * len(short) < len(long):
        return False
    return long.startswith(short) or long.endswith(f"_{short}")


def quoted(value: object) -> str:
    """The `repr` of a wrong value, for a message. A long one is cut."""
    text = repr(value)
    return text if len(text) <= _MAX_QUOTED_LENGTH else f"{text[:_MAX_QUOTED_LENGTH]}..."


def printable(text: str) -> str:
    """The text with its control characters spelled out, since a name in a dataset could otherwise drive a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0]).strip("'"), text)


def summary(error: BaseException) -> str:
    """A library's error message on one line, without the trace that obstore appends. Failing that, the error's type."""
    message = str(error).split("Debug source")[0]
    one_line = " ".join(message.split())
    return one_line[:_MAX_SUMMARY_LENGTH] or type(error).__name__
