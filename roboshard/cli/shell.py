"""What every subcommand runs in: its flags, its output, and failures as one message."""

import argparse
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TextIO

from roboshard.errors import ConfigError, RoboshardError, printable, suggest

ROBOSHARD = (sys.executable, "-P", "-m", "roboshard")  # -P keeps the current folder's modules off the path


@dataclass(frozen=True)
class Command:
    summary: str
    declare: Callable[[argparse.ArgumentParser], object]
    run: Callable[[argparse.Namespace], None]
    runs_program: bool = False  # whether what follows `--` is another program's, and is passed on as `program`

    def execute(self, name: str, arguments: Sequence[str]) -> None:
        parser = argparse.ArgumentParser(prog=name, description=self.summary, allow_abbrev=False)
        self.declare(parser)
        end = arguments.index("--") if self.runs_program and "--" in arguments else len(arguments)
        if self.runs_program:
            parser.set_defaults(program=list(arguments[end + 1 :]))
        parsed, unknown = parser.parse_known_intermixed_args(arguments[:end])
        if unknown:
            wrong = next((word for word in unknown if word.startswith("-")), unknown[0])
            if self.runs_program and end == len(arguments):
                raise ConfigError(f"`{name}` does not take {wrong!r}. Put -- before the script and its arguments.")
            flags = re.findall(r"--[a-z-]+", parser.format_usage())
            raise ConfigError(f"`{name}` does not take {wrong!r}. {suggest(wrong, flags)}")
        self.run(parsed)


def add_flags(parser: argparse.ArgumentParser, settings: Any, only: Sequence[str] = ()) -> None:
    """A flag for each `flagged` field of a dataclass of settings. One that is not given comes out as None."""
    for entry in fields(settings):
        if "shape" not in entry.metadata or (only and entry.name not in only):
            continue
        name, shape, help = "--" + entry.name.replace("_", "-"), entry.metadata["shape"], entry.metadata["help"]
        if shape is None:
            parser.add_argument(name, action="store_const", const=True, help=help)
        elif "=" in shape:  # a list of pairs, which may also be given a flag at a time
            parser.add_argument(name, action="extend", type=lambda text: text.split(","), metavar=shape, help=help)
        elif entry.default is True:
            parser.add_argument(name, nargs="?", const=True, metavar=shape, help=help)
        else:
            parser.add_argument(name, metavar=shape, help=help)


def show(text: object, file: TextIO | None = None) -> None:
    print(printable(str(text)), file=file, flush=True)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        show(label + record.getMessage(), sys.stderr)


def report(work: Callable[[], None]) -> int:
    """Do a command's work, showing its log and any expected failure on standard error. Returns the exit status."""
    logger, handler = logging.getLogger("roboshard"), _Lines()
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        work()
        sys.stdout.flush()
        return 0
    except BrokenPipeError:  # as in `roboshard urls ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (RoboshardError, OSError) as error:
        show(f"error: {error}", sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except ModuleNotFoundError as error:
        remedy = "From a checkout, `pip install '.[all]'` installs every extra"
        print(f"error: This needs {error.name}, which the base install leaves out. {remedy}.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]
