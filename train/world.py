"""The processes that train together, and this one's device."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from roboshard.errors import ConfigError


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    def total(self, values: Tensor) -> list[float]:
        """The sums over all ranks. This waits for them, and for the GPU."""
        values = values.to(self.device)
        if self.size > 1:
            distributed.all_reduce(values)
        return values.tolist()

    def wait(self) -> None:
        self.total(torch.zeros(1))

    def autocast(self) -> torch.autocast:
        fast = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.autocast(self.device.type, torch.bfloat16, enabled=fast)


def is_launched() -> bool:
    return distributed.is_initialized() or "WORLD_SIZE" in os.environ


def gpu_numbers(gpus: str | None) -> list[int]:
    count = 0 if gpus == "none" else torch.cuda.device_count()
    if gpus in (None, "none"):
        return list(range(count if is_launched() else min(1, count)))
    numbers = list(range(count)) if gpus == "all" else [int(number) for number in str(gpus).split(",")]
    if not numbers or max(numbers) >= count:
        raise ConfigError(f"--gpus is {gpus}, and torch finds {count} GPUs, numbered from 0. `none` uses the CPU.")
    return numbers


@contextlib.contextmanager
def join(gpus: str | None, device: torch.device | None = None) -> Iterator[World]:
    """Join the ranks that torchrun or Ray Train started, if any did. Ray Train also names the device."""
    if device is None:
        numbers, local = gpu_numbers(gpus), int(os.environ.get("LOCAL_RANK", 0))
        if len(numbers) > 1 and not is_launched():
            raise ConfigError("Each GPU needs a process. Start them with `roboshard train --gpus`, or with torchrun.")
        if numbers and local >= len(numbers):
            raise ConfigError(f"This machine has more ranks than the {len(numbers)} GPUs that it may use.")
        device = torch.device("cuda", numbers[local]) if numbers else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    ours = not distributed.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if ours:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        together = distributed.is_initialized()
        yield World(device, distributed.get_rank(), distributed.get_world_size()) if together else World(device)
    finally:
        if ours:
            distributed.destroy_process_group()


def launch(processes: int, arguments: Sequence[str]) -> int:
    """Run `roboshard ARGUMENTS` under torchrun on this machine, and return its status."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torchrun = f"-P -m torch.distributed.run --master-addr 127.0.0.1 --master-port {port} --nproc-per-node {processes}"
    command = [sys.executable, *torchrun.split(), "--no-python", "--", sys.executable, "-P", "-m", "roboshard"]
    with subprocess.Popen([*command, *arguments], start_new_session=True) as process:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: process.terminate())
        return process.wait()
