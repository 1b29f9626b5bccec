"""Copies data to a GPU without making the training thread wait.

A copy from ordinary memory blocks until the GPU has reached it in its queue. A copy from pinned memory is only queued,
but that memory must then stay unchanged until the copy has ended.
"""

import contextlib
import os
import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roboshard.loaders.io.reads import Bytes

_MAX_PENDING_COPIES = 2  # batches; each keeps a buffer of shared memory from being filled again


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Put values on a device. A copy to a GPU is only queued, on the current stream.

    Args:
        values: A list, a NumPy array or a tensor.
        device: Where they go.
        dtype: The result's dtype. By default that of the values.

    Returns:
        A tensor on `device`.
    """
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def _unpin(memory: Bytes, stream: Any, owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # a forked child cannot use CUDA
        return
    stream.synchronize()
    torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)  # type: ignore[no-untyped-call]


class _PendingCopy(NamedTuple):
    """A batch whose copy has been queued, and has not been seen to end."""

    done: Any  # a CUDA event
    # The loader fills a buffer again once nothing refers to it, so these views are held until the copy has ended.
    sources: dict[str, Tensor]


class CudaCopier:
    """Copies batches on a CUDA stream of its own, so that each copy overlaps the previous training step's kernels.

    Args:
        device: The GPU.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._device = self._stream.device
        self._pending: deque[_PendingCopy] = deque()

    def pin(self, memory: Bytes, owner: object) -> None:
        """Pin existing memory, so that batches in it need no copy on the CPU before their copy to the GPU.

        Args:
            memory: A batch buffer.
            owner: The memory is unpinned when this is garbage-collected.
        """
        with torch.cuda.device(self._device):
            runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
            status = runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, 0)
            if status == runtime.cudaError.success:
                weakref.finalize(owner, _unpin, memory, self._stream, os.getpid()).atexit = False
                return
            # `upload` also copies from memory that is not pinned, so a refusal only costs time. But CUDA reports the
            # error again at the next kernel launch, so launch one here and not in the caller's code.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._device)

    def copy(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Queue a batch's copy, and return its tensors on the GPU. Later work on the current stream waits for them."""
        self._release_finished()
        with torch.cuda.stream(self._stream):
            copies = {name: upload(value, self._device) for name, value in tensors.items()}
        done = self._stream.record_event()
        self._pending.append(_PendingCopy(done, tensors))

        compute_stream = torch.cuda.current_stream(self._device)
        compute_stream.wait_event(done)
        for tensor in copies.values():
            # Otherwise torch could give its memory to the next copy while a queued training step still needs it.
            tensor.record_stream(compute_stream)
        return copies

    def _release_finished(self) -> None:
        """Drop the copies that have ended, and wait for the oldest if too many are pending."""
        while self._pending:
            done = self._pending[0].done
            if len(self._pending) < _MAX_PENDING_COPIES and not done.query():
                return
            done.synchronize()
            self._pending.popleft()
