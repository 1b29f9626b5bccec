"""Distributed training: starting the processes, choosing each one's device, and the collectives between them.

As in `torch.distributed`, each process is a rank, and all ranks together are the world. The ranks are started by
torchrun, by Slurm's srun, by Ray Train, or by `launch` below. A single process is a world of size 1.
"""

import contextlib
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed

from roboshard.cli import ROBOSHARD
from roboshard.errors import ConfigError
from roboshard.loaders.sampling.ranks import find_rank, is_slurm_task
from roboshard.machine import cores
from roboshard.train.runs.stopping import on_stop_signal

T = TypeVar("T")

_POLL_SECONDS = 0.1
_EXIT_GRACE_SECONDS = 5.0  # After one rank has failed, each of the others has this long to print its own error.


@dataclass(frozen=True)
class World:
    """This process's device and rank. Every method but `autocast` is a collective, which all ranks must call."""

    device: torch.device
    rank: int = 0
    size: int = 1  # the number of ranks

    def sum_in_place(self, values: Tensor) -> Tensor:
        """Replace a tensor on the device with its sum over all ranks, and return it. On a GPU this is only queued."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def sum_to_list(self, values: Tensor) -> list[float]:
        """A tensor's sum over all ranks, as Python numbers. This waits for the other ranks and for the GPU."""
        return self.sum_in_place(values.to(self.device)).tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def first_message(self, message: str | None) -> str | None:
        """The message of the lowest rank that has one, or None. It lets all ranks raise one rank's error."""
        return next(filter(None, self.gather(message)), None)

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        self.sum_to_list(torch.zeros(1))

    def autocast(self) -> torch.autocast:
        """A context that computes in bfloat16 on a GPU that has it in hardware, and otherwise changes nothing."""
        has_bfloat16 = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.autocast(self.device.type, torch.bfloat16, enabled=has_bfloat16)


def is_launched() -> bool:
    """Whether a launcher started this process as a rank. WORLD_SIZE=1 does not count: many clusters always set it."""
    if distributed.is_initialized():
        return True
    _, world_size = find_rank(None, None)
    return world_size > 1


def gpu_numbers(gpus: str | None) -> list[int]:
    """The GPUs of this machine that a run may use. An empty list means the CPU.

    Args:
        gpus: The value of `--gpus`: "all", "none", or numbers such as "0,1". None means the first GPU, or every GPU if
            this process is one of several ranks.

    Raises:
        ConfigError: If `gpus` asks for a GPU that torch does not find.
    """
    if gpus == "none":
        return []
    count = torch.cuda.device_count()
    available = list(range(count))
    if gpus is None:
        return available if is_launched() else available[:1]
    numbers = available if gpus == "all" else [int(number) for number in gpus.split(",")]
    if not numbers or max(numbers) >= count:
        raise ConfigError(f"--gpus is {gpus}, and torch finds {count} GPUs, numbered from 0. `none` uses the CPU.")
    return numbers


@contextlib.contextmanager
def join_world(gpus: str | None, device: torch.device | None = None) -> Iterator[World]:
    """Select this process's device and, if it is one of several ranks, join their process group.

    Args:
        gpus: The value of `--gpus`.
        device: The device that the launcher has chosen, as Ray Train does. It takes the place of `gpus`.

    Yields:
        This process's device and rank.
    """
    rank, world_size = find_rank(None, None)
    if device is None:
        device = _choose_device(gpus, world_size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True

    owns_process_group = is_launched() and not distributed.is_initialized()  # Ray Train makes the group itself.
    if owns_process_group:
        backend = "nccl" if device.type == "cuda" else "gloo"
        address = _slurm_address() if is_slurm_task() else "env://"
        distributed.init_process_group(backend, address, rank=rank, world_size=world_size)
    if distributed.is_initialized():
        yield World(device, distributed.get_rank(), distributed.get_world_size())
    else:
        yield World(device)
    # This is not in a `finally` on purpose. After an error, NCCL would wait here for the other ranks, which are waiting
    # for this one in a collective, and nobody would see the error.
    if owns_process_group:
        distributed.destroy_process_group()


def _choose_device(gpus: str | None, world_size: int) -> torch.device:
    numbers = gpu_numbers(gpus)
    local_rank = _local_rank(len(numbers))
    if len(numbers) > world_size and (not is_launched() or (gpus and is_slurm_task())):
        raise ConfigError("Each GPU needs a process. Start them with `roboshard train --gpus`, or with torchrun.")
    if not numbers:
        return torch.device("cpu")
    if local_rank >= len(numbers):
        raise ConfigError(f"This machine has more ranks than the {len(numbers)} GPUs that it may use.")
    return torch.device("cuda", numbers[local_rank])


def _local_rank(gpu_count: int) -> int:
    """Which of the `gpu_count` usable GPUs belongs to this process."""
    if not is_slurm_task():
        return int(os.environ.get("LOCAL_RANK", 0))
    if gpu_count == 1:  # With srun's --gpus-per-task, each task sees only its own GPU.
        return 0
    return int(os.environ["SLURM_LOCALID"])


def _slurm_address() -> str:
    """The rendezvous address for the tasks of one srun command, unless MASTER_ADDR and MASTER_PORT set it.

    It is on the first machine, at a port that is derived from Slurm's ids, so that two jobs there seldom collide.
    """
    # This reduces each range to its first member, so "gpu[03-06],big1" becomes "gpu03,big1".
    hosts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"])
    host = os.environ.get("MASTER_ADDR") or hosts.partition(",")[0]
    job_step_id = 16 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
    port = os.environ.get("MASTER_PORT") or 20_000 + job_step_id % 10_000
    return f"tcp://{host}:{port}"


def launch(world_size: int, arguments: Sequence[str]) -> int:
    """Run `roboshard ARGUMENTS` as `world_size` ranks on this machine, and pass any stop signal on to them.

    It is used in place of torchrun, which would turn a clean stop into a traceback and status 1, and would kill a rank
    that is slow to save.

    Returns:
        0 if all ranks succeed, and otherwise the exit status of the first one that fails.
    """
    environment = {
        "OMP_NUM_THREADS": str(max(1, cores() // world_size)),  # The user's own value, if any, replaces this one.
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "WORLD_SIZE": str(world_size),
    }
    processes = []
    for rank in range(world_size):
        rank_environment = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        processes.append(subprocess.Popen([*ROBOSHARD, *arguments], env=rank_environment))

    def ask_all_to_stop() -> None:
        for process in processes:
            process.terminate()

    try:
        with on_stop_signal(ask_all_to_stop):
            status = _wait_for_end_or_failure(processes)
            for process in processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_GRACE_SECONDS)
    finally:
        for process in processes:
            process.kill()
    return status if status >= 0 else 128 - status  # Popen reports death by signal N as -N, and a shell as 128 + N.


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _wait_for_end_or_failure(processes: Sequence[subprocess.Popen[bytes]]) -> int:
    """Return a process's status as soon as one has failed, or 0 once all have succeeded."""
    while True:
        statuses = [process.poll() for process in processes]
        for status in statuses:
            if status:
                return status
        if None not in statuses:
            return 0
        time.sleep(_POLL_SECONDS)
