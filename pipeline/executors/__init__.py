"""Executors, which decide where a build's tasks run: in this process, in a local pool of processes, or on Ray.

A task is a picklable argument for a plain function, so the build's own code is the same in all three cases. The driver
is the process that runs the build and hands out the tasks. Encoders are the workers that compute VAE latents. They
have an executor of their own, since each needs a GPU and keeps a model loaded between tasks.
"""

import contextlib
import os
from collections.abc import Iterator

from roboshard.errors import ConfigError
from roboshard.machine import cores
from roboshard.pipeline.executors.base import Executor

__all__ = ["Executor", "local_gpus", "open_encoders", "open_executor"]


@contextlib.contextmanager
def open_executor(workers: int | None, ray_address: str | None) -> Iterator[Executor]:
    """Start the executor for a build's CPU tasks, and close it at the end of the `with` block.

    Args:
        workers: How many tasks run at a time, or None to go by the number of cores. Locally, 1 means this process.
        ray_address: The address of a running Ray cluster, or None to use this machine.
    """
    executor: Executor
    if ray_address:
        from roboshard.pipeline.executors.cluster import RayExecutor

        executor = RayExecutor(ray_address, workers)
    elif (workers or cores()) > 1:
        from roboshard.pipeline.executors.local import PoolExecutor

        executor = PoolExecutor(workers)
    else:
        executor = Executor()
    with contextlib.closing(executor):
        yield executor


def open_encoders(executor: Executor, gpus: int | None) -> contextlib.closing[Executor]:
    """Start the executor for encoding latents, as a context manager.

    Args:
        executor: The build's executor. If it is on a Ray cluster, so are the encoders.
        gpus: How many GPUs to use, or None for all that there are.
    """
    encoders = executor.cluster_encoders(gpus) or _local_encoders(gpus)
    return contextlib.closing(encoders)


def local_gpus(wanted: int | None) -> int:
    """Return how many of this machine's GPUs to encode on. Raises ConfigError if it has fewer than `wanted`."""
    import torch

    count = torch.cuda.device_count()
    if wanted and wanted > count:
        raise ConfigError(f"--gpus is {wanted}, and torch sees {count} on this machine. With --ray it asks a cluster.")
    return wanted or count


def _local_encoders(wanted: int | None) -> Executor:
    """Return one worker process for each GPU, or with at most one GPU, this process itself."""
    count = local_gpus(wanted)
    if count <= 1:
        return Executor()
    from roboshard.pipeline.executors.local import PoolExecutor

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = visible.split(",")[:count] if visible else [str(number) for number in range(count)]
    return PoolExecutor(count, gpu_ids)
