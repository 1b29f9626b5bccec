"""The processes that train together, and this one's device."""

import contextlib
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from roboshard.cli import ROBOSHARD
from roboshard.errors import ConfigError
from roboshard.loaders.sampling.ranks import find_rank, is_slurm_task
from roboshard.machine import cores
from roboshard.train.runs.stopping import on_stop_signal

_GRACE = 5.0  # seconds


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    def add_up(self, values: Tensor) -> Tensor:
        """Replace values on the device with their sums over all ranks. On a GPU this is only queued."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def total(self, values: Tensor) -> list[float]:
        """The sums over all ranks. This waits for them, and for the GPU."""
        return self.add_up(values.to(self.device)).tolist()

    def first(self, message: str | None) -> str | None:
        """That of the first rank that has one. Every rank must ask."""
        messages = [message] * self.size
        if self.size > 1:
            distributed.all_gather_object(messages, message)
        return next(filter(None, messages), None)

    def wait(self) -> None:
        self.total(torch.zeros(1))

    def autocast(self) -> torch.autocast:
        fast = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.autocast(self.device.type, torch.bfloat16, enabled=fast)


def is_launched() -> bool:
    """Whether this process is one of several ranks. Many clusters set WORLD_SIZE=1 for any job."""
    return distributed.is_initialized() or find_rank(None, None)[1] > 1


def _slurm_address() -> str:
    """Where the tasks of an srun step meet: on its first machine, at a port of the step's own."""
    first_of_each_range = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"])  # as in gpu[03-06],big1
    host = os.environ.get("MASTER_ADDR") or first_of_each_range.partition(",")[0]
    step = 16 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
    return f"tcp://{host}:{os.environ.get('MASTER_PORT') or 20_000 + step % 10_000}"


def _local_rank(visible_gpus: int) -> int:
    if not is_slurm_task():
        return int(os.environ.get("LOCAL_RANK", 0))
    return 0 if visible_gpus == 1 else int(os.environ["SLURM_LOCALID"])  # --gpus-per-task shows a task only its own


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
    """Join the ranks that torchrun, srun or Ray Train started, if any did. Ray Train also names the device."""
    rank, size = find_rank(None, None)
    if device is None:
        numbers = gpu_numbers(gpus)
        local = _local_rank(len(numbers))
        if len(numbers) > size and (not is_launched() or (gpus and is_slurm_task())):
            raise ConfigError("Each GPU needs a process. Start them with `roboshard train --gpus`, or with torchrun.")
        if numbers and local >= len(numbers):
            raise ConfigError(f"This machine has more ranks than the {len(numbers)} GPUs that it may use.")
        device = torch.device("cuda", numbers[local]) if numbers else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    ours = is_launched() and not distributed.is_initialized()
    if ours:
        address = _slurm_address() if is_slurm_task() else "env://"
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", address, rank=rank, world_size=size)
    together = distributed.is_initialized()
    yield World(device, distributed.get_rank(), distributed.get_world_size()) if together else World(device)
    # Not after an error: NCCL would wait for the other ranks, which wait for this one, and nobody would see the error.
    if ours:
        distributed.destroy_process_group()


def launch(processes: int, arguments: Sequence[str]) -> int:
    """Run `roboshard ARGUMENTS` as so many ranks on this machine, and return their status.

    torchrun would turn a clean stop into a traceback and status 1, and kill a rank that is slow to save.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(listener.getsockname()[1]),
            "WORLD_SIZE": str(processes),
        }
    shared = {"OMP_NUM_THREADS": str(max(1, cores() // processes))} | dict(os.environ) | shared
    command = [*ROBOSHARD, *arguments]
    ranks = [subprocess.Popen(command, env=shared | {"RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(processes)]

    def stop() -> None:
        for rank in ranks:
            rank.terminate()

    try:
        with on_stop_signal(stop):
            while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
                time.sleep(0.1)
            for rank in ranks:  # after one has failed, the others get a moment to say why
                with contextlib.suppress(subprocess.TimeoutExpired):
                    rank.wait(_GRACE)
    finally:
        for rank in ranks:
            rank.kill()
    status = next(filter(None, statuses), 0)
    return status if status >= 0 else 128 - status
