"""Finds this process's rank in a distributed job, and checks that all ranks will follow the same order of samples."""

import itertools
import os
import sys
from datetime import timedelta
from typing import Any

from roboshard.config.settings import integer
from roboshard.errors import ConfigError

_AGREEMENT_TIMEOUT = timedelta(minutes=30)  # another rank may still be downloading a dataset's index

# All ranks make their loaders in the same order, so this number identifies one loader across them.
_loader_numbers = itertools.count()


def _initialized_distributed() -> Any:
    """Return the module `torch.distributed` if it has a process group, and otherwise None. It imports nothing."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed
    return None


def is_slurm_task() -> bool:
    """Return whether this process is one of several tasks that srun started, and so takes its rank from Slurm."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return False  # a launcher such as torchrun has assigned a rank since
    # A command that is typed into `srun --pty bash` inherits the step's variables, but runs only once.
    is_in_srun_terminal = "SLURM_PTY_PORT" in os.environ and os.isatty(0)
    if is_in_srun_terminal and os.environ.get("SLURM_TASK_PID") != str(os.getpid()):
        return False
    # A batch script is one process, and yet has SLURM_PROCID and SLURM_NTASKS. Only srun sets this variable.
    return os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"


def _rank_from_launcher() -> tuple[int | str | None, int | str | None]:
    """Return the launcher's rank and world size, unchecked. Each is None if it is not known."""
    distributed = _initialized_distributed()
    if distributed:
        return distributed.get_rank(), distributed.get_world_size()
    if is_slurm_task():
        return os.environ.get("SLURM_PROCID"), os.environ["SLURM_STEP_NUM_TASKS"]
    return os.environ.get("RANK"), os.environ.get("WORLD_SIZE")


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in a rank and a world size from torch.distributed, else from torchrun's variables, else from srun's.

    Args:
        rank: This process's rank, or None to find it.
        world_size: The number of ranks, or None to find it. Without a launcher it is 1.

    Returns:
        The rank and the world size.

    Raises:
        ConfigError: A value is out of range, or there are several ranks and this process's is not known.
    """
    launcher_rank, launcher_world_size = _rank_from_launcher()
    if world_size is None:
        world_size = integer(1)("world_size", launcher_world_size or 1)
    else:
        world_size = integer(1)("world_size", world_size)

    parse_rank = integer(0, world_size - 1)
    if rank is not None:
        return parse_rank("rank", rank), world_size
    if world_size == 1:
        return 0, 1
    if launcher_rank is None or str(launcher_world_size) != str(world_size):
        raise ConfigError(f"world_size is {world_size}, but this process's rank is not known. Pass rank=.")
    return parse_rank("rank", launcher_rank), world_size


def check_agreement(rank: int, world_size: int, order_description: str) -> None:
    """Check that all ranks will follow the same order. They would not if, say, a tag moved while they started.

    Nothing is checked if the rank and world size are not the launcher's, or if the ranks share no key-value store.

    Args:
        rank: This process's rank.
        world_size: The number of ranks.
        order_description: Text that must be equal on all ranks.

    Raises:
        ConfigError: On every rank, if any two differ or one does not arrive.
    """
    if world_size == 1:
        return
    launcher_rank, launcher_world_size = _rank_from_launcher()
    if str(launcher_rank) != str(rank) or str(launcher_world_size) != str(world_size):
        return
    store = _key_value_store()
    if store is None:
        return
    try:
        descriptions = _all_gather(store, rank, world_size, order_description)
    except RuntimeError as error:
        raise ConfigError(
            f"Not every rank made this loader ({error}). For one rank alone, pass world_size=1."
        ) from None
    for other_rank, other_description in enumerate(descriptions):
        if other_description != order_description:
            problem = f"Rank {rank} would read {order_description}, and rank {other_rank} {other_description}"
            raise ConfigError(f"{problem}. Give all ranks the same options, and pin versions as STORE@ID.")


def _key_value_store() -> Any:
    """Return the torch store that the ranks share, or None. Unlike a collective, it works before a GPU is chosen."""
    distributed = _initialized_distributed()
    if distributed:
        return distributed.distributed_c10d._get_default_store()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
    return None


def _all_gather(store: Any, rank: int, world_size: int, text: str) -> list[str]:
    """Publish this rank's text in the store, and return every rank's."""
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    prefix = f"roboshard/{restart}/{next(_loader_numbers)}"
    keys = [f"{prefix}/{each_rank}" for each_rank in range(world_size)]
    store.set(keys[rank], text)
    store.wait(keys, _AGREEMENT_TIMEOUT)
    texts = [value.decode() for value in store.multi_get(keys)]

    # Rank 0 may host the store, so it must not raise and exit until all the others have read it.
    done_keys = [f"{key}/read" for key in keys]
    store.set(done_keys[rank], "")
    store.wait(done_keys if rank == 0 else [done_keys[rank]], _AGREEMENT_TIMEOUT)
    return texts
