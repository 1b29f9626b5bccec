"""This machine's GPUs, as nvidia-smi reports them. What cannot be read is None, and never 0."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from typing import Literal

_FIELDS = "index,uuid,name,memory.used,memory.total,utilization.gpu,temperature.gpu"
_SECONDS = 10
_BUSY_PERCENT, _BUSY_MIB = 10, 1024  # a desktop stays below both


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    memory_used: int | None  # MiB
    memory_total: int | None
    utilization: int | None  # percent
    temperature: int | None  # Celsius
    busy: bool | None


@dataclass(frozen=True)
class Gpus:
    state: Literal["ok", "none", "error"]
    cards: tuple[Gpu, ...] = ()
    error: str = ""  # beside cards, what else it said


def _card(line: str) -> Gpu | None:
    """None for any other line, such as a warning, or word of a card that has failed."""
    if not (match := re.fullmatch(r"\s*(\d+), *([^,]+), *(.+)((?:,[^,]*){4})", line)):
        return None
    index, uuid, name, figures = *match.groups()[:3], map(str.strip, match[4].split(",")[1:])
    used, total, utilization, temperature = (int(text) if text.isdecimal() else None for text in figures)
    busy = (utilization or 0) > _BUSY_PERCENT or (used or 0) > _BUSY_MIB
    known = busy or None not in (used, utilization)
    return Gpu(int(index), uuid, name, used, total, utilization, temperature, busy if known else None)


def read_gpus() -> Gpus:
    if not (program := shutil.which("nvidia-smi")):
        if os.path.exists("/dev/nvidiactl"):
            return Gpus("error", error="There is an NVIDIA device, but nvidia-smi is not on the PATH.")
        return Gpus("none")
    try:
        command = [program, f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return Gpus("error", error=f"nvidia-smi did not answer in {_SECONDS} s.")
    except OSError as error:
        return Gpus("error", error=f"nvidia-smi cannot be run: {error.strerror}.")
    said = " ".join(f"{done.stdout} {done.stderr}".split())[:500]
    if said == "No devices were found" or not (said or done.returncode):
        return Gpus("none")
    lines = {line: _card(line) for line in done.stdout.splitlines()}
    if not (cards := tuple(filter(None, lines.values()))):
        return Gpus("error", error=said or f"nvidia-smi ended with {done.returncode}.")
    return Gpus("ok", cards, " ".join(line for line, card in lines.items() if not card).strip()[:500])
