"""Running scripts in the environment that holds LeRobot and Lance."""

import os
import subprocess
from pathlib import Path

PYTHON = Path(__file__).parents[1] / ".venv-peers/bin/python"
_OFFLINE = dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_DATASETS_OFFLINE"), "1")


def installed():
    return (PYTHON.parents[1] / "installed").exists()


def environment(cache):
    return os.environ | _OFFLINE | {"HF_HOME": str(cache)}


def run(*arguments, cache):
    """The last line that the peers' Python prints."""
    done = subprocess.run([PYTHON, *map(str, arguments)], env=environment(cache), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return (done.stdout.splitlines() or [""])[-1]
