"""What a command prints: its results, its log, and an expected failure as one message with no traceback.

Commands print through `show`. `main.py` runs each of them inside `report`, which turns a failure into an exit status.
"""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from roboshard.errors import ConfigError, RoboshardError, printable

_FAILED = 1
_WRONG_USAGE = 2  # as argparse exits
_SIGNALLED = 128  # plus the signal's number, as a shell reports a process that a signal ended


def show(text: object, file: TextIO | None = None) -> None:
    """Print a line at once, with any control characters spelled out.

    Args:
        text: What to print.
        file: Where to print it. By default, standard output.
    """
    print(printable(str(text)), file=file, flush=True)


class _StderrHandler(logging.Handler):
    """Prints each log message on standard error, with a label if it is a warning or worse."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        show(label + record.getMessage(), sys.stderr)


@contextlib.contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Show roboshard's log, from the level INFO up, and afterwards leave the logger as it was."""
    logger = logging.getLogger("roboshard")
    old_level = logger.level
    old_propagate = logger.propagate
    handler = _StderrHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(old_level)
        logger.propagate = old_propagate


def report(work: Callable[[], None]) -> int:
    """Do a command's work, showing its log and any expected failure on standard error.

    Args:
        work: The command, with its arguments bound.

    Returns:
        The exit status: 0 for success, 2 for a wrong flag or setting, 1 for another expected failure, and 128 plus
        the signal's number after Ctrl-C or a closed pipe.
    """
    with _log_to_stderr():
        try:
            work()
            sys.stdout.flush()
            return 0
        except BrokenPipeError:  # as in `roboshard urls ... | head`
            # Python flushes standard output when it exits, which would fail again on the closed pipe.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _SIGNALLED + signal.SIGPIPE
        except (RoboshardError, OSError) as error:
            show(f"error: {error}", sys.stderr)
            return _WRONG_USAGE if isinstance(error, ConfigError) else _FAILED
        except ModuleNotFoundError as error:
            remedy = "From a checkout, `pip install '.[all]'` installs every extra"
            print(f"error: This needs {error.name}, which the base install leaves out. {remedy}.", file=sys.stderr)
            return _FAILED
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return _SIGNALLED + signal.SIGINT
