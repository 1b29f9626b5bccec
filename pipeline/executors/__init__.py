"""Where tasks run: in this process, in a local pool or on Ray."""

import contextlib
import os
from collections.abc import Iterator

from roboshard.errors import ConfigError
from roboshard.machine import cores
from roboshard.pipeline.executors.base import Executor

__all__ = ["Executor", "local_gpus", "open_encoders", "open_executor"]


@contextlib.contextmanager
def open_executor(workers: int | None, ray_address: str | None) -> Iterator[Executor]:
    if ray_address:
        from roboshard.pipeline.executors.cluster import RayExecutor

        executor: Executor = RayExecutor(ray_address, workers)
    elif (workers or cores()) > 1:
        from roboshard.pipeline.executors.local import PoolExecutor

        executor = PoolExecutor(workers)
    else:
        executor = Executor()
    with contextlib.closing(executor):
        yield executor


def open_encoders(executor: Executor, gpus: int | None) -> contextlib.closing[Executor]:
    """Long-lived workers for a model: the cluster's, or one for each GPU here, or this process."""
    return contextlib.closing(executor.encoders(gpus) or _local_encoders(gpus))


def local_gpus(wanted: int | None) -> int:
    """How many of this machine's GPUs encode."""
    import torch

    count = torch.cuda.device_count()
    if wanted and wanted > count:
        raise ConfigError(f"--gpus is {wanted}, and torch sees {count} on this machine. With --ray it asks a cluster.")
    return wanted or count


def _local_encoders(wanted: int | None) -> Executor:
    count = local_gpus(wanted)
    if count <= 1:
        return Executor()
    from roboshard.pipeline.executors.local import PoolExecutor

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else [str(number) for number in range(count)]
    return PoolExecutor(count, gpus)
