"""Reads this machine's GPUs with nvidia-smi, so that the console can offer them for a run."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from typing import Literal

_QUERY = "index,uuid,name,memory.used,memory.total,utilization.gpu,temperature.gpu"
# One line of the answer to _QUERY. The name may contain commas, so the readings are the last four fields.
_GPU_LINE = re.compile(
    r"\s*(?P<index>\d+), *(?P<uuid>[^,]+), *(?P<name>.+)"
    r",(?P<memory_used>[^,]*),(?P<memory_total>[^,]*),(?P<utilization>[^,]*),(?P<temperature>[^,]*)"
)
_TIMEOUT_SECONDS = 10
_MAX_MESSAGE_LENGTH = 500  # characters
# A GPU above either of these is busy. One that only draws a desktop stays below both.
_BUSY_UTILIZATION_PERCENT = 10
_BUSY_MEMORY_MIB = 1024


@dataclass(frozen=True)
class Gpu:
    """One GPU. A reading that nvidia-smi does not give is None, so that the GPU does not look idle."""

    index: int
    uuid: str
    name: str
    memory_used: int | None  # MiB
    memory_total: int | None  # MiB
    utilization: int | None  # percent
    temperature: int | None  # degrees Celsius
    busy: bool | None


@dataclass(frozen=True)
class GpuReport:
    """What nvidia-smi reported."""

    state: Literal["ok", "none", "error"]  # there are GPUs, there are none, or the driver cannot be read
    cards: tuple[Gpu, ...] = ()
    error: str = ""  # why the driver cannot be read; if the state is "ok", any warnings


def read_gpus() -> GpuReport:
    """Run nvidia-smi. A failure is reported in the result and not raised."""
    program = shutil.which("nvidia-smi")
    if not program:
        if os.path.exists("/dev/nvidiactl"):
            return GpuReport("error", error="There is an NVIDIA device, but nvidia-smi is not on the PATH.")
        return GpuReport("none")
    command = [program, f"--query-gpu={_QUERY}", "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return GpuReport("error", error=f"nvidia-smi did not answer in {_TIMEOUT_SECONDS} s.")
    except OSError as error:
        return GpuReport("error", error=f"nvidia-smi cannot be run: {error.strerror}.")
    return _parse_output(result)


def _parse_output(result: subprocess.CompletedProcess[str]) -> GpuReport:
    """The GPUs that are listed count even if nvidia-smi failed, as it does when one of several GPUs is faulty."""
    all_output = " ".join(f"{result.stdout} {result.stderr}".split())[:_MAX_MESSAGE_LENGTH]
    listed_nothing = not all_output and result.returncode == 0
    if all_output == "No devices were found" or listed_nothing:
        return GpuReport("none")

    gpus = []
    warnings = []
    distinct_lines = dict.fromkeys(result.stdout.splitlines())  # so that a repeated warning is shown once
    for line in distinct_lines:
        gpu = _parse_gpu(line)
        if gpu:
            gpus.append(gpu)
        else:
            warnings.append(line)
    if not gpus:
        return GpuReport("error", error=all_output or f"nvidia-smi ended with {result.returncode}.")
    return GpuReport("ok", tuple(gpus), " ".join(warnings).strip()[:_MAX_MESSAGE_LENGTH])


def _parse_gpu(line: str) -> Gpu | None:
    """None if the line does not describe a GPU, but is a warning or an error."""
    match = _GPU_LINE.fullmatch(line)
    if not match:
        return None
    memory_used = _parse_reading(match["memory_used"])
    utilization = _parse_reading(match["utilization"])
    return Gpu(
        index=int(match["index"]),
        uuid=match["uuid"],
        name=match["name"],
        memory_used=memory_used,
        memory_total=_parse_reading(match["memory_total"]),
        utilization=utilization,
        temperature=_parse_reading(match["temperature"]),
        busy=_is_busy(memory_used, utilization),
    )


def _parse_reading(text: str) -> int | None:
    """None for text such as "[N/A]" or "[Not Supported]"."""
    text = text.strip()
    return int(text) if text.isdecimal() else None


def _is_busy(memory_used: int | None, utilization: int | None) -> bool | None:
    """One high reading shows that a GPU is busy, but it takes both readings to show that it is idle."""
    if utilization is not None and utilization > _BUSY_UTILIZATION_PERCENT:
        return True
    if memory_used is not None and memory_used > _BUSY_MEMORY_MIB:
        return True
    if memory_used is None or utilization is None:
        return None
    return False
