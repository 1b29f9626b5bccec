"""Follows a page of the manual as a reader would: each of its code blocks in turn, in one folder."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from testkit.support import ENVIRONMENT, ROOT, is_listening, wait_until

# pip and make only say what they would do. They still fail on an unknown target or a requirement that is not met.
DRY_RUNS = f"""
pip() {{ {sys.executable} -m pip "$@" --dry-run --no-index --no-build-isolation; }}
uv() {{ "$@"; }}
make() {{ command make --dry-run "$@"; }}
"""
PRINT_SHAPES = """
import json

values = dict(globals())
values |= {f"batch.{key}": value for key, value in values.get("batch", {}).items()}
shapes = {name: getattr(value, "shape", None) for name, value in values.items()}
print(json.dumps({name: shape for name, shape in shapes.items() if isinstance(shape, tuple)}))
"""
SERVER = re.compile(r"roboshard (?:console|serve) .*--port (\d+)")


class Block(NamedTuple):
    language: str
    filename: str  # from title="...": the block is a file that the reader saves
    code: str


@dataclass
class Outcome:
    """What following a page gave."""

    printed: str = ""  # the standard output of all blocks
    shapes: list[dict] = field(default_factory=list)  # for each Python program, its arrays' shapes by name


def blocks_of(text):
    return [Block(*parts) for parts in re.findall(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```', text, re.M | re.S)]


def follow(page, folder, replace=None, environment=None):
    """Run every block of a page, and fail if one does. Servers that it starts run until the page's end.

    Args:
        page: Its path in the repository.
        folder: Where the commands run.
        replace: Texts of the page and what to run in their place, such as fewer steps. Each must be on the page.
        environment: Variables to add.
    """
    text = (ROOT / page).read_text()
    for old, new in (replace or {}).items():
        assert any(old in block.code for block in blocks_of(text)), f"{page} has no {old!r}"
        text = text.replace(old, new)
    options = {"cwd": folder, "env": os.environ | ENVIRONMENT | (environment or {}), "text": True}
    outcome = Outcome()

    def run(*arguments):
        done = subprocess.run(arguments, capture_output=True, timeout=400, **options)
        assert done.returncode == 0, f"{arguments[-1]}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
        assert "does not provide the extra" not in done.stderr, done.stderr
        outcome.printed += done.stdout
        return done.stdout

    with contextlib.ExitStack() as servers:
        for language, group in itertools.groupby(blocks_of(text), lambda block: block.language):
            if language == "python":  # adjacent snippets share their variables
                program = "\n".join(block.code for block in group)
                last_line = run(sys.executable, "-c", program + PRINT_SHAPES).splitlines()[-1]
                outcome.shapes.append(json.loads(last_line))
                continue
            for block in group:
                if block.filename:
                    (folder / block.filename).write_text(block.code)
                elif server := SERVER.match(block.code):
                    servers.enter_context(_serving(block.code, int(server[1]), options))
                else:
                    assert language == "sh", f"{page} has a {language!r} block, which nothing runs"
                    run("bash", "-euo", "pipefail", "-c", DRY_RUNS + block.code)
    return outcome


@contextlib.contextmanager
def _serving(command, port, options):
    with subprocess.Popen(["bash", "-c", f"exec {command}"], **options) as process:
        try:
            wait_until(lambda: is_listening(port) or process.poll() is not None, 120)
            assert process.poll() is None, command
            yield
        finally:
            process.kill()
