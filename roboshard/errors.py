"""Expected failures. The command line prints each as one message, with no traceback."""

import difflib
import re
from collections.abc import Iterable

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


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
    """A disk or server failed. This says nothing about the data, so it never excludes an episode."""


class DiskError(StorageError, OSError):
    """A folder is full or read-only."""


class NotFoundError(StorageError):
    """No file or object has this name."""


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The sentence that follows a complaint about an unknown name."""
    names = list(valid)
    if not names:
        return "There are none to choose from."
    listed = ", ".join(names[:60]) + (", ..." if len(names) > 60 else "")
    near = difflib.get_close_matches(wrong[:200], names, n=1)
    return (f"Did you mean {near[0]!r}? " if near else "") + f"Choose from: {listed}."


def quoted(value: object) -> str:
    """A wrong value as a message shows it, which is cut if it is long."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def printable(text: str) -> str:
    """With control characters spelled out, since a name in a dataset could otherwise drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def summary(error: BaseException) -> str:
    """A library's error on one line, without the trace that obstore appends."""
    return " ".join(str(error).split("Debug source")[0].split())[:500] or type(error).__name__
